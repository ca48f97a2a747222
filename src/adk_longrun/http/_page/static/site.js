/** Who is signed in, and which agents they can talk to. */
import { get, persistently, post } from "./api.js";
import { $, path, setText } from "./dom.js";
import { inWords } from "./words.js";

$("#sign-in form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await post("sign-in", { token: $("#sign-in input").value });
    location.reload();
  } catch (error) {
    setText($("#sign-in .error"), error.message);
  }
};

$("#signed-out form").onsubmit = (event) => {
  event.preventDefault();
  location.reload(); // The app answers this as it does any visitor who is not signed in.
};

export const site = await persistently(() => get("longrun/site"));

export const nameOfSite = () => (site.is_operator ? "adk-longrun" : inWords(site.agents[0].name));

/** The address of one of an agent's routes. */
export const urlOf = (agent, ...parts) => site.agents.find((each) => each.name === agent)?.url + path(...parts);
