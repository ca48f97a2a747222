export const $ = (selector) => document.querySelector(selector);

/** An element. Strings among its children become text, never markup. */
export function el(tag, { icon, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  if (icon) node.dataset.icon = icon;
  node.append(...children.filter(Boolean));
  return node;
}

export const iconButton = (icon, label, onclick) => el("button", { type: "button", className: "icon", icon, ariaLabel: label, title: label, onclick });

/** Leaves unchanged text alone, so that a selection in it survives. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Fills `node` with what `draw` gives, unless it already shows this `value`. */
export function redraw(node, value, draw) {
  const key = JSON.stringify(value);
  if (node.drawn !== key) node.replaceChildren(...draw());
  node.drawn = key;
}

/** Gives `list` one child for each item. A child is kept, so that the focus stays where it is. */
export function syncList(list, items, keyOf, make, update) {
  const keys = new Set(items.map(keyOf));
  for (const child of [...list.children]) if (!keys.has(child.key)) child.remove();
  const children = new Map([...list.children].map((child) => [child.key, child]));
  const focused = list.contains(document.activeElement) && document.activeElement;
  items.forEach((item, index) => {
    const child = children.get(keyOf(item)) ?? Object.assign(make(item), { key: keyOf(item) });
    if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
    update(child, item);
  });
  if (focused) focused.focus({ preventScroll: true });
}

export const path = (...parts) => "/" + parts.map(encodeURIComponent).join("/");

/** On a touch screen this does nothing, since the keyboard would spring up. */
export function backToTyping() {
  if (!matchMedia("(pointer: coarse)").matches) $("#composer textarea").focus();
}
