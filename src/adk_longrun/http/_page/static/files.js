/** Files on their way to the agent, and files that it has made. */
import { el } from "./dom.js";

// In base64 this much fits into a message, which may be 10 MiB.
const MAX_MIB = 7;
const PICTURES = ["image/png", "image/jpeg", "image/webp"];
const PICTURE_NAME = /\.(png|jpe?g|webp|gif)$/i;

/**
 * A file as a message's part. A model refuses a kind that it cannot read, and then every later
 * message of that conversation too, so other kinds are refused here.
 */
export async function asPart(file, bytesSoFar) {
  if (bytesSoFar + file.size > MAX_MIB << 20) throw new Error(`${file.name} is too large. A message can have ${MAX_MIB} MiB of files.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const mimeType = [...PICTURES, "application/pdf"].includes(file.type) ? file.type : "text/plain";
  if (mimeType === "text/plain" && !isText(await file.arrayBuffer())) {
    throw new Error(`${file.name} is not a PNG, JPEG, WebP, PDF or UTF-8 text file.`);
  }
  const url = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
  return { inlineData: { mimeType, displayName: file.name.toWellFormed(), data: url.slice(url.lastIndexOf(",") + 1) } };
}

function isText(bytes) {
  try {
    return !new TextDecoder("utf-8", { fatal: true }).decode(bytes).includes("\0");
  } catch {
    return false;
  }
}

export const chip = (name) => el("span", { className: "chip", icon: "file" }, el("span", { className: "clipped" }, name));

/** The files among a message's parts. ADK sends bytes in base64's URL alphabet, which a data URL does not take. */
export function filesIn(parts) {
  return parts.flatMap((part) => part.inlineData ?? part.fileData ?? []).map(({ mimeType, data, displayName }) => {
    if (!data || ![...PICTURES, "image/gif"].includes(mimeType)) return chip(displayName ?? "A file");
    const src = `data:${mimeType};base64,${data.replaceAll("-", "+").replaceAll("_", "/")}`;
    return el("img", { className: "picture", src, alt: displayName ?? "A picture" });
  });
}

export const isPicture = (name) => PICTURE_NAME.test(name ?? "");

/** An entry of a payload's `files`. It is at `href`, unless it could not be stored. */
export function download(file, href) {
  const name = String(file.artifact ?? file.name ?? file.path ?? "");
  const note = !file.download && file.note && el("small", {}, String(file.note));
  if (!file.artifact && !file.download) return el("div", { className: "file" }, name && chip(name), note);
  const picture = isPicture(file.artifact) && el("img", { className: "picture", src: href, alt: name, onerror: () => picture.remove() });
  const link = el("a", { className: "button", icon: "download", href, download: "", ariaLabel: `Download ${name}` }, name);
  return el("div", { className: "file" }, picture, link, note);
}
