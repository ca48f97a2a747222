import { connection, follow, post } from "./api.js";
import { showButtons } from "./buttons.js";
import { choiceButton } from "./card.js";
import { Cards } from "./cards.js";
import { $, backToTyping, el } from "./dom.js";
import { download, filesIn, isPicture } from "./files.js";
import { Log } from "./log.js";
import { showMarkdown } from "./markdown.js";
import { site, urlOf } from "./site.js";
import { markRead } from "./unread.js";
import { asText, dateOf, inWords } from "./words.js";

const UNLISTED_TOOLS = /^(adk_request_.*|keep_waiting|ask_user|wait)$/;
const JOB_LINE = /^\S+ job-[0-9a-f]{12}: /;

/** One conversation on the screen, drawn from its event stream. */
export class Thread {
  constructor(agent, session, { onTurn, onChange, onGone }) {
    Object.assign(this, { agent, session, onTurn, onChange, url: urlOf(agent, "sessions", session) });
    this.log = new Log();
    this.cards = new Cards(this.url, this.log);
    this.seen = new Set();
    this.confirmations = new Map();
    this.streams = new Map(); // For each author, the reply that it is still writing.
    this.stop = new AbortController();
    const onItem = (kind, item) => (kind === "job" ? this.cards.show(item) : this.showEvent(item));
    follow(`${this.url}/events`, this.stop.signal, onItem).catch(() => this.stop.signal.aborted || onGone());
  }

  close() {
    this.stop.abort();
    this.cards.close();
    this.log.node.replaceChildren();
    showButtons($("#buttons"), []);
  }

  showEvent(event) {
    if (this.seen.has(event.id)) return;
    this.log.setThinking(false);
    const parts = event.content?.parts?.filter((part) => !part.thought) ?? [];
    const text = parts.map((part) => part.text ?? "").join("");
    const mark = event.author === "user" ? undefined : event.customMetadata?.longrun;
    const isStatus = mark?.line;
    const author = event.author === this.agent || !site.is_operator ? "" : event.author;
    if (event.partial) {
      if (text && !isStatus) this.showPartial(author, text);
      return;
    }
    this.seen.add(event.id);
    // Streamed text is not stored. What follows it has all of it, or it was cut off by a crash.
    this.streams.get(author)?.row.remove();
    this.streams.delete(author);
    this.onTurn(event.customMetadata?.longrun_turn);
    const responses = parts.flatMap((part) => part.functionResponse ?? []);
    if (event.author === "user") this.showMessage(parts, text, dateOf(event.timestamp));
    else if (isStatus) this.showStatus(parts, mark.text ?? text, mark.node_job);
    else this.showReply(parts, text, author, dateOf(event.timestamp));
    for (const call of parts.flatMap((part) => part.functionCall ?? [])) this.showCall(call);
    for (const response of responses) this.showResponse(response, event);
    this.showArtifacts(event.actions?.artifactDelta ?? {}, isStatus || mark?.job || responses.some((each) => each.response?.job_id && each.response.files));
    // They stay until the user has answered, or the agent has put another question.
    const buttons = event.author === "user" ? [] : event.customMetadata?.longrun_buttons;
    if (buttons) showButtons($("#buttons"), buttons);
    if (event.errorCode === "INVOCATION_ABORTED") this.log.note("Interrupted.");
    else if (event.errorCode === "JobCancelled") this.log.note("Cancelled.");
    else if (event.errorCode) this.log.note(event.errorMessage ?? event.errorCode, "error");
    this.log.setThinking(event.author === "user" && parts.length > 0);
    markRead(this.agent, this.session, event.timestamp);
    this.onChange();
  }

  showMessage(parts, text, date) {
    if (parts.every((part) => part.functionResponse)) return;
    this.log.message(parts, text, date);
    for (const { row } of this.streams.values()) row.remove();
    this.streams.clear();
    for (const id of this.confirmations.keys()) this.settle(id, "Not answered", "answered");
  }

  showReply(parts, text, author, date) {
    if (text.trim()) this.log.reply(author, text, date);
    for (const file of filesIn(parts)) this.log.add(file);
  }

  showPartial(author, text) {
    const stream = this.streams.get(author);
    if (stream) showMarkdown(stream.body, (stream.text += text));
    else this.streams.set(author, this.log.reply(author, text));
  }

  /** A job's status is on its card, and so are those of its pictures that have a picture's name. */
  showStatus(parts, text, nodeJob) {
    if (nodeJob) this.cards.markPlace(nodeJob);
    const others = text.replaceAll("[status] ", "").split("\n").filter((line) => !JOB_LINE.test(line));
    if (others.length) this.log.note(others.join("\n"));
    if (!this.cardHasPictures) for (const picture of filesIn(parts)) this.log.add(picture);
    this.cardHasPictures = false;
  }

  showArtifacts(versions, areOnACard) {
    const files = Object.entries(versions).map(([artifact, version]) => ({ artifact, version }));
    if (areOnACard) this.cardHasPictures ||= files.some((file) => isPicture(file.artifact));
    else for (const file of files) this.log.add(download(file, this.cards.fileUrl(file)));
  }

  showCall(call) {
    if (!UNLISTED_TOOLS.test(call.name)) this.log.call(call);
    if (call.name === "adk_request_confirmation") this.showConfirmation(call);
    if (call.name === "adk_request_credential") this.log.note("A tool wants you to sign in, which this page cannot do.", "error");
  }

  showConfirmation({ id, name, args = {} }) {
    const { originalFunctionCall: wanted = {}, toolConfirmation: { hint } = {} } = args;
    const answer = async (confirmed) => {
      backToTyping();
      buttons.inert = true;
      try {
        await post(`${this.url}/messages`, { newMessage: { parts: [{ functionResponse: { id, name, response: { confirmed } } }] } });
      } catch (error) {
        buttons.inert = false;
        refusal.textContent = error.message;
        connection.addEventListener("back", () => refusal.replaceChildren(), { once: true });
      }
    };
    const buttons = el("div", { className: "choices" }, choiceButton("allow", () => answer(true)), choiceButton("deny", () => answer(false)));
    const refusal = el("p", { className: "error", role: "alert" });
    const title = el("strong", { className: "title", title: hint ?? "" }, `Allow “${inWords(wanted.name ?? "")}”?`);
    const facts = Object.entries(wanted.args ?? {}).map(([key, value]) => `${inWords(key)}: ${asText(value)}`);
    const heading = el("div", { className: "row" }, title, el("span", { className: "badge" }, "Needs an answer"));
    const card = el("article", { className: "card" }, heading, el("p", { className: "message" }, facts.join("\n")), buttons, refusal);
    card.dataset.tone = "pending";
    this.confirmations.set(id, this.log.add(card));
  }

  settle(confirmationId, label, tone) {
    const card = this.confirmations.get(confirmationId);
    if (!this.confirmations.delete(confirmationId)) return;
    card.dataset.tone = tone;
    card.querySelector(".badge").textContent = label;
    for (const part of card.querySelectorAll(".choices, .error")) part.remove();
  }

  showResponse(response, event) {
    this.settle(response.id, ...(response.response?.confirmed ? ["Allowed", "done"] : ["Denied", "answered"]));
    this.log.response(response);
    this.cards.noteResponse(response, event);
  }
}
