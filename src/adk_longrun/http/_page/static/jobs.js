/** The operator's view of every job in the store. */
import { get, Refusal } from "./api.js";
import { Card } from "./card.js";
import { $, el, path, redraw, setText, syncList } from "./dom.js";
import { asText, dateOf, duration, inWords, isEnded, momentOf, outcomeOf, STATES, subjectOf, titleOf } from "./words.js";

const filters = $("#filters");
const detail = $("#detail");
// These are on the card, or are meant for the model.
const NOT_LISTED = ["status", "state", "progress", "message", "error", "elapsed_seconds", "eta_seconds", "log", "choices", "can_retry", "note", "findings", "emitted", "emitted_count"];
let chosen = null;
let page = 0;
let timer = null;
let round = 0;

export function setUpJobs(agents) {
  filters.elements.state.append(...Object.entries(STATES).map(([value, label]) => el("option", { value }, label)));
  filters.elements.app.append(...agents.map(({ name }) => el("option", { value: name }, inWords(name))));
  filters.oninput = () => turnTo(0);
  filters.onsubmit = (event) => event.preventDefault();
  $("#previous").onclick = () => turnTo(Math.max(0, page - 1));
  $("#next").onclick = () => $("#next").ariaDisabled === "true" || turnTo(page + 1);
}

function turnTo(number) {
  page = number;
  refresh();
}

export function showJobs(id) {
  const closed = chosen?.id;
  detail.hidden = !id;
  chosen = null;
  if (id) {
    const url = "operator" + path("jobs", id);
    const onRetry = (job) => (location.hash = path("jobs", job.job_id));
    chosen = { id, url, card: new Card(url, { onChange: refresh, onRetry }), links: el("p", { className: "choices" }), facts: el("dl") };
    detail.replaceChildren();
    detail.focus();
  } else {
    [...$("#jobs tbody").children].find((row) => row.key === closed)?.querySelector("a").focus();
  }
  refresh();
}

/** Asks again each second, for as long as the view is on the screen. */
async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  if ($("#jobs").hidden) return;
  try {
    const found = await get(`operator/jobs?${new URLSearchParams([...new FormData(filters), ["page", page]])}`);
    if (mine === round) showRows(found);
    const job = chosen && (await get(chosen.url));
    if (mine === round && job) showDetail(job);
  } catch (error) {
    if (mine === round && error instanceof Refusal) {
      chosen = null;
      detail.replaceChildren(el("p", { className: "choices" }, link("Close", "jobs")), el("p", { className: "error" }, error.message));
    }
  }
  if (mine === round) timer = setTimeout(refresh, 1000);
}

function showRows({ jobs, more }) {
  syncList($("#jobs tbody"), jobs, (job) => job.job_id, newRow, (row, job) => {
    const { label, tone } = outcomeOf(job);
    row.dataset.tone = tone;
    row.classList.toggle("chosen", job.job_id === chosen?.id);
    setText(row.querySelector(".badge"), label);
    const news = isEnded(job) ? [job.error] : [parseFloat(job.progress) && job.progress, job.message !== `${label}.` && job.message];
    const texts = [inWords(job.app), momentOf(dateOf(job.created_at)), duration(job.elapsed_seconds), news.filter(Boolean).join(" · ")];
    texts.forEach((text, n) => setText(row.cells[n + 2], text));
  });
  $("#no-jobs").hidden = jobs.length > 0;
  $("#pages").hidden = !page && !more;
  $("#previous").ariaDisabled = String(!page);
  $("#next").ariaDisabled = String(!more);
  setText($("#pages span"), `Page ${page + 1}`);
}

function newRow(job) {
  const subject = el("small", { className: "dim clipped" }, subjectOf(job) || job.job_id);
  const name = el("a", { href: "#" + path("jobs", job.job_id) }, el("strong", { className: "clipped" }, titleOf(job)), " ", subject);
  const wide = [1, 2, 3, 4].map(() => el("td", { className: "wide" }));
  return el("tr", {}, el("td", {}, name), el("td", {}, el("span", { className: "badge" })), ...wide);
}

const link = (text, ...to) => el("a", { className: "button", href: "#" + path(...to) }, text);

function showDetail(job) {
  const { card, links, facts } = chosen;
  const hadFocus = card.node.contains(document.activeElement);
  card.show({ ...job, answer: job.steps?.findLast((step) => "answer" in step)?.answer });
  if (hadFocus && !(card.node.contains(document.activeElement) && document.activeElement.checkVisibility())) detail.focus();
  if (!card.node.isConnected) detail.append(links, card.node, facts);
  const isServed = job.user === "user" && [...filters.elements.app.options].some((option) => option.value === job.app);
  redraw(links, [job.retried_as], () =>
    [link("Close", "jobs"), job.retried_as && link("See the new try", "jobs", job.retried_as), isServed && link("Open its conversation", "chat", job.app, job.session)].filter(Boolean),
  );
  const findings = job.findings.map(({ value, at }) => ({ value, date: at && dateOf(at) }));
  card.showFindings(findings, job.emitted_count, findings.length);
  const history = job.history.map(({ at, event }) => `${localTime(at)}  ${STATES[event] ?? inWords(event)}`).join("\n");
  const steps = job.steps?.map((step) => listed(step).join(" · ")).join("\n");
  const shown = Object.entries({ ...job, history, steps }).filter(([key, value]) => !NOT_LISTED.includes(key) && !isBlank(value));
  redraw(facts, shown, () => shown.flatMap(([key, value]) => [el("dt", {}, labelOf(key)), el("dd", {}, factOf(key, value))]));
}

const localTime = (seconds) => dateOf(seconds).toLocaleString();
const isBlank = (value) => [undefined, "null", "[]", "{}", '""'].includes(JSON.stringify(value));
const labelOf = (key) => inWords(key.replace(/_seconds$/, " for"));
const listed = (step) => Object.entries(step).flatMap(([key, value]) => (isBlank(value) ? [] : key === "name" ? value : `${labelOf(key).toLowerCase()}: ${factOf(key, value)}`));

/** A fact's name tells whether its number is a time or a duration. */
function factOf(key, value) {
  if (typeof value === "boolean" && key !== "result") return value ? "Yes" : "No";
  if (key === "next_firing") return new Date(value).toLocaleString();
  if (typeof value === "number" && /(_at|until)$/.test(key)) return localTime(value);
  if (typeof value === "number" && key.endsWith("_seconds")) return duration(value);
  return asText(value);
}
