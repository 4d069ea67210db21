"""Quantises a float checkpoint, and keeps a twin with the weights that the format's library dequantises."""

import json
import shutil
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def _parameters(weight, args):
    """By each tile's least and greatest weight."""
    rows, columns = weight.shape
    sides = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    tile = tuple(sides.get(args.strategy, (1, args.group_size)))
    least, most = (sign * torch.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (-1, 1))
    if args.strategy == "tensor":
        least, most = least[0], most[0]
    parameters = {}
    if args.strategy == "tensor_group":
        parameters["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(least, most, args, parameters.get("weight_global_scale"))
    return parameters | {"weight_scale": scale, "weight_zero_point": zero}


class Compressed:
    """A preset of compressed-tensors, with changes to its weights' arguments."""

    def __init__(self, preset, format=None, **changes):
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.scheme.weights = QuantizationArgs(**self.scheme.weights.model_dump() | changes)
        format = format or infer_module_format(torch.nn.Linear, self.scheme).value
        self._compressor = BaseCompressor.get_value_from_registry(format)
        config = QuantizationConfig(config_groups={"a": self.scheme}, format=format, quantization_status="compressed")
        self.config = config.model_dump(mode="json")

    def __call__(self, weight):
        parameters = _parameters(weight, self.scheme.weights)
        parts = self._compressor.compress({"weight": weight, **parameters}, self.scheme)
        # The library rounds its products to the scales' type, and those of 4-bit floats to bfloat16.
        wide = {name: parts[name].double() for name in ["weight_scale"] if parts[name].itemsize > 1}
        if "weight_global_scale" in parts:
            return parts, self._nvfp4_in_float32(parts)
        return parts, self._compressor.decompress(parts | wide, self.scheme)["weight"]

    def _nvfp4_in_float32(self, parts):
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        rows, pairs = parts["weight_packed"].shape
        levels = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs, torch.float32)
        scale, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
        return dequantize(levels, scale, args=self.scheme.weights, global_scale=divisor)


class Fp8:
    """By Transformers."""

    def __init__(self, **options):
        config = FineGrainedFP8Config(**options)
        self._owner, self.config = SimpleNamespace(quantization_config=config), json.loads(config.to_json_string(False))

    def __call__(self, weight):
        packed = Fp8Quantize(self._owner).convert({"x.weight": weight})
        parts = {name.removeprefix("x."): tensor for name, tensor in packed.items()}
        return parts, Fp8Dequantize(self._owner)._dequantize_one(*parts.values(), torch.float32)


def _rounded(weight, bits, group_size, symmetric):
    """Signed codes and zeros, scales, and what they stand for."""
    args = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=symmetric)
    parameters = _parameters(weight.half(), args)
    scales, zeros = parameters["weight_scale"], parameters["weight_zero_point"]
    codes = quantize(weight.half(), scales, zeros, args, torch.int8)
    return codes, zeros, scales, dequantize(codes, scales.double(), zeros, args)


class Awq:
    """AutoAWQ is no longer maintained, so compressed-tensors rounds and packs."""

    def __init__(self, group_size=32):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}

    def __call__(self, weight):
        codes, zeros, scales, values = _rounded(weight, 4, self.config["group_size"], False)
        return {"qweight": self._pack(codes), "qzeros": self._pack(zeros), "scales": scales.T}, values

    def _pack(self, codes):
        evens_first = codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
        return pack_to_int32(evens_first, 4)


class Gptq:
    """GPTQModel requires another PyTorch and much else, so compressed-tensors rounds and packs."""

    def __init__(self, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
        self.config |= {"desc_act": desc_act, "checkpoint_format": checkpoint_format}

    def __call__(self, weight):
        config, inputs = SimpleNamespace(**self.config), weight.shape[1]
        order = weight[0].argsort() if config.desc_act else torch.arange(inputs)
        codes, zeros, scales, values = _rounded(weight[:, order], config.bits, config.group_size, config.sym)
        places = order.argsort()
        packed_zeros = pack_to_int32(zeros.T, config.bits)
        if config.checkpoint_format == "gptq":
            packed_zeros -= sum(1 << shift for shift in range(0, 32, config.bits))
        groups = places // (inputs // scales.shape[1])
        packed = pack_to_int32(codes[:, places], config.bits).T
        return {"qweight": packed, "qzeros": packed_zeros, "scales": scales.T, "g_idx": groups.int()}, values[:, places]


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_tensors(folder, tensors):
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def quantize_folder(original, parent, config, quantizer_of):
    """`quantizer_of` takes a matrix's name, and gives None to leave it alone. Gives the checkpoint and its twin."""
    quantized, twin = (shutil.copytree(original, parent / name) for name in ("quantized", "twin"))
    stored, exact = {}, {}
    for name, tensor in load_file(original / "model.safetensors").items():
        parts, exact[name] = {"weight": tensor}, tensor
        if tensor.ndim == 2 and (quantizer := quantizer_of(name)):
            parts, exact[name] = quantizer(tensor)
        stored |= {name.replace("weight", part): value for part, value in parts.items()}
    save_tensors(quantized, stored)
    save_tensors(twin, exact)
    edit_config(quantized, quantization_config=config)
    return quantized, twin
