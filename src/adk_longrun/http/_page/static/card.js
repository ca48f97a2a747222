import { connection, post, Refusal } from "./api.js";
import { el, redraw, setText } from "./dom.js";
import { download } from "./files.js";
import { site } from "./site.js";
import { asText, duration, inBrief, inWords, isEnded, isObject, isTimer, momentOf, outcomeOf, plural, sideOf, subjectOf, timeOf, titleOf } from "./words.js";

const SHOWN_FINDINGS = 3;

/** By the second click of a double click, another card's button may be under the pointer. */
export const oneClick = (action) => (event) => event.detail > 1 || action();

export const choiceButton = (choice, action) => el("button", { className: sideOf(choice), onclick: oneClick(action) }, sideOf(choice) ? inWords(choice) : choice);

/** A job's card. `url` is the job's route; an operator's card has no `fileUrl`, and more buttons. */
export class Card {
  constructor(url, { fileUrl, onChange, onRetry }) {
    Object.assign(this, { url, fileUrl, onChange, onRetry });
    const parts = (this.parts = {
      name: el("strong"),
      args: el("span", { className: "args dim clipped" }),
      badge: el("span", { className: "badge" }),
      cancel: el("button", { className: "quiet", onclick: oneClick(() => this.act("cancel", {}, onChange)) }, "Cancel"),
      retry: el("button", { onclick: oneClick(() => this.act("retry", {}, onRetry)) }, "Retry"),
      bar: el("progress", { max: 100 }),
      times: el("span", { className: "times dim", ariaLive: "off" }),
      message: el("p", { className: "message" }),
      question: el("div", { className: "choices" }),
      findings: el("div", { className: "findings" }),
      files: el("div", { className: "choices" }),
      log: el("pre", { tabIndex: 0 }),
      refusal: el("p", { className: "error", role: "alert" }),
    });
    this.logBox = el("details", {}, el("summary", {}, "Log"), parts.log);
    this.logBox.ontoggle = () => (parts.log.scrollTop = parts.log.scrollHeight);
    this.node = el(
      "article",
      { className: "card" },
      el("div", { className: "row" }, el("div", { className: "title" }, parts.name, parts.args), parts.badge, parts.cancel, parts.retry),
      el("div", { className: "status" }, parts.bar, parts.message, parts.times),
      ...[parts.question, parts.findings, parts.files, this.logBox, parts.refusal],
    );
  }

  /** A job that wakes is queued for a moment, which is not worth a flicker. */
  show(job) {
    clearTimeout(this.delay);
    if (job.state === "queued" && ["running", "parked"].includes(this.job?.state)) this.delay = setTimeout(() => this.draw(job), 700);
    else this.draw(job);
  }

  draw(job) {
    const { name, args, badge, cancel, retry, bar, times, message, refusal } = this.parts;
    if (stageOf(job) !== stageOf(this.job)) {
      this.actedAt = null;
      setText(refusal, "");
    }
    Object.assign(this, { job, shownAt: performance.now() });
    const isOthers = job.state === "pending" && job.operator_only && !site.is_operator;
    const { label, tone } = isOthers ? { label: "Waiting for staff", tone: "parked" } : outcomeOf(job);
    this.node.dataset.tone = tone;
    setText(name, titleOf(job) + (job.retry_of ? ", tried again" : ""));
    const isInQuestion = job.state === "pending" && String(job.message).includes(subjectOf(job));
    setText(args, (args.title = isInQuestion ? "" : subjectOf(job)));
    setText(badge, (badge.title = label));
    this.node.ariaLabel = bar.ariaLabel = `${titleOf(job)} ${subjectOf(job)}`.slice(0, 100);
    cancel.hidden = isEnded(job);
    retry.hidden = !(this.onRetry && job.can_retry);
    setText(message, asText(messageOf(job, label) ?? ""));
    if (isEnded(job) && times.nextSibling !== badge) badge.before(times);
    this.showQuestion(job);
    this.showFiles(job);
    this.showLog([job.log ?? []].flat().join("\n"));
    this.tick();
  }

  /** Keeps the clock and the bar going while the job is silent. */
  tick() {
    const { job, parts } = this;
    const secondsSince = (performance.now() - this.shownAt) / 1000;
    const percent = percentOf(job, secondsSince);
    setText(parts.times, timesOf(job, secondsSince));
    parts.bar.hidden = isEnded(job) || job.state === "pending" || !percent;
    parts.bar.value = percent;
  }

  showQuestion(job) {
    const id = job.state === "pending" ? job.question_id : undefined;
    const choices = Array.isArray(job.choices) ? job.choices.map(asText) : null;
    const answer = (value) => this.act("resolve", { answer: value, question_id: id }, this.onChange);
    redraw(this.parts.question, [id, choices], () => {
      if (!id) return [];
      if (job.operator_only && !site.is_operator) return [];
      if (job.operator_only && !this.onRetry) return [el("a", { className: "button", href: `#/jobs/${job.job_id}` }, "An operator answers this, in Jobs")];
      if (choices) return choices.map((choice) => choiceButton(choice, () => answer(choice)));
      const input = el("input", { required: true, ariaLabel: "Your answer", placeholder: "Your answer" });
      const onsubmit = (event) => {
        event.preventDefault();
        answer(input.value);
      };
      return [el("form", { onsubmit }, input, el("button", { className: "primary" }, "Answer"))];
    });
  }

  /** Each finding is its `value`, and the `date` of the update that brought it. */
  showFindings(findings, count = findings.length, shown = SHOWN_FINDINGS) {
    const timer = isTimer(this.job);
    redraw(this.parts.findings, [count, findings.at(-1)?.date], () => {
      if (!findings.length) return [];
      if (timer) return [el("small", {}, `${count > 1 ? `Fired ${count} times · last` : "Fired"}: ${momentOf(findings.at(-1).date ?? new Date())}`)];
      const item = ({ value, date }) => el("li", {}, date && el("time", { title: momentOf(date) }, timeOf(date)), el("span", { title: asText(value) }, inBrief(value)));
      return [el("small", {}, plural(count, "finding")), el("ol", {}, ...findings.slice(-shown).map(item))];
    });
  }

  showFiles(job) {
    const files = this.fileUrl && Array.isArray(job.files) ? job.files.filter(isObject) : [];
    redraw(this.parts.files, files, () => files.map((file) => download(file, this.fileUrl(file))));
  }

  showLog(text) {
    const { log } = this.parts;
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
    const isLive = Boolean(text) && this.job.state === "running" && !matchMedia("(max-width: 720px)").matches;
    if (isLive !== Boolean(this.wasLive) && this.job.state !== "failed") this.logBox.open = this.wasLive = isLive;
    this.logBox.hidden = !text;
    setText(log, text);
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  /** A failure is shown until the job moves on or, if the server was away, until it is back. */
  async act(action, body, then) {
    const { refusal } = this.parts;
    const stage = stageOf(this.job);
    if (this.actedAt === stage) return;
    this.actedAt = stage;
    setText(refusal, "");
    try {
      const job = await post(`${this.url}/${action}`, body);
      then?.(job);
      if (action !== "resolve") this.actedAt = null; // An answered question stays answered.
    } catch (error) {
      this.actedAt = null;
      if (stage === stageOf(this.job)) setText(refusal, error.message);
      if (!(error instanceof Refusal)) connection.addEventListener("back", () => setText(refusal, ""), { once: true });
    }
  }
}

const stageOf = (job) => `${job?.status} ${job?.question_id} ${job?.retried_as}`;

/** What the badge does not say already. */
function messageOf(job, label) {
  if (job.error) return job.error;
  if (isEnded(job)) return job.answer !== undefined && sideOf(job.answer) !== "no" ? `Answered: ${inBrief(job.answer)}` : "";
  return job.next_firing || job.message === `${label}.` ? "" : job.message;
}

/** What the job has reported, or else how much of its usual time has passed. It is 0 if neither is known. */
function percentOf(job, secondsSince) {
  const { progress, elapsed_seconds: elapsed, eta_seconds: eta } = job;
  if (parseFloat(progress)) return parseFloat(progress);
  return eta > secondsSince ? (100 * (elapsed + secondsSince)) / (elapsed + eta) || 0 : 0;
}

function timesOf(job, secondsSince) {
  const { progress, elapsed_seconds: elapsed, eta_seconds: eta } = job;
  if (isEnded(job)) return elapsed >= 0.5 && !isTimer(job) ? duration(elapsed) : "";
  if (job.state === "pending") return "";
  const next = new Date(job.next_firing);
  if (next > 0) return `Next: ${momentOf(next)}` + (next > Date.now() ? ` · in ${duration((next - Date.now()) / 1000)}` : "");
  const left = eta - secondsSince > 0.5 && `about ${duration(eta - secondsSince)} left`;
  return [parseFloat(progress) && progress, left || (elapsed >= 0 && `${duration(elapsed + secondsSince)} so far`)].filter(Boolean).join(" · ");
}
