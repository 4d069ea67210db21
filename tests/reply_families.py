"""Each family's real chat template, from TRL, on a small tokenizer that has the family's control tokens."""

import functools
import importlib.metadata
import itertools
import json
from typing import NamedTuple

import tokenizers
import transformers
from tiny_models import byte_level_tokenizer, save_llama

from oddsmith import CompletionOutput, RequestOutput, SamplingParams
from oddsmith.frontend.chat import chat_prompt
from oddsmith.text.replies.parser import ReplyParser, text_of
from oddsmith.text.tokenizer import Tokenizer

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
VOCAB_SIZE = 420


class Family(NamedTuple):
    template: str
    special: str
    """The first ends a turn."""
    added: str = ""
    stops: str = ""
    """Other tokens that end a reply."""
    thinks: bool = True


_CHATML = "<|im_end|> <|im_start|>"
_QWEN = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_MISTRAL = "</s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
# TRL has no template with the list of calls that Mistral wrote before [ARGS].
_OLDER_MISTRAL = (
    "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% for m in messages %}"
    "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
FAMILIES = {
    "qwen2_5": Family("qwen2_5", _CHATML, "<tool_call> </tool_call>", thinks=False),
    "qwen3": Family("qwen3", _CHATML, _QWEN),
    "qwen3_as_text": Family("qwen3", _CHATML),
    "qwen3_5": Family("qwen3_5_think", _CHATML, _QWEN),
    "llama3": Family("llama3_1", "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", thinks=False),
    "mistral": Family("mistral_medium_3_5", f"{_MISTRAL} [ARGS] [THINK] [/THINK] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]"),
    "mistral_list": Family("", _MISTRAL, thinks=False),
    "gemma4": Family(
        "gemma4",
        '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> '
        "<|tool> <tool|> <|think|>",
        stops="<|tool_response>",
    ),
    "gpt_oss": Family(
"gptoss", "<|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>", stops="<|call|>"
),
    "lfm2": Family("lfm2_2_5_v3", _CHATML, "<think> </think> <|tool_call_start|> <|tool_call_end|>"),
    "glm": Family(
        "glm4_7",
        "<|user|> <|assistant|> <|system|> <|observation|>",
        f"{_QWEN} <arg_key> </arg_key> <arg_value> </arg_value>",
        stops="<|observation|>",
    ),
}  # fmt: skip


def template_of(name):
    return (FOLDER / f"{FAMILIES[name].template}.jinja").read_text() if FAMILIES[name].template else _OLDER_MISTRAL


def _vocabulary(name):
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens(FAMILIES[name].special.split())
    tokenizer.add_tokens(FAMILIES[name].added.split())
    return tokenizer


def _named(name):
    return {"bos_token": "<s>", "eos_token": FAMILIES[name].special.split()[0]}


@functools.cache
def ours(name):
    return ours_with(name)


def ours_with(name, **config):
    return Tokenizer(_vocabulary(name), _named(name) | config, template_of(name))


@functools.cache
def theirs(name):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_vocabulary(name), chat_template=template_of(name), **_named(name)
    )


def save_model(folder, name):
    """A small random Llama that writes in a family's format, if it is made to."""
    save_llama(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=2048, eos_token_id=stop_ids(name))
    theirs(name).save_pretrained(folder)
    return folder


def stop_ids(name):
    return theirs(name).convert_tokens_to_ids([_named(name)["eos_token"], *FAMILIES[name].stops.split()])


def prompt_for(name, tokenizer=None, tools=None, **reply):
    options = {"tools": tools or TOOLS, "add_generation_prompt": True}
    return chat_prompt(tokenizer or ours(name), QUESTION, {"enable_thinking": True}, reply, **options)


def saying(content="", calls=(), reasoning=None):
    """A message as Transformers takes it."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
    if calls:
        message["tool_calls"] = [
            {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    return message


def written(name, message):
    """The tokens of a reply as the family's template writes it, which is what its models learnt."""
    options = {"tools": TOOLS, "enable_thinking": True, "tokenize": False}
    prompt = theirs(name).apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    whole = theirs(name).apply_chat_template([*QUESTION, message], **options)
    assert whole.startswith(prompt)
    ids = [*theirs(name).encode(whole[len(prompt) :]), stop_ids(name)[0]]
    return ids[: next(at for at, token in enumerate(ids) if token in stop_ids(name)) + 1]


def parsed(tokenizer, prompt, ids, cuts=(), ending="stop", **params):
    """The parts that a stream gives, if it is cut at these places."""
    output = RequestOutput("", prompt.text, [], None, [], True, seed=0)
    parser = ReplyParser(prompt.turn, tokenizer, SamplingParams(**params), output, 0)
    pieces = []
    for start, end in itertools.pairwise([0, *cuts, len(ids)]):
        finish_reason = ending if end == len(ids) else None
        pieces += parser.feed(CompletionOutput(0, "", ids[start:end], None, None, finish_reason))
    for part in parser.parts:
        assert "".join(piece.text for piece in pieces if piece.number == part.number) == part.text
    return parser.parts


def essence(parts):
    calls = [(part.name, json.loads(part.text)) for part in parts if part.kind == "tool_call"]
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls


def spelled(text):
    """In ordinary tokens, whatever it names."""
    return byte_level_tokenizer().encode(text).ids


def function(name, properties, required=(), **fields):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters, **fields},
    }


WEATHER = function("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"])
NOTE = function(
    "note",
    {"code": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}, "urgent": {"type": "boolean"}},
)
TOOLS = [WEATHER, NOTE]
CALLS = [("weather", {"city": "Tromsø 🦉", "days": 2}), ("note", {"code": "7", "tags": ["a", "b c"], "urgent": True})]
ONE_CALL_A_REPLY = ("llama3", "gpt_oss")
QUESTION = [{"role": "user", "content": "Rain in Tromsø?"}]


def replies(name):
    """Messages that the family's template can write, each with its reasoning, content and calls."""
    thought = "Cold, 7 °C." if FAMILIES[name].thinks else ""
    calls = CALLS[:1] if name in ONE_CALL_A_REPLY else CALLS
    yield saying("", calls, thought), (thought, "", calls)
    yield saying("", CALLS[1:], thought), (thought, "", CALLS[1:])
    if name == "gemma4":  # Its template shows thinking only beside a call.
        thought = ""
    yield saying("It rains, 🦉.", (), thought), (thought, "It rains, 🦉.", [])
