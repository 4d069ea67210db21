// Runs requests, and keeps what the page shows. A run is one output; each branch from it is another.

import { drawAlternatives, fetchAlternatives } from "./alternatives.js";
import { call, stream, toJson, tokensOf } from "./api.js";
import { beamTree, element, printable, quoted, shaded } from "./draw.js";
import { clearErrors, form, readRequest, showChosenFields, showError } from "./form.js";
import { asCurl, asPython } from "./snippets.js";

const $ = (id) => document.getElementById(id);
let runs = [], current = null, history = [];
let generating = new AbortController(), picking = new AbortController();

const guarded = (action) => async (...values) => {
  try {
    await action(...values);
  } catch (error) {
    showError(error);
  }
};

const bodyOf = ({ input, controls }) => ({ ...input, ...controls, logprobs_mode: "raw_logprobs", return_token_ids: true });

function addTokens(tokens) {
  for (const token of tokens) {
    const span = shaded(token), at = $("output").querySelectorAll("[role=button]").length;
    Object.assign(span, { role: "button", tabIndex: at ? -1 : 0, onclick: () => pick(at, span) });
    span.setAttribute("aria-label", span.title);
    $("output").append(span);
  }
}

function describe(run) {
  const ending = run.ending ? `ended by ${run.ending}` : run.running ? "running" : "stopped";
  $("status").textContent = `${run.tokens.length} tokens, ${ending}${run.seed === undefined ? "" : `, seed ${run.seed}`}.`;
  $("keep").disabled = !(run.ending && run.request.input.messages);
}

function closeAlternatives() {
  picking.abort();
  $("alternatives").hidden = true;
}

function show(run) {
  current = run;
  closeAlternatives();
  $("output").replaceChildren(element("span", { class: "muted" }, printable(run.request.shown)));
  addTokens(run.tokens);
  describe(run);
  const tab = (other) => Object.assign(element("button", { "aria-current": other === run }, other.label), { onclick: () => show(other) });
  $("branches").replaceChildren(...(runs.length > 1 ? runs.map(tab) : []));
}

async function whileGenerating(work) {
  generating.abort();
  const own = (generating = new AbortController());
  clearErrors();
  $("stop").disabled = false;
  try {
    await work(own.signal);
  } finally {
    if (own === generating) $("stop").disabled = true;
  }
}

// The page changes only once the server has accepted the request.
async function sample(request, label, earlierRuns, signal) {
  const run = { request, label, tokens: [], text: "", running: true, seed: request.controls.seed };
  try {
    for await (const chunk of stream(request.path, bodyOf(request), signal)) {
      const [choice] = chunk.choices;
      run.promptIds ??= chunk.prompt_token_ids ?? choice.prompt_token_ids;
      run.seed ??= chunk.seed ?? choice.seed;
      if (!runs.includes(run)) {
        runs = [...earlierRuns, run];
        show(run);
      }
      const tokens = tokensOf(choice);
      run.tokens.push(...tokens);
      run.text += choice.text ?? choice.delta.content ?? "";
      run.ending = choice.finish_reason;
      if (run === current) addTokens(tokens), describe(run);
    }
  } finally {
    run.running = false;
    if (run === current) describe(run);
  }
}

async function searchBeams(request, signal) {
  $("status").textContent = "Searching…";
  const { choices } = await call(request.path, bodyOf(request), signal).finally(() => ($("status").textContent = ""));
  const beams = choices.map((choice) => ({ tokens: tokensOf(choice), score: choice.score, ending: choice.finish_reason }));
  [runs, current] = [[], null];
  closeAlternatives();
  $("keep").disabled = true;
  $("branches").replaceChildren();
  $("output").replaceChildren(beamTree(request.shown.trimEnd(), beams));
  $("status").textContent = `${beams.length} beams. A score is the logprob over the length to the power of the length penalty.`;
}

const pick = guarded(async (at, span) => {
  picking.abort();
  clearErrors();
  const { signal } = (picking = new AbortController()), run = current, panel = $("alternatives");
  for (const other of $("output").querySelectorAll("[role=button]")) other.setAttribute("aria-pressed", other === span);
  focusToken(span);
  const heading = element("h2", {}, `Token ${at + 1}: ${quoted(run.tokens[at].text)}`);
  panel.hidden = false;
  panel.replaceChildren(heading, element("p", { class: "muted" }, "Loading…"));
  const continueFrom = guarded(async (id, text) => {
    const forced_token_ids = [...run.tokens.slice(0, at).map((token) => token.id), id];
    const request = { ...run.request, controls: { ...run.request.controls, seed: run.seed, forced_token_ids } };
    await whileGenerating((signal) => sample(request, `Token ${at + 1} → ${quoted(text)}`, runs, signal));
    if (document.activeElement === document.body) focusToken($("output").querySelectorAll("[role=button]")[at]);
  });
  panel.replaceChildren(heading, drawAlternatives(await fetchAlternatives(run, at, signal), run.tokens[at].id, continueFrom));
});

// The tokens are one stop for Tab, and the arrow keys move among them.
function focusToken(span) {
  if (!span) return;
  for (const other of $("output").querySelectorAll("[role=button]")) other.tabIndex = other === span ? 0 : -1;
  span.focus();
}

$("output").onkeydown = (event) => {
  const spans = [...$("output").querySelectorAll("[role=button]")], at = spans.indexOf(event.target);
  const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key];
  if (at < 0 || event.ctrlKey || event.metaKey || (next === undefined && !["Enter", " "].includes(event.key))) return;
  event.preventDefault();
  next === undefined ? event.target.click() : focusToken(spans[next]);
};

form.onsubmit = guarded(async (event) => {
  event.preventDefault();
  const request = readRequest(history);
  await whileGenerating((signal) => (request.controls.use_beam_search ? searchBeams(request, signal) : sample(request, "Original", [], signal)));
  $("output").scrollIntoView({ block: "nearest" });
});

function setHistory(turns) {
  history = turns;
  $("keep").disabled = true;
  $("history").replaceChildren(...turns.map(({ role, content }) => element("li", {}, element("b", {}, `${role}: `), printable(content))));
}

$("keep").onclick = () => {
  const asked = current.request.input.messages.filter(({ role }) => role !== "system");
  setHistory([...asked, { role: "assistant", content: current.text }]);
  form.elements.message.value = "";
  form.elements.message.focus();
};
$("forget").onclick = () => setHistory([]);

for (const [id, write] of Object.entries({ curl: asCurl, python: asPython })) {
  $(id).onclick = guarded(async () => {
    // While the form is as it was, the code repeats what is on show: its seed, and its branch.
    let request = readRequest(history);
    if (current && toJson(request) === toJson(runs[0].request)) {
      request = { ...current.request, controls: { ...current.request.controls, seed: current.seed } };
    }
    $("code").hidden = false;
    $("code").textContent = write(request.path, { model: $("model").textContent, ...bodyOf(request) });
    const copied = await navigator.clipboard?.writeText($("code").textContent).then(() => true, () => false);
    $("status").textContent = copied ? "Copied." : "The browser would not copy. Select the code under the form.";
  });
}

const connect = guarded(async () => {
  $("model").textContent = (await call("v1/models")).data[0].id;
  if ($("key").hasAttribute("aria-invalid")) clearErrors();
});

document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  if (event.key === "Escape") generating.abort();
};
$("stop").onclick = () => generating.abort();
$("key").onchange = connect;
form.onchange = showChosenFields;
showChosenFields();
connect();
