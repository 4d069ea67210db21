"""The frequencies of a rotary embedding, and the ways in which they are scaled for long contexts.

Each is rounded to float32 at the steps where Transformers rounds it, since positions multiply any difference.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from oddsmith.base.arrays import Floats
from oddsmith.base.portable_math import log, power
from oddsmith.models.config import ModelConfig


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float
    """Of the rotated part of queries and keys."""
    context_length: int


class _Unscaled(NamedTuple):
    periods: Floats
    """Each over 2 pi."""
    theta: float
    context_length: int
    trained_length: int


def _rotary(frequencies: npt.NDArray[np.floating], scale: float, context_length: int) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), scale, context_length)


def _default(settings: ModelConfig, base: _Unscaled) -> Rotary:
    return _rotary(1 / base.periods, 1.0, base.context_length)


def _linear(settings: ModelConfig, base: _Unscaled) -> Rotary:
    return _rotary(1 / base.periods / settings.number("factor"), 1.0, base.context_length)


def _llama3(settings: ModelConfig, base: _Unscaled) -> Rotary:
    """Slow dimensions are stretched, fast ones are kept, and those between are blended."""
    factor, slow, fast = map(settings.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if fast <= slow:
        settings.refuse("high_freq_factor", "numbers above low_freq_factor")
    frequencies = 1 / base.periods
    turns = 1 / (1 / frequencies * (2 * math.pi)) * base.trained_length
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    return _rotary((1 - kept) * frequencies / factor + kept * frequencies, 1.0, base.context_length)


def _yarn(settings: ModelConfig, base: _Unscaled) -> Rotary:
    """The same idea, with a blend that is linear in the dimension, and sharper attention."""
    factor, pairs = settings.number("factor", base.context_length / base.trained_length), len(base.periods)
    first, last = (
        pairs * log(base.trained_length / (2 * math.pi * turns)) / log(base.theta)
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * log(max(1, factor))

    scale = sharpening(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = sharpening(settings.number("mscale")) / sharpening(settings.number("mscale_all_dim"))
    frequencies = 1 / (factor * base.periods) * (1 - kept) + 1 / base.periods * kept
    length = max(base.context_length, int(factor * base.trained_length))
    return _rotary(frequencies, settings.number("attention_factor", scale), length)


def _longrope(settings: ModelConfig, base: _Unscaled) -> Rotary:
    """Transformers changes factors as a text grows, which would void the cache. Here max_model_len picks one set."""
    is_long = (settings.wanted_length or 0) > base.trained_length
    factors = settings.listed("long_factor" if is_long else "short_factor", len(base.periods), (int, float))
    stretch = max(1, settings.number("factor", base.context_length / base.trained_length))
    scale = settings.number("attention_factor", math.sqrt(1 + log(stretch) / log(base.trained_length)))
    length = base.context_length if is_long else base.trained_length
    return _rotary(1 / (np.array(factors, np.float32) * base.periods), scale, length)


def _proportional(settings: ModelConfig, base: _Unscaled) -> Rotary:
    """The frequencies are those of the whole head, but only the fastest turn."""
    pairs = len(base.periods)
    turns = np.arange(pairs) < int(settings.number("partial_rotary_factor", 1) * 2 * pairs // 2)
    return _rotary(1 / base.periods * turns / settings.number("factor", 1), 1.0, base.context_length)


_KINDS: dict[str, Callable[[ModelConfig, _Unscaled], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def scaling_key(config: ModelConfig) -> str:
    """Transformers 4 writes rope_scaling and rope_theta; 5 puts both in rope_parameters."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def for_layer_types(
    config: ModelConfig, full: Mapping[str, object], sliding: Mapping[str, object]
) -> tuple[ModelConfig, ModelConfig]:
    """A config for the full layers and one for the sliding ones, each with its rotary settings over these defaults.

    Transformers 5 has settings for each type of layer. In 4, rope_scaling is for the full ones alone.
    """
    by_type = config.section("rope_parameters")
    if by_type.keys() - {"full_attention", "sliding_attention"}:
        config.refuse("rope_parameters", "settings under full_attention and sliding_attention")
    full = {**full, **config.only(by_type).section("full_attention"), **config.section("rope_scaling")}
    sliding = {**sliding, **config.only(by_type).section("sliding_attention")}
    plain = config.over({"rope_scaling": None})
    return plain.over({"rope_parameters": full}), plain.over({"rope_parameters": sliding})


def rotary_embedding(config: ModelConfig, head_dim: int, partial: bool = False) -> Rotary:
    """Only a `partial` family can leave some of a head's dimensions unturned."""
    key = scaling_key(config)
    settings = config.over(config.section(key))
    kind = _KINDS.get(str(settings.get("rope_type", settings.get("type", "default"))))
    if kind is None or any(isinstance(value, dict) for value in config.section(key).values()):
        config.refuse(key, f"rotary scaling of the kinds {', '.join(_KINDS)}, which is fixed at load")
    settings.require(rope_interleaved=False)
    if not (partial or kind is _proportional):
        settings.require(partial_rotary_factor=1)
    share = 1 if kind is _proportional else settings.number("partial_rotary_factor", 1)
    turned, theta = int(head_dim * share), settings.number("rope_theta", 10000)
    if turned % 2 or not 0 < turned <= head_dim:
        config.refuse("head_dim", "heads with an even number of rotary dimensions")
    if theta <= 1:
        settings.refuse("rope_theta", "numbers above 1")
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    length = config.size("max_position_embeddings")
    trained = config.size("original_max_position_embeddings", settings.size("original_max_position_embeddings", length))
    periods = np.array([power(theta, exponent) for exponent in exponents.tolist()], np.float32)
    return kind(settings, _Unscaled(periods, theta, length, max(2, trained)))
