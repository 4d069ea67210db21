// Actions change the state, and the page is drawn from it anew.

import { reconnect } from "./actions/editing.js";
import { stop, submit } from "./actions/sending.js";
import { PICKED, closeDock } from "./actions/showing.js";
import { patch } from "./dom.js";
import { onChange, reveal, session } from "./state.js";
import { page } from "./views/page.js";

const NEAR_THE_END_PIXELS = 40;
let frame = 0;

function isAtEnd(scroller) {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PIXELS;
}

const canHoldFocus = (node) => node.checkVisibility() && !node.disabled;

function draw() {
  const focused = document.activeElement;
  const results = document.getElementById("results");
  const followsOutput = results?.querySelector("[aria-busy=true]") && isAtEnd(results);
  patch(document.body, [page()]);
  if (followsOutput) results.scrollTop = results.scrollHeight;
  if (!canHoldFocus(focused)) document.getElementById("results").focus({ preventScroll: true });
  for (const { selector, takesFocus } of session.reveals.splice(0)) {
    const target = document.querySelector(selector);
    target?.scrollIntoView({ block: "nearest" });
    if (takesFocus) target?.focus();
  }
}

onChange(() => {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
  else if (event.key === "Escape" && session.work) stop();
  else if (event.key === "Escape") closeDock();
});

reveal("[data-mode=chat] .tools");
reveal(PICKED);
draw();
reconnect();
