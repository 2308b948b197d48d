// Calls the server. Addresses are relative, so the page also works under a proxy's prefix.

import { askForKey, keyHeaders } from "./key.js";

const RENDER_MS = 20_000;

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

export async function renderMarkdown(text) {
  const options = { signal: AbortSignal.timeout(RENDER_MS), mayAsk: false };
  return (await call("page/markdown", { text }, options)).json();
}

/** Resolves once the model is loaded, to the chunks of its answer. */
export async function streamChat(body, signal) {
  // With counts in every chunk, an answer that is stopped has its speed too.
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const streamed = { ...body, stream: true, stream_options };
  return chunksOf(await call("v1/chat/completions", streamed, { signal }));
}

async function call(path, body, { signal, mayAsk = true } = {}) {
  const method = body ? "POST" : "GET";
  for (;;) {
    const headers = { ...keyHeaders(), ...(body && { "Content-Type": "application/json" }) };
    const request = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    const response = await fetch(path, request).catch(() => {
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await failureOf(response);
    if (!mayAsk || !(await askForKey())) throw new Error("This server needs an API key.");
  }
}

async function failureOf(response) {
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  const status = `${response.status} ${response.statusText}`.trim();
  return new Error(body?.error?.message ?? `The server answered ${status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
