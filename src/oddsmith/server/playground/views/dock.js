// The panel that stays in view under the results: a token's alternatives, or code.

import { branch, pick } from "../actions/branching.js";
import { stop } from "../actions/sending.js";
import { closeDock } from "../actions/showing.js";
import { h } from "../dom.js";
import { completedBy, piecesOf, readable } from "../pieces.js";
import { isScoredText, runById, shownRun } from "../runs.js";
import { codeOf } from "../snippets.js";
import { session, state } from "../state.js";
import { percent, quoted } from "./format.js";
import { holds } from "./tokens.js";
import { button, measure, table } from "./widgets.js";

const nameOf = ({ bytes, isSpecial }) => (isSpecial ? readable(bytes) : quoted(readable(bytes)));

function panel(label, heading, body) {
  const close = button("×", () => closeDock(), { class: "quiet close", "aria-label": "Close", title: "Esc" });
  const stopper = session.work && button("Stop", () => stop(), { class: "quiet stop" }); // Where it hides the composer.
  return h(
    "section",
    { id: "dock", "aria-label": label },
    h("div", { class: "row heading" }, h("div", { class: "row" }, heading), stopper, close),
    h("div", { class: "body" }, body),
  );
}

// A word or a character can have several tokens, each with its own alternatives.
function heading({ output, at }, run, tokens) {
  const pieces = isScoredText(run) && state.unit === "word" ? run.words : piecesOf(tokens);
  const piece = pieces.find((one) => holds(one, at));
  if (!piece) return [h("h2", {}, `Token ${at + 1}`)];
  const title = h("h2", {}, `Token ${at + 1}: `, h("code", {}, piece.isSpecial ? piece.text : quoted(piece.text)));
  const chip = (token, offset) =>
    button(nameOf(token), () => pick(run, output, piece.start + offset), {
      class: "token",
      "aria-pressed": String(piece.start + offset === at),
    });
  const parts = piece.end - piece.start > 1 ? tokens.slice(piece.start, piece.end).map(chip) : [];
  return [title, h("span", { class: "hint" }, percent(Math.exp(piece.logprob))), ...parts];
}

function alternativeRow(dock, tokens, row) {
  const character = completedBy(tokens.slice(0, dock.at), row.bytes);
  const name = character ? `${nameOf(row)} → ${character}` : nameOf(row);
  const offer = button(name, () => branch(dock, row.id), {
    class: "token",
    "aria-label": `Continue from ${name}`,
    "aria-current": row.id === tokens[dock.at]?.id,
  });
  const after = row.isBanned ? "ruled out" : measure(Math.exp(row.after ?? -Infinity), "after");
  return h(
    "tr",
    { class: row.isBanned && "banned" },
    h("td", {}, row.isBanned ? h("code", {}, name) : offer),
    h("td", {}, measure(Math.exp(row.logprob), "own")),
    "isBanned" in row && h("td", {}, after),
  );
}

function moveAmongRows(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  const offers = [...event.currentTarget.querySelectorAll("button")];
  offers[offers.indexOf(event.target) + step]?.focus();
  event.preventDefault();
}

function alternatives(dock) {
  const run = runById(dock.run);
  const tokens = run.outputs[dock.output]?.tokens ?? [];
  const { rows, error } = dock;
  let body = h("p", { class: "hint" }, "Loading…");
  if (error) body = h("p", { class: "error", role: "alert" }, error);
  if (rows) {
    const headings = ["Continue from", "The model's own", ...("isBanned" in rows[0] ? ["After the controls"] : [])];
    const views = rows.map((row) => alternativeRow(dock, tokens, row));
    body = h("div", { onkeydown: moveAmongRows }, table(headings, views));
  }
  return panel("Alternatives", heading(dock, run, tokens), body);
}

function code({ language }, run) {
  const text = codeOf(run, language);
  const outcome = session.copied?.wasAllowed ? "Copied." : "The browser would not copy. Select the code.";
  const note = h("span", { class: "hint", role: "status" }, session.copied?.code === text && outcome);
  const title = h("h2", {}, language === "curl" ? "curl" : "Python");
  return panel("Code", [title, note], h("pre", { id: "code", tabindex: 0 }, text));
}

export function dock() {
  if (state.dock?.kind === "alternatives") return alternatives(state.dock);
  return state.dock && shownRun() && code(state.dock, shownRun());
}
