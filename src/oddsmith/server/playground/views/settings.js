// The fields of fields.js, as a form.

import { editSetting } from "../actions/editing.js";
import { h } from "../dom.js";
import { GROUPS, applies } from "../fields.js";
import { session, state } from "../state.js";
import { errorAt, segmented } from "./widgets.js";

const WIDE = ["model", "text", "code", "checkbox"];

function select(options, props) {
  return h("select", props, options.map(([value, label]) => h("option", { value }, label)));
}

// An adapter that the server has lost stays in the list, since it is what a request would name.
function modelOptions(chosen) {
  const adapters = new Set([...session.server.adapters, chosen].filter(Boolean));
  return [["", "None: the base model"], ...[...adapters].map((name) => [name, name])];
}

// The model's generation config fills in for an empty field. Max tokens is always sent.
function whenEmpty({ name, placeholder }) {
  return name === "max_tokens" ? placeholder : (session.server?.defaults[name] ?? placeholder);
}

function input(field, invalid) {
  const { name, control } = field;
  const value = state.settings[name];
  const common = { id: `field-${name}`, name, ...invalid };
  const typed = { ...common, value, oninput: (event) => editSetting(name, event.target.value) };
  switch (control) {
    case "model":
      return select(modelOptions(value), typed);
    case "select":
      return select(Object.entries(field.options), typed);
    case "text":
    case "code":
      return h("textarea", { ...typed, class: control, rows: value.split("\n").length, spellcheck: "false" });
    case "checkbox": {
      const onchange = (event) => editSetting(name, event.target.checked ? "on" : "");
      return h("input", { ...common, type: "checkbox", checked: Boolean(value), onchange });
    }
    default:
      return h("input", { ...typed, inputmode: control, autocomplete: "off", placeholder: whenEmpty(field) });
  }
}

function fieldView(field) {
  const { name, label, control, hint } = field;
  if (control === "radio") {
    return segmented(name, label, field.options, state.settings[name], (value) => editSetting(name, value));
  }
  const { message, invalid } = errorAt(name);
  return h(
    "div",
    { class: `field ${control}${WIDE.includes(control) || message ? " wide" : ""}` },
    h("label", { for: `field-${name}` }, label),
    input(field, invalid),
    message ?? (hint && h("span", { class: "hint" }, hint)),
  );
}

export function settings() {
  const context = { ...state, server: session.server };
  const group = ([title, fields]) => {
    const views = fields.map((field) => applies(field, context) && fieldView(field));
    return views.some(Boolean) && h("section", {}, h("h2", {}, title), h("div", { class: "fields" }, views));
  };
  return h(
    "aside",
    { id: "settings", "aria-label": "Settings" },
    state.mode === "score" && h("p", { class: "hint" }, "Scores are the model's own. The controls are for branches."),
    Object.entries(GROUPS).map(group),
  );
}
