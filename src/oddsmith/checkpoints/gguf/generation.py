"""What a GGUF file says about generating: its chat templates, its stop tokens and its sampling defaults."""

import logging

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import ModelLoadError
from oddsmith.text.tokenizer import Tokenizer

_log = logging.getLogger("oddsmith")

_TEMPLATE = "tokenizer.chat_template"
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for one EOS, so llama.cpp knows a model's other stop tokens by their text.
_STOP_TEXTS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_utterance>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
)
# Some vocabularies have these as plain text: in Gemma's and Qwen's, </s> closes an HTML tag.
_STOP_TEXTS_IF_SPECIAL = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]"),
    *("<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<reponame>", "<fim-repo>", "<REPO>"),
)

_SAMPLING = "general.sampling."
_SAMPLING_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def chat_templates(settings: JsonObject) -> str | dict[str, str] | None:
    """The one template, or all of them by name."""
    templates = {}
    for key, template in settings.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(template, str):
                raise ModelLoadError(f"The GGUF key {shown(key)} must be text, not {shown(template)}.")
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = template
    return templates if templates.keys() - {"default"} else templates.get("default")


def token_id(settings: JsonObject, role: str) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    value = settings.get(key)
    if value is not None and type(value) is not int:
        raise ModelLoadError(f"The GGUF key {key} must be a token's id, not {shown(value)}.")
    return value


def other_stop_ids(settings: JsonObject, tokenizer: Tokenizer) -> list[int | None]:
    """Those beside EOS. None stands for each that the model does not have."""
    special = tokenizer.added_ids(special=True)
    stops = [
        *(token_id(settings, role) for role in _STOP_ROLES),
        *tokenizer.convert_tokens_to_ids(_STOP_TEXTS),
        *map(special.get, _STOP_TEXTS_IF_SPECIAL),
    ]
    # In gpt-oss's format, <|end|> closes one message of a reply, such as its reasoning, and the reply goes on.
    if "<|return|>" in special and "<|call|>" in special:
        return [stop for stop in stops if stop != special.get("<|end|>")]
    return stops


def generation_config(settings: JsonObject) -> JsonObject:
    """As generation_config.json would have it."""
    given = {key.removeprefix(_SAMPLING): value for key, value in settings.items() if key.startswith(_SAMPLING)}
    if others := [_SAMPLING + name for name, value in given.items() if value and name not in _SAMPLING_FIELDS]:
        _log.warning("The file suggests %s, which Oddsmith's sampler does not apply.", ", ".join(map(shown, others)))
    return {field: given[name] for name, field in _SAMPLING_FIELDS.items() if name in given}
