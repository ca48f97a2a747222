import { get, persistently, post } from "./api.js";
import { setUpChat, showChat } from "./chat.js";
import { $, setText } from "./dom.js";
import { setUpJobs, showJobs } from "./jobs.js";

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

setUpChat(agents);
setUpJobs(agents);
addEventListener("hashchange", route);
route();
$("#composer textarea").focus();
