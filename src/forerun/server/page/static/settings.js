// Runs the dialog of settings. Apart from `system`, each field has its name in the request.

import { byId } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const opener = byId("open-settings");
const fields = [...form.elements].filter((field) => field.name);

function valueOf(field) {
  if (field.type === "number") return field.valueAsNumber;
  return field.type === "select-one" ? field.value === "true" : field.value;
}

export function startSettings(current, onChange) {
  const report = () => {
    const given = fields.filter((field) => field.value.trim() && field.validity.valid);
    onChange(Object.fromEntries(given.map((field) => [field.name, valueOf(field)])));
  };
  opener.onclick = () => {
    for (const field of fields) field.value = current()[field.name] ?? "";
    dialog.showModal();
  };
  form.oninput = report;
  form.onreset = () => onChange({});
}

/** Marks the button while any setting differs from the model's default. */
export function markSettings(settings) {
  const isChanged = Object.keys(settings).length > 0;
  opener.classList.toggle("marked", isChanged);
  opener.title = isChanged ? "Settings (some are changed)" : "Settings";
}
