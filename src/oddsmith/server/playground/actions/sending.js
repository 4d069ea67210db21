// Sends what has been typed: a prompt, a message or a text to score.

import { isOverflow, turnsToDrop } from "../context.js";
import { Refusal } from "../errors.js";
import { generate } from "../generation.js";
import { chatRequest, promptRequest } from "../requests.js";
import { addRun, chosenReply, shownRun } from "../runs.js";
import { scoreText } from "../scoring.js";
import { session, state } from "../state.js";
import { action, task } from "./action.js";
import { turnToShown } from "./showing.js";

const withSettings = (mode, fields) => ({ ...fields, mode, settings: { ...state.settings } });

const sendPrompt = task(async (signal, text) => {
  await generate(withSettings("prompt", { text, request: promptRequest(text) }), signal, turnToShown);
});

const sendText = task(async (signal, text) => {
  addRun({ ...withSettings("score", { text }), ...(await scoreText(text, signal)) });
  turnToShown();
});

// A turn is {text, parent, follows, dropped}, as a run has them.
const sendTurn = task(async (signal, turn, { shortens = false } = {}) => {
  const sent = shortens ? { ...turn, dropped: await turnsToDrop(turn, signal) } : turn;
  const onAccepted = () => {
    if (state.drafts.chat === turn.text) state.drafts.chat = ""; // Unless the next is being typed already.
    turnToShown();
  };
  try {
    await generate(withSettings("chat", { ...sent, request: chatRequest(sent) }), signal, onAccepted);
  } catch (error) {
    if (!isOverflow(error) || !turn.follows) throw error;
    const refusal = new Refusal(`The chat has outgrown the model's context of ${session.server.contextLength} tokens.`);
    refusal.remedy = { label: "Leave out the oldest turns, and send", apply: () => sendTurn(turn, { shortens: true }) };
    throw refusal;
  }
});

function sendMessage(text) {
  const last = shownRun();
  return sendTurn({ text, parent: last?.id, follows: chosenReply(last), dropped: last?.dropped ?? 0 });
}

const SENDERS = { prompt: sendPrompt, chat: sendMessage, score: sendText };

export const submit = action(() => {
  const text = state.drafts[state.mode];
  if (text) return SENDERS[state.mode](text);
  if (!session.work) throw new Refusal("Type something first.");
});

export const retry = ({ id, text, follows, dropped }) => sendTurn({ text, parent: id, follows, dropped });
export const stop = action(() => session.work?.abort());
