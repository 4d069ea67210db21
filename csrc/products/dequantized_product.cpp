// Float32 products with quantised weights, which are dequantised on their way to the multiplier.
#include "products/chunk_loop.h"
#include "products/products.h"

namespace ODDSMITH_NAMESPACE {
namespace {

constexpr int kRunGroups = kRun / kGroup;

struct FloatInputs {
  float values[kGroup];
};

struct FloatChunk {
  Pair weights[kChunk];
};

// Calls `use(input, low, high)` with the weights of each input of a quad.
template <class Reader, class Use>
ODDSMITH_INLINE void dequantize(const char* codes, const Scales& scales, Index group, int quad, Use use) {
  const Index index = group * Reader::kScales + quad * Reader::kScales / kQuads;
  const char* from = codes + group * kGroupBytes<Reader>;
  const Pair scale = scales.scales[index], offset = scales.offsets[index];
  const Words low = Reader::quad(from, quad, 0), high = Reader::quad(from, quad, 1);
  ODDSMITH_UNROLL
  for (int input = 0; input < 4; input++) {
    use(4 * quad + input, multiply_add(Reader::level(low, input), scale.low, offset.low),
        multiply_add(Reader::level(high, input), scale.high, offset.high));
  }
}

// Straight from the codes. Each of `Runs` runs has `run_groups` groups, and the first starts at group
// `first`.
template <class Reader, int Rows, int Runs>
ODDSMITH_INLINE void add_runs(const char* codes, const Scales& scales, const FloatInputs* x, int first,
                              int run_groups, ChunkLookahead& ahead, Pair* totals) {
  Floats lows[Runs][Rows] = {}, highs[Runs][Rows] = {};
  for (Index group = first; group < first + run_groups; group++) {
    ODDSMITH_UNROLL
    for (int part = 0; part < kQuads * Runs; part++) {
      const int quad = part / Runs, run = part % Runs;
      const Index own = group + run * kRunGroups;
      if (part % kQuads == 0) ahead.fetch<true>();
      auto add = [&](int input, Floats low, Floats high) __attribute__((always_inline)) {
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++) {
          const Floats value = broadcast(x[own * Rows + r].values[input]);
          lows[run][r] = in_order(multiply_add(value, low, lows[run][r]));
          highs[run][r] = in_order(multiply_add(value, high, highs[run][r]));
        }
      };
      dequantize<Reader>(codes, scales, own, quad, add);
      forget_loads();
    }
  }
  ODDSMITH_UNROLL
  for (int run = 0; run < Runs; run++) {
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++) totals[r].low += lows[run][r], totals[r].high += highs[run][r];
  }
}

template <int Rows>
__attribute__((noinline)) void add_floats(const Pair* weights, const FloatInputs* x, int groups,
                                          ChunkLookahead ahead, Pair* totals) {
  for (int left = groups; left > 0; left -= kRunGroups) {
    Floats low[Rows] = {}, high[Rows] = {};
    for (int group = 0; group < std::min(left, kRunGroups); group++, x += Rows) {
      ahead.fetch<false>();
      _Pragma("GCC unroll 2") for (int input = 0; input < kGroup; input++, weights++) {
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++) {
          Floats value = broadcast(x[r].values[input]);
          low[r] = multiply_add(value, weights->low, low[r]);
          high[r] = multiply_add(value, weights->high, high[r]);
        }
      }
    }
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++) totals[r].low += low[r], totals[r].high += high[r];
  }
}

template <class Reader>
struct Dequantizing {
  using Inputs = FloatInputs;
  using Unpacked = FloatChunk;
  static constexpr int kPackedRows = kLanes < 8 ? 1 : 4, kTileRows = kAccumulators / 2;

  static void prepare(const float* x, Index count, Inputs& to) {
    for (int i = 0; i < kGroup; i += kLanes) store(to.values + i, load_up_to(x + i, count - i));
  }

  static void read_scales(const Layout& layout, const char* chunk, Scales& to) {
    ODDSMITH_NAMESPACE::read_scales(layout, chunk, Reader::kMiddle, to);
  }

  __attribute__((noinline)) static void unpack(const char* __restrict codes, const Scales& __restrict scales,
                                               int groups, Unpacked& __restrict to) {
    for (Index group = 0; group < groups; group++) {
      Pair* pairs = to.weights + group * kGroup;
      ODDSMITH_UNROLL
      for (int quad = 0; quad < kQuads; quad++) {
        dequantize<Reader>(codes, scales, group, quad,
                           [&](int input, Floats low, Floats high) { pairs[input] = {low, high}; });
      }
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void add_packed(const char* codes, const Scales& scales, bool,
                                                   const Inputs* x, int groups, ChunkLookahead ahead,
                                                   Pair* sums) {
    int group = 0;
    if constexpr (Rows == 1) {
      // A sum takes a product only every four cycles, so two runs advance side by side.
      for (; group + 2 * kRunGroups <= groups; group += 2 * kRunGroups)
        add_runs<Reader, 1, 2>(codes, scales, x, group, kRunGroups, ahead, sums);
    }
    for (; group < groups; group += kRunGroups)
      add_runs<Reader, Rows, 1>(codes, scales, x, group, std::min(kRunGroups, groups - group), ahead, sums);
  }

  template <int Rows>
  static void add_unpacked(const Unpacked& chunk, const Scales&, bool, const Inputs* x, int groups,
                           ChunkLookahead ahead, Pair* sums) {
    add_floats<Rows>(chunk.weights, x, groups, ahead, sums);
  }
};

}  // namespace

void multiply_dequantized(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  with_codes(matrix.layout.codes, [&](auto reader) {
    ChunkLoop<Dequantizing<decltype(reader)>>::multiply(pool, matrix, product);
  });
}

void read_quantized_row(const Matrix& matrix, Index row, float* out) {
  with_codes(matrix.layout.codes, [&](auto reader) {
    using Kernel = Dequantizing<decltype(reader)>;
    const Layout& layout = matrix.layout;
    const Place place = matrix.place_of(row);
    const char* chunk = matrix.panel(place.panel);
    Scales scales;
    FloatChunk unpacked;
    for (Index first = 0; first < matrix.inputs; first += kChunk, chunk += layout.chunk_bytes()) {
      const Index count = std::min<Index>(kChunk, matrix.inputs - first);
      Kernel::read_scales(layout, chunk, scales);
      Kernel::unpack(chunk + layout.header_bytes(), scales, ceil_div(count, kGroup), unpacked);
      for (Index i = 0; i < count; i++) out[first + i] = unpacked.weights[i][place.half][place.lane];
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
