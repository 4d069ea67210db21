// What is on show: one run, or the conversation that leads to it.

import { useSettings } from "../actions/editing.js";
import { retry } from "../actions/sending.js";
import { copyCode, showUnit } from "../actions/showing.js";
import { h } from "../dom.js";
import { chosenReply, isScoredText, shownRun, turnsThrough } from "../runs.js";
import { state } from "../state.js";
import { printable } from "./format.js";
import { runView } from "./run.js";
import { legend } from "./tokens.js";
import { button, segmented } from "./widgets.js";

const INVITATIONS = {
  prompt: "Each token is shaded by its probability. Pick one to see what else the model might have written.",
  chat: "Pick any token of a reply to see its alternatives, and to take the chat another way.",
  score: "See which tokens or words of your own text surprise the model, and what it expected there.",
};
const UNITS = { token: "By token", word: "By word" };

function tools(run) {
  const quiet = (label, onclick) => button(label, onclick, { class: "quiet" });
  return h(
    "div",
    { class: "row tools" },
    isScoredText(run) && segmented("unit", "Shading", UNITS, state.unit, showUnit),
    legend(),
    h(
      "div",
      { class: "row" },
      run.mode === "chat" && quiet("Try again", () => retry(run)),
      quiet("Use its settings", () => useSettings(run)),
      quiet("Copy as curl", () => copyCode("curl")),
      quiet("Copy as Python", () => copyCode("python")),
    ),
  );
}

function conversation(last) {
  return turnsThrough(chosenReply(last)).map(({ run, output }, number) =>
    h(
      "section",
      { class: number < last.dropped ? "turn dropped" : "turn" },
      number < last.dropped && h("p", { class: "hint" }, "Left out, to fit the context"),
      h("div", { class: "message" }, printable(run.text)),
      run === last ? runView(run) : runView(run, output),
      run === last && tools(run),
    ),
  );
}

function content(run) {
  if (!run) return h("p", { class: "invitation" }, INVITATIONS[state.mode]);
  return run.mode === "chat" ? conversation(run) : h("section", { class: "turn" }, runView(run), tools(run));
}

// Another tree gets another element, which starts at its top.
export function results() {
  const run = shownRun();
  return h("div", { id: "results", key: run?.root, tabindex: -1 }, content(run));
}
