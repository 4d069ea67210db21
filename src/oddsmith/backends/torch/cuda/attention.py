"""Paged attention in Triton, for prompts and decoding alike.

A program takes a tile of one sequence's new tokens, with all the query heads of one key head, and streams the softmax
over the positions that they see. Those are cut at fixed places, so a token's result does not depend on its tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddsmith.backends.interface import AttentionShape
from oddsmith.backends.paging import BLOCK_SIZE
from oddsmith.backends.torch.attention import PagedAttention
from oddsmith.backends.torch.step import TorchStep

_SMALLEST_SIDE = 16  # Of a tl.dot.
_NO_WINDOW = 2**30


@triton.jit(do_not_specialize_on_alignment=["pages", "places"])
def store_kernel(
    qkv, cosines, sines, pages, places, queries, keys, values, PAGE_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotates one head of the queries or the keys. A key goes into the cache, and its value with it.

    With no KV_HEADS, a row has only queries.
    """
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED_DIM)
    source = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + head) * DIM
    own = tl.load(source + dims, dims < DIM).to(tl.float32)
    if PAIRS:
        turns, is_first = dims < 2 * PAIRS, dims < PAIRS
        partner = tl.load(source + tl.where(is_first, dims + PAIRS, dims - PAIRS), turns, 0.0).to(tl.float32)
        cosine = tl.load(cosines + row * PAIRS + dims % PAIRS, turns, 1.0)
        sine = tl.load(sines + row * PAIRS + dims % PAIRS, turns, 0.0)
        own = own * cosine + tl.where(is_first, -partner, partner) * sine
    if head < QUERY_HEADS:
        tl.store(queries + (row * QUERY_HEADS + head) * DIM + dims, own.to(queries.dtype.element_ty), dims < DIM)
    else:
        in_page = (tl.load(places + row) * KV_HEADS + head - QUERY_HEADS) * DIM + dims
        cached = tl.load(pages + row) * PAGE_STRIDE + in_page
        value = tl.load(source + KV_HEADS * DIM + dims, dims < DIM)
        tl.store(keys + cached, own.to(keys.dtype.element_ty), dims < DIM)
        tl.store(values + cached, value.to(values.dtype.element_ty), dims < DIM)


@triton.jit(do_not_specialize_on_alignment=["starts", "tables", "offsets", "remaining", "blocks"])
def kernel(
    queries, keys, values, out, sinks, starts, tables, offsets, remaining, blocks, scale, window, cap,
    PAGE_STRIDE: tl.constexpr, PAGES_PER_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    # There is a program for each row, so that the grid fits any batch of that size. Only a tile's first does anything.
    first_row, kv_head = tl.program_id(0), tl.program_id(1)
    count = tl.minimum(tl.load(remaining + first_row), QUERIES // GROUP).to(tl.int32)
    if (count == 0) | (tl.load(offsets + first_row) % (QUERIES // GROUP) != 0):
        return
    start, table = tl.load(starts + first_row).to(tl.int32), blocks + tl.load(tables + first_row) * PAGES_PER_BLOCK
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
        written = (positions < start + count) & (positions > start - window)  # Pages behind a window are gone.
        pages = tl.load(table + positions // BLOCK * PAGES_PER_BLOCK, mask=written, other=0)
        cached = (pages * PAGE_STRIDE + (positions % BLOCK * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        present = written[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + cached, mask=present, other=0.0).to(query.dtype)
        value = tl.load(values + cached, mask=present, other=0.0).to(query.dtype)

        # Left to itself, a float32 product would be rounded to TF32. Three such products make up for that.
        scores = tl.dot(query, tl.trans(key), input_precision="tf32x3") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        distances = (start + tokens)[:, None] - positions[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="tf32x3")
        peak = higher
    if sinks is not None:
        total += tl.exp(tl.load(sinks + kv_head * GROUP + tl.arange(0, QUERIES) % GROUP) - peak)
    tl.store(out + places, (mixed / tl.where(tokens < count, total, 1.0)[:, None]).to(query.dtype), mask=real)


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
    def __call__(self, qkv: Tensor, step: TorchStep) -> Tensor:
        shape, pairs, (keys, values, _) = self.shape, len(self.frequencies), step.cache.layers[self.layer]
        queries = qkv.new_empty((len(qkv), shape.query_heads, shape.head_dim))
        rotation = self.rotation(step) if pairs else (None, None)
        kv_heads = 0 if shape.queries_only else shape.kv_heads
        sizes = shape.query_heads, kv_heads, shape.head_dim, triton.next_power_of_2(shape.head_dim), pairs
        store_kernel[len(qkv), shape.query_heads + kv_heads](
            qkv, *rotation, *self.places(step), queries, keys, values, keys.stride(0), *sizes, num_warps=1
        )
        return self.attend(self.grown(queries, step), step).flatten(1)

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        shape, queries, (keys, values, page) = self.shape, queries.contiguous(), step.cache.layers[self.layer]
        out = torch.empty_like(queries)
        rows = step.positions, step.tables, step.offsets, step.remaining
        settings = float(shape.scale), shape.window or _NO_WINDOW, float(shape.soft_cap or 0)
        strides = keys.stride(0), step.cache.pages_per_block
        kernel[len(queries), shape.kv_heads](
            queries, keys, values, out, self.sinks, *rows, step.blocks[:, page], *settings, *strides, **constants(shape)
        )
        return out
