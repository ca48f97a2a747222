/** Buttons for the messages that an agent offers: its phrases, or the choices of its question. */
import { $, backToTyping, el } from "./dom.js";

const SLOT = /\{\w+\}/;
let send;

export function setUpButtons(onSend) {
  send = onSend;
}

export function showButtons(within, messages) {
  const texts = Array.isArray(messages) ? messages.map(String) : [];
  within.replaceChildren(...texts.map((text) => el("button", { type: "button", onclick: () => use(text) }, text)));
}

/** A phrase with a slot goes to the message box, with the slot selected. */
function use(text) {
  const slot = SLOT.exec(text);
  if (slot) {
    const box = $("#composer textarea");
    box.value = text;
    box.focus();
    box.setSelectionRange(slot.index, slot.index + slot[0].length);
  } else {
    send([{ text }]);
    backToTyping();
  }
}
