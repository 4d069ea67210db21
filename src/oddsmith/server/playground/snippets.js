// Requests as code. The key is named, never written out.

import { toJson } from "./api.js";
import { CHAT, COMPLETIONS, repeatingRequests } from "./requests.js";
import { session } from "./state.js";

const OPENAI_FIELDS = new Set([
  "model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "n", "stop", "logprobs",
  "presence_penalty", "frequency_penalty", "reasoning_effort",
]);
const METHODS = {
  [COMPLETIONS]: { method: "completions.create", text: "choice.text" },
  [CHAT]: { method: "chat.completions.create", text: "choice.message.content" },
};

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const address = (path) => new URL(path, location.href).href;

function asCurl(requests, hasKey) {
  const headers = ["Content-Type: application/json", ...(hasKey ? ["Authorization: Bearer $ODDSMITH_API_KEY"] : [])];
  const command = ({ path, body }) => [
    `curl ${shellQuoted(address(path))}`,
    ...headers.map((header) => `-H "${header}"`),
    `-d ${shellQuoted(toJson(body))}`,
  ];
  return requests.map((request) => command(request).join(" \\\n  ")).join("\necho\n");
}

function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item)}`).join(", ")}}`;
}

function pythonCall({ path, body }) {
  if (!METHODS[path]) {
    return [
      `response = client.post(${literal(path.slice("v1".length))}, cast_to=object, body=${literal(body)})`,
      'print(response["data"])',
    ];
  }
  const fields = Object.entries(body);
  const named = fields.filter(([name]) => OPENAI_FIELDS.has(name));
  const extra = Object.fromEntries(fields.filter(([name]) => !OPENAI_FIELDS.has(name)));
  return [
    `response = client.${METHODS[path].method}(`,
    ...named.map(([name, value]) => `    ${name}=${name === "seed" ? value : literal(value)},`),
    `    extra_body=${literal(extra)},`,
    ")",
    "for choice in response.choices:",
    `    print(${METHODS[path].text})`,
  ];
}

function asPython(requests, hasKey) {
  const key = hasKey ? 'os.environ["ODDSMITH_API_KEY"]' : '"none"';
  return [
    ...(hasKey ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`,
    ...requests.flatMap(pythonCall),
  ].join("\n");
}

export function codeOf(run, language) {
  const write = language === "curl" ? asCurl : asPython;
  return write(repeatingRequests(run), Boolean(session.key.trim()));
}
