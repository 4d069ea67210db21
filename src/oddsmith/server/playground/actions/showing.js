// Changes to what is on show.

import { removeTree, shownRun } from "../runs.js";
import { codeOf } from "../snippets.js";
import { reveal, session, state } from "../state.js";
import { action } from "./action.js";

export const PICKED = ".piece[aria-pressed=true]";

// For when another run has come on show. Code stays open, since it follows the run.
export function turnToShown() {
  if (state.dock?.kind === "alternatives") state.dock = null;
  reveal("[data-mode=chat] .tools");
}

export const showPane = action((pane) => (state.pane = pane));
export const showUnit = action((unit) => (state.unit = unit));
export const chooseOutput = action((run, output) => (run.chosen = output));

export const showMode = action((mode) => {
  Object.assign(state, { mode, pane: "output" });
  if (!session.error?.place) session.error = null;
  turnToShown();
});

export const showRun = action((run) => {
  state.shown[state.mode] = run.id;
  state.pane = "output";
  turnToShown();
});

export const newChat = action(() => {
  session.work?.abort();
  session.error = null;
  delete state.shown.chat;
  state.dock = null;
  reveal("[name=chat]", { takesFocus: true });
});

export const deleteTrees = action((roots) => {
  const inUse = state.runs.filter((run) => run.status === "running" || run === shownRun());
  if (inUse.some((run) => roots.includes(run.root))) session.work?.abort();
  session.error = null;
  roots.forEach(removeTree);
});

export const copyCode = action(async (language) => {
  state.dock = { kind: "code", language };
  const code = codeOf(shownRun(), language);
  // A page that is not served securely has no clipboard.
  const wasAllowed = await navigator.clipboard?.writeText(code).then(() => true, () => false);
  session.copied = { code, wasAllowed };
});

export const closeDock = action(() => {
  document.querySelector(PICKED)?.focus();
  state.dock = null;
});
