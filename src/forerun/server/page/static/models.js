// Offers the server's models that can chat.

import { listModels } from "./api.js";
import { byId, element } from "./dom.js";

const picker = byId("model");
const [noModels, failure] = ["no-models", "models-error"].map(byId);
let models = [];
let wanted = null;
let offered = null; // what the picker was last built from
let refreshing = null;

export const isLoaded = (name) => models.find(({ id }) => id === name)?.loaded !== false;

/** Returns the name of the model that is picked, or null if there is none. */
export const pickedModel = () => (models.length ? picker.value : null);

export function startModels(onPick) {
  picker.onchange = () => onPick((wanted = picker.value));
  for (const notice of [noModels, failure]) notice.querySelector("button").onclick = refreshModels;
}

/** Picks a model. If the server does not have it, one that is loaded stands in. */
export function pickModel(name) {
  wanted = name;
  const model = models.find(({ id }) => id === name) ?? models.find((each) => each.loaded);
  if (models.length) picker.value = (model ?? models[0]).id;
}

export function refreshModels() {
  refreshing ??= fetchModels().finally(() => (refreshing = null));
  return refreshing;
}

async function fetchModels() {
  try {
    models = (await listModels()).filter((each) => (each.capability ?? "generate") === "generate");
    failure.hidden = true;
  } catch (error) {
    failure.firstElementChild.textContent = error.message;
    failure.hidden = false;
  }
  noModels.hidden = models.length > 0 || !failure.hidden;
  offer();
}

function offer() {
  const names = (loaded) => models.map(({ id }) => id).filter((id) => isLoaded(id) === loaded);
  const groups = Object.entries({ Loaded: names(true), "Loads when asked": names(false) });
  if (offered === JSON.stringify(groups)) return; // Building it again would close its open list.
  offered = JSON.stringify(groups);
  const shown = groups
    .filter(([, ids]) => ids.length)
    .map(([label, ids]) => element("optgroup", { label }, ...ids.map((id) => new Option(id, id))));
  picker.replaceChildren(...(shown.length ? shown : [new Option("No model")]));
  picker.disabled = !models.length;
  pickModel(wanted);
}
