// Streams a request's outputs into a run. An output is
// {tokens, content, reasoning, answerStart, finishReason, stopReason, score}.

import { openStream } from "./api.js";
import { tokenOf } from "./connection.js";
import { Refusal, wasAborted } from "./errors.js";
import { textOf } from "./pieces.js";
import { amended } from "./requests.js";
import { addRun } from "./runs.js";
import { weighChoices } from "./scoring.js";
import { changed } from "./state.js";

const LEAD_TOKENS = 60;
const RULED_OUT = "The controls rule out this token here.";

// A refused request makes no run. Once there is a run, it keeps its own error.
export async function generate(fields, signal, onAccepted) {
  const chunks = await openStream(amended(fields.request, { return_token_ids: true }), signal);
  const run = addRun(fields);
  onAccepted(run);
  changed();
  try {
    for await (const chunk of chunks) {
      absorb(run, chunk);
      changed();
    }
    if (run.outputs.some((output) => output.finishReason === "abort")) throw new Refusal("The server broke off.");
    run.status = "done";
  } catch (error) {
    if (!(error instanceof Refusal || wasAborted(error))) throw error;
    run.status = wasAborted(error) ? "stopped" : "failed";
    if (run.status === "failed") run.error = error.message.startsWith("forced_token_ids") ? RULED_OUT : error.message;
  }
  if (run.status === "done" && run.request.body.structured_outputs?.choice) {
    run.choices = await weighChoices(run, signal);
  }
}

function absorb(run, chunk) {
  const [choice] = chunk.choices;
  const promptIds = chunk.prompt_token_ids ?? choice.prompt_token_ids;
  if (promptIds) {
    run.promptIds = promptIds;
    run.lead = leadOf(promptIds);
  }
  while (run.outputs.length <= choice.index) run.outputs.push({ tokens: [], content: "", reasoning: "" });
  const output = run.outputs[choice.index];
  const logprobs = choice.logprobs?.token_logprobs ?? choice.logprobs?.content.map((entry) => entry.logprob);
  choice.token_ids?.forEach((id, at) => output.tokens.push(tokenOf(id, logprobs[at])));
  if (choice.delta) absorbMessage(output, choice);
  if (choice.finish_reason) {
    Object.assign(output, { finishReason: choice.finish_reason, stopReason: choice.stop_reason, score: choice.score });
  }
}

// The end of the prompt as the model saw it, which token healing shortens.
function leadOf(promptIds) {
  const text = textOf(promptIds.slice(-LEAD_TOKENS).map((id) => tokenOf(id)));
  return promptIds.length > LEAD_TOKENS ? `…${text}` : text;
}

// Only the last chunk says which tokens are the answer. Until then, the length of its text does.
function absorbMessage(output, { delta, token_parts: parts }) {
  const hadAnswer = Boolean(output.content);
  output.content += delta.content ?? "";
  output.reasoning += delta.reasoning ?? "";
  if (parts?.some((part) => part.type === "reasoning")) {
    output.answerStart = parts.find((part) => part.type === "content")?.start ?? output.tokens.length;
  } else if (output.reasoning && !hadAnswer) {
    output.answerStart = startOfEnding(output.tokens, output.content);
  }
}

function startOfEnding(tokens, text) {
  let start = tokens.length;
  let left = new TextEncoder().encode(text).length;
  while (left > 0 && start > 0) left -= tokens[--start].bytes.length;
  return start;
}
