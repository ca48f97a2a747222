import { get } from "./api.js";
import { setUpChat, showChat } from "./chat.js";
import { $, backToTyping, setText } from "./dom.js";
import { setUpJobs, showJobs } from "./jobs.js";
import { refreshSidebar } from "./sidebar.js";
import { nameOfSite, site } from "./site.js";

const REFRESH_MS = 3000;
const { agents } = site;

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // Someone has typed a bare %.
  }
}

function route() {
  const [, view, ...rest] = location.hash.split("/").map(decoded);
  const onJobs = view === "jobs" && site.is_operator;
  $("#jobs").hidden = !onJobs;
  $("#chat").hidden = onJobs;
  $("#to-jobs").ariaCurrent = onJobs ? "page" : null;
  $("#to-chat").ariaCurrent = onJobs ? null : "page";
  if (onJobs) showJobs(rest[0]);
  else showChat(agents, rest[0], rest[1]);
}

let timer = null;

/** Other tabs and other processes change what is listed, and what needs an answer. */
async function refresh() {
  await Promise.all([refreshSidebar(), site.is_operator && countQuestions()]);
  refreshIn(REFRESH_MS);
}

async function countQuestions() {
  const count = await get("operator/questions").catch(() => null);
  if (count !== null) Object.assign($("#to-jobs .count"), { hidden: !count, textContent: count, title: "Jobs that need an answer" });
}

function refreshIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(refresh, ms);
}

setText($("header h1 span"), nameOfSite());
document.body.classList.toggle("one-agent", !site.is_operator);
$("header nav").hidden = !site.is_operator;
setUpChat(agents, { onChange: () => refreshIn(200) });
setUpJobs(agents);
addEventListener("hashchange", route);
route();
addEventListener("visibilitychange", refresh);
refresh();
backToTyping();
