// The tree of all that was generated or scored. A run is one request and its outcome:
//
//   id, mode, text    `text` is the prompt, the user's message or the scored text
//   parent, root      the ids of the run that it came from, and of its tree's first
//   follows           in a chat, the reply before it as {run, output}
//   dropped           in a chat, how many of the first turns it leaves out
//   settings, request, vocabularyId, promptIds
//   status, error     "running", "done", "stopped" or "failed"
//   outputs, chosen   its samples or beams, and the one that a chat goes on from
//   words, choices    see scoring.js

import { session, state } from "./state.js";

// Browsers save about five million characters.
const MOST_CHARACTERS = 2_000_000;

export const runById = (id) => state.runs.find((run) => run.id === id);
export const shownRun = () => runById(state.shown[state.mode]);
export const isBeamSearch = (run) => Boolean(run.request.body.use_beam_search);
export const isScoredText = (run) => Boolean(run.words);
export const isNextTurn = (run) => run.follows !== undefined && run.parent === run.follows.run;
export const chosenReply = (run) => run && { run: run.id, output: run.chosen };

// Where a branch leaves its parent. Other runs have no such place.
export const forkOf = (run) => (run.request.body.forced_token_ids?.length ?? 0) - 1;

// The turns up to a reply, each as {run, output}.
export function turnsThrough(reply) {
  const turns = [];
  for (let link = reply; link; link = turns[0].run.follows) {
    turns.unshift({ run: runById(link.run), output: link.output });
  }
  return turns;
}

export function addRun(fields) {
  const id = ++state.lastId;
  const root = runById(fields.parent)?.root ?? id;
  const { vocabularyId } = session.server;
  const run = { id, root, vocabularyId, status: "running", promptIds: [], outputs: [], chosen: 0, ...fields };
  state.runs.push(run);
  state.shown[run.mode] = id;
  makeRoom();
  return run;
}

function keepOnly(isKept) {
  state.runs = state.runs.filter(isKept);
  if (state.dock?.run && !runById(state.dock.run)) state.dock = null;
}

export const removeTree = (root) => keepOnly((run) => run.root !== root);

export function removeIfLeaf(leaf) {
  if (!state.runs.some((run) => run.parent === leaf.id)) keepOnly((run) => run !== leaf);
}

// The oldest trees go first, and never one that is on show.
function makeRoom() {
  const kept = Object.values(state.shown).map((id) => runById(id)?.root);
  for (const root of new Set(state.runs.map((run) => run.root))) {
    if (JSON.stringify(state.runs).length <= MOST_CHARACTERS) return;
    if (!kept.includes(root)) removeTree(root);
  }
}
