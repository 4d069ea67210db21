// Shaded pieces that can be picked. Those of one output are one stop for Tab, and the arrow keys move among them.

import { pick } from "../actions/branching.js";
import { h } from "../dom.js";
import { forkOf } from "../runs.js";
import { SHADES } from "../shades.js";
import { state } from "../state.js";
import { percent, printable, quoted } from "./format.js";

const shadeOf = (probability) => SHADES.findLast((shade) => probability < shade.limit) ?? SHADES[0];
export const holds = (piece, at) => piece.start <= at && at < piece.end;

// A special token's name is drawn by the style sheet, so that it is neither read nor copied as text.
function content({ text, isSpecial, cutAt }, lineBreak) {
  if (isSpecial) return [];
  const visible = (part) => printable(part).replaceAll("\n", lineBreak);
  if (cutAt === undefined) return [visible(text)];
  return [visible(text.slice(0, cutAt)), h("s", { title: "Cut off by a stop string" }, visible(text.slice(cutAt)))];
}

// `outputs` are those of the run that share the piece.
export function pieceView(run, outputs, piece, { isTabStop, lineBreak = "↵\n" }) {
  const name = piece.isSpecial ? printable(piece.text) : undefined;
  if (piece.logprob === undefined) return h("span", { "data-special": name }, content(piece, "\n"));
  const { dock } = state;
  const isPicked = dock?.run === run.id && outputs.includes(dock.output) && holds(piece, dock.at);
  const probability = Math.exp(piece.logprob);
  const label = `${quoted(piece.text)} ${percent(probability)}`;
  const props = {
    class: holds(piece, forkOf(run)) ? "piece fork" : "piece",
    role: "button",
    tabindex: isTabStop ? 0 : -1,
    title: label,
    "aria-label": label,
    "aria-pressed": String(isPicked),
    "data-special": name,
    style: shadeOf(probability).css,
    onclick: () => pick(run, outputs[0], piece.start),
  };
  return h("span", props, content(piece, lineBreak));
}

export function passage(run, output, pieces, lead) {
  const first = pieces.find((piece) => piece.logprob !== undefined);
  return h(
    "div",
    { class: "passage", onkeydown: moveByKey },
    lead && h("span", { class: "lead" }, printable(lead)),
    pieces.map((piece) => pieceView(run, [output], piece, { isTabStop: piece === first })),
  );
}

export function moveByKey(event) {
  const pieces = [...event.currentTarget.querySelectorAll(".piece")];
  const at = pieces.indexOf(event.target);
  if (at < 0 || event.ctrlKey || event.metaKey || event.altKey) return;
  const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: pieces.length - 1 }[event.key];
  if (next !== undefined) pieces[next]?.focus();
  else if (event.key === "ArrowDown") document.querySelector("#dock tbody button")?.focus();
  else if (event.key === "Enter" || event.key === " ") event.target.click();
  else return;
  event.preventDefault();
}

export function legend() {
  return h("div", { class: "legend" }, SHADES.map(({ label, css }) => h("span", { style: css }, label)));
}
