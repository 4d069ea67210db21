// The whole page: a header, and three panes of which a narrow screen shows one.

import { editKey, reconnect } from "../actions/editing.js";
import { showMode, showPane } from "../actions/showing.js";
import { h } from "../dom.js";
import { session, state } from "../state.js";
import { composer, notices } from "./composer.js";
import { dock } from "./dock.js";
import { history } from "./history.js";
import { results } from "./results.js";
import { settings } from "./settings.js";
import { button, errorAt, segmented } from "./widgets.js";

const MODES = { prompt: "Prompt", chat: "Chat", score: "Score my text" };
const PANES = { history: "History", output: "Output", settings: "Settings" };

// Nothing here changes when the input loses the focus, since that would move a button as it is pressed.
function keyForm() {
  const { message, invalid } = errorAt("key");
  const oninput = (event) => editKey(event.target.value);
  const onsubmit = (event) => {
    event.preventDefault();
    reconnect();
  };
  const props = { name: "key", type: "password", autocomplete: "off", value: session.key, oninput };
  const input = h("input", { ...props, ...invalid });
  return h("form", { id: "key", onsubmit }, h("label", {}, "API key", input), h("button", {}, "Connect"), message);
}

function paneButton([pane, label]) {
  return button(label, () => showPane(pane), { "aria-current": pane === state.pane });
}

export function page() {
  return h(
    "div",
    { id: "page", "data-pane": state.pane, "data-mode": state.mode },
    h(
      "header",
      {},
      h("h1", {}, "Oddsmith"),
      segmented("mode", "Mode", MODES, state.mode, showMode),
      h("span", { id: "model" }, session.server?.name),
    ),
    session.asksForKey && keyForm(),
    history(),
    h("main", {}, composer(), notices(), results(), dock()),
    settings(),
    h("nav", { id: "panes", "aria-label": "Panes" }, Object.entries(PANES).map(paneButton)),
  );
}
