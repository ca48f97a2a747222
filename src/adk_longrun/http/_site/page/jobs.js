import { get, Refusal } from "./api.js";
import { Card } from "./card.js";
import { $, asText, duration, el, path, setText, setWrapping } from "./dom.js";

const filters = $("#filters");
const detail = $("#detail");
const ON_THE_CARD = ["name", "status", "progress", "message", "elapsed_seconds", "eta_seconds", "log", "choices"];
const rows = new Map();
let chosen = null;
let timer = null;
let round = 0;

export function setUpJobs(agents) {
  filters.elements.app.append(...agents.map(({ name }) => el("option", { value: name }, name)));
  filters.oninput = refresh;
  filters.onsubmit = (event) => event.preventDefault();
}

export function showJobs(id) {
  detail.hidden = !id;
  chosen = null;
  if (id) {
    const url = path("operator", "jobs", id);
    const onRetry = (job) => (location.hash = path("jobs", job.job_id));
    chosen = { id, url, card: new Card(url, { onChange: refresh, onRetry }), facts: el("dl") };
    detail.replaceChildren();
    detail.focus();
  }
  refresh();
}

/** Asks again each second, for as long as the view is on the screen. */
async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  if ($("#jobs").hidden) return;
  const { words, ...query } = Object.fromEntries(new FormData(filters));
  try {
    const jobs = await get(`/operator/jobs?${new URLSearchParams(query)}`);
    const job = chosen && (await get(chosen.url));
    if (mine !== round) return;
    const matches = (each) => [each.job_id, each.name, each.user].join(" ").toLowerCase();
    showRows(jobs.filter((each) => matches(each).includes(words.trim().toLowerCase())));
    if (job) showDetail(job);
  } catch (error) {
    if (mine === round && error instanceof Refusal) {
      chosen = null;
      detail.replaceChildren(el("p", { className: "error" }, error.message));
    }
  }
  if (mine === round) timer = setTimeout(refresh, 1000);
}

/** Rows are changed in place, so that the keyboard's focus stays where it is. */
function showRows(jobs) {
  const body = $("#jobs tbody");
  const listed = new Set(jobs.map((job) => job.job_id));
  for (const [id, row] of rows) if (!listed.has(id) && rows.delete(id)) row.remove();
  jobs.forEach((job, index) => {
    if (!rows.has(job.job_id)) rows.set(job.job_id, newRow(job));
    const row = rows.get(job.job_id);
    if (body.children[index] !== row) body.insertBefore(row, body.children[index] ?? null);
    row.dataset.status = job.state;
    row.classList.toggle("chosen", job.job_id === chosen?.id);
    setText(row.querySelector(".badge"), job.state);
    const texts = [job.progress, job.app, duration(job.elapsed_seconds), job.error ?? job.message];
    texts.forEach((text, n) => setText(row.cells[n + 2], text));
  });
  $("#no-jobs").hidden = jobs.length > 0;
}

function newRow({ job_id: id, name }) {
  const link = el("a", { href: "#" + path("jobs", id), ariaLabel: `${name} ${id}` }, setWrapping(el("span"), name), " ", el("small", { className: "dim" }, id));
  const wide = [1, 2, 3].map(() => el("td", { className: "wide" }));
  return el("tr", {}, el("td", {}, link), el("td", {}, el("span", { className: "badge" })), el("td"), ...wide);
}

function showDetail(job) {
  const { card, facts } = chosen;
  card.show(job);
  if (!card.node.isConnected) {
    const served = [...filters.elements.app.options].some((option) => option.value === job.app);
    const chat = served && job.user === "user" && "#" + path("chat", job.app, job.session);
    const links = el("p", { className: "choices" }, el("a", { href: "#/jobs" }, "Close"), chat && el("a", { href: chat }, "Open its conversation"));
    detail.append(links, card.node, facts);
  }
  const time = (at) => new Date(at * 1000).toLocaleString();
  const history = job.history.map(({ at, event }) => `${time(at)}  ${event}`).join("\n");
  const shown = Object.entries({ ...job, created_at: time(job.created_at), history }).filter(
    ([key, value]) => !ON_THE_CARD.includes(key) && !["null", "[]", "{}"].includes(JSON.stringify(value)),
  );
  if (JSON.stringify(shown) === chosen.drawn) return;
  chosen.drawn = JSON.stringify(shown);
  facts.replaceChildren(...shown.flatMap(([key, value]) => [el("dt", {}, key), el("dd", {}, asText(value))]));
}
