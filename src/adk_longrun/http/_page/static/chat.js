/** The chat view: which conversation is shown, and how its parts work together. */
import { setUpButtons, showButtons } from "./buttons.js";
import { complain, giveBack, moveDraft, setUpComposer, showDraft } from "./composer.js";
import { $, path, setText } from "./dom.js";
import { Outbox } from "./outbox.js";
import { setUpScrolling, toLatest } from "./scrolling.js";
import { setUpSidebar, showSidebar } from "./sidebar.js";
import { hasLostSomething, remember, remembered } from "./storage.js";
import { Thread } from "./thread.js";
import { forgetRead } from "./unread.js";
import { inWords } from "./words.js";

let shown = {};
let outbox, onChange;

const addressOf = (agent, session) => "#" + path("chat", agent, ...(session ? [session] : []));
const isShown = (agent, session) => shown.agent === agent && shown.session === session;

export function setUpChat(agents, handlers) {
  ({ onChange } = handlers);
  const send = (parts) => {
    showButtons($("#buttons"), []);
    outbox.add(parts);
    toLatest();
  };
  outbox = new Outbox({ onSession, onRefusal: giveBack });
  setUpComposer(send);
  setUpScrolling();
  setUpSidebar(agents, { onDeleted });
  $("#skip").onclick = () => $("#composer textarea").focus();
  setUpButtons(send);
}

export function showChat(agents, name, session) {
  const agent = agents.find((each) => each.name === (name ?? remembered("agent"))) ?? agents[0];
  remember("agent", agent.name);
  if (isShown(agent.name, session)) return;
  for (const node of [$("#heading"), $("#welcome h2")]) setText(node, inWords(agent.name));
  setText($("#welcome p"), agent.description);
  showButtons($("#welcome .choices"), [...agent.phrases, "What can you do?"]);
  showDraft(addressOf(agent.name, session));
  if (hasLostSomething && !shown.agent) complain("A large file or message that was waiting in this tab could not be kept.");
  open(agent.name, session);
}

function open(agent, session) {
  shown.thread?.close();
  const onTurn = (id) => outbox.drop((message) => message.id === id);
  const onGone = () => {
    onDeleted(agent, session);
    if (!$("#delete").open) complain("That conversation has been deleted.");
  };
  shown = { agent, session, thread: session && new Thread(agent, session, { onTurn, onChange, onGone }) };
  $("#to-chat").href = addressOf(agent, session);
  outbox.show(shown);
  showSidebar(agent, session);
  toLatest();
}

/** Changes the conversation with no step in the browser's history. */
function replace(agent, session) {
  if (!$("#chat").hidden) history.replaceState(null, "", addressOf(agent, session));
  open(agent, session);
}

function onSession(agent, session) {
  if (!isShown(agent, undefined)) return;
  moveDraft(addressOf(agent, session));
  replace(agent, session);
}

function onDeleted(agent, session) {
  forgetRead(agent, session);
  outbox.drop((message) => message.agent === agent && message.session === session);
  if (!isShown(agent, session)) return;
  moveDraft(addressOf(agent));
  replace(agent, undefined);
}
