// Fits a conversation that has outgrown the model's context.

import { call } from "./api.js";
import { Refusal } from "./errors.js";
import { chatRequest } from "./requests.js";
import { turnsThrough } from "./runs.js";
import { session } from "./state.js";

export const isOverflow = (error) => error.message.includes("context_length_exceeded");

// How many of the first turns must go, to leave room for a reply. It gets at most half of the context.
export async function turnsToDrop(turn, signal) {
  const { contextLength } = session.server;
  const earlier = turnsThrough(turn.follows).length;
  for (let dropped = turn.dropped + 1; dropped <= earlier; dropped += 1) {
    const { model, messages, reasoning_effort, max_tokens } = chatRequest({ ...turn, dropped }).body;
    const { count } = await call({ path: "tokenize", body: { model, messages, reasoning_effort } }, signal);
    const room = dropped === earlier ? 1 : Math.min(max_tokens, contextLength / 2);
    if (count + room <= contextLength) return dropped;
  }
  throw new Refusal(`This message is too long for the model's context of ${contextLength} tokens, even by itself.`);
}
