import { sentence } from "./dom.js";
import { setting } from "./settings.js";

const TIMEOUT_MS = 10_000;

/** The server's refusal, with OpenAI's `code` if it has one. */
export class ServerError extends Error {
  constructor(error) {
    super(sentence(error.message ?? error)); // Ollama's routes give only a string.
    this.code = error.code;
  }
}

export class KeyError extends Error {}

async function request(path, { key = setting("key").trim(), ...options }) {
  if (/[^ -~]/.test(key))
    throw new KeyError("This API key is wrong: a key has only ASCII characters.");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "This API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new ServerError(body?.error ?? `The server answered with status ${response.status}.`);
}

/** A `key` stands in for the saved one. */
export async function getJson(path, key) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  return (await request(path, { cache: "no-store", signal, key })).json();
}

/** Sends a file as it is, and anything else as JSON. */
function post(path, body, signal) {
  if (body instanceof Blob) return request(path, { method: "POST", body, signal });
  const headers = { "Content-Type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

export async function postJson(path, body) {
  return (await post(path, body)).json();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}

/** The objects of a stream of events or of JSON lines. It simply ends if the connection is lost. */
export async function* postStream(path, body, signal) {
  for await (const line of linesOf(await post(path, body, signal))) {
    const data = line.replace(/^data: /, "");
    if (!data.startsWith("{")) continue;
    const item = JSON.parse(data);
    if (item.error) throw new ServerError(item.error);
    yield item;
  }
}
