// What the user can do.

import { action, task } from "./action.js";
import { fetchAlternatives } from "./alternatives.js";
import { toJson } from "./api.js";
import { checkVocabulary, connect } from "./connection.js";
import { isOverflow, turnsToDrop } from "./context.js";
import { Refusal } from "./errors.js";
import { generate } from "./generation.js";
import { branchRequest, chatRequest, promptRequest, repeatingRequests } from "./requests.js";
import { addRun, chosenReply, forkOf, isScoredText, removeTree, runById, shownRun } from "./runs.js";
import { scoreText } from "./scoring.js";
import { asCurl, asPython } from "./snippets.js";
import { reveal, session, state } from "./state.js";
import { saveKey } from "./storage.js";

const PICKED = ".piece[aria-pressed=true]";
let picking = new AbortController();

function dropAlternatives() {
  picking.abort();
  if (state.dock?.kind === "alternatives") state.dock = null;
}

function revealShown() {
  dropAlternatives();
  reveal("#results > :last-child");
}

// Editing

export const edit = action((part, name, text) => {
  state[part][name] = text;
  if (session.error?.place === name) session.error = null;
});

export const editKey = action((key) => {
  session.key = key;
  saveKey(key);
});

export const reconnect = action(async () => {
  await connect();
  session.error = null;
});

export const useSettings = action((run) => {
  Object.assign(state.settings, run.settings);
  if (run.mode !== "chat") state.drafts[run.mode] = run.text;
  state.pane = "settings";
});

// Moving about

export const showMode = action((mode) => {
  Object.assign(state, { mode, pane: "output" });
  if (!session.error?.place) session.error = null;
  revealShown();
});

export const showPane = action((pane) => (state.pane = pane));
export const showUnit = action((unit) => (state.unit = unit));
export const chooseOutput = action((run, output) => (run.chosen = output));

export const showRun = action((run) => {
  state.shown[state.mode] = run.id;
  state.pane = "output";
  revealShown();
});

export const newChat = action(() => {
  session.work?.abort();
  delete state.shown.chat;
  session.error = null;
  state.dock = null;
  reveal("[name=chat]", { takesFocus: true });
});

export const deleteTrees = action((roots) => {
  if (state.runs.some((run) => roots.includes(run.root) && run.status === "running")) session.work.abort();
  roots.forEach(removeTree);
});

// Generating

export const stop = action(() => session.work?.abort());

function draft() {
  const text = state.drafts[state.mode];
  if (!text.trim() && (state.mode !== "prompt" || !text)) throw new Refusal("Type something first.");
  return text;
}

function nextTurn() {
  const last = shownRun();
  return { text: draft(), parent: last?.id, follows: chosenReply(last), dropped: last?.dropped ?? 0 };
}

async function sendTurn(turn, signal) {
  const fields = { ...turn, mode: "chat", settings: { ...state.settings }, request: chatRequest(turn) };
  const onAccepted = () => {
    if (state.drafts.chat === turn.text) state.drafts.chat = ""; // Unless the next is being typed already.
    revealShown();
  };
  try {
    await generate(fields, signal, onAccepted);
  } catch (error) {
    if (!isOverflow(error) || !turn.follows) throw error;
    const refusal = new Refusal(`The chat has outgrown the model's context of ${session.server.contextLength} tokens.`);
    refusal.remedy = { label: "Leave out the oldest turns, and send", apply: () => sendShortened(turn) };
    throw refusal;
  }
}

const sendShortened = task(async (signal, turn) => {
  await sendTurn({ ...turn, dropped: await turnsToDrop(turn, signal) }, signal);
});

export const submit = task(async (signal) => {
  const fields = { mode: state.mode, text: draft(), settings: { ...state.settings } };
  if (state.mode === "chat") {
    await sendTurn(nextTurn(), signal);
  } else if (state.mode === "prompt") {
    await generate({ ...fields, request: promptRequest(fields.text) }, signal, revealShown);
  } else {
    addRun({ ...fields, ...(await scoreText(fields.text, signal)) });
    revealShown();
  }
});

export const retry = task((signal, { id, text, follows, dropped }) =>
  sendTurn({ text, parent: id, follows, dropped }, signal),
);

// Tokens

export const pick = action(async (run, output, at) => {
  dropAlternatives();
  picking = new AbortController();
  const { signal } = picking;
  const dock = { kind: "alternatives", run: run.id, output, at };
  state.dock = dock;
  reveal(PICKED);
  try {
    await connect(signal);
    checkVocabulary(run);
    dock.rows = await fetchAlternatives(run, output, at, signal);
    reveal(PICKED);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    dock.error = error.message;
  }
});

// The alternatives stay open, now at the branch's own token, so that one after another can be tried.
const startBranch = task(async (signal, dock, id) => {
  const from = runById(dock.run);
  checkVocabulary(from);
  const request = branchRequest(from, dock.output, dock.at, id);
  const moveTo = (run) => {
    state.shown[run.mode] = run.id;
    if (state.dock === dock) state.dock = { ...dock, run: run.id, output: 0, at: forkOf(run) };
    reveal(PICKED);
  };
  const isTwin = (run) => run.root === from.root && toJson(run.request.body) === toJson(request.body);
  const twin = state.runs.findLast(isTwin);
  if (twin?.status === "done") return moveTo(twin);
  const { mode, text, follows, dropped } = from;
  const settings = isScoredText(from) ? { ...state.settings } : from.settings;
  const fields = { mode, text, follows, dropped, settings, request, parent: from.id };
  await generate(fields, signal, moveTo);
});

// A second click on an alternative leaves its branch to be written.
export function branch(dock, id) {
  const run = runById(dock.run);
  const isUnderWay = run.status === "running" && forkOf(run) === dock.at && run.request.body.forced_token_ids.at(-1) === id;
  if (!isUnderWay) startBranch(dock, id);
}

export const closeDock = action(() => {
  document.querySelector(PICKED)?.focus();
  dropAlternatives();
  state.dock = null;
});

// Code

export function codeOf(run, language) {
  const write = language === "curl" ? asCurl : asPython;
  return write(repeatingRequests(run), Boolean(session.key.trim()));
}

export const copyCode = action(async (language) => {
  dropAlternatives();
  state.dock = { kind: "code", language };
  const code = codeOf(shownRun(), language);
  // A page that is not served securely has no clipboard.
  const wasAllowed = await navigator.clipboard?.writeText(code).then(() => true, () => false);
  session.copied = { code, wasAllowed };
});
