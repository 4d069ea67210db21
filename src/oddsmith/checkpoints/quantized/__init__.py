"""Quantised safetensors: a file for each method that config.json can name."""

from collections.abc import Mapping

from oddsmith.checkpoints.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from oddsmith.checkpoints.quantized.scheme import Scheme
from oddsmith.checkpoints.quantized.settings import Settings
from oddsmith.errors import ModelLoadError

__all__ = ["METHODS", "Scheme", "read_scheme", "require_unquantized"]

_READERS = {module.METHOD: module.read_scheme for module in (awq, compressed_tensors, fp8, gptq, mxfp4)}
METHODS: tuple[str, ...] = tuple(_READERS)


def read_scheme(config: Mapping[str, object]) -> Scheme | None:
    """How config.json says that the weights are quantised, if it does. What cannot be honoured is refused."""
    model = Settings(config)
    places = [
        model.section("quantization_config"),
        model.section("text_config").section("quantization_config"),
        model.section("compression_config"),  # Early compressed-tensors.
    ]
    for settings in places:
        if settings.names():
            scheme: Scheme = _READERS[settings.word("quant_method", METHODS)](settings)
            return scheme
    return None


def require_unquantized(config: Mapping[str, object], needed_by: str) -> None:
    """Transformers would round the weights or the activations in its own way, with libraries of its own."""
    if scheme := read_scheme(config):
        raise ModelLoadError(
            f"{needed_by} needs Transformers, but {scheme.method} checkpoints run only on native model files. "
            "Use the original model, or a native family from docs/models.md."
        )
