// The settings, which all tabs share as one object of strings in localStorage, and their dialog.

import { $, focusComposer } from "./dom.js";
import { dismiss, notify } from "./notices.js";

const KEY = "ringlet.settings";
const form = $("#settings"), dialog = form.closest("dialog");
const fields = [...form.elements].filter((field) => field.name);
const listeners = [];
let unsaved = {}; // what a full storage refused
let opened = {}; // the dialog's values when it opened

export function settings() {
  try {
    return { ...JSON.parse(localStorage.getItem(KEY)), ...unsaved };
  } catch {
    return unsaved;
  }
}

// Only `changes` are written, so that what another tab has saved meanwhile stays.
export function changeSettings(changes) {
  unsaved = { ...unsaved, ...changes };
  try {
    localStorage.setItem(KEY, JSON.stringify(settings()));
    unsaved = {};
    dismiss("settings");
  } catch {
    notify("settings", "The browser's storage is full or turned off, so these settings last only until this tab closes.");
  }
  apply();
}

export const onSettings = (listener) => listeners.push(listener);

export function openSettings() {
  const current = settings();
  for (const field of fields) field.value = current[field.name] ?? "";
  opened = Object.fromEntries(new FormData(form));
  dialog.showModal();
}

// The server's own sampling values show in the empty fields.
export function showDefaults(defaults) {
  for (const field of form.querySelectorAll(".sampling input:not([name=max_tokens])")) {
    const value = defaults[field.name];
    field.placeholder = typeof value === "number" ? Number(value.toPrecision(4)) : "default";
  }
}

// Returns the fields of a chat request that the settings fill.
export function requestFields() {
  const current = settings();
  const numbers = fields.filter(({ type, name }) => type === "number" && current[name]);
  return {
    ...Object.fromEntries(numbers.map(({ name }) => [name, Number(current[name])])),
    reasoning_effort: current.reasoning_effort || undefined,
  };
}

function apply() {
  document.documentElement.style.colorScheme = settings().theme ?? "";
  for (const listener of listeners) listener();
}

// The browser submits only a valid form. Escape and Cancel close the dialog without this.
form.onsubmit = () => {
  changeSettings(Object.fromEntries([...new FormData(form)].filter(([name, value]) => value !== opened[name])));
};
dialog.onclose = focusComposer;
$("#cancel").onclick = () => dialog.close();
$("#configure").onclick = openSettings;
addEventListener("storage", (event) => event.key === KEY && apply());
apply();
