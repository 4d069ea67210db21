// What else could have stood at one position, before the controls and after them.

import { call } from "./api.js";
import { element, percent, quoted } from "./draw.js";

const TOP = 6;

async function lastPosition(body, signal) {
  const { choices } = await call("v1/completions", { ...body, return_tokens_as_token_ids: true }, signal);
  const entries = Object.entries(choices[0].logprobs.top_logprobs.at(-1));
  return new Map(entries.map(([name, logprob]) => [Number(name.replace("token_id:", "")), logprob]));
}

// Behind another token, since a tokenizer may drop the space at the start of a text.
async function textsOf(ids, signal) {
  const { tokens: lead } = await call("tokenize", { prompt: "a", add_special_tokens: false }, signal);
  const decode = async (tokens) => (await call("detokenize", { tokens: [...lead, ...tokens] }, signal)).prompt;
  const [start, ...texts] = await Promise.all([[], ...ids.map((id) => [id])].map(decode));
  return texts.map((text) => text.slice(start.length));
}

export async function fetchAlternatives(run, at, signal) {
  const earlier = run.tokens.slice(0, at).map((token) => token.id);
  const raw = { prompt: [...run.promptIds, ...earlier], max_tokens: 1, logprobs_mode: "raw_logprobs" };
  // Grammars and penalties tell output from prompt, so here the earlier tokens are replayed as output.
  const processed = { ...run.request.controls, prompt: run.promptIds, forced_token_ids: earlier, logprobs_mode: "processed_logprobs" };
  Object.assign(processed, { max_tokens: at + 1, min_tokens: Math.min(processed.min_tokens ?? 0, at + 1) });
  const both = (wanted) => Promise.all([raw, processed].map((body) => lastPosition({ ...body, ...wanted }, signal)));

  const tops = (await both({ logprobs: TOP })).flatMap((top) => [...top].sort((a, b) => b[1] - a[1]).slice(0, TOP));
  const ids = [...new Set([run.tokens[at].id, ...tops.filter(([, logprob]) => logprob > -9999).map(([id]) => id)])];
  const [[before, after], texts] = await Promise.all([both({ logprob_token_ids: ids }), textsOf(ids, signal)]);
  return ids.map((id, i) => ({ id, text: texts[i], before: before.get(id), after: after.get(id) })).sort((a, b) => b.before - a.before);
}

function measure(kind, logprob) {
  const bar = element("div", { class: "bar" });
  bar.style.width = `${100 * Math.exp(logprob)}%`;
  return element("td", { class: kind }, element("div", { class: "measure" }, logprob > -9999 ? percent(logprob) : "ruled out", bar));
}

export function drawAlternatives(alternatives, chosen, continueFrom) {
  const rows = alternatives.map(({ id, text, before, after }) => {
    const button = element("button", { "aria-label": `Continue from ${quoted(text)}`, "aria-current": id === chosen }, quoted(text));
    button.onclick = () => continueFrom(id, text);
    return element("tr", {}, element("td", {}, button), measure("before", before), measure("after", after));
  });
  const heads = ["Continue from", "The model's own", "After the controls"].map((name) => element("th", {}, name));
  return element("table", {}, element("tr", {}, ...heads), ...rows);
}
