"""What a request for an embedding asks for."""

from dataclasses import dataclass

from oddsmith.base import checks as check
from oddsmith.base import options
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import BOOLEAN, COUNT, Kind, option

__all__ = ["PoolingParams"]

_VLLM_NAMES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}


def _pooling_type(name: str, value: object) -> str:
    """vLLM writes it in capitals."""
    return check.one_of(name, value.lower() if isinstance(value, str) else value, ("last", "mean"))


@dataclass(kw_only=True)
class PoolingParams(options.Options):
    """How the final hidden states of a prompt become its embedding. None leaves a field to `pooler_config`."""

    pooling_type: str | None = option(None, Kind(str, _pooling_type), "last for the last token's state, or mean.")
    use_activation: bool | None = option(None, BOOLEAN, "Scale the embedding to length 1.")
    dimensions: int | None = option(None, COUNT, "Keep only the first so many, before scaling.")
    truncate_prompt_tokens: int | None = option(
        None, Kind(int, check.truncation), "Keep only the last so many tokens of the prompt; -1 to fit the context."
    )
    return_hidden_states: bool = option(False, BOOLEAN, "Also give each position's final hidden state.")

    def __post_init__(self) -> None:
        options.check_values(self)


def as_pooler_config(name: str, value: object) -> JsonObject:
    """The engine's option, as keywords of `PoolingParams`."""
    fields = {_VLLM_NAMES.get(key, key): field for key, field in check.mapping(name, value).items()}
    for key in fields:
        check.one_of(name, key, ("pooling_type", "use_activation", "dimensions"))
    return options.changed(PoolingParams(**fields))
