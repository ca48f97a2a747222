/** What the browser keeps. Each key belongs to one page and one user, since people share browsers. */
import { site } from "./site.js";

const PREFIX = `${JSON.stringify([location.pathname, site.user])} `;
const KEPT_MS = 7 * 86_400_000;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let database;

/** A tab's own storage has room for a few megabytes. Larger values go here, under their time. */
async function withLargeValues(use) {
  if (!database) {
    const opening = indexedDB.open("adk-longrun");
    opening.onupgradeneeded = () => opening.result.createObjectStore("values");
    database = settled(opening);
  }
  const transaction = (await database).transaction("values", "readwrite");
  const request = use(transaction.objectStore("values"));
  await settled(transaction);
  return request.result;
}

const values = new Map();
const unsaved = new Set();
const placeOf = (key) => JSON.parse(sessionStorage.getItem(PREFIX + key))?.place;

function write(key, stored) {
  const place = placeOf(key);
  if (stored) sessionStorage.setItem(PREFIX + key, JSON.stringify(stored));
  else sessionStorage.removeItem(PREFIX + key);
  if (place) withLargeValues((store) => store.delete(place)).catch(() => {});
  unsaved.delete(key);
}

async function writeLarge(key, value) {
  const place = [Date.now(), Math.random()];
  unsaved.add(key);
  await withLargeValues((store) => store.put(value, place));
  if (values.get(key) === value) write(key, { place });
  else await withLargeValues((store) => store.delete(place));
}

/** Keeps a text or a list for this tab, across reloads. */
export function keep(key, value) {
  values.set(key, value);
  try {
    write(key, value.length && { value });
  } catch {
    writeLarge(key, value).catch(() => {}); // It stays unsaved, so leaving the page needs a yes.
  }
}

export const kept = (key) => values.get(key);

/** Whether something that this tab had kept is gone, as it is after a week. */
export let hasLostSomething = false;

for (const key of Object.keys(sessionStorage).filter((each) => each.startsWith(PREFIX))) {
  const { value, place } = JSON.parse(sessionStorage.getItem(key));
  const found = value ?? (await withLargeValues((store) => store.get(place)).catch(() => undefined));
  if (found) values.set(key.slice(PREFIX.length), found);
  else sessionStorage.removeItem(key);
  hasLostSomething ||= !found;
}

// A tab that is closed cannot remove its own.
withLargeValues((store) => store.delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS]))).catch(() => {});
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

/** These two are for small values that all of the user's tabs share. */
export const remember = (key, value) => localStorage.setItem(PREFIX + key, JSON.stringify(value));
export const remembered = (key) => JSON.parse(localStorage.getItem(PREFIX + key));
