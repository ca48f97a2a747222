import { persistently, post } from "./api.js";

const waiting = new Map();
let busy = false;

/** Shows `text` as it is, and then as the HTML that the server makes of it. */
export function showMarkdown(node, text) {
  if (!node.classList.contains("rendered")) node.textContent = text;
  waiting.set(node, text);
  if (!busy) render();
}

async function render() {
  busy = true;
  while (waiting.size) {
    const batch = [...waiting].slice(0, 100);
    for (const [node] of batch) waiting.delete(node);
    const texts = batch.map(([, text]) => text.toWellFormed());
    const pages = await persistently(() => post("longrun/markdown", { texts })).catch(() => []);
    pages.forEach((html, index) => {
      const [node] = batch[index];
      // The page's only use of innerHTML. The server escapes all HTML in the text.
      node.innerHTML = html;
      node.classList.add("rendered");
      for (const link of node.querySelectorAll("a")) {
        Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
      }
    });
  }
  busy = false;
}
