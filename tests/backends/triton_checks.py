"""Run by test_backends.py."""

import sys

import numpy as np
import torch
import triton
from reference import ATTENTION_SHAPES, plain_attention
from triton.backends.compiler import GPUTarget

from oddsmith.backends.interface import BLOCK_SIZE, AttentionShape, Batch, Span
from oddsmith.backends.torch import triton_attention
from oddsmith.backends.torch.step import TorchStep

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def numbers():
    for shape in ATTENTION_SHAPES:
        rng, width = np.random.default_rng(0), (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
        long, short = rng.standard_normal((90, width), np.float32), rng.standard_normal((5, width), np.float32)
        pages = list(torch.full((2, 2, 7 * BLOCK_SIZE, shape.kv_heads, shape.head_dim), np.nan, device=DEVICE))
        attention, blocks, seen = triton_attention.TritonAttention(shape, 1, DEVICE), [6, 0, 5, 1, 4, 2], []
        for x, spans in [
            (long[:89], [Span(0, 89, blocks)]),
            (np.vstack([long[89:], short]), [Span(89, 1, blocks), Span(0, 5, [3])]),
        ]:
            places = [
                (*divmod(at, BLOCK_SIZE), own) for start, length, own in spans for at in range(start, start + length)
            ]
            slots = [own[block] * BLOCK_SIZE + offset for block, offset, own in places]
            step = TorchStep(Batch([0] * len(x), slots, spans), pages)
            seen.append(attention(torch.tensor(x, device=DEVICE), step).cpu().numpy())
        np.testing.assert_allclose(
            np.vstack(seen), np.vstack([plain_attention(shape, x) for x in (long, short)]), atol=1e-5
        )


def compiles():
    """For an A100, which takes no GPU. The smallest shared memory of a recent one is 99 KiB."""
    for dtype, shape in [
        ("fp32", AttentionShape(8, 4, 256, 1.0, soft_cap=50.0)),
        ("bf16", AttentionShape(9, 3, 64, 1.0)),
    ]:
        constants = triton_attention.constants(shape)
        types = [f"*{dtype}"] * 4 + ["*i32", "*i32", "i32", "fp32", "i32", "fp32"] + ["constexpr"] * len(constants)
        signature = dict(zip(triton_attention.kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(triton_attention.kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 80, 32)).metadata.shared <= 99 << 10


{"numbers": numbers, "compiles": compiles}[sys.argv[1]]()
