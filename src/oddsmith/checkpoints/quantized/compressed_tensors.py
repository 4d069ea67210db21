"""The config of compressed-tensors, which LLM Compressor writes."""

from oddsmith.checkpoints.quantized.codes import UNSIGNED
from oddsmith.checkpoints.quantized.compressed_encodings import Fp4, Integers
from oddsmith.checkpoints.quantized.fp8 import Fp8
from oddsmith.checkpoints.quantized.scales import Tile
from oddsmith.checkpoints.quantized.scheme import Encoding, Scheme
from oddsmith.checkpoints.quantized.settings import Settings

METHOD = "compressed-tensors"
_TYPES_OF_FORMAT = {
    "pack-quantized": ["int"],
    "int-quantized": ["int"],
    "naive-quantized": ["int", "float"],
    "float-quantized": ["float"],
    "mxfp8-quantized": ["float"],
    "mxfp4-pack-quantized": ["float"],
    "nvfp4-pack-quantized": ["float"],
}


def read_scheme(settings: Settings) -> Scheme:
    settings.require_off("transform_config", "moe_sparsity_config")
    settings.section("sparsity_config").word("format", ["dense"], "dense")  # Dense weights hold their own zeros.
    by_name = settings.section("config_groups")
    groups = [by_name.section(name) for name in by_name.names()]
    encodings = [_encoding(settings, group) for group in groups if group.has("weights")]
    activations = any(group.is_on("input_activations") or group.is_on("output_activations") for group in groups)
    return Scheme.of(METHOD, encodings, activations or settings.is_on("kv_cache_scheme"))


def _encoding(settings: Settings, group: Settings) -> Encoding:
    format = (group if group.has("format") else settings).word("format", _TYPES_OF_FORMAT)
    weights = group.section("weights")
    weights.require_off("dynamic")
    tile = _tile(weights)
    symmetric = weights.boolean("symmetric", True)
    act_order = _has_act_order(weights)
    if weights.word("type", _TYPES_OF_FORMAT[format], "int") == "int":
        code_format = UNSIGNED[weights.integer("num_bits", *UNSIGNED)]
        return Integers(code_format, tile, format == "pack-quantized", symmetric, act_order=act_order)
    if not symmetric:
        weights.refuse("symmetric", "true for floats")
    if act_order:
        weights.refuse("actorder", "weight or static for floats")
    if format.endswith("fp4-pack-quantized"):
        weights.integer("num_bits", 4)
        return Fp4("e2m1", tile, has_global_scale=format.startswith("nvfp4"))
    weights.integer("num_bits", 8)
    return Fp8("e4m3", tile)


def _tile(weights: Settings) -> Tile:
    implied = "group" if weights.has("group_size") else "tensor"
    strategy = weights.word("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied)
    if strategy == "tensor":
        return Tile(None, None)
    if strategy == "channel":
        return Tile(1, None)
    if strategy == "block":
        return Tile(*weights.block("block_structure"))
    return Tile(1, weights.group_size("group_size"))


def _has_act_order(weights: Settings) -> bool:
    """With "weight" or "static", only the calibration went in another order."""
    if not weights.is_on("actorder"):
        return False
    return weights.word("actorder", ["weight", "static", "group", "dynamic", "true"]) not in ("weight", "static")
