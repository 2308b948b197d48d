// Asks for the API key, and keeps it.

import { byId } from "./dom.js";
import { lasting, ofThisTab } from "./preferences.js";

const dialog = byId("key");
const form = dialog.querySelector("form");
let asking = null;

const currentKey = () => ofThisTab.get("key") ?? lasting.get("key");

export function keyHeaders() {
  const key = currentKey();
  // A header is made of bytes, and the server compares those of UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

/** Resolves to whether a key was given. Requests that were refused together share one question. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    form.reset();
    form.querySelector(".refusal").hidden = !currentKey();
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "given";
      if (isGiven) {
        const key = form.elements.key.value.trim();
        ofThisTab.set("key", key);
        lasting.set("key", form.elements.remember.checked ? key : null);
      }
      form.reset();
      asking = null;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return asking;
}
