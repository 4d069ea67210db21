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

template <class Reader>
ODDSMITH_INLINE Floats dequantized(Words codes, const Scales& scales, int group, int quad, int input,
                                   int half) {
  const int index = group * Reader::kScales + quad * Reader::kScales / kQuads;
  const Pair &scale = scales.scales[index], &offset = scales.offsets[index];
  return exact_multiply_add(Reader::level(codes, input), half ? scale.high : scale.low,
                            half ? offset.high : offset.low);
}

// One row. A sum takes a product only every four cycles, so several runs advance side by side.
template <class Reader, int Runs>
ODDSMITH_INLINE void add_runs(const char* codes, const Scales& scales, const FloatInputs* x, int first,
                              int run_groups, ChunkLookahead& ahead, Pair& total) {
  Floats sums[Runs][2] = {};
  for (int group = first; group < first + run_groups; group++) {
    ODDSMITH_UNROLL
    for (int quad = 0; quad < kQuads; quad++) {
      if (quad % (kQuads / Runs) == 0) ahead.fetch<true>();
      ODDSMITH_UNROLL
      for (int run = 0; run < Runs; run++) {
        const int own = group + run * kRunGroups;
        const char* from = codes + own * kGroupBytes<Reader>;
        const Words quads[] = {Reader::quad(from, quad, 0), Reader::quad(from, quad, 1)};
        ODDSMITH_UNROLL
        for (int input = 0; input < 4; input++) {
          Floats value = broadcast(x[own].values[4 * quad + input]);
          ODDSMITH_UNROLL
          for (int half = 0; half < 2; half++) {
            Floats weight = dequantized<Reader>(quads[half], scales, own, quad, input, half);
            sums[run][half] = multiply_add(value, weight, sums[run][half]);
            keep_order(sums[run][half]);
          }
        }
      }
    }
  }
  ODDSMITH_UNROLL
  for (int run = 0; run < Runs; run++) total.low += sums[run][0], total.high += sums[run][1];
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
  static constexpr int kPackedRows = 1, kTileRows = kAccumulators / 2;

  static void prepare(const float* x, Index count, Inputs& to) {
    for (int i = 0; i < kGroup; i += kLanes) store(to.values + i, load_up_to(x + i, count - i));
  }

  static void read_scales(const Layout& layout, const char* chunk, Scales& to) {
    ODDSMITH_NAMESPACE::read_scales(layout, chunk, Reader::kMiddle, to);
  }

  __attribute__((noinline)) static void unpack(const char* __restrict codes, const Scales& __restrict scales,
                                               int groups, Unpacked& __restrict to) {
    for (int group = 0; group < groups; group++, codes += kGroupBytes<Reader>) {
      ODDSMITH_UNROLL
      for (int quad = 0; quad < kQuads; quad++) {
        const Words low = Reader::quad(codes, quad, 0), high = Reader::quad(codes, quad, 1);
        ODDSMITH_UNROLL
        for (int input = 0; input < 4; input++) {
          to.weights[group * kGroup + 4 * quad + input] = {
              dequantized<Reader>(low, scales, group, quad, input, 0),
              dequantized<Reader>(high, scales, group, quad, input, 1)};
        }
      }
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void add_packed(const char* codes, const Scales& scales, bool,
                                                   const Inputs* x, int groups, ChunkLookahead ahead,
                                                   Pair* sums) {
    int group = 0;
    for (; group + 2 * kRunGroups <= groups; group += 2 * kRunGroups)
      add_runs<Reader, 2>(codes, scales, x, group, kRunGroups, ahead, *sums);
    for (; group < groups; group += kRunGroups)
      add_runs<Reader, 1>(codes, scales, x, group, std::min(kRunGroups, groups - group), ahead, *sums);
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
      for (Index i = 0; i < count; i++)
        out[first + i] = (place.half ? unpacked.weights[i].high : unpacked.weights[i].low)[place.lane];
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
