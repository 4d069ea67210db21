// Every setting: how it is drawn, when it applies, and what it puts into a request.
// `when` takes the mode, the settings and the server's facts. `read` takes text that is not empty.

import { Refusal } from "./errors.js";

const MOST_SAMPLES = 32;
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };

function number(text, param) {
  if (!Number.isFinite(Number(text))) throw new Refusal("This must be a number, with a point for decimals.", param);
  return Number(text);
}

function count(text, param) {
  if (!/^\d+$/.test(text) || !Number(text)) throw new Refusal("This must be a whole number above 0.", param);
  return Number(text);
}

function sampleCount(text, param) {
  if (count(text, param) > MOST_SAMPLES) throw new Refusal(`The page shows at most ${MOST_SAMPLES} samples.`, param);
  return Number(text);
}

// It stays text, since it may be too large for a JavaScript number.
function seed(text, param) {
  if (!/^\d+$/.test(text)) throw new Refusal("This must be a whole number, or empty for a random seed.", param);
  return String(BigInt(text));
}

function lines(text) {
  const unescaped = (line) => line.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]);
  return text.split("\n").filter(Boolean).map(unescaped);
}

const generates = ({ mode }) => mode !== "score";
const searches = (context) => generates(context) && context.settings.search === "beams";
const samples = (context) => !searches(context);
const thinks = ({ mode, server }) => mode === "chat" && server?.thinks;

const decimal = (name, label, more) => ({ name, label, control: "decimal", read: number, ...more });
const integer = (name, label, more) => ({ ...decimal(name, label), control: "numeric", ...more });

const constraint = (name, label, read, more) => ({
  name,
  label,
  control: "code",
  param: "structured_outputs",
  isRequired: true,
  when: (context) => generates(context) && context.settings.constraint === name,
  read: (text) => ({ [name]: read(text) }),
  ...more,
});

export const GROUPS = {
  Model: [
    { name: "model", label: "Adapter", control: "model", when: ({ server }) => server?.adapters.length },
    { name: "system", label: "System message", control: "text", when: ({ mode }) => mode === "chat" },
    {
      name: "reasoning_effort",
      label: "Thinking",
      control: "select",
      options: { "": "Default", none: "Off", low: "Low", medium: "Medium", high: "High" },
      when: thinks,
      read: String,
    },
    integer("thinking_token_budget", "Thinking budget", { placeholder: "no limit", when: thinks }),
  ],
  Search: [
    {
      name: "search",
      label: "Search",
      control: "radio",
      options: { sample: "Sample", beams: "Beam search" },
      initial: "sample",
      param: "use_beam_search",
      when: generates,
      read: (text) => (text === "beams" ? true : undefined),
    },
    integer("max_tokens", "Max tokens", { initial: "64", placeholder: "no limit", read: count }),
    integer("samples", "Samples", {
      param: "n",
      placeholder: "1",
      when: (context) => generates(context) && samples(context),
      read: sampleCount,
    }),
    integer("seed", "Seed", { placeholder: "random", when: samples, read: seed }),
    decimal("temperature", "Temperature", { initial: "0.8", placeholder: "1", when: samples }),
    decimal("top_p", "Top-p", { initial: "0.95", placeholder: "off", when: samples }),
    integer("top_k", "Top-k", { placeholder: "off", when: samples }),
    decimal("min_p", "Min-p", { placeholder: "off", when: samples }),
    integer("beam_width", "Beam width", { param: "n", initial: "4", isRequired: true, when: searches, read: count }),
    decimal("length_penalty", "Length penalty", { placeholder: "default", when: searches }),
    {
      name: "token_healing",
      label: "Token healing",
      hint: "The output may finish the prompt's last token.",
      control: "checkbox",
      when: ({ mode }) => mode === "prompt",
      read: Boolean,
    },
  ],
  Constraint: [
    {
      name: "constraint",
      label: "Constraint",
      control: "radio",
      options: { none: "None", choice: "Choices", regex: "Regex", json: "Schema" },
      initial: "none",
      when: generates,
    },
    constraint("choice", "List of choices", lines, {
      initial: " London\n Moscow\n Istanbul",
      hint: "One a line. A leading space counts.",
    }),
    constraint("regex", "Pattern", String, { initial: "( [A-Z][a-z]+,){2} and [A-Z][a-z]+\\." }),
    constraint("json", "JSON Schema", String, {
      initial: '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}',
    }),
  ],
  "Stops and penalties": [
    { name: "stop", label: "Stop strings", hint: "One a line. \\n is a line break.", control: "code", read: lines },
    { name: "bad_words", label: "Bad words", hint: "One a line.", control: "code", read: lines },
    decimal("repetition_penalty", "Repetition", { placeholder: "1" }),
    decimal("presence_penalty", "Presence", { placeholder: "0" }),
    decimal("frequency_penalty", "Frequency", { placeholder: "0" }),
    integer("no_repeat_ngram_size", "No-repeat n-gram", { placeholder: "off" }),
    integer("min_tokens", "Min tokens", { placeholder: "0" }),
  ],
};

export const FIELDS = Object.values(GROUPS).flat();
export const paramOf = (field) => field.param ?? field.name;
export const applies = (field, context) => !field.when || Boolean(field.when(context));

// What a field puts into a request, if anything.
export function valueOf(field, settings) {
  const typed = settings[field.name];
  const text = field.control === "code" ? typed : typed.trim();
  if (!text && field.isRequired) throw new Refusal("This cannot be empty.", paramOf(field));
  return text ? field.read?.(text, paramOf(field)) : undefined;
}

export function controlsOf(context) {
  const fields = FIELDS.filter((field) => applies(field, context));
  const entries = fields.map((field) => [paramOf(field), valueOf(field, context.settings)]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}
