// Holds one chat as a tree of messages. An edit or a new answer is a branch beside the old one.

import * as storage from "./storage.js";

const TITLE_CHARACTERS = 80;

/** Makes an id. `crypto.randomUUID` is missing on a page that came over plain HTTP. */
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Chat {
  id = newId();
  title = "";
  model = null;
  settings = {};
  /** While this tab writes an answer here, this has its `message`, and `stop()`. */
  answering = null;
  #messages = new Map();
  #leaf = null; // the id of the last message that is shown
  #creation = null; // resolves to whether the chat has a record

  constructor(fields) {
    Object.assign(this, fields);
  }

  /** Takes in what is stored, which other tabs add to. Resolves to false if it was deleted. */
  async load() {
    const wasStored = await this.#creation;
    const stored = await storage.loadChat(this.id);
    if (!stored?.record) return !(stored && wasStored);
    const { title, model, settings, leaf } = stored.record;
    Object.assign(this, { title, model, settings });
    this.#creation = Promise.resolve(true);
    for (const message of stored.messages) {
      const known = this.#messages.get(message.id);
      const isStale = known?.isUnfinished && known !== this.answering?.message;
      if (!known) this.#messages.set(message.id, message);
      else if (isStale) Object.assign(known, message);
    }
    if (!this.answering) this.#leaf = this.#endOfBranch(this.#leaf ?? leaf);
    return true;
  }

  /** Returns the messages that lead to one, and that one. By default, they are those shown. */
  path(id = this.#leaf) {
    const path = [];
    for (let each = this.#messages.get(id); each; each = this.#messages.get(each.parent)) {
      path.push(each);
    }
    return path.reverse();
  }

  /** Returns the messages that follow one, or begin the chat if `id` is null, oldest first. */
  children(id) {
    const children = [...this.#messages.values()].filter((each) => each.parent === id);
    return children.sort((a, b) => a.created - b.created);
  }

  add(parent, fields) {
    const message = { ...fields, id: newId(), chat: this.id, parent, created: Date.now() };
    const words = [...message.text.trim().replace(/\s+/g, " ")];
    this.title ||= words.slice(0, TITLE_CHARACTERS).join("") || "An image";
    this.#messages.set(message.id, message);
    this.#leaf = message.id;
    const changed = { leaf: message.id, updated: message.created, model: this.model };
    const record = { id: this.id, title: this.title, settings: this.settings, ...changed };
    if (this.#creation) this.#store(changed, [message]);
    else this.#creation = storage.createChat(record, [message]);
    return message;
  }

  /** Shows the branch that has this message. */
  turnTo(message) {
    this.#leaf = this.#endOfBranch(message.id);
    this.#store({ leaf: this.#leaf }, []);
  }

  /** Changes the model or the settings. */
  set(fields) {
    Object.assign(this, fields);
    this.#store(fields, []);
  }

  save(message) {
    return this.#store({}, [message]);
  }

  async #store(fields, messages) {
    if (this.#creation) await storage.updateChat(this.id, fields, messages);
  }

  #endOfBranch(id) {
    for (let next; (next = this.children(id).at(-1));) id = next.id;
    return id;
  }
}
