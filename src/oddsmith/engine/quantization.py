"""Checks the options for quantisation against what the checkpoint holds."""

from oddsmith.backends.choice import BackendConfig
from oddsmith.base.checks import require
from oddsmith.checkpoints.quantization import Quantization
from oddsmith.config import EngineArgs


def check_quantization(args: EngineArgs, stored: Quantization) -> None:
    if args.quantization == "int8":
        require(
            not stored.formats,
            "quantization",
            f'quantization="int8" is for float weights, and this checkpoint has {", ".join(stored.formats)}. '
            'For 8-bit arithmetic on them, set activation_dtype="int8" instead.',
        )
        return
    require(
        args.quantization in (None, stored.method),
        "quantization",
        f"quantization is {args.quantization!r}, but this checkpoint is {stored.method or 'not quantised'}. "
        'Leave it out, or set it to "int8" to round float weights as they load.',
    )
    require(
        args.activation_dtype != "int8" or stored.integer_formats,
        "activation_dtype",
        f'activation_dtype="int8" has no kernel for these weights ({", ".join(stored.formats) or "floats"}). '
        'Leave it out, choose 4-bit or integer weights, or round float ones with quantization="int8".',
    )


def notes_on_quantization(stored: Quantization, backend: BackendConfig) -> list[str]:
    notes = []
    if stored.rounds_activations:
        notes.append(
            "This checkpoint asks for quantised activations or a quantised KV cache. Oddsmith takes only its "
            "weights, so logprobs differ from vLLM's."
        )
    if stored.formats and backend.name == "torch":
        notes.append(f"PyTorch has no kernels for quantised weights, so they are widened to {backend.dtype}.")
    elif stored.note_on_widening:
        notes.append(stored.note_on_widening)
    others = [name for name in stored.formats if name not in stored.integer_formats]
    if others and backend.activation_dtype == "int8":
        notes.append(f"activation_dtype does not apply to the {', '.join(others)} weights: their products are float32.")
    return notes
