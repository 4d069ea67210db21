// From the state to requests: a new one, one that goes on from a token, and those that repeat a run.

import { Refusal } from "./errors.js";
import { FIELDS, controlsOf, valueOf } from "./fields.js";
import { isBeamSearch, isScoredText, turnsThrough } from "./runs.js";
import { session, state } from "./state.js";

export const COMPLETIONS = "v1/completions";
export const CHAT = "v1/chat/completions";
const RAW = { logprobs_mode: "raw_logprobs" };

export const idsOf = (tokens) => tokens.map((token) => token.id);
export const randomSeed = () => String(crypto.getRandomValues(new Uint32Array(1))[0] % 1_000_000);
export const seedOf = (request, output) => String(BigInt(request.body.seed) + BigInt(output));
export const modelName = () => state.settings.model || session.server.name;
export const amended = ({ path, body }, fields) => ({ path, body: { ...body, ...fields } });

export function isSameRequest(one, other) {
  const written = ({ body }) => JSON.stringify(Object.keys(body).sort().map((name) => [name, body[name]]));
  return written(one) === written(other);
}

// The seed is drawn here, so that it is known whatever becomes of the request.
function controls(mode, seed = randomSeed()) {
  const given = controlsOf({ mode, settings: state.settings, server: session.server });
  if (!given.use_beam_search) return { max_tokens: session.server.contextLength, seed, ...given };
  if (!given.max_tokens) throw new Refusal("A beam search needs a limit.", "max_tokens");
  return given;
}

export function promptRequest(prompt, mode = "prompt", seed = undefined) {
  return { path: COMPLETIONS, body: { model: modelName(), prompt, ...controls(mode, seed), logprobs: 0, ...RAW } };
}

export function chatRequest({ text, follows, dropped }) {
  const { system } = state.settings;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { run, output } of turnsThrough(follows).slice(dropped)) {
    const { content = "", reasoning } = run.outputs[output] ?? {};
    messages.push({ role: "user", content: run.text }, { role: "assistant", content, ...(reasoning && { reasoning }) });
  }
  messages.push({ role: "user", content: text });
  return { path: CHAT, body: { model: modelName(), messages, ...controls("chat"), logprobs: true, ...RAW } };
}

export function scoreRequest(model, text, unit) {
  return { path: "v1/surprisal", body: { model, texts: text, unit, start_token: false } };
}

// One output of a request as a request of its own, of so many tokens. A beam goes on greedily.
export function singleRequest(request, output, forced, maxTokens) {
  const { n, use_beam_search, length_penalty, forced_token_ids, min_tokens, ...body } = request.body;
  body.max_tokens = Math.min(maxTokens, session.server?.contextLength ?? maxTokens);
  if (min_tokens) body.min_tokens = Math.min(min_tokens, body.max_tokens);
  if (forced.length) body.forced_token_ids = forced;
  if (use_beam_search) body.temperature = 0;
  if (body.seed) body.seed = seedOf(request, output);
  return { path: request.path, body };
}

// Earlier tokens are forced and not put in the prompt, since grammars and penalties tell the two apart.
export function branchRequest(run, output, at, id) {
  const earlier = idsOf(run.outputs[output].tokens.slice(0, at));
  const more = valueOf(FIELDS.find((field) => field.name === "max_tokens"), state.settings) ?? Infinity;
  if (!isScoredText(run)) return singleRequest(run.request, output, [...earlier, id], at + 1 + more);
  // A scored text has no controls of its own, and is the prompt of its branches.
  const request = amended(promptRequest(earlier, "score", run.seed), { model: run.request.body.model });
  return singleRequest(request, 0, [id], 1 + more);
}

// What gives just the results on show. Samples that were cut off may differ in length, so each has its own.
export function repeatingRequests(run) {
  if (isScoredText(run)) return [scoreRequest(run.request.body.model, run.text, state.unit)];
  const wasCutOff = ["stopped", "failed"].includes(run.status) && !isBeamSearch(run);
  const forced = run.request.body.forced_token_ids ?? [];
  const parts = run.outputs.flatMap(({ tokens }, output) =>
    tokens.length ? [singleRequest(run.request, output, forced.slice(0, tokens.length), tokens.length)] : [],
  );
  const generating = wasCutOff && parts.length ? parts : [run.request];
  return run.choices ? [...generating, run.choices.request] : generating;
}
