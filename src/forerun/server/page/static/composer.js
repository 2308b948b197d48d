// Runs the forms in which a message is written or edited.

import { byId, element } from "./dom.js";
import { Attachments } from "./images.js";
import { ofThisTab } from "./preferences.js";

const isTouched = matchMedia("(pointer: coarse)"); // Such a keyboard has no Shift+Enter.
const COMPOSING = 229; // Safari's key code for the Enter that ends an input method's word

function fit(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

/** Gives a form its keys, pasting and dropping. `onSubmit` gets the text and the images. */
function wire(form, attachments, dropZone, onSubmit) {
  const field = form.querySelector("textarea");
  field.addEventListener("input", () => fit(field));
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || event.keyCode === COMPOSING) return;
    if (event.shiftKey || (isTouched.matches && !event.ctrlKey && !event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  dropZone.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText) return;
    event.preventDefault();
    event.stopPropagation();
    attachments.add(files);
  });
  for (const kind of ["dragover", "dragleave", "drop"]) {
    dropZone.addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      form.classList.toggle("dropping", kind === "dragover");
      if (kind === "drop") attachments.add(event.dataTransfer.files);
    });
  }
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const images = await attachments.urls();
    if (field.value.trim() || images.length) onSubmit({ text: field.value.trimEnd(), images });
  });
}

/** Runs the form at the foot of the page. `onSend` returns whether it took the message. */
export function startComposer({ onSend, onStop, onEditLast }) {
  const [form, field, files] = ["composer", "text", "files"].map(byId);
  const attachments = new Attachments(form.querySelector(".images"));
  const write = (text) => {
    field.value = text;
    ofThisTab.set("draft", text);
    fit(field);
  };
  wire(form, attachments, document, (content) => {
    if (!onSend(content)) return;
    write("");
    attachments.clear();
  });
  write(field.value || (ofThisTab.get("draft") ?? ""));
  field.addEventListener("input", () => ofThisTab.set("draft", field.value));
  field.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || field.value) return;
    event.preventDefault();
    onEditLast();
  });
  byId("stop").onclick = (event) => {
    if (event.detail < 2) onStop(); // The second half of a double click on Send lands here.
  };
  byId("attach").onclick = () => files.click();
  files.onchange = () => {
    attachments.add(files.files);
    files.value = "";
    field.focus();
  };
}

/** Puts the button to stop in the place of the one to send, or back. */
export function showAnswering(isAnswering) {
  const [shown, hidden] = (isAnswering ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (document.activeElement === hidden) focusComposer();
  shown.hidden = false;
  hidden.hidden = true;
}

export function focusComposer() {
  if (!isTouched.matches) byId("text").focus(); // It would raise a keyboard over the answer.
}

/** Adds a form to `parent` in which to edit a message. */
export function openEditor(parent, message, { onSend, onCancel }) {
  const field = element("textarea", { value: message.text, rows: 1, dir: "auto" });
  field.setAttribute("aria-label", "Edited message");
  const attachments = new Attachments(element("div", { className: "images" }), message.images);
  const buttons = element(
    "div",
    { className: "buttons" },
    element("button", { type: "button", className: "plain", onclick: onCancel }, "Cancel"),
    element("button", { className: "primary" }, "Send again"),
  );
  const form = element("form", { className: "box" }, attachments.root, field, buttons);
  wire(form, attachments, form, onSend);
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    onCancel();
  });
  parent.append(form);
  fit(field);
  field.focus();
  field.setSelectionRange(field.value.length, field.value.length);
  return form;
}
