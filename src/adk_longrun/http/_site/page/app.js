import { get, persistently, post } from "./api.js";
import { setUpChat, showChat } from "./chat.js";
import { $, backToTyping, setText } from "./dom.js";
import { setUpJobs, showJobs } from "./jobs.js";
import { refreshSidebar } from "./sidebar.js";

const REFRESH_MS = 3000;

$("#sign-in form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await post("/sign-in", { token: $("#sign-in input").value });
    location.reload();
  } catch (error) {
    setText($("#sign-in .error"), error.message);
  }
};

const agents = await persistently(() => get("/apps"));

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // Someone has typed a bare %.
  }
}

function route() {
  const [, view, ...rest] = location.hash.split("/").map(decoded);
  const onJobs = view === "jobs";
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
  const [count] = await Promise.all([get("/operator/questions").catch(() => null), document.hidden || refreshSidebar()]);
  if (count !== null) {
    Object.assign($("#to-jobs .count"), { hidden: !count, textContent: count, title: "Jobs that need an answer" });
    document.title = count ? `(${count}) adk-longrun` : "adk-longrun";
  }
  refreshIn(REFRESH_MS);
}

function refreshIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(refresh, ms);
}

setUpChat(agents, { onChange: () => refreshIn(200) });
setUpJobs(agents);
addEventListener("hashchange", route);
route();
addEventListener("visibilitychange", refresh);
refresh();
backToTyping();
