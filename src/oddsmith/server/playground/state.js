// All that the page knows. `state` is saved, and `session` lasts until a reload.

import { FIELDS } from "./fields.js";
import { loadKey, loadState, saveState } from "./storage.js";

const SAVE_DELAY_MS = 500;

function restored(saved) {
  const initial = Object.fromEntries(FIELDS.map((field) => [field.name, field.initial ?? ""]));
  const interrupted = (run) => (run.status === "running" ? { ...run, status: "stopped" } : run);
  const isLoading = saved.dock?.kind === "alternatives" && !saved.dock.rows;
  return {
    mode: "prompt", // Or "chat", or "score".
    pane: "output", // Which of "history", "output" and "settings" a narrow screen shows.
    unit: "token", // How a scored text is shaded.
    drafts: {
      prompt: "The three largest cities in Europe are",
      chat: "Name three colours.",
      score: "The capital of France is Paris, and the capital of Italy is Oslo.",
    },
    shown: {}, // For each mode, the id of a run.
    lastId: 0,
    ...saved,
    settings: { ...initial, ...saved.settings }, // As they were typed.
    runs: (saved.runs ?? []).map(interrupted), // See runs.js.
    dock: isLoading ? null : saved.dock, // A token's alternatives, or code.
  };
}

export const state = restored(loadState() ?? {});

export const session = {
  key: loadKey(),
  asksForKey: false,
  server: null, // See connection.js.
  work: null, // The AbortController of what is being generated or scored.
  stalls: 0, // How many requests have long been without an answer.
  error: null,
  copied: null, // The code that was last copied, and whether the browser allowed it.
  isSaved: true,
  reveals: [],
};

let listener = () => {};
let saving = null;

export function onChange(callback) {
  listener = callback;
}

export function changed() {
  saving ??= setTimeout(save, SAVE_DELAY_MS);
  listener();
}

// Scrolls to an element once it has been drawn.
export function reveal(selector, { takesFocus = false } = {}) {
  session.reveals.push({ selector, takesFocus });
}

function save() {
  if (saving === null) return;
  clearTimeout(saving);
  saving = null;
  session.isSaved = saveState(state);
  listener();
}

addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);
