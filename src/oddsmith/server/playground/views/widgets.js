// Small parts that several views share.

import { h } from "../dom.js";
import { session } from "../state.js";
import { percent } from "./format.js";

export const button = (label, onclick, props) => h("button", { type: "button", onclick, ...props }, label);

// `options` gives each value's label.
export function segmented(name, label, options, chosen, choose) {
  const option = ([value, text]) =>
    h("label", {}, h("input", { type: "radio", name, checked: value === chosen, onchange: () => choose(value) }), text);
  return h("div", { class: "segmented", role: "radiogroup", "aria-label": label }, Object.entries(options).map(option));
}

export function measure(probability, kind) {
  const bar = h("div", { class: `bar ${kind}`, style: `width:${100 * probability}%` });
  return h("div", { class: "measure" }, h("span", {}, percent(probability)), h("div", { class: "track" }, bar));
}

export function table(headings, rows) {
  const head = h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)));
  return h("table", { class: "odds" }, h("thead", {}, head), h("tbody", {}, rows));
}

// The error of one input, and the properties that tie the input to it.
export function errorAt(place) {
  if (!session.error || session.error.place !== place) return {};
  return {
    message: h("span", { class: "error", id: "error", role: "alert" }, session.error.message),
    invalid: { "aria-invalid": "true", "aria-describedby": "error" },
  };
}
