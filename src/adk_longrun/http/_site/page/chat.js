import { get, persistently, post } from "./api.js";
import { $, el, path, setText, setWrapping } from "./dom.js";
import { Thread } from "./thread.js";

const box = $("#composer textarea");
const scroller = $("#scroller");
const narrow = matchMedia("(max-width: 720px)");
let shown = {};
let listing = null;
let pinned = true;

export function showChat(agents, name, session) {
  const agent = agents.find((each) => each.name === (name ?? localStorage.getItem("agent"))) ?? agents[0];
  localStorage.setItem("agent", agent.name);
  if (shown.agent === agent.name && shown.session === session) return;
  shown.thread?.close();
  shown = { agent: agent.name, session };
  if (session) shown.thread = new Thread(agent.name, session, { onMessage: listSoon, onRefusal });
  $("#agent").value = agent.name;
  $("#new").href = "#" + path("chat", agent.name);
  $("#to-chat").href = "#" + path("chat", agent.name, ...(session ? [session] : []));
  $("#past").open = !narrow.matches;
  $("#welcome").hidden = Boolean(session);
  setWrapping($("#welcome h2"), agent.name);
  setText($("#welcome p"), agent.description);
  pinned = true;
  list();
}

export function setUpChat(agents) {
  $("#agent").append(...agents.map(({ name }) => el("option", { value: name }, name)));
  $("#agent").onchange = (event) => (location.hash = path("chat", event.target.value));
  $("#new").onclick = () => box.focus();
  $("#welcome button").onclick = (event) => {
    box.value = event.target.textContent;
    box.focus();
    send(agents);
  };
  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    send(agents);
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send(agents);
  };
  // The newest message stays in view, unless the reader has scrolled up.
  // A change of size moves the scroll position too, and is not the reader's doing.
  let last = {};
  scroller.onscroll = () => {
    const { scrollTop: top, scrollHeight: whole, clientHeight: visible } = scroller;
    if (whole - top - visible < 40) pinned = true;
    else if (top < last.top && whole === last.whole && visible === last.visible) pinned = false;
    last = { top, whole, visible };
  };
  const observer = new ResizeObserver(() => pinned && (scroller.scrollTop = scroller.scrollHeight));
  for (const node of [scroller, $("#log"), $("#outbox")]) observer.observe(node);
}

async function send(agents) {
  const text = box.value.trim().toWellFormed();
  if (!text) return;
  box.value = "";
  if (!shown.thread) {
    const { agent } = shown;
    shown.creating ??= persistently(() => post(path("apps", agent, "sessions")));
    const { id } = await shown.creating;
    history.replaceState(null, "", "#" + path("chat", agent, id));
    showChat(agents, agent, id);
  }
  pinned = true;
  shown.thread.outbox.add({ text });
}

function onRefusal(text, cause) {
  shown.thread?.fail(`Not sent. ${cause}`);
  box.value ||= text;
}

function listSoon() {
  clearTimeout(listing);
  listing = setTimeout(list, 200);
}

async function list() {
  const { agent } = shown;
  const found = await persistently(() => get(path("apps", agent, "conversations")));
  if (agent !== shown.agent) return;
  const focused = $("#conversations a:focus")?.href;
  const links = found.map(({ id, title, updated_at }) => {
    const when = new Date(updated_at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const properties = { href: "#" + path("chat", agent, id), ariaCurrent: id === shown.session ? "page" : null };
    return el("a", properties, el("span", {}, title || "Untitled"), el("small", { className: "dim" }, when));
  });
  $("#conversations").replaceChildren(...links);
  links.find((link) => link.href === focused)?.focus();
}
