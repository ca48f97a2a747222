import { persistently, post } from "./api.js";
import { $, el, syncList } from "./dom.js";
import { userBubble } from "./log.js";
import { urlOf } from "./site.js";
import { keep, kept } from "./storage.js";

const textIn = (parts) => parts.map((part) => part.text ?? "").join("");

/**
 * Messages that their conversations do not show yet. They outlast a reload, and each is sent with an
 * id of its own, so that sending it again does not say it twice. A new chat's have no `session` yet.
 */
export class Outbox {
  messages = kept("outbox") ?? [];
  shown = {};

  constructor({ onSession, onRefusal }) {
    Object.assign(this, { onSession, onRefusal });
    this.sendAll();
  }

  /** Shows the messages of this conversation only. */
  show({ agent, session }) {
    this.shown = { agent, session };
    const here = this.messages.filter((each) => each.agent === agent && each.session === session);
    const make = ({ parts }) => el("div", { className: "said unsent" }, userBubble(parts, textIn(parts)), el("div", { className: "about" }, "Sending…"));
    syncList($("#outbox"), here, (each) => each.id, make, () => {});
    $("#welcome").hidden = Boolean(session || here.length);
  }

  add(parts) {
    this.set([...this.messages, { ...this.shown, parts, id: crypto.getRandomValues(new BigUint64Array(2)).join("-") }]);
    this.sendAll();
  }

  drop(isDropped) {
    if (this.messages.some(isDropped)) this.set(this.messages.filter((each) => !isDropped(each)));
  }

  set(messages) {
    this.messages = messages;
    keep("outbox", [...messages]);
    this.show(this.shown);
  }

  async sendAll() {
    if (this.isSending) return;
    this.isSending = true;
    for (let message; (message = this.messages.find((each) => !each.isAccepted)); ) {
      try {
        await this.send(message);
      } catch (error) {
        this.drop((each) => each === message);
        this.onRefusal(textIn(message.parts), error.message);
      }
    }
    this.isSending = false;
  }

  async send(message) {
    const { agent, parts, id } = message;
    if (!message.session) {
      const made = await persistently(() => post(urlOf(agent, "sessions")));
      for (const each of this.messages) if (each.agent === agent) each.session ??= made.id;
      this.onSession(agent, made.id);
      this.set(this.messages);
    }
    const url = urlOf(agent, "sessions", message.session, "messages");
    await persistently(() => post(url, { newMessage: { parts } }, { "Idempotency-Key": id }));
    message.isAccepted = true;
    this.set(this.messages);
  }
}
