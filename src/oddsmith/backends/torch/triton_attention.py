"""Paged attention as one Triton kernel, for prompts and decoding alike.

A program takes a tile of one sequence's new tokens, with all the query heads of one key head, and
streams the softmax over the positions that they see.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from oddsmith.backends.interface import BLOCK_SIZE, AttentionShape
from oddsmith.backends.torch.attention import PagedAttention
from oddsmith.backends.torch.step import TorchStep

_SMALLEST_SIDE = 16  # Of a tl.dot.


@triton.jit  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    queries, keys, values, out, tiles, block_tables, table_width, scale, window, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    span, first_row, start, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    tokens, dims = tl.arange(0, QUERIES) // GROUP, tl.arange(0, PADDED_DIM)
    heads = (first_row + tokens) * (KV_HEADS * GROUP) + kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    places, real = heads[:, None] * DIM + dims[None, :], (tokens < count)[:, None] & (dims < DIM)[None, :]
    query = tl.load(queries + places, mask=real, other=0.0)

    # A finite start keeps a query that sees none of the first positions from meeting inf - inf.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for first in range(tl.maximum(0, start - window + 1) // POSITIONS * POSITIONS, start + count, POSITIONS):
        positions = first + tl.arange(0, POSITIONS)
        written = positions < start + count
        blocks = tl.load(block_tables + span * table_width + positions // BLOCK, mask=written, other=0)
        slots = blocks.to(tl.int64) * BLOCK + positions % BLOCK
        cached = (slots[:, None] * KV_HEADS + kv_head) * DIM + dims[None, :]
        present = written[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + cached, mask=present, other=0.0).to(query.dtype)
        value = tl.load(values + cached, mask=present, other=0.0).to(query.dtype)

        # Left to itself, a float32 product would be rounded to TF32.
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        distances = (start + tokens)[:, None] - positions[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = higher
    tl.store(out + places, (mixed / tl.where(tokens < count, total, 1.0)[:, None]).to(query.dtype), mask=real)


def _tables(step: TorchStep, tokens: int) -> tuple[Tensor, Tensor]:
    """(span, first row, first position, count) for each tile, and each span's blocks."""
    tiles = [
        (index, step.first_rows[index] + done, span.start + done, min(tokens, span.length - done))
        for index, span in enumerate(step.spans)
        for done in range(0, span.length, tokens)
    ]
    blocks = np.zeros((len(step.spans), max(len(span.blocks) for span in step.spans)), np.int32)
    for row, span in zip(blocks, step.spans, strict=True):
        row[: len(span.blocks)] = span.blocks
    return step.tensor(np.array(tiles, np.int32)), step.tensor(blocks)


def constants(shape: AttentionShape) -> dict[str, int]:
    group, padded_dim = shape.query_heads // shape.kv_heads, max(_SMALLEST_SIDE, triton.next_power_of_2(shape.head_dim))
    return {
        "KV_HEADS": shape.kv_heads,
        "GROUP": group,
        "DIM": shape.head_dim,
        "PADDED_DIM": padded_dim,
        "QUERIES": max(_SMALLEST_SIDE, triton.next_power_of_2(group)),
        "POSITIONS": min(64, max(_SMALLEST_SIDE, 4096 // padded_dim)),  # Keys and values must fit in shared memory.
        "BLOCK": BLOCK_SIZE,
        "CAPPED": shape.soft_cap is not None,
    }


class TritonAttention(PagedAttention):
    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        shape, sizes, queries = self.shape, constants(self.shape), queries.contiguous()
        tokens, (keys, values) = sizes["QUERIES"] // sizes["GROUP"], step.pages[self.layer]
        tiles, blocks = step.shared(tokens, lambda: _tables(step, tokens))
        out = torch.empty_like(queries)
        settings = float(shape.scale), shape.window or 2**30, float(shape.soft_cap or 0)
        with torch.cuda.device(queries.get_device()):  # Triton launches on the current device.
            kernel[len(tiles), shape.kv_heads](
                queries, keys, values, out, tiles, blocks, blocks.shape[1], *settings, **sizes
            )
        return out
