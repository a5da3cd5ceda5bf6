// The messages above the composer. Each topic has at most one.

import { $, button, element, focusComposer, iconButton } from "./dom.js";

const shown = new Map();

// `actions` maps the labels of buttons to their handlers.
export function notify(topic, text, actions = {}) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const buttons = Object.entries(actions).map(([label, act]) => button(label, act));
  const close = iconButton("close", "Dismiss", () => {
    dismiss(topic);
    focusComposer();
  });
  const notice = element("div", {}, element("p", {}, text), element("span", {}, ...buttons, close));
  shown.set(topic, $("#notices").appendChild(notice));
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
