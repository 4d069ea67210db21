#include "products/linear.h"

#include "products/int8.h"
#include "products/panels.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// Sixteen sums keep two multiply-add units busy, and the row pointers still fit in registers.
constexpr int kTileRows = std::min(8, kAccumulators / 2);
// A sum takes one product every four cycles. With narrow vectors, a lone row keeps up with memory
// only by working on several panels at once; with wide ones, a single stream measured faster.
constexpr int kTilePanels = kLanes < 8 ? 4 : 1;
// Products are summed in runs, and then the runs are. The rounding errors of one long float32 sum
// would take GPT-2's logprobs past the promised accuracy. Runs cost under 2% of the time.
constexpr Index kRun = 64;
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
        ahead.fetch<Rows>(line);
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

}  // namespace

void finish(const Matrix& matrix, const Product& product, Index row, int rows, Index panel,
            const Pair* sums) {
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

void pack(ThreadPool& pool, const Matrix& matrix, Index first, Index count, const void* source,
          Index row_stride, Index input_stride) {
  if (matrix.quantized()) return pack_int8(pool, matrix, first, count, source, row_stride, input_stride);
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
  if (matrix.quantized()) return unpack_int8(pool, matrix, rows, count, out);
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
  if (matrix.quantized()) return multiply_int8(pool, matrix, product);
  Tiling tiling{kTileRows, kTilePanels, kPanelWidth * matrix.item_bytes(),
                matrix.inputs * Index(sizeof(float))};
  with_format(matrix.type, [&](auto format) {
    for_each_tile(pool, matrix, product.rows, tiling,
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

}  // namespace ODDSMITH_NAMESPACE
