// What else could have stood at one position. A row is {id, bytes, isSpecial, logprob, after, isBanned}.

import { call } from "./api.js";
import { tokenOf } from "./connection.js";
import { CHAT, COMPLETIONS, amended, idsOf, singleRequest } from "./requests.js";
import { isBeamSearch, isScoredText } from "./runs.js";
import { session } from "./state.js";

const MOST_ROWS = 6;
const IMPOSSIBLE = -9999; // How the server writes minus infinity.
// Other fields tell the output from the prompt. The earlier tokens are then replayed, which is slower than the cache.
const NEED_NO_REPLAY = new Set([
  "model", "prompt", "messages", "logprobs", "logprobs_mode", "max_tokens", "stop", "seed", "n", "forced_token_ids",
  "use_beam_search", "length_penalty", "temperature", "top_p", "top_k", "min_p", "repetition_penalty",
]);

// The logprobs at a request's last position, by token id. `wanted` is a count of the best, or a list of ids.
async function lastPosition(request, wanted, signal) {
  const counted = request.path === CHAT ? "top_logprobs" : "logprobs";
  const fields = { [Array.isArray(wanted) ? "logprob_token_ids" : counted]: wanted, return_tokens_as_token_ids: true };
  const [{ logprobs }] = (await call(amended(request, fields), signal)).choices;
  const entries = logprobs.content
    ? logprobs.content.at(-1).top_logprobs.map(({ token, logprob }) => [token, logprob])
    : Object.entries(logprobs.top_logprobs.at(-1));
  const possible = entries.filter(([, logprob]) => logprob > IMPOSSIBLE).sort((a, b) => b[1] - a[1]);
  return new Map(possible.map(([name, logprob]) => [Number(name.slice("token_id:".length)), logprob]));
}

// A request for each stage: the model alone, then bans and penalties, then temperature and its filters.
function stagesAt(run, output, at) {
  const earlier = idsOf(run.outputs[output].tokens.slice(0, at));
  const controls = { ...session.server.defaults, ...run.request.body };
  const { model, temperature, top_p, top_k, min_p, repetition_penalty } = controls;
  const asPrompt = { path: COMPLETIONS, body: { model, prompt: [...run.promptIds, ...earlier], max_tokens: 1 } };
  const raw = amended(asPrompt, { logprobs_mode: "raw_logprobs" });
  if (isScoredText(run)) return [raw];
  const controlled = Object.keys(controls).every((name) => NEED_NO_REPLAY.has(name))
    ? amended(asPrompt, { temperature, top_p, top_k, min_p, repetition_penalty })
    : singleRequest(run.request, output, earlier, at + 1);
  const filtered = amended(controlled, { logprobs_mode: "processed_logprobs" });
  const allowed = amended(filtered, { temperature: 0 });
  return temperature === 0 || isBeamSearch(run) ? [raw, allowed] : [raw, allowed, filtered];
}

export async function fetchAlternatives(run, output, at, signal) {
  const stages = stagesAt(run, output, at);
  const ask = (requests, wanted) => Promise.all(requests.map((request) => lastPosition(request, wanted, signal)));
  const { maxLogprobs } = session.server;
  const tops = await ask(stages.slice(0, 2), maxLogprobs < 0 ? MOST_ROWS : Math.min(MOST_ROWS, maxLogprobs));
  const ids = [...new Set([...tops.flatMap((top) => [...top.keys()]), run.outputs[output].tokens[at].id])];
  const [raw, allowed, filtered] = await ask(stages, ids);
  const rows = ids.map((id) => tokenOf(id, raw.get(id) ?? IMPOSSIBLE)).sort((a, b) => b.logprob - a.logprob);
  if (!allowed) return rows;
  const drawnFrom = filtered ?? (isBeamSearch(run) ? allowed : onlyTheBest(allowed));
  const judged = rows.map((row) => ({ ...row, isBanned: !allowed.has(row.id), after: drawnFrom.get(row.id) }));
  return [...judged.filter((row) => !row.isBanned), ...judged.filter((row) => row.isBanned)];
}

// At temperature 0, the server's processed logprobs stop short of the choice itself.
function onlyTheBest(logprobs) {
  const [best] = logprobs.keys();
  return new Map([[best, 0]]);
}
