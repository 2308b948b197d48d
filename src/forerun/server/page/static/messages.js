// Shows one question or one answer, with its buttons.

import { openEditor } from "./composer.js";
import { copyButton, element, iconButton, setText } from "./dom.js";
import { thumbnail } from "./images.js";
import { MarkdownView } from "./markdown.js";
import { isLoaded } from "./models.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The answer reached the token limit, or filled the model's context.",
};

/** Turns between the versions of a message that edits and new answers have made. */
class Versions {
  #place = element("span");
  #back = iconButton("back", "Previous version");
  #forward = iconButton("forward", "Next version");
  root = element("span", { className: "versions" }, this.#back, this.#place, this.#forward);

  update(chat, message, onTurn) {
    const versions = chat.children(message.parent);
    const index = versions.indexOf(message);
    this.root.hidden = versions.length < 2;
    setText(this.#place, `${index + 1}/${versions.length}`);
    const buttons = [
      [this.#back, versions[index - 1]],
      [this.#forward, versions[index + 1]],
    ];
    for (const [button, version] of buttons) {
      button.disabled = !version || Boolean(chat.answering);
      button.onclick = () => onTurn(version);
    }
  }
}

export class QuestionView {
  #versions = new Versions();
  #editButton = iconButton("edit", "Edit", () => this.edit());
  #editor = null;

  constructor(chat, message, actions) {
    Object.assign(this, { chat, message, actions });
    const copy = copyButton("Copy message", () => message.text);
    this.root = element(
      "article",
      { className: "question" },
      element("h2", { className: "unseen" }, "You"),
      element("div", { className: "images" }, ...message.images.map(thumbnail)),
      element("p", { className: "bubble", dir: "auto", hidden: !message.text }, message.text),
      element("div", { className: "actions" }, this.#versions.root, copy, this.#editButton),
    );
  }

  update() {
    this.#versions.update(this.chat, this.message, this.actions.turnTo);
    this.#editButton.disabled = Boolean(this.chat.answering);
  }

  edit() {
    if (this.#editor) return this.#editor.querySelector("textarea").focus();
    this.root.classList.add("editing");
    this.#editor = openEditor(this.root, this.message, {
      onSend: (content) => this.actions.edit(this.message, content),
      onCancel: () => {
        this.#editor.remove();
        this.#editor = null;
        this.root.classList.remove("editing");
        this.#editButton.focus();
      },
    });
  }
}

export class AnswerView {
  #summary = element("summary");
  #thoughts = element("p", { dir: "auto" });
  #reasoning = element("details", { className: "reasoning" }, this.#summary, this.#thoughts);
  #markdown = new MarkdownView((html) => this.chat.save(Object.assign(this.message, { html })));
  #note = element("p", { className: "note" });
  #error = element("p", { className: "notice error" });
  #versions = new Versions();
  #copy = copyButton("Copy answer", () => this.message.text);
  #again = iconButton("regenerate", "Regenerate", () => this.actions.regenerate(this.message));
  #figures = element("span", { className: "figures" });
  #footer = element("div", { className: "actions" });

  constructor(chat, message, actions) {
    Object.assign(this, { chat, message, actions });
    this.#footer.append(this.#versions.root, this.#copy, this.#again, this.#figures);
    this.root = element(
      "article",
      { className: "answer" },
      element("h2", {}, message.model),
      ...[this.#reasoning, this.#markdown.root, this.#note, this.#error, this.#footer],
    );
  }

  update() {
    const { chat, message } = this;
    const isLive = chat.answering?.message === message;
    this.root.classList.toggle("live", isLive);
    this.#reasoning.hidden = !message.reasoning.trim();
    this.#summary.classList.toggle("waiting", isLive && !message.text);
    setText(this.#summary, isLive && !message.text ? "Reasoning…" : "Reasoning");
    setText(this.#thoughts, message.reasoning.trim());
    this.#markdown.show(message.text, !message.isUnfinished, message.html);
    this.#note.classList.toggle("waiting", isLive);
    setText(this.#note, isLive ? progressOf(chat.answering) : endingOf(message));
    setText(this.#error, message.error ?? "");
    this.#note.hidden = !this.#note.textContent;
    this.#error.hidden = !message.error;
    this.#footer.hidden = isLive;
    if (isLive) return;
    this.#versions.update(chat, message, this.actions.turnTo);
    this.#copy.hidden = !message.text;
    this.#again.disabled = Boolean(chat.answering);
    setText(this.#figures, message.figures ? wordsFor(message.figures) : "");
  }
}

function progressOf({ message, hasBegun }) {
  if (message.text || message.reasoning) return "";
  const seconds = Math.floor((Date.now() - message.created) / 1000);
  const waiting = isLoaded(message.model) ? "Waiting for the model…" : "Loading the model…";
  return `${hasBegun ? "Reading the prompt…" : waiting}${seconds > 1 ? ` ${seconds} s` : ""}`;
}

export function endingOf(message) {
  if (message.isUnfinished)
    return "Unfinished: its tab was closed or reloaded, or is still writing.";
  if (message.error) return "";
  return ENDINGS[message.ending] ?? (message.text ? "" : "The model gave no answer.");
}

function wordsFor({ tokens, speed, waitSeconds, accepted, drafted }) {
  const figures = [
    `${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`,
    tokens === 1 ? "1 token" : `${tokens} tokens`,
    `first after ${waitSeconds.toFixed(waitSeconds < 1 ? 2 : 1)} s`,
    drafted ? `${accepted} of ${drafted} drafts accepted` : "no drafts",
  ];
  return figures.map((each) => each.replaceAll(" ", "\u00a0")).join(" · ");
}
