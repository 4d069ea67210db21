// Where text is typed and sent, and what is said of sending it.

import { editDraft } from "../actions/editing.js";
import { stop, submit } from "../actions/sending.js";
import { newChat } from "../actions/showing.js";
import { h } from "../dom.js";
import { shownRun } from "../runs.js";
import { session, state } from "../state.js";
import { button } from "./widgets.js";

const WORDING = {
  prompt: { label: "Text to continue", verb: "Generate", keys: "Ctrl+Enter generates" },
  chat: { label: "Your message", verb: "Send", keys: "Enter sends, and Shift+Enter breaks the line" },
  score: { label: "Text to score", verb: "Score", keys: "Ctrl+Enter scores" },
};
const STALLED = "The server has been silent for a while. It may be busy with a long prompt, or it may hang.";
const UNSAVED = "The browser would not save this page, so a reload will lose it.";

// A touch keyboard has no Shift+Enter, so there Enter breaks the line.
function sendOnEnter(event) {
  const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.isComposing);
  if (event.key !== "Enter" || !isPlain || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  submit();
}

export function composer() {
  const { mode } = state;
  const { label, verb, keys } = WORDING[mode];
  const text = h("textarea", {
    key: mode,
    name: mode,
    "aria-label": label,
    placeholder: label,
    value: state.drafts[mode],
    oninput: (event) => editDraft(event.target.value),
    onkeydown: mode === "chat" ? sendOnEnter : undefined,
  });
  const buttons = h(
    "div",
    { class: "row" },
    button(verb, () => submit(), { id: "submit", class: "primary" }),
    button("Stop", () => stop(), { id: "stop", disabled: !session.work, title: "Esc" }),
    mode === "chat" && button("New chat", () => newChat(), { disabled: !shownRun() }),
    h("span", { class: "keys" }, keys),
  );
  return h("section", { id: "composer" }, text, buttons);
}

export function notices() {
  const { message, place, remedy } = session.error ?? {};
  return h(
    "div",
    { id: "notices" },
    message && !place && h(
      "div",
      { class: "notice failure" },
      h("span", { role: "alert" }, message),
      remedy && button(remedy.label, remedy.apply),
    ),
    session.stalls && h("div", { class: "notice", role: "alert" }, STALLED),
    !session.isSaved && h("div", { class: "notice", role: "alert" }, UNSAVED),
  );
}
