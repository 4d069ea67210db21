"""A multimodal checkpoint runs as its text model. The rest of its tensors are left unread."""

from collections.abc import Callable
from dataclasses import replace

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig

_VISION = ("visual", "vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector")
_AUDIO = ("audio_tower", "embed_audio")
_PREDICTION_HEADS = ("mtp",)


def text_alone(model: Architecture) -> Architecture:
    """Finds the decoder's tensors wherever a wrapper has put them."""
    skipped = (f"{module}.*" for module in (*_VISION, *_AUDIO, *_PREDICTION_HEADS))
    return replace(model, prefixes=("model.", "language_model.", "model."), unused=(*model.unused, *skipped))


def wrapped(describe: Callable[[ModelConfig], Architecture], name: str) -> Callable[[ModelConfig], Architecture]:
    """Describes the wrapper class with this name, whose `text_config` is for `describe`."""

    def describe_wrapper(config: ModelConfig) -> Architecture:
        config.require(architectures=[name])
        text = config.only(config.section("text_config"))
        text.require(is_causal=True)
        model = describe(text.over({"architectures": None}))
        return text_alone(replace(model, tied=model.tied or config.flag("tie_word_embeddings", False)))

    return describe_wrapper
