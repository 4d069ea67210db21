// The probabilities of given text: a whole text by token and by word, and a list of choices.

import { call } from "./api.js";
import { tokenOf } from "./connection.js";
import { Refusal } from "./errors.js";
import { piecesOf } from "./pieces.js";
import { CHAT, idsOf, modelName, randomSeed, scoreRequest } from "./requests.js";
import { session } from "./state.js";

// Gives the fields of a run. Its seed is for its branches.
export async function scoreText(text, signal) {
  const model = modelName();
  const { tokens: ids } = await call({ path: "tokenize", body: { model, prompt: text } }, signal);
  checkLength(ids.length);
  const unitsOf = async (unit) => (await call(scoreRequest(model, text, unit), signal)).data[0].units;
  const units = await unitsOf("token");
  const words = await unitsOf("word");
  const unitAt = (at) => units[at - (ids.length - units.length)]; // The first token has none.
  const tokens = ids.map((id, at) => tokenOf(id, unitAt(at)?.logprob));
  const spans = piecesOf(tokens).map((piece) => ({ ...piece, offset: unitAt(piece.end - 1)?.end ?? 0 }));
  const request = scoreRequest(model, text, "token");
  return { request, status: "done", seed: randomSeed(), outputs: [{ tokens }], words: wordPieces(text, words, spans) };
}

function checkLength(count) {
  const most = session.server.contextLength;
  if (count < 2) throw new Refusal("Give it a second token, since nothing comes before the first.");
  if (count > most) {
    throw new Refusal(`The text has ${count} tokens, and the context holds ${most}. Use oddsmith inspect for it.`);
  }
}

// The words as pieces, and with no logprob what lies between them. Each span's `offset` is where its text ends.
function wordPieces(text, words, spans) {
  const characters = [...text]; // The server counts code points.
  const pieces = [];
  let [done, at] = [0, 0];
  for (const word of words) {
    while (spans[at].offset <= word.start) at += 1;
    const { start } = spans[at];
    while (spans[at].offset < word.end) at += 1;
    pieces.push({ text: characters.slice(done, word.start).join("") });
    pieces.push({ text: word.text, logprob: word.logprob, start, end: spans[at].end });
    done = word.end;
  }
  return [...pieces, { text: characters.slice(done).join("") }];
}

// A constrained sample is drawn a token at a time, which does not tell how likely a whole choice is.
export async function weighChoices(run, signal) {
  const { model, prompt, structured_outputs: constraint } = run.request.body;
  const [{ tokens, answerStart = 0 }] = run.outputs;
  const context = run.request.path === CHAT ? [...run.promptIds, ...idsOf(tokens.slice(0, answerStart))] : prompt;
  const texts = [...new Set(constraint.choice)];
  const requests = texts.map((continuation) => ({ context, continuation }));
  const request = { path: "v1/loglikelihood", body: { model, requests } };
  const { data } = await call(request, signal);
  const rows = data.map((result, at) => ({ text: texts[at], probability: unclaimed(result, data) }));
  return { request, rows: rows.sort((a, b) => b.probability - a.probability) };
}

// "New" does not get what belongs to "New York".
function unclaimed(result, results) {
  const begins = (short, long) =>
    short.token_ids.length < long.token_ids.length && short.token_ids.every((id, at) => id === long.token_ids[at]);
  const longer = results.filter((other) => begins(result, other));
  const nearest = longer.filter((other) => !longer.some((between) => begins(between, other)));
  return Math.max(0, nearest.reduce((left, other) => left - Math.exp(other.logprob), Math.exp(result.logprob)));
}
