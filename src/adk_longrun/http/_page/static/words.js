/** How the page words names, states, values and times. */

export const STATES = {
  queued: "Queued",
  running: "Running",
  parked: "Waiting",
  pending: "Needs an answer",
  orphaned: "Stuck",
  done: "Done",
  failed: "Failed",
  cancelled: "Cancelled",
};
const YES = /^(yes|y|ok|true|approved?|allow(ed)?|accept(ed)?|confirm(ed)?)$/i;
const NO = /^(no|n|false|deny|denied|reject(ed)?|declined?|refused?)$/i;
const DAY_MS = 86_400_000;

export const isEnded = (job) => ["done", "failed", "cancelled"].includes(job.state);
export const isTimer = (job) => job.name === "set_timer";
export const isObject = (value) => value?.constructor === Object;
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** "export_data" and "exportData" become "Export data". */
export function inWords(name) {
  const words = name.replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (letter) => ` ${letter.toLowerCase()}`).replaceAll("_", " ").trim();
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export const titleOf = (job) => (isTimer(job) ? "Timer" : inWords(job.name.replace(/^start_(?=.)/, "")));

/** Any JSON on one line. Text speaks for itself, and other values follow their names. */
export function inBrief(value) {
  if (Array.isArray(value)) return value.map(inBrief).join(", ");
  if (!isObject(value)) return String(value);
  const given = Object.entries(value).filter(([, each]) => each !== null && each !== "");
  return given.map(([name, each]) => (typeof each === "string" ? each : `${name.replaceAll("_", " ")}: ${inBrief(each)}`)).join(" · ");
}

/** An argument whose name begins with _ is the job's own business. */
export function subjectOf(job) {
  const args = Object.entries(job.args ?? {}).filter(([name]) => (isTimer(job) ? name === "note" : !name.startsWith("_")));
  return inBrief(Object.fromEntries(args));
}

/** "yes", "no", or "" for an answer that is neither. */
export const sideOf = (answer) => (YES.test(inBrief(answer)) ? "yes" : NO.test(inBrief(answer)) ? "no" : "");

/** A badge's text and colour. A person's task shows its answer, and so does a job that was told no. */
export function outcomeOf(job) {
  const asked = job.result?.answered_by ? job.result : sideOf(job.answer) === "no" && job;
  if (job.state !== "done" || !asked) return { label: STATES[job.state], tone: job.state };
  const label = `${asked.answered_by === "default" ? "Timed out" : "Answered"}: ${inBrief(asked.answer)}`;
  return { label, tone: sideOf(asked.answer) === "yes" ? "done" : "answered" };
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86_400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${plural(Math.floor(whole / 86_400), "day")} ${Math.floor((whole % 86_400) / 3600)} h`;
}

export const timeOf = (date) => date.toLocaleTimeString([], { timeStyle: "short" });

export function dayOf(date) {
  const days = Math.round((new Date(date).setHours(0, 0, 0, 0) - new Date().setHours(0, 0, 0, 0)) / DAY_MS);
  return ["Yesterday", "Today", "Tomorrow"][days + 1] ?? date.toLocaleDateString([], { dateStyle: "medium" });
}

export const momentOf = (date) => `${dayOf(date)}, ${timeOf(date)}`;

/** The server gives times in seconds. */
export const dateOf = (seconds) => new Date(seconds * 1000);
