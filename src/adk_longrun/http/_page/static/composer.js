/** The message box: its draft, its files, and sending. */
import { $, el, iconButton, setText } from "./dom.js";
import { asPart, chip } from "./files.js";
import { keep, kept } from "./storage.js";

const box = $("#composer textarea");
const picker = $("#composer input");
let draftKey;
let files = [];
let reading = Promise.resolve();

const filesKey = () => `files of ${draftKey}`;

export const complain = (text) => setText($("#composer .error"), text);

/** Each conversation has a draft of its own. */
export function showDraft(key) {
  draftKey = `draft ${key}`;
  box.value = kept(draftKey) ?? "";
  complain("");
  showFiles(kept(filesKey()) ?? []);
}

/** Takes what is in the box along to a chat that has just got its session. */
export function moveDraft(key) {
  keep(draftKey, "");
  keep(filesKey(), []);
  draftKey = `draft ${key}`;
  keep(draftKey, box.value);
  keep(filesKey(), files);
}

export function giveBack(text, cause) {
  complain(`Not sent. ${cause}`);
  keep(draftKey, (box.value ||= text));
}

export function setUpComposer(onSend) {
  $("#composer").onsubmit = async (event) => {
    event.preventDefault();
    const text = box.value.trim().toWellFormed();
    keep(draftKey, (box.value = ""));
    complain("");
    await reading;
    const parts = [...files.map(({ part }) => part), ...(text ? [{ text }] : [])];
    setFiles([]);
    if (parts.length) onSend(parts);
  };
  box.oninput = () => keep(draftKey, box.value);
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  };
  $("#attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach([...picker.files]);
    picker.value = "";
  };
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  };
  // What is copied from a document comes as text and as a picture of it.
  box.onpaste = (event) => event.clipboardData.types.includes("text/plain") || take(event, event.clipboardData);
  $("#chat").ondrop = (event) => take(event, event.dataTransfer);
  $("#chat").ondragover = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
}

function attach(chosen) {
  complain("");
  box.focus();
  for (const file of chosen) {
    reading = reading
      .then(() => asPart(file, files.reduce((sum, { size }) => sum + size, 0)))
      .then((part) => setFiles([...files, { part, name: file.name, size: file.size }]))
      .catch((error) => complain(error.message));
  }
}

function setFiles(attached) {
  keep(filesKey(), attached);
  showFiles(attached);
}

function showFiles(attached) {
  files = attached;
  const remove = (file) => {
    setFiles(files.filter((each) => each !== file));
    complain("");
    box.focus();
  };
  const item = (file) => el("span", { className: "chip" }, chip(file.name), iconButton("cross", `Remove ${file.name}`, () => remove(file)));
  $("#attachments").replaceChildren(...files.map(item));
}
