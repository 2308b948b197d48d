// Shows a chat's messages, and follows a growing answer unless the reader has scrolled away.

import { byId, setChildren } from "./dom.js";
import { AnswerView, QuestionView } from "./messages.js";

const NEAR_PIXELS = 24;
const scroller = byId("scroller");
const list = byId("messages");
let views = new Map(); // by message
let isFollowing = true;
let lastTop = 0;

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < NEAR_PIXELS) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
});
// What a click unfolds must stay where it was clicked.
list.addEventListener("click", (event) => {
  if (event.target.closest(":not(.live) > details > summary")) isFollowing = false;
});
const resizes = new ResizeObserver(() => isFollowing && follow());
resizes.observe(list);
resizes.observe(scroller);

export function follow() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function showChat(chat, actions) {
  const viewOf = (message) => {
    const View = message.role === "user" ? QuestionView : AnswerView;
    return views.get(message) ?? new View(chat, message, actions);
  };
  views = new Map(chat.path().map((message) => [message, viewOf(message)]));
  const roots = [...views.values()].map((view) => view.root);
  setChildren(list, roots);
  for (const view of views.values()) view.update();
  byId("welcome").hidden = views.size > 0;
}

export function updateMessage(message) {
  views.get(message)?.update();
}

export function editMessage(message) {
  views.get(message)?.edit();
}

export function focusVersions(message) {
  views.get(message)?.root.querySelector(".versions button:enabled")?.focus();
}
