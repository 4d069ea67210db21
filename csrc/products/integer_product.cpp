// Products of quantised weights and inputs that are rounded to 8 bits.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "products/chunk_loop.h"
#include "products/multipliers.h"
#include "products/products.h"
#include "products/rounding.h"

namespace ODDSMITH_NAMESPACE {
namespace {

template <class Item>
struct RoundedInputs {
  Item values[kGroup];
  uint32_t starts[2];  // For each part of the group that has a scale of its own in the weights.
  float scale;
  float sum;  // Of what the values stand for, which the weights' offset multiplies.
};

ODDSMITH_INLINE Words in_every_lane(const void* from) { return Words{} + load<uint32_t>(from); }

QuadSums quad_sums(Words values) {
  QuadSums parts[kLanes / 4], sums{};
  std::memcpy(parts, &values, sizeof values);
  for (QuadSums part : parts) sums += part;
  return sums;
}

template <class Multiplier, class Reader>
struct PackedOperands {
  static constexpr bool kReadOnce = true;
  const char* codes;

  ODDSMITH_INLINE Words at(int group, int step, int half) const {
    Words quad = Reader::quad(codes + group * kGroupBytes<Reader>, step / Multiplier::kSteps, half);
    return Multiplier::operand(quad, step % Multiplier::kSteps, Reader::kMiddle);
  }
};

template <class Multiplier>
struct OperandChunk {
  Words operands[kChunkGroups][kQuads * Multiplier::kSteps][2];
};

template <class Multiplier>
struct UnpackedOperands {
  static constexpr bool kReadOnce = false;
  const OperandChunk<Multiplier>& chunk;

  ODDSMITH_INLINE Words at(int group, int step, int half) const { return chunk.operands[group][step][half]; }
};

template <int Rows, class Inputs>
ODDSMITH_INLINE void add_offsets(const Scales& scales, const Inputs* x, int groups, Pair* totals) {
  Floats low[Rows], high[Rows];
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) low[r] = totals[r].low, high[r] = totals[r].high;
  for (int group = 0; group < groups; group++, x += Rows) {
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++) {
      low[r] = multiply_add(scales.offsets[group].low, broadcast(x[r].sum), low[r]);
      high[r] = multiply_add(scales.offsets[group].high, broadcast(x[r].sum), high[r]);
    }
  }
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) totals[r] = {low[r], high[r]};
}

// A group has `Parts` scales in the weights. Only layouts with one have offsets.
template <class Multiplier, int Parts, int Rows, class Operands, class Inputs>
__attribute__((noinline)) void add_integers(Operands weights, const Scales& scales, bool has_offsets,
                                            const Inputs* x, int groups, ChunkLookahead ahead, Pair* totals) {
  constexpr int kPartSteps = kQuads * Multiplier::kSteps / Parts, kStepInputs = 4 / Multiplier::kSteps;
  if (has_offsets) add_offsets<Rows>(scales, x, groups, totals);
  for (int group = 0; group < groups; group++, x += Rows) {
    ahead.fetch<Operands::kReadOnce>();
    ODDSMITH_UNROLL
    for (int part = 0; part < Parts; part++) {
      Words low[Rows], high[Rows];
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++) low[r] = high[r] = in_every_lane(&x[r].starts[part]);
      ODDSMITH_UNROLL
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; step++) {
        const Words first = weights.at(group, step, 0), second = weights.at(group, step, 1);
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++) {
          const Words inputs = in_every_lane(x[r].values + step * kStepInputs);
          Multiplier::add(low[r], first, inputs);
          Multiplier::add(high[r], second, inputs);
        }
      }
      const Pair scale = scales.scales[group * Parts + part];
      auto scaled = [](Words sum, Floats factor, Floats total) {
        return multiply_add(__builtin_convertvector(Multiplier::total(sum), Floats), factor, total);
      };
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++) {
        const Floats input_scale = broadcast(x[r].scale);
        totals[r].low = scaled(low[r], scale.low * input_scale, totals[r].low);
        totals[r].high = scaled(high[r], scale.high * input_scale, totals[r].high);
        if (Rows > 2) forget_loads();
      }
    }
  }
}

template <class Multiplier, class Reader>
struct Rounding {
  using Inputs = RoundedInputs<typename Multiplier::Item>;
  using Unpacked = OperandChunk<Multiplier>;
  static constexpr int kPackedRows = kLanes < 8 ? 1 : 4, kTileRows = kAccumulators / 3;

  static void prepare(const float* x, Index count, Inputs& to) {
    Floats values[kGroupVectors];
    ODDSMITH_UNROLL
    for (int v = 0; v < kGroupVectors; v++) values[v] = load_up_to(x + v * kLanes, count - v * kLanes);
    const float scale = scale_for(values), inverse = inverse_of(scale);
    Words sums[Reader::kScales] = {};
    ODDSMITH_UNROLL
    for (int v = 0; v < kGroupVectors; v++) {
      Words rounded = nearest(values[v] * inverse);
      store_narrowed(to.values + v * kLanes, Multiplier::arranged(rounded));
      sums[v * Reader::kScales / kGroupVectors] += rounded;
    }
    for (int part = 0; part < Reader::kScales; part++)
      to.starts[part] = Multiplier::start(quad_sums(sums[part]), Reader::kMiddle);
    const QuadSums all = quad_sums(sums[0]);
    to.scale = scale;
    to.sum = scale * int32_t(all[0] + all[1] + all[2] + all[3]);
  }

  static void read_scales(const Layout& layout, const char* chunk, Scales& to) {
    read_centered_scales(layout, chunk, Reader::kMiddle, to);
  }

  __attribute__((noinline)) static void unpack(const char* __restrict codes, const Scales&, int groups,
                                               Unpacked& __restrict to) {
    const PackedOperands<Multiplier, Reader> packed{codes};
    for (int group = 0; group < groups; group++) {
      ODDSMITH_UNROLL
      for (int step = 0; step < kQuads * Multiplier::kSteps; step++) {
        to.operands[group][step][0] = packed.at(group, step, 0);
        to.operands[group][step][1] = packed.at(group, step, 1);
      }
    }
  }

  template <int Rows>
  static void add_packed(const char* codes, const Scales& scales, bool has_offsets, const Inputs* x,
                         int groups, ChunkLookahead ahead, Pair* sums) {
    add_integers<Multiplier, Reader::kScales, Rows>(PackedOperands<Multiplier, Reader>{codes}, scales,
                                                    has_offsets, x, groups, ahead, sums);
  }

  template <int Rows>
  static void add_unpacked(const Unpacked& chunk, const Scales& scales, bool has_offsets, const Inputs* x,
                           int groups, ChunkLookahead ahead, Pair* sums) {
    add_integers<Multiplier, Reader::kScales, Rows>(UnpackedOperands<Multiplier>{chunk}, scales, has_offsets,
                                                    x, groups, ahead, sums);
  }
};

}  // namespace

bool has_byte_dot() {
#if defined(ODDSMITH_VNNI)
  unsigned eax, ebx, ecx, edx;
  if (kLanes == 16) return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 11 & 1;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
#elif defined(__x86_64__)
  return false;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return true;  // Every Apple core has it.
#endif
}

void multiply_integers(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  with_integer_codes(matrix.layout.codes, [&](auto reader) {
    using Reader = decltype(reader);
    if (matrix.arithmetic == Arithmetic::kInt8Dot)
      return ChunkLoop<Rounding<Dot, Reader>>::multiply(pool, matrix, product);
    ChunkLoop<Rounding<WithoutDot<Reader::kBits>, Reader>>::multiply(pool, matrix, product);
  });
}

}  // namespace ODDSMITH_NAMESPACE
