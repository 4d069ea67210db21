// What the page knows of the server: the facts that pages.py gives, and the models on offer.

import { call } from "./api.js";
import { Refusal } from "./errors.js";
import { session, state } from "./state.js";

// Comes before all work, since the page may have been open while the server was started with another model.
export async function connect(signal) {
  const { data: cards } = await call({ path: "v1/models" }, signal);
  const [base] = cards;
  const isKnown = session.server?.started === base.created;
  const facts = isKnown ? session.server : await call({ path: "playground/model" }, signal);
  session.server = {
    ...facts,
    specialIds: new Set(facts.specialIds),
    started: base.created,
    name: base.id,
    contextLength: base.max_model_len,
    adapters: cards.filter((card) => card.parent).map((card) => card.id),
  };
  session.asksForKey = false;
  if (!session.server.adapters.length) state.settings.model = "";
}

export function checkVocabulary(run) {
  if (run.vocabularyId !== session.server.vocabularyId) {
    throw new Refusal(`These tokens are from ${run.request.body.model}, and the server now has another vocabulary.`);
  }
}

// A token carries its bytes, so that it can be drawn without the server.
export function tokenOf(id, logprob) {
  const { vocabulary, specialIds } = session.server;
  return { id, logprob, bytes: vocabulary[id], ...(specialIds.has(id) && { isSpecial: true }) };
}
