// The trees of runs, newest first. A chat's turns stand in line, and branches are indented.

import { deleteTrees, showRun } from "../actions/showing.js";
import { h } from "../dom.js";
import { readable, textOf } from "../pieces.js";
import { forkOf, isNextTurn, isScoredText } from "../runs.js";
import { state } from "../state.js";
import { printable, quoted } from "./format.js";
import { button } from "./widgets.js";

const PREVIEW_TOKENS = 14;
const PREVIEW_CHARACTERS = 80;

function entry(run) {
  const fork = forkOf(run);
  const { tokens = [], answerStart = 0 } = run.outputs[run.chosen] ?? {};
  const start = fork < 0 ? answerStart : fork + 1;
  const preview = textOf(tokens.slice(start, start + PREVIEW_TOKENS).filter((token) => !token.isSpecial));
  const title = fork < 0 ? run.text.slice(0, PREVIEW_CHARACTERS) : `→ ${quoted(readable(tokens[fork]?.bytes ?? ""))}`;
  const lines = [h("span", {}, printable(title)), !isScoredText(run) && h("small", {}, printable(preview))];
  return button(lines, () => showRun(run), { class: "entry", "aria-current": run.id === state.shown[state.mode] });
}

function line(run, childrenOf) {
  const children = childrenOf.get(run.id) ?? [];
  const next = children.find(isNextTurn);
  const branches = children.filter((child) => child !== next).flatMap((child) => line(child, childrenOf));
  const own = h("li", {}, entry(run), branches.length && h("ul", {}, branches));
  return [own, ...(next ? line(next, childrenOf) : [])];
}

export function history() {
  const childrenOf = Map.groupBy(state.runs.filter((run) => run.mode === state.mode), (run) => run.parent);
  const roots = (childrenOf.get(undefined) ?? []).toReversed();
  const deleteAll = () => confirm("Delete all that is listed here?") && deleteTrees(roots.map((run) => run.id));
  const tree = (root) =>
    h(
      "div",
      { class: "tree" },
      h("ul", {}, line(root, childrenOf)),
      button("×", () => deleteTrees([root.id]), { class: "quiet delete", "aria-label": "Delete", title: "Delete" }),
    );
  const heading = [h("h2", {}, "History"), roots.length && button("Delete all", deleteAll, { class: "quiet" })];
  return h(
    "nav",
    { id: "history", "aria-label": "History" },
    h("div", { class: "row" }, heading),
    roots.length ? roots.map(tree) : h("p", { class: "hint" }, "Each result and its branches are kept here."),
  );
}
