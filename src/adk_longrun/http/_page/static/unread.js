/** Which conversations have news that the user has not seen, and telling them of it. */
import { $, path } from "./dom.js";
import { site } from "./site.js";
import { remember, remembered } from "./storage.js";
import { inWords } from "./words.js";

// What was said before this browser's first visit does not count as unread.
if (remembered("first visit") === null) remember("first visit", site.now);

const keyOf = (agent, session) => path(agent, session);
const readTimes = () => remembered("read") ?? {};

export function markRead(agent, session, at) {
  const isInView = !document.hidden && !$("#chat").hidden;
  const times = readTimes();
  if (isInView && at > (times[keyOf(agent, session)] ?? 0)) remember("read", { ...times, [keyOf(agent, session)]: at });
}

export function forgetRead(agent, session) {
  const times = readTimes();
  delete times[keyOf(agent, session)];
  remember("read", times);
}

/** Gives each conversation an `isUnread`. */
export function withUnread(conversations) {
  const times = readTimes();
  const firstVisit = remembered("first visit");
  return conversations.map((each) => ({ ...each, isUnread: each.news_at > (times[keyOf(each.agent, each.id)] ?? firstVisit) }));
}

export function setUpNotifications() {
  const show = () => ($("#notify").hidden = !isSecureContext || window.Notification?.permission !== "default");
  $("#notify").onclick = () => Notification.requestPermission().then(show);
  show();
}

let before = null;

/** Tells of what has become unread, or has begun to need an answer, since the last call. */
export function notify(conversations, isInView) {
  const known = before;
  before = new Map(conversations.map((each) => [keyOf(each.agent, each.id), each]));
  if (!known || window.Notification?.permission !== "granted") return;
  for (const [key, each] of before) {
    const hasNews = each.isUnread && each.news_at !== known.get(key)?.news_at;
    const asks = each.needs_answer && !known.get(key)?.needs_answer && !isInView(each);
    if (!hasNews && !asks) continue;
    try {
      // With one tag for a conversation, several tabs show one notification.
      const shown = new Notification(each.title || inWords(each.agent), { body: hasNews ? each.news : "Needs an answer", tag: location.pathname + key });
      shown.onclick = () => {
        location.hash = path("chat", each.agent, each.id);
        window.focus();
        shown.close();
      };
    } catch {
      // A phone's browser allows them only from a service worker.
    }
  }
}
