// Asks the model for one answer, and writes it into the chat as it comes.

import { streamChat } from "./api.js";

const TICK_MS = 1000; // between saves of an unfinished answer
const LEAST_TIMED_MS = 20; // Chunks that come closer together say nothing of the model's speed.

/** Answers `question`, and calls `onChange` with the answer whenever there is more to show. */
export async function answer(chat, question, onChange) {
  const { system, ...sampling } = chat.settings;
  const body = {
    ...sampling,
    model: chat.model,
    messages: turnsOf(system, chat.path(question.id)),
  };
  const blank = { role: "assistant", model: chat.model, text: "", reasoning: "" };
  const message = chat.add(question.id, { ...blank, isUnfinished: true });
  const controller = new AbortController();
  chat.answering = { message, hasBegun: false, stop: () => controller.abort() };

  let isSaved = true;
  const save = () => {
    if (!isSaved) chat.save(message);
    isSaved = true;
  };
  const timer = setInterval(() => {
    save();
    onChange(message);
  }, TICK_MS);
  window.addEventListener("pagehide", save);
  try {
    onChange(message);
    const meter = new Meter();
    const chunks = await streamChat(body, controller.signal);
    chat.answering.hasBegun = true;
    onChange(message);
    for await (const { choices, usage } of chunks) {
      const { delta, finish_reason } = choices[0] ?? {};
      message.text += delta?.content ?? "";
      message.reasoning += delta?.reasoning ?? "";
      message.ending = finish_reason ?? message.ending;
      if (usage?.completion_tokens) message.figures = meter.figures(usage);
      isSaved = false;
      onChange(message);
    }
  } catch (error) {
    if (controller.signal.aborted) message.ending = "stopped";
    else message.error = error.message;
  }
  clearInterval(timer);
  window.removeEventListener("pagehide", save);
  message.isUnfinished = false;
  chat.answering = null;
  chat.save(message);
  onChange(message);
  return message;
}

/** Returns the request's messages. Templates want roles to alternate, so a question that got no
 * answer is joined to the next. */
function turnsOf(system, path) {
  const turns = system ? [{ role: "system", text: system, images: [] }] : [];
  for (const { role, text, images = [] } of path) {
    const last = turns.at(-1);
    if (role === "assistant" && !text) continue;
    if (last?.role !== role) {
      turns.push({ role, text, images: [...images] });
    } else {
      last.text = [last.text, text].filter(Boolean).join("\n\n");
      last.images.push(...images);
    }
  }
  return turns.map(({ role, text, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (text) parts.push({ type: "text", text });
    return { role, content: images.length ? parts : text };
  });
}

/** Times an answer. Its speed counts from the first token, after loading and the prompt. */
class Meter {
  #began = performance.now();
  #first = null;
  #last = null;

  figures({ completion_tokens: tokens, completion_tokens_details: details }) {
    if (tokens !== this.#last?.tokens) this.#last = { tokens, time: performance.now() };
    this.#first ??= this.#last;
    const isTimed = this.#last.time - this.#first.time >= LEAST_TIMED_MS;
    const start = isTimed ? this.#first : { tokens: 0, time: this.#began };
    const accepted = details?.accepted_prediction_tokens ?? 0;
    return {
      tokens,
      speed: (1000 * (tokens - start.tokens)) / Math.max(this.#last.time - start.time, 1),
      waitSeconds: (this.#first.time - this.#began) / 1000,
      accepted,
      drafted: accepted + (details?.rejected_prediction_tokens ?? 0),
    };
  }
}
