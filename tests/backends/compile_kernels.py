"""Compiles the largest kernels for an A100, which takes no GPU. Run by test_cuda.py, with the interpreter off."""

import triton
from triton.backends.compiler import GPUTarget

from oddsmith.backends.interface import AttentionShape
from oddsmith.backends.torch.cuda import attention, matmul

LEAST_SHARED_MEMORY = 99 << 10  # Of any recent GPU.


def check(kernel, types, constants, **options):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    shared = triton.compile(source, GPUTarget("cuda", 80, 32), options).metadata.shared
    assert shared <= LEAST_SHARED_MEMORY, (constants, shared)


for dtype, shape in [("fp32", AttentionShape(8, 4, 256, 1.0, soft_cap=50.0)), ("bf16", AttentionShape(9, 3, 64, 1.0))]:
    types = [f"*{dtype}"] * 4 + ["*fp32"] + ["*i64"] * 5 + ["fp32", "i32", "fp32"]
    check(attention.kernel, types, {"PAGE_STRIDE": 1 << 16, "PAGES_PER_BLOCK": 3} | attention.constants(shape))

for weights in ("bf16", "fp32"):
    tile = matmul.TILES[0]
    values = 4096, 4096, "silu", True, False, 64, tile.rows, tile.outputs
    types, constants = (
        ["*fp32", f"*{weights}", "*fp32", "*fp32", "*fp32", "i32"],
        dict(zip(matmul.kernel.arg_names[6:], values, strict=True)),
    )
    check(matmul.kernel, types, constants, num_warps=tile.warps, num_stages=tile.stages)
