/** The list of an agent's conversations, and deleting one. On a phone it opens from the menu. */
import { get, remove } from "./api.js";
import { $, backToTyping, el, iconButton, path, setText, syncList } from "./dom.js";
import { dateOf, inWords, momentOf } from "./words.js";

const menu = $("#menu");
const dialog = $("#delete");
let shown = {};
let round = 0;
let onDeleted;

export function setUpSidebar(agents, handlers) {
  ({ onDeleted } = handlers);
  $("#agent").append(...agents.map(({ name }) => el("option", { value: name }, inWords(name))));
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
  const found = agent && (await get(path("apps", agent, "conversations")).catch(() => null));
  if (!found || mine !== round) return;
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
    setText(small, each.needs_answer ? "Needs an answer" : momentOf(dateOf(each.updated_at)));
    small.classList.toggle("asks", each.needs_answer);
    bin.ariaLabel = `Delete ${title.textContent}`;
  });
  menu.classList.toggle("asks", found.some((each) => each.needs_answer && each.id !== session));
}

function askToDelete(agent, session, title) {
  setText($("#delete q"), title);
  setText($("#delete .error"), "");
  $("#delete form").onsubmit = async (event) => {
    event.preventDefault();
    try {
      await remove(path("apps", agent, "sessions", session));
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
