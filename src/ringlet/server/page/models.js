// The choice of model, and what is known of the chosen one.

import { getJson } from "./api.js";
import { $, element } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { changeSettings, onSettings, openSettings, settings, showDefaults } from "./settings.js";

// `context`, `sees` and `loaded` are undefined while the server has not said.
export let model = {};
export const modelEvents = new EventTarget();

const select = $("#model");
let latest = 0;

// Asks the server again. A failure shows only if `loud`, since a failed reply has a message of its own.
export async function refreshModel(loud = false) {
  const own = ++latest;
  try {
    const { data } = await getJson("v1/models");
    const named = (name) => data.find(({ id }) => id === name);
    const entry = named(settings().model) ?? named(model.id) ?? data.find(isLoaded) ?? data[0];
    if (!entry) throw new Error("The server has no model. Start it with one, or with --models-dir.");
    const query = new URLSearchParams({ model: entry.id, autoload: false });
    const props = isLoaded(entry) ? await getJson(`props?${query}`).catch(() => ({})) : {};
    if (own !== latest) return;
    model = {
      id: entry.id,
      context: props.default_generation_settings?.n_ctx,
      sees: props.modalities?.vision ?? entry.architecture?.input_modalities?.includes("image"),
      loaded: isLoaded(entry) && !props.is_sleeping,
    };
    showChoices(data.map(({ id }) => id));
    showDefaults(props.default_generation_settings?.params ?? {});
    dismiss("server");
    modelEvents.dispatchEvent(new Event("change"));
  } catch (error) {
    const actions = error.status === 401 ? { "Enter key": openSettings } : { "Connect again": () => refreshModel(true) };
    if (loud) notify("server", error.message, actions);
  }
}

// A server with one model gives it no status.
const isLoaded = (entry) => (entry.status?.value ?? "loaded") === "loaded";

function showChoices(ids) {
  if (ids.join() !== [...select.options].map(({ value }) => value).join()) {
    select.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  }
  select.value = model.id;
  select.disabled = ids.length < 2;
}

select.onchange = () => {
  model = { id: select.value };
  changeSettings({ model: select.value });
};
onSettings(() => refreshModel(true));
addEventListener("focus", () => refreshModel());
refreshModel(true);
