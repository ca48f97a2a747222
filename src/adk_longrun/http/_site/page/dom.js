export const $ = (selector) => document.querySelector(selector);

/** An element. Strings among its children become text, never markup. */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Leaves unchanged text alone, so that a selection in it survives. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export const path = (...parts) => "/" + parts.map(encodeURIComponent).join("/");

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

/** As `setText`, but a line may also break after the _ or / in a name or a path, which CSS cannot ask for. */
export function setWrapping(node, text) {
  if (node.textContent === text) return node;
  node.replaceChildren(...text.split(/(?<=\w[_/])(?=\w)/).flatMap((piece, n) => (n ? [el("wbr"), piece] : piece)));
  return node;
}
