// What the float and the integer products share: how a panel is laid out, and who computes which tile.
#pragma once

#include <algorithm>

#include "products/linear.h"

namespace ODDSMITH_NAMESPACE {

// Bytes on their way from memory at any time; fewer left it idle in measurements.
constexpr Index kBytesInFlight = 8192;
// Half of a small L2 cache.
constexpr Index kBlockBytes = 256 << 10;

struct Pair {
  Floats low, high;
};

// A word holds one output of each vector, so widening takes a shift or a mask and no shuffle.
struct Bfloat16 {
  using Item = uint16_t;
  static int offset(int half, int lane) { return 2 * lane + half; }
  static Pair widen(const char* from) {
    Words words = load<Words>(from);
    return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
  }
  static Floats widen_in_order(const Item* from) {
    using Items = Item __attribute__((vector_size(kLanes * 2)));
    return (Floats)(__builtin_convertvector(load<Items>(from), Words) << 16);
  }
};

struct Float16 {
  using Item = uint16_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {widen_halves(from), widen_halves(from + 2 * kLanes)}; }
  static Floats widen_in_order(const Item* from) { return widen_halves(from); }
};

struct Float32 {
  using Item = uint32_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {load(from), load(from + 4 * kLanes)}; }
  static Floats widen_in_order(const Item* from) { return load(from); }
};

template <class Body>
void with_format(WeightType type, Body body) {
  if (type == WeightType::kBfloat16) return body(Bfloat16{});
  if (type == WeightType::kFloat16) return body(Float16{});
  body(Float32{});
}

struct Place {
  Index panel;
  int half, lane;
};

inline Place place_of(const Matrix& matrix, Index row) {
  if (!matrix.gated) return {row / kPanelWidth, int(row / kLanes % 2), int(row % kLanes)};
  Index output = row % matrix.outputs;
  return {output / kLanes, int(row / matrix.outputs), int(output % kLanes)};
}

// Bias, activation, gate and residual for the sums of `rows` rows of one panel.
void finish(const Matrix& matrix, const Product& product, Index row, int rows, Index panel, const Pair* sums);

// Memory to ask for while a tile runs, moving on by `step` bytes at each of the tile's steps.
struct Lookahead {
  const char* from;
  Index step;

  // A tile of a row or two reads each weight once. Keeping those out of the L2 cache, which then still
  // holds Python, made a step 5% faster on Zen 5. No other CPU has been measured, so others go without.
  template <int Rows>
  void fetch(Index offset = 0) const {
#if defined(__AVX512F__)
    if (Rows <= 2 && __builtin_cpu_is("amd")) return __builtin_prefetch(from + offset, 0, 0);
#endif
    __builtin_prefetch(from + offset, 0, 2);
  }
};

// The largest tile of a kernel, and the bytes that it reads.
struct Tiling {
  Index rows, panels, step_bytes, row_bytes;
};

// The start of part `part` when `total` things are cut into `parts` near-equal parts.
inline Index cut(Index total, Index parts, Index part) { return total * part / parts; }

// Calls `tile(row, rows, panel, panels, lookahead)` all over a product.
template <class Tile>
void for_each_tile(ThreadPool& pool, const Matrix& matrix, Index rows, Tiling tiling, Tile tile) {
  const Index panels = matrix.panels(), panel_bytes = matrix.panel_bytes();
  if (rows <= tiling.rows) {
    // With one tile of rows, memory sets the pace, and each weight is read once.
    Index streams = std::min(tiling.panels, tiling.rows / rows);
    Index tasks = std::min(panels, round_up(ceil_div(panels, streams), pool.threads()));
    return pool.run(tasks, [&](Index task) {
      Index first = cut(panels, tasks, task), count = cut(panels, tasks, task + 1) - first;
      Index distance = count > 1 ? count * panel_bytes : kBytesInFlight;
      tile(0, rows, first, count, {matrix.data + first * panel_bytes + distance, count * tiling.step_bytes});
    });
  }
  // With more, arithmetic does. A block of rows stays in the L2 cache while the panels pass it, and
  // the tiles of one panel each fetch their part of the next.
  Index tiles = ceil_div(rows, tiling.rows);
  Index blocks = ceil_div(tiles, std::max<Index>(4, kBlockBytes / (tiling.rows * tiling.row_bytes)));
  pool.run(blocks * panels, [&](Index task) {
    Index block = task / panels, panel = task % panels;
    Index first = cut(tiles, blocks, block), count = cut(tiles, blocks, block + 1) - first;
    Lookahead ahead{matrix.data + (panel + 1) % panels * panel_bytes, ceil_div(tiling.step_bytes, count)};
    for (Index t = first; t < first + count; t++, ahead.from += panel_bytes / count) {
      Index row = cut(rows, tiles, t);
      tile(row, cut(rows, tiles, t + 1) - row, panel, 1, ahead);
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
