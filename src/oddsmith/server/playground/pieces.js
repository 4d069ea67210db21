// From tokens to what is drawn. A piece is one token, or all that share a character.
// Bytes are strings with a character for each byte.

const WHOLE = /((?:[\0-\x7f]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})+)/;
const UNFINISHED = /(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})$/;
const CONTINUATION = /^[\x80-\xbf]/;
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

const codesOf = (bytes) => Array.from(bytes, (byte) => byte.charCodeAt(0));
const decoded = (bytes) => decoder.decode(new Uint8Array(codesOf(bytes)));
const inHex = (bytes) => bytes && `<${codesOf(bytes).map((code) => code.toString(16).toUpperCase()).join(" ")}>`;

// Bytes that make no whole character are written as in <E7 95>.
export function readable(bytes) {
  if (!/[\x80-\xff]/.test(bytes)) return bytes;
  return bytes.split(WHOLE).map((part, at) => (at % 2 ? decoded(part) : inHex(part))).join("");
}

export const textOf = (tokens) => readable(tokens.map((token) => token.bytes).join(""));

// The character that some bytes would complete, if they came after these tokens.
export function completedBy(tokens, bytes) {
  const [pending] = tokens.slice(-3).map((token) => token.bytes).join("").match(UNFINISHED) ?? [];
  if (!pending || !CONTINUATION.test(bytes)) return null;
  const [stray, whole] = (pending + bytes).split(WHOLE);
  return stray ? null : decoded(whole);
}

// Each is {start, end, text, logprob, isSpecial}. It has no logprob if one of its tokens has none.
export function piecesOf(tokens) {
  const groups = [];
  for (const [at, { bytes, logprob, isSpecial }] of tokens.entries()) {
    const last = groups.at(-1);
    if (last && CONTINUATION.test(bytes) && UNFINISHED.test(last.bytes)) {
      last.end += 1;
      last.bytes += bytes;
      if (last.logprob !== undefined) last.logprob += logprob;
    } else {
      groups.push({ start: at, end: at + 1, bytes, logprob, isSpecial });
    }
  }
  return groups.map((group) => ({ ...group, text: readable(group.bytes) }));
}

// A stop string's tokens are in the output, and its text is not. `cutAt` is where in a piece the text ends.
export function outputPieces({ tokens, stopReason }) {
  const pieces = piecesOf(tokens);
  if (typeof stopReason !== "string") return pieces;
  let left = pieces.map((piece) => piece.text).join("").lastIndexOf(stopReason);
  if (left < 0) return pieces;
  for (const piece of pieces) {
    if (left < piece.text.length) piece.cutAt = Math.max(0, left);
    left -= piece.text.length;
  }
  return pieces;
}
