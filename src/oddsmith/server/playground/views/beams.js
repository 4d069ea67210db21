// A beam search as a tree. Beams that start alike share a trunk.

import { h } from "../dom.js";
import { outputPieces } from "../pieces.js";
import { idsOf } from "../requests.js";
import { printable } from "./format.js";
import { moveByKey, pieceView } from "./tokens.js";

function beamsOf(run) {
  return run.outputs.map((output, index) => {
    const pieces = outputPieces(output);
    return { index, pieces, keys: pieces.map((piece) => idsOf(output.tokens.slice(piece.start, piece.end)).join()) };
  });
}

// `leaf` draws what follows the beam with a given index.
export function beamTree(run, lead, leaf) {
  function branches(beams, depth) {
    const groups = Map.groupBy(beams, (beam) => beam.keys[depth] ?? beam);
    return h("ul", {}, [...groups.values()].map((group) => branch(group, depth)));
  }

  function branch(beams, start) {
    const [best] = beams;
    let end = start;
    while (end < best.keys.length && beams.every((beam) => beam.keys[end] === best.keys[end])) end += 1;
    const indexes = beams.map((beam) => beam.index);
    const view = (piece) =>
      pieceView(run, indexes, piece, { isTabStop: best.index === 0 && piece.start === 0, lineBreak: "↵" });
    const stretch = h("span", {}, best.pieces.slice(start, end).map(view));
    if (beams.length > 1) return h("li", {}, stretch, branches(beams, end));
    return h("li", {}, stretch, leaf(best.index));
  }

  const root = lead && h("div", { class: "lead" }, printable(lead.trimEnd()));
  return h("div", { class: "passage beams", onkeydown: moveByKey }, root, branches(beamsOf(run), 0));
}
