// One run: its samples, its beams or its scored text, and what is said about them.

import { chooseOutput } from "../actions/showing.js";
import { h } from "../dom.js";
import { outputPieces } from "../pieces.js";
import { seedOf } from "../requests.js";
import { isBeamSearch, isScoredText } from "../runs.js";
import { state } from "../state.js";
import { beamTree } from "./beams.js";
import { counted, percent, quoted } from "./format.js";
import { passage } from "./tokens.js";
import { button, measure, table } from "./widgets.js";

const UNFINISHED = { running: "running", stopped: "stopped", failed: "cut off" };

const leadOf = (run) => run.mode !== "chat" && run.lead;
const footer = (text, ...more) => h("footer", {}, h("span", { role: "status" }, text), more);
const placeholder = (text) => h("article", { class: "output" }, footer(text));

function ending(run, { tokens, finishReason, stopReason }) {
  if (!finishReason || finishReason === "abort") return UNFINISHED[run.status];
  if (finishReason === "length") return tokens.length < run.request.body.max_tokens ? "no room left" : "at Max tokens";
  return typeof stopReason === "string" ? `ended at ${quoted(stopReason)}` : "ended by the model";
}

function chooser(run, output) {
  if (run.mode !== "chat" || run.outputs.length < 2) return null;
  return button("Go on from this", () => chooseOutput(run, output), { "aria-pressed": String(output === run.chosen) });
}

function sample(run, index, canChoose) {
  const output = run.outputs[index];
  const { tokens, answerStart = 0 } = output;
  const pieces = outputPieces(output);
  const thinking = h(
    "details",
    { class: "thinking", open: true },
    h("summary", {}, `Thinking, ${counted(answerStart, "token")}`),
    passage(run, index, pieces.filter((piece) => piece.start < answerStart)),
  );
  const seed = run.request.body.seed && `seed ${seedOf(run.request, index)}`;
  const facts = [counted(tokens.length, "token"), ending(run, output), seed].filter(Boolean);
  return h(
    "article",
    { class: "output" },
    answerStart && thinking,
    passage(run, index, pieces.filter((piece) => piece.start >= answerStart), leadOf(run)),
    footer(facts.join(" · "), canChoose && chooser(run, index)),
  );
}

function beams(run) {
  if (run.status !== "done") return placeholder(run.status === "running" ? "Searching…" : "The search did not end.");
  const leaf = (index) => {
    const output = run.outputs[index];
    const facts = `#${index + 1} score ${output.score.toFixed(3)}, ${ending(run, output)}`;
    return h("span", { class: "leaf" }, h("span", { class: "score" }, facts), chooser(run, index));
  };
  const about = `${counted(run.outputs.length, "beam")} · score = logprob / length ^ length penalty`;
  return h("article", { class: "output" }, beamTree(run, leadOf(run), leaf), footer(about));
}

function scoredText(run) {
  const [output] = run.outputs;
  const logprobs = output.tokens.map((token) => token.logprob).filter((logprob) => logprob !== undefined);
  const total = logprobs.reduce((sum, logprob) => sum + logprob, 0);
  const perplexity = Math.exp(-total / logprobs.length);
  const scope = `${counted(logprobs.length, "token")} after the first`;
  const facts = [`Perplexity ${perplexity.toFixed(2)}`, `logprob ${total.toFixed(2)}`, scope];
  const pieces = state.unit === "word" ? run.words : outputPieces(output);
  return h("article", { class: "output" }, passage(run, 0, pieces), footer(facts.join(" · ")));
}

function choices(run) {
  const { rows } = run.choices;
  const total = rows.reduce((sum, row) => sum + row.probability, 0);
  const row = ({ text, probability }) =>
    h(
      "tr",
      {},
      h("td", {}, h("code", {}, quoted(text))),
      h("td", {}, measure(probability, "own")),
      h("td", {}, measure(probability / total || 0, "after")),
    );
  const given = run.outputs[0].answerStart ? "After the first output's thinking, the" : "The";
  return h(
    "article",
    { class: "output choices" },
    table(["Choice", "The model's own", "Among the choices"], rows.map(row)),
    h("footer", {}, `${given} choices hold ${percent(total)} of the model's probability.`),
  );
}

// In a chat's earlier turns, `only` is the output that it went on from.
function outputs(run, only) {
  if (isScoredText(run)) return [scoredText(run)];
  if (isBeamSearch(run) && only === undefined) return [beams(run)];
  if (!run.outputs.length) return [placeholder(`0 tokens · ${UNFINISHED[run.status]}`)];
  if (only !== undefined) return [sample(run, only, false)];
  return run.outputs.map((_, index) => sample(run, index, true));
}

export function runView(run, only) {
  return h(
    "div",
    { class: "run", "aria-busy": String(run.status === "running") },
    run.settings.model && h("p", { class: "hint" }, `With the adapter ${run.settings.model}`),
    h("div", { class: "outputs" }, outputs(run, only)),
    run.error && h("div", { class: "notice failure", role: "alert" }, run.error),
    run.choices && choices(run),
  );
}
