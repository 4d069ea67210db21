// From the form to a request, and from an error back to its field.

import { FieldError } from "./api.js";
import { element } from "./draw.js";

export const form = document.getElementById("request");
const isShown = (node) => !node.closest("[hidden]");

export function showChosenFields() {
  const chosen = [...form.querySelectorAll("[type=radio]:checked")].map((radio) => radio.value);
  for (const part of form.querySelectorAll("[data-when]")) part.hidden = !chosen.includes(part.dataset.when);
}

function numberIn(input) {
  const text = input.value.trim();
  if (/^-?\d{16,}$/.test(text)) return BigInt(text);
  if (!Number.isFinite(Number(text))) throw new FieldError("This must be a number, with a point for decimals.", input.name);
  return Number(text);
}

// `controls` are all that decides which token comes next.
export function readRequest(history) {
  const fields = form.elements, controls = {};
  for (const input of form.querySelectorAll("[inputmode]")) {
    if (isShown(input) && input.value.trim()) controls[input.name] = numberIn(input);
  }
  for (const name of ["stop", "bad_words"]) {
    const lines = fields[name].value.split("\n").filter(Boolean);
    if (lines.length) controls[name] = lines.map((line) => line.replaceAll("\\n", "\n"));
  }
  const constraint = fields.constraint.value;
  if (constraint !== "none") controls.structured_outputs = { [constraint]: fields[constraint].value };
  if (fields.search.value === "beams") controls.use_beam_search = true;

  if (fields.route.value === "prompt") {
    return { path: "v1/completions", shown: fields.prompt.value, input: { prompt: fields.prompt.value, logprobs: 0 }, controls };
  }
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...history, { role: "user", content: fields.message.value }];
  return { path: "v1/chat/completions", shown: `${fields.message.value}\n\n`, input: { messages, logprobs: true }, controls };
}

export function clearErrors() {
  for (const message of document.querySelectorAll(".error")) message.remove();
  for (const input of document.querySelectorAll("[aria-invalid]")) {
    for (const name of ["aria-invalid", "aria-describedby"]) input.removeAttribute(name);
  }
}

export function showError(error) {
  if (error.name === "AbortError") return;
  clearErrors();
  if (error.param === "api_key") document.getElementById("key-field").hidden = false;
  const message = element("span", { class: "error", id: "error", role: "alert" }, error.message);
  const field = [...document.querySelectorAll("[data-params]")].find((node) => isShown(node) && node.dataset.params.split(" ").includes(error.param));
  if (!field) return document.getElementById("output").before(message);
  field.append(message);
  field.closest("details")?.setAttribute("open", "");
  const input = [...field.querySelectorAll("input, textarea")].at(-1);
  input?.setAttribute("aria-invalid", "true");
  input?.setAttribute("aria-describedby", "error");
  input?.focus();
}
