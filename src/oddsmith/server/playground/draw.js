// Builds elements. Text only ever enters the page as text nodes.

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const printable = (text) =>
  text.replace(/[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

export const quoted = (text) => printable(JSON.stringify(text));

export function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return `${share >= 1 ? share.toFixed(1) : share >= 0.001 ? share.toPrecision(2) : share && "<0.001"}%`;
}

export function shaded({ text, logprob }, lineBreak = "↵\n") {
  const shade = [0.5, 0.1, 0.01, 0.001].filter((limit) => Math.exp(logprob) < limit).length;
  const visible = printable(text).replaceAll("\n", lineBreak) || "◌"; // Part of a character has no text of its own.
  return element("span", { class: `shade${shade}`, title: `${quoted(text)} ${percent(logprob)}` }, visible);
}

// Beams are {tokens, score, ending}, best first. Those that start alike share a trunk.
export function beamTree(prompt, beams) {
  const branches = (group, depth) => {
    const byToken = new Map();
    for (const beam of group) {
      const key = beam.tokens[depth]?.id ?? beam;
      byToken.set(key, [...(byToken.get(key) ?? []), beam]);
    }
    return element("ul", {}, ...[...byToken.values()].map((part) => branch(part, depth)));
  };
  const branch = (group, start) => {
    const [best] = group;
    let end = start;
    while (end < best.tokens.length && group.every((beam) => beam.tokens[end]?.id === best.tokens[end].id)) end++;
    const run = element("div", {}, ...best.tokens.slice(start, end).map((token) => shaded(token, "↵")));
    if (group.length > 1) return element("li", {}, run, branches(group, end));
    run.append(element("span", { class: "score" }, `#${beams.indexOf(best) + 1} score ${best.score.toFixed(3)}, ${best.ending}`));
    return element("li", {}, run);
  };
  return element("ul", { class: "tree" }, element("li", {}, element("div", { class: "muted" }, printable(prompt)), branches(beams, 0)));
}
