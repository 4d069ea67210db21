// A request as code. The key is named, never written out.

import { apiKey, toJson } from "./api.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const address = (path) => new URL(path, location.href).href;

export function asCurl(path, body) {
  const key = apiKey() ? ['-H "Authorization: Bearer $ODDSMITH_API_KEY"'] : [];
  const parts = [`curl ${shellQuoted(address(path))}`, '-H "Content-Type: application/json"', ...key, `-d ${shellQuoted(toJson(body))}`];
  return parts.join(" \\\n  ");
}

function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return toJson(value);
  return `{${Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item)}`).join(", ")}}`;
}

const OPENAI_FIELDS = "model prompt messages max_tokens temperature top_p seed n stop logprobs presence_penalty frequency_penalty".split(" ");

export function asPython(path, body) {
  const fields = Object.entries(body), isChat = "messages" in body;
  const extra = fields.filter(([name]) => !OPENAI_FIELDS.includes(name));
  const named = [...fields.filter(([name]) => OPENAI_FIELDS.includes(name)), ["extra_body", Object.fromEntries(extra)]];
  return [
    `${apiKey() ? "import os\n" : ""}from openai import OpenAI\n`,
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${apiKey() ? 'os.environ["ODDSMITH_API_KEY"]' : '"none"'})`,
    `response = client.${isChat ? "chat." : ""}completions.create(`,
    ...named.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    `print(response.choices[0].${isChat ? "message.content" : "text"})`,
  ].join("\n");
}
