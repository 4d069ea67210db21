// Picks a token, and goes on from one of its alternatives.

import { fetchAlternatives } from "../alternatives.js";
import { checkVocabulary, connect } from "../connection.js";
import { Refusal } from "../errors.js";
import { generate } from "../generation.js";
import { branchRequest, isSameRequest } from "../requests.js";
import { forkOf, isScoredText, removeIfLeaf, runById } from "../runs.js";
import { reveal, state } from "../state.js";
import { action, task } from "./action.js";
import { PICKED } from "./showing.js";

let picking = new AbortController();

export const pick = action(async (run, output, at) => {
  picking.abort();
  picking = new AbortController();
  const { signal } = picking;
  const dock = { kind: "alternatives", run: run.id, output, at };
  state.dock = dock;
  reveal(PICKED);
  try {
    await connect(signal);
    checkVocabulary(run);
    dock.rows = await fetchAlternatives(run, output, at, signal);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    dock.error = error.message;
  }
});

// The alternatives stay open, now at the branch's own token, so that one after another can be tried.
export const branch = task(async (signal, dock, id) => {
  const from = runById(dock.run);
  checkVocabulary(from);
  const request = branchRequest(from, dock.output, dock.at, id);
  const moveTo = (run) => {
    state.shown[run.mode] = run.id;
    if (state.dock === dock) Object.assign(dock, { run: run.id, output: 0, at: forkOf(run) });
    reveal(PICKED);
  };
  const twin = state.runs.findLast((run) => run.root === from.root && isSameRequest(run.request, request));
  if (twin?.status === "done") return moveTo(twin);
  const { mode, text, follows, dropped } = from;
  const parent = dock.at === forkOf(from) ? from.parent : from.id;
  const settings = isScoredText(from) ? { ...state.settings, model: from.settings.model } : from.settings;
  await generate({ mode, text, follows, dropped, parent, settings, request }, signal, (run) => {
    moveTo(run);
    if (twin) removeIfLeaf(twin); // It was cut off, and the new run repeats it.
  });
});
