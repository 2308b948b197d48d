// Shows a text that may still be growing, as the HTML that the server makes of it.
//
// The server shares its cores with the model. So it is asked a few times a second at most, and
// only for the blocks that can still change, until the whole is rendered once at the end.

import { renderMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";

const LEAST_PAUSE_MS = 250;
const PAUSE_MS_PER_CHARACTER = 0.15; // A long tail is rendered less often.
const PLAIN_WORDS = /^[^\r\n`*_~|[<#\\]*/;
const CLOSED_CODE = /(```|~~~)\s*$/;

// The page's security policy lets markup in through this alone.
const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("markdown", rules) ?? rules;
let queue = Promise.resolve();

/** Renders one text at a time, so that opening a long chat does not flood the server. */
function rendered(text) {
  queue = queue.then(() => renderMarkdown(text)).catch(() => null);
  return queue;
}

export class MarkdownView {
  root = element("div", { className: "markdown" });
  #onWhole;
  #text = "";
  #isWhole = false;
  #isBusy = false;
  #isPlain = false;
  #settled = { characters: 0, nodes: 0 };
  #shownCharacters = 0;
  #preview = new Text();

  /** `onWhole` gets the HTML of the finished text, which `show` can be given another time. */
  constructor(onWhole) {
    this.#onWhole = onWhole;
  }

  show(text, isWhole, html) {
    if (text === this.#text && isWhole === this.#isWhole) return;
    this.#text = text;
    this.#isWhole = isWhole;
    if (html) return patch(this.root, nodesOf(html));
    if (this.#isPlain) this.#showPlain();
    else this.#showPreview();
    if (text && !this.#isBusy) this.#catchUp();
  }

  async #catchUp() {
    this.#isBusy = true;
    this.root.setAttribute("aria-busy", "true");
    while (!this.#isWhole && !this.#isPlain && this.#shownCharacters < this.#text.length) {
      await this.#renderTail();
      const tail = this.#text.length - this.#settled.characters;
      const end = performance.now() + LEAST_PAUSE_MS + tail * PAUSE_MS_PER_CHARACTER;
      while (!this.#isWhole && performance.now() < end) await sleep(LEAST_PAUSE_MS / 5);
      if (!this.root.isConnected) break;
    }
    if (this.#isWhole) await this.#renderWhole();
    this.root.removeAttribute("aria-busy");
    this.#isBusy = false;
  }

  async #renderTail() {
    const tail = this.#text.slice(this.#settled.characters);
    const result = await rendered(tail);
    if (!result) return this.#showPlain();
    const settled = nodesOf(result.settled);
    this.#preview.remove();
    patch(this.root, [...settled, ...nodesOf(result.tail)], this.#settled.nodes);
    this.#shownCharacters = this.#settled.characters + tail.length;
    this.#settled.characters += lengthOfLines(tail, result.lines);
    this.#settled.nodes += settled.length;
    this.#showPreview();
  }

  async #renderWhole() {
    const result = await rendered(this.#text);
    if (!result) return this.#showPlain();
    this.#preview.remove();
    patch(this.root, nodesOf(result.settled + result.tail));
    this.#onWhole(result.settled + result.tail);
  }

  /** Adds the words that have come since the last rendering, as far as they hold no markup. */
  #showPreview() {
    const block = this.root.lastChild;
    const inner = [...(block?.querySelectorAll("p, li, pre code") ?? [])];
    const last = block?.matches("p") ? block : inner.at(-1);
    const isCode = last?.matches("code");
    const shown = this.#text.slice(0, this.#shownCharacters);
    const unshown = this.#text.slice((isCode ? shown : shown.trimEnd()).length);
    this.#preview.data = unshown.match(isCode ? /^[^`~]*/ : PLAIN_WORDS)[0];
    if (!isCode || !CLOSED_CODE.test(shown)) last?.append(this.#preview);
  }

  #showPlain() {
    this.#isPlain = true;
    patch(this.root, [element("p", { className: "unrendered", dir: "auto" }, this.#text)]);
  }
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function lengthOfLines(text, count) {
  const ends = /\r\n?|\n/g;
  for (let line = 0; line < count; line++) ends.exec(text);
  return ends.lastIndex;
}

/** Parses the server's HTML, and gives code its button and tables room to scroll. */
function nodesOf(html) {
  const { content } = element("template", { innerHTML: policy.createHTML(html) });
  for (const block of content.querySelectorAll("pre, table")) {
    const frame = element("div", { className: block.matches("pre") ? "code" : "table" });
    block.replaceWith(frame);
    if (block.matches("pre")) frame.append(captionOf(block));
    frame.append(block);
  }
  for (const block of content.children) if (!block.matches(".code")) block.dir = "auto";
  return [...content.children];
}

function captionOf(pre) {
  const language = element("span", {}, pre.firstElementChild?.dataset.language ?? "");
  const button = copyButton("Copy code", () =>
    button.closest(".code").querySelector("pre").textContent.replace(/\n$/, ""),
  );
  return element("div", { className: "caption" }, language, button);
}

/** Changes the children of `parent`, from `start` on, into `nodes`. What is alike stays in place,
 * with its selection, focus and scrolling. */
function patch(parent, nodes, start = 0) {
  const present = [...parent.childNodes].slice(start);
  nodes.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  for (const extra of present.slice(nodes.length)) extra.remove();
}
