// HTTP, by relative paths so that the page works behind a proxy. A request is {path, body}.

import { Refusal, wasAborted } from "./errors.js";
import { changed, session } from "./state.js";

const PATIENCE_MS = 5000;
const UNREACHABLE = "The server cannot be reached.";
const LOST = "The connection to the server was lost before its answer ended.";

// A seed is kept as text. Inside a string the quotes would be escaped, so only the field itself matches.
export const toJson = (body) => JSON.stringify(body).replace(/"seed":"(\d+)"/, '"seed":$1');

// A long silence is noted and not ended, since a long prompt causes one too.
async function fromServer(promise, failure) {
  let isStalled = false;
  const timer = setTimeout(() => {
    isStalled = true;
    session.stalls += 1;
    changed();
  }, PATIENCE_MS);
  try {
    return await promise;
  } catch (error) {
    throw wasAborted(error) ? error : new Refusal(failure);
  } finally {
    clearTimeout(timer);
    if (isStalled) session.stalls -= 1;
  }
}

async function send({ path, body }, signal) {
  const key = session.key.trim();
  if (/[^ -~]/.test(key)) throw new Refusal("An API key has only ASCII characters.", "api_key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { method: body ? "POST" : "GET", body: body && toJson(body), headers, signal };
  const response = await fromServer(fetch(path, options), UNREACHABLE);
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "The server refused this key." : "This server needs an API key.", "api_key");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(error?.message ?? `The server answered ${response.status}.`, error?.param);
}

export async function call(request, signal) {
  const response = await send(request, signal);
  return fromServer(response.json(), LOST);
}

// Settles once the server has accepted the request, and gives its chunks.
export async function openStream({ path, body }, signal) {
  const response = await send({ path, body: { ...body, stream: true } }, signal);
  return chunksOf(response.body.pipeThrough(new TextDecoderStream()).getReader());
}

async function* chunksOf(reader) {
  let pending = "";
  while (true) {
    const { value, done } = await fromServer(reader.read(), LOST);
    if (done) throw new Refusal(LOST);
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.param);
      yield chunk;
    }
  }
}
