// The messages of the open conversation. The view follows a reply's end until the reader scrolls up or selects text.

import { $, focusComposer, setChildren } from "./dom.js";
import { MessageView } from "./message.js";
import { events } from "./store.js";

const scroller = $("#scroller"), log = $("#log");
let shown = null, views = new Map(), following = true, lastTop = 0;

export function showTranscript(conversation) {
  if (conversation !== shown) {
    [shown, views] = [conversation, new Map()];
    follow();
  }
  const path = conversation.path(), children = conversation.children();
  views = new Map(path.map((message) => [message, views.get(message) ?? new MessageView(conversation, message)]));
  setChildren(log, [...views.values()].map(({ node }) => node));
  for (const [message, view] of views) view.show(children.get(message.parent));
  log.classList.toggle("busy", Boolean(conversation.running));
  $("main").classList.toggle("empty", !path.length);
}

export function follow() {
  following = true;
  scrollToEnd();
}

function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("#latest").hidden = true;
}

const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;

scroller.onscroll = () => {
  if (atEnd()) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  $("#latest").hidden = following;
};

const sizes = new ResizeObserver(() => {
  const selection = getSelection();
  if (!selection.isCollapsed && log.contains(selection.anchorNode) && !atEnd()) following = false;
  if (following) scrollToEnd();
  else $("#latest").hidden = atEnd();
});
sizes.observe(log);
sizes.observe(scroller);

// Opening an editor or the thinking must not scroll it away.
log.addEventListener("click", (event) => event.target.closest("summary, .edit") && (following = false), true);

$("#latest").onclick = () => {
  getSelection().removeAllRanges();
  follow();
  focusComposer();
};

events.addEventListener("text", ({ detail: reply }) => views.get(reply)?.showText());

// The pressed arrow has gone with its message, so the focus moves to the new message's.
events.addEventListener("branch", ({ detail: { message, button } }) => {
  const { footer } = views.get(message);
  (footer.querySelector(`.${button}:enabled`) ?? footer.querySelector("button:enabled")).focus();
});
