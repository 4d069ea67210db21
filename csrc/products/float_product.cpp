// Products with weights that are floats.
#include <algorithm>

#include "products/prefetch.h"
#include "products/products.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// Sixteen sums keep two multiply-add units busy, and the row pointers still fit in registers.
constexpr int kTileRows = std::min(8, kAccumulators / 2);
// A sum takes one product every four cycles. With narrow vectors, a lone row keeps up with memory
// only by working on several panels at once; with wide ones, a single stream measured faster.
constexpr int kTilePanels = kLanes < 8 ? 4 : 1;
// Half of a small L2 cache.
constexpr Index kBlockBytes = 256 << 10;

// Memory to ask for while a tile runs, moving on by `step` bytes at each of the tile's steps.
struct Lookahead {
  const char* from;
  Index step;
};

template <class Format, int Rows, int Panels>
__attribute__((noinline)) void tile(const Matrix& matrix, const Product& product, Index row, Index panel,
                                    Lookahead ahead) {
  constexpr int kStepBytes = kPanelWidth * sizeof(typename Format::Item);
  const Index inputs = matrix.inputs, panel_bytes = inputs * kStepBytes;
  const char* weights = matrix.data + panel * panel_bytes;
  const float* x = product.x + row * inputs;
  Pair sums[Panels][Rows] = {};
  for (const float* end = x + inputs; x < end;) {
    Floats low[Panels][Rows] = {}, high[Panels][Rows] = {};
    for (const float* stop = x + std::min(kRun, end - x); x < stop; x++) {
      ODDSMITH_UNROLL
      for (int line = 0; line < Panels * kStepBytes; line += kCacheLine) {
        prefetch<(Rows <= 2)>(ahead.from + line);
      }
      ODDSMITH_UNROLL
      for (int p = 0; p < Panels; p++) {
        Pair w = Format::widen(weights + p * panel_bytes);
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++) {
          Floats input = broadcast(x[r * inputs]);
          low[p][r] = multiply_add(input, w.low, low[p][r]);
          high[p][r] = multiply_add(input, w.high, high[p][r]);
        }
      }
      weights += kStepBytes;
      ahead.from += ahead.step;
    }
    ODDSMITH_UNROLL
    for (int p = 0; p < Panels; p++) {
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++) sums[p][r].low += low[p][r], sums[p][r].high += high[p][r];
    }
    forget_loads();  // With these sums in registers too, a tile of seven rows would spill its weights.
  }
  for (int p = 0; p < Panels; p++) finish(matrix, product, row, Rows, panel + p, sums[p]);
}

// Calls `tile(row, rows, panel, panels, lookahead)` all over a product.
template <class Tile>
void for_each_tile(ThreadPool& pool, const Matrix& matrix, Index rows, Tile tile) {
  const Index panels = matrix.panels(), panel_bytes = matrix.panel_bytes();
  const Index step_bytes = kPanelWidth * item_bytes(matrix.layout.type),
              row_bytes = matrix.inputs * sizeof(float);
  if (rows <= kTileRows) {
    // With one tile of rows, memory sets the pace, and each weight is read once.
    Index streams = std::min<Index>(kTilePanels, kTileRows / rows);
    Index tasks = std::min(panels, round_up(ceil_div(panels, streams), pool.threads()));
    return pool.run(tasks, [&](Index task) {
      Index first = cut(panels, tasks, task), count = cut(panels, tasks, task + 1) - first;
      Index distance = count > 1 ? count * panel_bytes : kBytesInFlight;
      tile(0, rows, first, count, {matrix.data + first * panel_bytes + distance, count * step_bytes});
    });
  }
  // With more, arithmetic does. A block of rows stays in the L2 cache while the panels pass it, and
  // the tiles of one panel each fetch their part of the next.
  Index tiles = ceil_div(rows, kTileRows);
  Index blocks = ceil_div(tiles, std::max<Index>(4, kBlockBytes / (kTileRows * row_bytes)));
  pool.run(blocks * panels, [&](Index task) {
    Index block = task / panels, panel = task % panels;
    Index first = cut(tiles, blocks, block), count = cut(tiles, blocks, block + 1) - first;
    Lookahead ahead{matrix.data + (panel + 1) % panels * panel_bytes, ceil_div(step_bytes, count)};
    for (Index t = first; t < first + count; t++, ahead.from += panel_bytes / count) {
      Index row = cut(rows, tiles, t);
      tile(row, cut(rows, tiles, t + 1) - row, panel, 1, ahead);
    }
  });
}

}  // namespace

void multiply_floats(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  with_format(matrix.layout.type, [&](auto format) {
    for_each_tile(pool, matrix, product.rows,
                  [&](Index row, Index rows, Index panel, Index panels, Lookahead ahead) {
                    with_constant<kTileRows>(rows, [&](auto r) {
                      constexpr int kRows = decltype(r)::value;
                      with_constant<std::min(kTilePanels, kTileRows / kRows)>(panels, [&](auto p) {
                        tile<decltype(format), kRows, decltype(p)::value>(matrix, product, row, panel, ahead);
                      });
                    });
                  });
  });
}

void read_float_row(const Matrix& matrix, Index row, float* out) {
  with_format(matrix.layout.type, [&](auto format) {
    const Place place = matrix.place_of(row);
    const char* from = matrix.panel(place.panel);
    for (Index i = 0; i < matrix.inputs; i++, from += kPanelWidth * item_bytes(matrix.layout.type)) {
      out[i] = format.widen(from)[place.half][place.lane];
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
