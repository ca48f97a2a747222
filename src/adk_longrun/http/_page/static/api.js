import { $ } from "./dom.js";

// The server sends a keep-alive every 15 seconds.
const SILENCE_MS = 40_000;
const AWAY_MS = 3000;
const TOKEN_CHALLENGE = 'Bearer realm="adk-longrun"';

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The server understood the request and said no, so trying again would not help. */
export class Refusal extends Error {}

/** Fires "back" when the server answers again. */
export const connection = new EventTarget();

function setConnected(isConnected) {
  if (isConnected && !$("#offline").hidden) connection.dispatchEvent(new Event("back"));
  $("#offline").hidden = isConnected;
}

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, { redirect: "manual", ...options });
  } catch (error) {
    if (error.name !== "AbortError") setConnected(false);
    throw new Error("The server cannot be reached.");
  }
  setConnected(response.status < 500);
  if (response.ok) return response;
  // An app's own sign-in may answer with a redirect. Only `adk-longrun serve` asks for a token.
  if (response.status === 401 || response.type === "opaqueredirect") {
    $(response.headers.get("WWW-Authenticate") === TOKEN_CHALLENGE ? "#sign-in" : "#signed-out").showModal();
  }
  const { detail = response.statusText } = await response.json().catch(() => ({}));
  const passes = response.status >= 500 || [0, 401, 429].includes(response.status);
  throw Object.assign(new (passes ? Error : Refusal)(detail), { status: response.status });
}

export async function get(url) {
  return (await request(url)).json();
}

export async function post(url, body = {}, headers = {}) {
  const response = await request(url, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });
  return response.status === 204 ? null : response.json();
}

export const remove = (url) => request(url, { method: "DELETE" });

/** Calls `attempt` until it succeeds or is refused. */
export async function persistently(attempt) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (error instanceof Refusal) throw error;
      await pause(1000);
    }
  }
}

/**
 * Follows an event stream until `signal` aborts, resuming after each break.
 * EventSource would hide the keep-alives, by which we notice a connection that has died silently.
 */
export function follow(url, signal, onItem) {
  let lastId;
  return persistently(async () => {
    while (document.hidden) await new Promise((shown) => addEventListener("visibilitychange", shown, { once: true }));
    if (signal.aborted) return;
    const silence = new AbortController();
    // A browser has only six connections to a server, so a hidden tab closes its stream.
    const away = () => setTimeout(() => document.hidden && silence.abort(), AWAY_MS);
    addEventListener("visibilitychange", away, { signal: silence.signal });
    const response = await request(url, {
      headers: lastId ? { "Last-Event-ID": lastId } : {},
      signal: AbortSignal.any([signal, silence.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let hasEnded = false; // If so, the next request tells whether the server or the session is gone.
    try {
      for (let rest = ""; ; ) {
        const timer = setTimeout(() => silence.abort(), SILENCE_MS);
        const { value, done } = await reader.read().finally(() => clearTimeout(timer));
        if ((hasEnded = done)) throw new Error("The stream ended.");
        const blocks = (rest + value).split("\n\n");
        rest = blocks.pop();
        for (const { event, data, id } of blocks.map(fields)) {
          lastId = id ?? lastId;
          // An item that cannot be drawn is reported in the console, and does not end the stream.
          if (data) queueMicrotask(() => signal.aborted || onItem(event, JSON.parse(data)));
        }
      }
    } finally {
      silence.abort();
      if (!signal.aborted && !document.hidden && !hasEnded) setConnected(false);
    }
  });
}

function fields(block) {
  return Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
}
