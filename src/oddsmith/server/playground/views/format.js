// Numbers and text as the page writes them.

const CONTROLS = /[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

export const printable = (text) => text.replace(CONTROLS, escaped);
export const quoted = (text) => printable(JSON.stringify(text));
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function percent(probability) {
  const share = 100 * probability;
  if (share >= 99.95) return "100%";
  if (share >= 1) return `${share.toFixed(1)}%`;
  if (share >= 0.0001) return `${share.toPrecision(2)}%`;
  return share ? `${share.toExponential(1)}%` : "0%";
}
