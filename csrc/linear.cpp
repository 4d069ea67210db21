#include "linear.h"

#include <algorithm>

namespace ODDSMITH_NAMESPACE {
namespace {

// Sixteen sums keep two multiply-add units busy, and the row pointers still fit in registers.
constexpr int kTileRows = std::min(8, kAccumulators / 2);
// A sum takes one product every four cycles. With narrow vectors, a lone row keeps up with memory
// only by working on several panels at once; with wide ones, a single stream measured faster.
constexpr int kTilePanels = kLanes < 8 ? 4 : 1;
// Bytes on their way from memory at any time; fewer left it idle in measurements.
constexpr Index kBytesInFlight = 8192;
// Products are summed in runs, and then the runs are. One long float32 sum put GPT-2's logprobs off
// by up to 1.7e-3; these keep them near 3e-4, for under 2% of the time.
constexpr Index kRun = 64;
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
};

struct Float16 {
  using Item = uint16_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {widen_halves(from), widen_halves(from + 2 * kLanes)}; }
};

struct Float32 {
  using Item = uint32_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {load(from), load(from + 4 * kLanes)}; }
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

Place place_of(const Matrix& matrix, Index row) {
  if (!matrix.gated) return {row / kPanelWidth, int(row / kLanes % 2), int(row % kLanes)};
  Index output = row % matrix.outputs;
  return {output / kLanes, int(row / matrix.outputs), int(output % kLanes)};
}

// Bias, activation, gate and residual for the sums of `rows` rows of one panel.
__attribute__((noinline)) void finish(const Matrix& matrix, const Product& product, Index row, int rows,
                                      Index panel, const Pair* sums) {
  Index outputs = matrix.outputs, first = panel * matrix.outputs_per_panel(), left = outputs - first;
  Activation activation = product.activation;
  bool gated = matrix.gated, accumulate = product.accumulate;
  Pair bias{};
  if (product.bias) {
    bias.low = load_up_to(product.bias + first, left);
    if (gated) bias.high = load_up_to(product.bias + outputs + first, left);
    if (!gated && left > kLanes) bias.high = load_up_to(product.bias + first + kLanes, left - kLanes);
  }
  auto write = [accumulate](float* to, Index count, Floats value) {
    store_up_to(to, count, accumulate ? load_up_to(to, count) + value : value);
  };
  float* out = product.out + row * outputs + first;
  for (int r = 0; r < rows; r++, out += outputs) {
    Floats low = activate(activation, sums[r].low + bias.low), high = sums[r].high + bias.high;
    write(out, left, gated ? low * high : low);
    if (!gated && left > kLanes) write(out + kLanes, left - kLanes, activate(activation, high));
  }
}

// Memory to ask for while a tile runs: `step` bytes more with each input.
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
        __builtin_prefetch(ahead.from + line, 0, 2);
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
  }
  for (int p = 0; p < Panels; p++) finish(matrix, product, row, Rows, panel + p, sums[p]);
}

template <class Format>
void any_tile(const Matrix& matrix, const Product& product, Index row, Index rows, Index panel, Index panels,
              Lookahead ahead) {
  with_constant<kTileRows>(rows, [&](auto r) {
    constexpr int kRows = decltype(r)::value;
    with_constant<std::min(kTilePanels, kTileRows / kRows)>(
        panels, [&](auto p) { tile<Format, kRows, decltype(p)::value>(matrix, product, row, panel, ahead); });
  });
}

// The start of part `part` when `total` things are cut into `parts` near-equal parts.
Index cut(Index total, Index parts, Index part) { return total * part / parts; }

// With one tile of rows, memory sets the pace, and each weight is read once.
template <class Format>
void multiply_few_rows(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  Index panels = matrix.panels(), streams = std::min<Index>(kTilePanels, kTileRows / product.rows);
  Index tasks = std::min(panels, round_up(ceil_div(panels, streams), pool.threads()));
  pool.run(tasks, [&](Index task) {
    Index first = cut(panels, tasks, task), count = cut(panels, tasks, task + 1) - first;
    Index distance = count > 1 ? count * matrix.panel_bytes() : kBytesInFlight;
    Lookahead ahead{matrix.data + first * matrix.panel_bytes() + distance,
                    count * kPanelWidth * matrix.item_bytes()};
    any_tile<Format>(matrix, product, 0, product.rows, first, count, ahead);
  });
}

// With more, arithmetic does. A block of rows stays in the L2 cache while the panels pass it, and
// the tiles of one panel each fetch their part of the next.
template <class Format>
void multiply_many_rows(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  Index panels = matrix.panels(), panel_bytes = matrix.panel_bytes();
  Index tiles = ceil_div(product.rows, kTileRows);
  Index tiles_per_block = std::max<Index>(4, kBlockBytes / (kTileRows * matrix.inputs * sizeof(float)));
  Index blocks = ceil_div(tiles, tiles_per_block);
  pool.run(blocks * panels, [&](Index task) {
    Index block = task / panels, panel = task % panels;
    Index first = cut(tiles, blocks, block), count = cut(tiles, blocks, block + 1) - first;
    Lookahead ahead{matrix.data + (panel + 1) % panels * panel_bytes,
                    ceil_div(kPanelWidth * matrix.item_bytes(), count)};
    for (Index t = first; t < first + count; t++, ahead.from += panel_bytes / count) {
      Index row = cut(product.rows, tiles, t);
      any_tile<Format>(matrix, product, row, cut(product.rows, tiles, t + 1) - row, panel, 1, ahead);
    }
  });
}

}  // namespace

void pack(ThreadPool& pool, const Matrix& matrix, Index first, Index count, const void* source,
          Index row_stride, Index input_stride) {
  with_format(matrix.type, [&](auto format) {
    using Item = typename decltype(format)::Item;
    // Both sides of a transposed patch this size stay in the L1 cache.
    constexpr Index kPatchRows = 64, kPatchInputs = 64, kSize = sizeof(Item);
    pool.run(ceil_div(count, kPatchRows), [&](Index task) {
      for (Index start = 0; start < matrix.inputs; start += kPatchInputs) {
        Index stop = std::min(start + kPatchInputs, matrix.inputs);
        for (Index r = task * kPatchRows; r < std::min(count, (task + 1) * kPatchRows); r++) {
          Place place = place_of(matrix, first + r);
          Item* to = reinterpret_cast<Item*>(matrix.data + place.panel * matrix.panel_bytes()) +
                     format.offset(place.half, place.lane);
          // A checkpoint need not align its tensors.
          const char* from = static_cast<const char*>(source) + r * row_stride * kSize;
          for (Index i = start; i < stop; i++)
            to[i * kPanelWidth] = load<Item>(from + i * input_stride * kSize);
        }
      }
    });
  });
}

void unpack(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out) {
  with_format(matrix.type, [&](auto format) {
    pool.run(count, [&](Index r) {
      Place place = place_of(matrix, rows[r]);
      const char* from = matrix.data + place.panel * matrix.panel_bytes();
      for (Index i = 0; i < matrix.inputs; i++, from += kPanelWidth * matrix.item_bytes()) {
        Pair pair = format.widen(from);
        out[r * matrix.inputs + i] = (place.half ? pair.high : pair.low)[place.lane];
      }
    });
  });
}

void multiply(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  if (product.rows == 0) return;
  with_format(matrix.type, [&](auto format) {
    if (product.rows <= kTileRows) return multiply_few_rows<decltype(format)>(pool, matrix, product);
    multiply_many_rows<decltype(format)>(pool, matrix, product);
  });
}

}  // namespace ODDSMITH_NAMESPACE
