/** The newest message stays in view. Once the reader has scrolled up, a button leads back to it. */
import { $, backToTyping, setText } from "./dom.js";

const scroller = $("#scroller");
const button = $("#latest");
let isPinned = true;
let isChanging = false;
let lastTop = 0;

export function toLatest() {
  setPinned(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function setPinned(pinned) {
  isPinned = button.hidden = pinned;
  if (pinned) setNews(false);
}

function setNews(hasNews) {
  button.classList.toggle("primary", hasNews);
  setText(button, hasNews ? "New messages" : "Jump to the latest");
}

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function setUpScrolling() {
  button.onclick = () => {
    toLatest();
    backToTyping();
  };
  // Changes to the page move the scroll position too, and are not the reader's doing.
  scroller.onscroll = () => {
    if (distanceToEnd() < 8) setPinned(true);
    else if (scroller.scrollTop < lastTop && !isChanging) setPinned(false);
    lastTop = scroller.scrollTop;
  };
  // What a reader has unfolded must not slide away.
  scroller.addEventListener("click", (event) => {
    if (!event.target.closest("summary")) return;
    isPinned = false;
    requestAnimationFrame(() => setPinned(distanceToEnd() < 8));
  });
  new MutationObserver((changes) => {
    const isNew = (node) => node.matches?.(".said, .card, .note, .error");
    if (!isPinned && changes.some(({ addedNodes }) => [...addedNodes].some(isNew))) setNews(true);
    if (isChanging) return;
    isChanging = true;
    requestAnimationFrame(() => {
      isChanging = false;
      if (isPinned) toLatest();
    });
  }).observe(scroller, { childList: true, subtree: true });
  const sizes = new ResizeObserver(() => isPinned && toLatest());
  for (const node of [scroller, ...scroller.children]) sizes.observe(node);
}
