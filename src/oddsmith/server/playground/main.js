// Actions change the state, and the page is drawn from it anew. Nothing is read back from the page.

import { closeDock, reconnect, stop, submit } from "./actions.js";
import { patch } from "./dom.js";
import { onChange, session } from "./state.js";
import { page } from "./views/page.js";

const NEAR_THE_END_PIXELS = 40;
let frame = 0;

function isAtEnd(scroller) {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PIXELS;
}

function draw() {
  const results = document.getElementById("results");
  const followsOutput = results?.querySelector("[aria-busy=true]") && isAtEnd(results);
  patch(document.body, [page()]);
  if (followsOutput) results.scrollTop = results.scrollHeight;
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

draw();
reconnect();
