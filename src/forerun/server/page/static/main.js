// Joins the page's parts, and holds which chat is open. The address's fragment is that chat's id.

import { answer } from "./answering.js";
import { Chat } from "./chat.js";
import { focusComposer, showAnswering, startComposer } from "./composer.js";
import { announce, byId } from "./dom.js";
import { endingOf } from "./messages.js";
import { isLoaded, pickedModel, pickModel, refreshModels, startModels } from "./models.js";
import { lasting } from "./preferences.js";
import { markSettings, startSettings } from "./settings.js";
import { closeDrawer, showChats } from "./sidebar.js";
import * as storage from "./storage.js";
import * as transcript from "./transcript.js";

const busyChats = new Map(); // by id; an answer goes on while another chat is open
let chat = blankChat();

const actions = {
  edit: (question, content) => ask(question.parent, content),
  regenerate(message) {
    if (canAsk()) respond(chat.path(message.parent).at(-1));
  },
  turnTo(message) {
    chat.turnTo(message);
    show();
    transcript.focusVersions(message);
  },
};

function blankChat() {
  return new Chat({ model: lasting.get("model"), settings: lasting.get("settings") ?? {} });
}

function show() {
  document.title = chat.title ? `${chat.title} · Forerun` : "Forerun";
  transcript.showChat(chat, actions);
  showAnswering(Boolean(chat.answering));
  pickModel(chat.model);
  markSettings(chat.settings);
  showChats(chat.id, deleteChat);
}

function open(next) {
  chat = next;
  show();
  transcript.follow();
  focusComposer();
}

async function openFromAddress() {
  const id = location.hash.slice(1);
  const named = busyChats.get(id) ?? new Chat({ id });
  if (id) await named.load();
  if (id === location.hash.slice(1)) open(named.path().length ? named : blankChat());
}

function newChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  closeDrawer();
  open(blankChat());
}

async function deleteChat(id) {
  busyChats.get(id)?.answering.stop();
  await storage.deleteChat(id);
  if (id === chat.id) newChat();
  else show();
}

/** Takes in what another tab has done to a chat. */
async function catchUp(id) {
  const changed = id === chat.id ? chat : busyChats.get(id);
  if (changed && !(await changed.load())) await deleteChat(id);
  else show();
}

function canAsk() {
  if (!pickedModel()) refreshModels(); // It says why there is none, or asks for the key.
  return Boolean(pickedModel()) && !chat.answering;
}

/** Adds a question after the message with the id `parent`. Returns whether that was possible. */
function ask(parent, content) {
  if (!canAsk()) return false;
  chat.model = pickedModel();
  respond(chat.add(parent, { role: "user", ...content }));
  history.replaceState(null, "", `#${chat.id}`);
  return true;
}

async function respond(question) {
  const asked = chat;
  asked.model = pickedModel();
  const answered = answer(asked, question, transcript.updateMessage);
  busyChats.set(asked.id, asked);
  show();
  transcript.follow();
  focusComposer();
  announce(isLoaded(asked.model) ? "Answering." : "Loading the model.");
  refreshModels(); // The model may have been unloaded since the list was read.
  const message = await answered;
  busyChats.delete(asked.id);
  announce(message.error ?? `${message.text} ${endingOf(message)}`);
  show();
  if (!message.error) refreshModels();
}

/** Changes the open chat, and what new chats begin with. */
function prefer(name, value) {
  chat.set({ [name]: value });
  lasting.set(name, value);
  markSettings(chat.settings);
}

startModels((model) => prefer("model", model));
startSettings(
  () => chat.settings,
  (settings) => prefer("settings", settings),
);
startComposer({
  onSend: (content) => ask(chat.path().at(-1)?.id ?? null, content),
  onStop: () => chat.answering?.stop(),
  onEditLast() {
    if (!chat.answering)
      transcript.editMessage(chat.path().findLast(({ role }) => role === "user"));
  },
});
byId("new-chat").onclick = newChat;
storage.onChange(catchUp);
window.addEventListener("hashchange", openFromAddress);
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  catchUp(chat.id); // A tab that the browser had put to sleep has missed the news.
  refreshModels();
});
document.addEventListener("keydown", (event) => {
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape" && !closeDrawer()) chat.answering?.stop();
  if ((event.ctrlKey || event.metaKey) && event.shiftKey && event.key.toLowerCase() === "o") {
    event.preventDefault();
    newChat();
  }
});
await openFromAddress();
refreshModels();
