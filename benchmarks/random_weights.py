"""Checkpoints of real shapes with random weights. Speed depends on the shape alone."""

import json
import math
import os
from unittest import mock

import numpy as np

from oddsmith.backends.weights import FloatWeight
from oddsmith.models.config import ModelConfig
from oddsmith.models.decoder import Decoder
from oddsmith.models.families import describe

# Those that are too large for a small machine have fewer layers than the real model.
LLAMA_3B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
LFM2_8B = {
    "model_type": "lfm2_moe",
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "layer_types": ["conv", "conv", "full_attention", "conv"] * 3,
}
QWEN3_5_35B = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
}
GEMMA3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}


class _Recorder(dict):
    """Stands in for a checkpoint, to learn which tensors a model takes from it."""

    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        self[name] = shape
        return FloatWeight("bfloat16", np.broadcast_to(np.uint16(0), shape))

    def take_transposed(self, name, outputs, inputs):
        return self.take(name, inputs, outputs).transposed()

    def require_all_taken(self, spare):
        pass


def shapes_of(model):
    shapes = _Recorder()
    with mock.patch("oddsmith.models.decoder.are_copies"):
        Decoder(mock.Mock(), model, shapes)
    return {name: shape for name, shape in shapes.items() if not (model.tied and name.startswith(model.output))}


def _random(name, shape, rng):
    """The bits of bfloat16 numbers: of either sign and about 0.01, but a norm's are 1, or the router would be idle."""
    if "norm" in name:
        return np.full(shape, 0x3F80, np.uint16)
    return rng.integers(0, 2**16, shape, np.uint16) & 0x80FF | 0x3C00


def write_safetensors(path, layout, arrays):
    """`layout` has each name's type, shape and bytes. By hand, since the library wants all the arrays in memory."""
    header, end = {}, 0
    for name, (dtype, shape, size) in layout.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(arrays)


def write(folder, config, tokenizer):
    """Gives the model's description."""
    model, rng = describe(ModelConfig(config)), np.random.default_rng(0)
    shapes = {
        name if name.startswith(model.output) else f"model.{name}": shape for name, shape in shapes_of(model).items()
    }
    layout = {name: ("BF16", shape, 2 * math.prod(shape)) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", layout, (_random(*each, rng) for each in shapes.items()))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer.to_json())
    os.sync()
    return model
