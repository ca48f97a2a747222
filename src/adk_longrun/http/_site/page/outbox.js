import { persistently, post } from "./api.js";
import { el } from "./dom.js";

/**
 * Messages that the conversation does not show yet. They outlast a reload, and each is sent with an
 * id of its own, so that sending it again does not say it twice.
 */
export class Outbox {
  constructor(url, node, onRefusal) {
    Object.assign(this, { url, node, onRefusal, sending: Promise.resolve() });
    this.messages = new Map();
    for (const message of JSON.parse(sessionStorage.getItem(url) ?? "[]")) this.add(message);
  }

  add({ text, id = crypto.getRandomValues(new BigUint64Array(2)).join("-") }) {
    const bubble = el("div", { className: "bubble user unsent" }, text);
    this.messages.set(id, { id, text, bubble });
    this.node.append(bubble);
    this.save();
    const attempt = () => post(this.url, { text }, { "Idempotency-Key": id });
    this.sending = this.sending
      .then(() => this.messages.has(id) && persistently(attempt))
      .catch((error) => {
        this.remove(id);
        this.onRefusal(text, error.message);
      });
  }

  remove(id) {
    this.messages.get(id)?.bubble.remove();
    if (this.messages.delete(id)) this.save();
  }

  save() {
    const kept = [...this.messages.values()].map(({ id, text }) => ({ id, text }));
    try {
      sessionStorage.setItem(this.url, JSON.stringify(kept));
    } catch {
      // It is too long for the browser's storage, and is sent all the same.
    }
  }
}
