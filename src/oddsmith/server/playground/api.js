// The server's public routes, by relative paths so that the page works behind a proxy.

export class FieldError extends Error {
  constructor(message, param) {
    super(message);
    this.param = param;
  }
}

export const apiKey = () => document.getElementById("key").value.trim();

// A seed can be too large for a JavaScript number, so it travels as a BigInt.
export const toJson = (value, indent) =>
  JSON.stringify(value, (_, item) => (typeof item === "bigint" ? JSON.rawJSON?.(String(item)) ?? Number(item) : item), indent);

async function send(path, body, signal) {
  if (/[^ -~]/.test(apiKey())) throw new FieldError("An API key has only ASCII characters.", "api_key");
  const headers = { "Content-Type": "application/json", ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: body && toJson(body), headers, signal }).catch((error) => {
    throw signal?.aborted ? error : new FieldError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new FieldError(apiKey() ? "The server refused this key." : "This server needs an API key.", "api_key");
  const { error } = await response.json().catch(() => ({}));
  throw new FieldError(error?.message ?? `The server answered ${response.status}.`, error?.param);
}

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

export async function* stream(path, body, signal) {
  const reader = (await send(path, { ...body, stream: true }, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new FieldError("The connection closed before the output ended.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new FieldError(chunk.error.message, chunk.error.param);
      yield chunk;
    }
  }
}

// A choice's tokens as {id, text, logprob}, from either route.
export function tokensOf({ logprobs, token_ids: ids }) {
  return (ids ?? []).map((id, at) => ({
    id,
    text: logprobs.content?.[at].token ?? logprobs.tokens[at],
    logprob: logprobs.content?.[at].logprob ?? logprobs.token_logprobs[at],
  }));
}
