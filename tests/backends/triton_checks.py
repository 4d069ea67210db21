"""Run by test_backends.py."""

import sys

import numpy as np
import torch
import triton
from reference import ATTENTION_SHAPES, plain_attention
from triton.backends.compiler import GPUTarget

from oddsmith.backends.interface import AttentionShape, CacheShape, Span
from oddsmith.backends.torch import triton_attention
from oddsmith.backends.torch.attention import Plan
from oddsmith.backends.torch.backend import TorchOps


def numbers():
    ops = TorchOps("cuda" if torch.cuda.is_available() else "cpu", "float32", "auto", 1, 0.5)
    ops._attend = triton_attention.attend
    for shape in ATTENTION_SHAPES:
        rng, width = np.random.default_rng(0), (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
        long, short = rng.standard_normal((90, width), np.float32), rng.standard_normal((5, width), np.float32)
        cache, blocks = (
            ops.new_cache(CacheShape(2, shape.kv_heads, shape.head_dim), 7).fill_(np.nan),
            [6, 0, 5, 1, 4, 2],
        )
        steps = [
            (long[:89], [Span(0, 89, blocks)]),
            (np.vstack([long[89:], short]), [Span(89, 1, blocks), Span(0, 5, [3])]),
        ]
        seen = [
            ops.to_numpy(ops.attention(ops.from_numpy(x), ops.plan_attention(shape, spans), cache, 1))
            for x, spans in steps
        ]
        np.testing.assert_allclose(
            np.vstack(seen), np.vstack([plain_attention(shape, x) for x in (long, short)]), atol=1e-5
        )


def compiles():
    """For an A100, which takes no GPU. The smallest shared memory of a recent one is 99 KiB."""
    for dtype, shape in [
        ("fp32", AttentionShape(8, 4, 256, 1.0, soft_cap=50.0)),
        ("bf16", AttentionShape(9, 3, 64, 1.0)),
    ]:
        constants = triton_attention.constants(Plan(shape, None))
        types = [f"*{dtype}"] * 4 + ["*i32", "*i32", "i32", "fp32", "i32", "fp32"] + ["constexpr"] * len(constants)
        signature = dict(zip(triton_attention.kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(triton_attention.kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 80, 32)).metadata.shared <= 99 << 10


{"numbers": numbers, "compiles": compiles}[sys.argv[1]]()
