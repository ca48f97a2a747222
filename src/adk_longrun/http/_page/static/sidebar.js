/** The list of an agent's conversations, and deleting one. On a phone it opens from the menu. */
import { get, remove } from "./api.js";
import { $, backToTyping, el, iconButton, path, setText, syncList } from "./dom.js";
import { nameOfSite, site, urlOf } from "./site.js";
import { markRead, notify, setUpNotifications, withUnread } from "./unread.js";
import { dateOf, inWords, momentOf } from "./words.js";

const menu = $("#menu");
const dialog = $("#delete");
let shown = {};
let round = 0;
let onDeleted;

export function setUpSidebar(agents, handlers) {
  ({ onDeleted } = handlers);
  $("#agent").append(...agents.map(({ name }) => el("option", { value: name }, inWords(name))));
  $("#agent").parentNode.hidden = !site.is_operator;
  setUpNotifications();
  $("#agent").onchange = (event) => (location.hash = path("chat", event.target.value));
  menu.onclick = () => (menu.ariaExpanded = String(menu.ariaExpanded === "false"));
  $("#sidebar").onclick = (event) => {
    if (!event.target.closest("a")) return;
    menu.ariaExpanded = "false";
    backToTyping();
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || dialog.open || menu.ariaExpanded === "false") return;
    menu.ariaExpanded = "false";
    menu.focus();
  });
  $("#delete [type=button]").onclick = () => dialog.close();
}

export function showSidebar(agent, session) {
  if (agent !== shown.agent) $("#conversations").replaceChildren();
  shown = { agent, session };
  $("#agent").value = agent;
  $("#new").href = "#" + path("chat", agent);
  refreshSidebar();
}

export async function refreshSidebar() {
  const { agent, session } = shown;
  const mine = ++round;
  const listing = await get("longrun/conversations").catch(() => null);
  if (!listing || mine !== round) return;
  if (listing.user !== site.user) return location.replace(location.pathname); // Somebody else has signed in.
  const isShown = (each) => each.agent === agent && each.id === session;
  const current = listing.conversations.find(isShown);
  if (current) markRead(agent, session, current.news_at);
  const all = withUnread(listing.conversations);
  const isInView = (each) => isShown(each) && !document.hidden && !$("#chat").hidden;
  notify(all, isInView);
  showCounts(all.filter((each) => (each.isUnread || each.needs_answer) && !isInView(each)));
  const found = all.filter((each) => each.agent === agent);
  const make = ({ id }) => {
    const title = el("span", { className: "clipped" });
    const link = el("a", { href: "#" + path("chat", agent, id) }, title, el("small"));
    return el("li", {}, link, iconButton("bin", "Delete", () => askToDelete(agent, id, title.textContent)));
  };
  syncList($("#conversations"), found, ({ id }) => id, make, (row, each) => {
    const [link, bin] = row.children;
    const [title, small] = link.children;
    link.ariaCurrent = each.id === session ? "page" : null;
    setText(title, each.title || "Untitled");
    setText(small, each.needs_answer ? "Needs an answer" : `${each.isUnread ? "Unread · " : ""}${momentOf(dateOf(each.updated_at))}`);
    link.classList.toggle("unread", each.isUnread);
    small.classList.toggle("asks", each.needs_answer);
    bin.ariaLabel = `Delete ${title.textContent}`;
  });
}

/** Of the conversations that want a look: a count, a dot on the phone's menu, and links to other agents'. */
function showCounts(waiting) {
  document.title = (waiting.length ? `(${waiting.length}) ` : "") + nameOfSite();
  menu.classList.toggle("asks", waiting.length > 0);
  const elsewhere = waiting.filter((each) => each.agent !== shown.agent);
  const make = ({ agent, id }) => el("li", {}, el("a", { href: "#" + path("chat", agent, id), className: "unread" }, el("span", { className: "clipped" }), el("small")));
  syncList($("#elsewhere"), elsewhere, ({ agent, id }) => path(agent, id), make, (row, each) => {
    const [title, small] = row.firstChild.children;
    setText(title, each.title || "Untitled");
    setText(small, `${each.needs_answer ? "Needs an answer" : "Unread"} · ${inWords(each.agent)}`);
  });
}

function askToDelete(agent, session, title) {
  setText($("#delete q"), title);
  setText($("#delete .error"), "");
  $("#delete form").onsubmit = async (event) => {
    event.preventDefault();
    try {
      await remove(urlOf(agent, "sessions", session));
    } catch (error) {
      if (error.status !== 404) return setText($("#delete .error"), error.message);
    }
    dialog.close();
    $("#new").focus();
    onDeleted(agent, session);
    refreshSidebar();
  };
  dialog.showModal();
}
