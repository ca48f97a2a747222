import { Card } from "./card.js";
import { $, backToTyping, el, path, setText } from "./dom.js";
import { dateOf, isEnded, plural, titleOf } from "./words.js";

/**
 * One conversation's cards, and where each belongs. A job under way stays in view above the message
 * box, a question stays at the end of the conversation, and a job that has ended joins the log.
 */
export class Cards {
  constructor(url, log) {
    Object.assign(this, { url, log });
    this.cards = new Map();
    this.places = new Map(); // For each job or call, where its newest response is in the log.
    this.findings = new Map();
    this.updates = new Set();
    this.retries = new Set();
    this.delivered = new Set(); // The jobs whose last update is in the log.
    this.clock = setInterval(() => $("#offline").hidden && this.cards.forEach((card) => card.tick()), 1000);
  }

  close() {
    clearInterval(this.clock);
    for (const id of ["#open-jobs", "#questions"]) $(id).replaceChildren();
    $("#dock").hidden = true;
  }

  fileUrl({ artifact, version, download }, jobId) {
    const route = download ? path("jobs", jobId, "files", download) : path("files", artifact);
    return this.url + route + (version === undefined ? "" : `?version=${encodeURIComponent(version)}`);
  }

  /** Findings come only from stored responses, which the app's callbacks have screened. */
  noteResponse({ id, name, response }, event) {
    const mark = event.customMetadata?.longrun;
    const jobId = mark?.job ?? response?.job_id;
    // Each of the calls that share a job gets its last update.
    const update = `${jobId} ${mark?.at ?? event.id}`;
    if (jobId && Array.isArray(response?.emitted) && !this.updates.has(update)) {
      this.updates.add(update);
      if (!this.findings.has(jobId)) this.findings.set(jobId, []);
      for (const value of response.emitted) this.findings.get(jobId).push({ value, date: dateOf(event.timestamp) });
      this.cards.get(jobId)?.showFindings(this.findings.get(jobId));
    }
    if (mark?.job && response?.retry_of) this.noteRetry({ job_id: jobId, name });
    if (mark?.final) this.delivered.add(jobId);
    // Another tool's response may name a job too, so a first response is known by its call.
    this.markPlace(mark?.job ?? id);
  }

  noteRetry(job) {
    if (!this.retries.has(job.job_id)) this.log.note(`Trying again: ${titleOf(job)}`);
    this.retries.add(job.job_id);
  }

  markPlace(id) {
    const old = this.places.get(id);
    this.places.set(id, this.log.add(el("div", { className: "place" })));
    for (const card of this.cards.values()) if ([card.job.call_id, card.job.job_id].includes(id)) this.place(card);
    if (!old?.firstChild) old?.remove();
  }

  show(job) {
    const id = job.job_id;
    const before = this.cards.get(id)?.job;
    if (!before) this.cards.set(id, new Card(this.url + path("jobs", id), { fileUrl: (file) => this.fileUrl(file, id) }));
    const card = this.cards.get(id);
    const hadFocus = card.node.contains(document.activeElement);
    card.show(job);
    card.showFindings(this.findings.get(id) ?? []);
    if (job.retry_of && !this.places.has(id)) this.noteRetry(job);
    if (isEnded(job) && before && !isEnded(before) && !this.delivered.has(id)) this.markPlace(id);
    this.place(card);
    if (hadFocus && !(card.node.contains(document.activeElement) && document.activeElement.checkVisibility())) backToTyping();
  }

  place({ job, node }) {
    const inLog = isEnded(job) && (this.places.get(job.job_id) ?? (!job.retry_of && this.places.get(job.call_id)));
    if (isEnded(job) && !inLog) return this.markPlace(job.job_id);
    const home = inLog || $(job.state === "pending" ? "#questions" : "#open-jobs");
    if (node.parentNode === home) return;
    const hadFocus = node.contains(document.activeElement);
    home.append(node);
    if (hadFocus) backToTyping();
    const count = $("#open-jobs").children.length;
    $("#dock").hidden = !count;
    setText($("#dock summary"), `${plural(count, "job")} under way`);
  }
}
