/** What a conversation is drawn with: messages, notes, days and folded tool calls. */
import { $, el, iconButton, setText } from "./dom.js";
import { filesIn } from "./files.js";
import { showMarkdown } from "./markdown.js";
import { asText, dayOf, inWords, momentOf, plural, timeOf } from "./words.js";

export class Log {
  node = $("#log");
  thinking = el("div", { className: "thinking", role: "img", ariaLabel: "Thinking" }, el("i"), el("i"), el("i"));
  calls = new Map();

  add(node) {
    this.node.insertBefore(node, this.thinking.isConnected ? this.thinking : null);
    return node;
  }

  note(text, className = "note") {
    return this.add(el("p", { className }, text));
  }

  setThinking(isThinking) {
    if (isThinking) this.node.append(this.thinking);
    else this.thinking.remove();
  }

  /** Heads each day's first message. */
  reach(date) {
    if (date.toDateString() !== this.day) this.note(dayOf(date), "day");
    this.day = date.toDateString();
  }

  message(parts, text, date) {
    this.reach(date);
    this.add(el("div", { className: "said" }, userBubble(parts, text), this.about(text, date)));
  }

  /** A reply that is still being written has no `date`. */
  reply(author, text, date) {
    const body = el("div", { className: "markdown" });
    const bubble = el("div", { className: "bubble agent", ariaBusy: date ? null : "true" }, author && el("small", { className: "dim" }, inWords(author)), body);
    if (date) this.reach(date);
    showMarkdown(body, text);
    return { body, text, row: this.add(el("div", { className: "said" }, bubble, date && this.about(text, date))) };
  }

  about(text, date) {
    const time = el("time", { dateTime: date.toISOString(), title: date.toLocaleString() }, timeOf(date));
    time.classList.toggle("repeated", momentOf(date) === this.moment);
    this.moment = momentOf(date);
    return el("div", { className: "about" }, time, text && copyButton(text));
  }

  /** Calls with nothing shown between them share one fold. */
  call({ id, name, args = {} }) {
    let last = this.node.lastElementChild;
    while (last?.matches(".place:empty, .thinking")) last = last.previousElementSibling;
    const fold = last?.matches(".tools") ? last : this.add(el("details", { className: "note tools" }, el("summary")));
    this.calls.set(id, fold.appendChild(el("pre", {}, `${name} ${asText(args)}`)));
    setText(fold.firstChild, `Used ${plural(fold.children.length - 1, "tool")}`);
  }

  /** Adds a call's first response to its fold. */
  response({ id, response }) {
    this.calls.get(id)?.append(`\n→ ${asText(response ?? null)}`);
    this.calls.delete(id);
  }
}

export const userBubble = (parts, text) => el("div", { className: "bubble user" }, ...filesIn(parts), text);

function copyButton(text) {
  const show = (icon, label) => Object.assign(button, { ariaLabel: label, title: label }).setAttribute("data-icon", icon);
  const button = iconButton("copy", "Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      show("tick", "Copied");
    } catch {
      // A browser gives the clipboard only to a page on localhost or behind TLS.
      getSelection().selectAllChildren(button.closest(".said").firstChild);
      if (document.execCommand("copy")) show("tick", "Copied");
    }
    setTimeout(() => show("copy", "Copy"), 1500);
  });
  return button;
}
