#include "products/int8.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "products/panels.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// A group of a panel is its scales, then eight quads. A quad is two vectors, with four inputs in each lane.
constexpr int kQuads = kGroup / 4, kVectorBytes = 4 * kLanes, kGroupVectors = kGroup / kLanes;
constexpr int kTileRows = kAccumulators == 24 ? 6 : 4;
// Less work than this costs more to hand to another thread than to do.
constexpr Index kGroupsPerTask = 256;

inline Ints four_bytes(const void* from) { return Ints{} + load<int32_t>(from); }

// Each kind of multiplier says how it wants inputs and weights stored, and adds a quad's products to a sum.
// The dot products are written in assembly, so that the rest of the build cannot come to need them.
#if defined(__x86_64__)

struct Plain {
  using Item = int16_t;
  static constexpr int kOffset = 0;
  // Even bytes hold the first two inputs and odd bytes the others, so widening takes no shuffle.
  static int byte_of(int input) { return input % 2 * 2 + input / 2; }

  static Ints add_quad(Ints sum, Ints weights, const Item* x) {
    using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
    using Bits = uint16_t __attribute__((vector_size(kVectorBytes)));
    Shorts even = (Shorts)((Bits)weights << 8) >> 8, odd = (Shorts)weights >> 8;
    return sum + pairs((Ints)even, four_bytes(x)) + pairs((Ints)odd, four_bytes(x + 2));
  }

  static Ints pairs(Ints a, Ints b) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
  }
};

// Assemblers of the time before these compilers do not know the 256-bit form.
#if defined(__AVX512F__) || (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12))
#define ODDSMITH_VNNI
struct Dot {
  using Item = int8_t;
  static constexpr int kOffset = 128;  // VNNI takes one side unsigned.
  static int byte_of(int input) { return input; }

  static Ints add_quad(Ints sum, Ints weights, const Item* x) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(four_bytes(x)));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(four_bytes(x)));
#endif
    return sum;
  }
};
#else
using Dot = Plain;
#endif

#else

struct Plain {
  using Item = int8_t;
  static constexpr int kOffset = 0;
  static int byte_of(int input) { return input; }

  // Two products of at most 127 * 127 fit in 16 bits.
  static Ints add_quad(Ints sum, Ints weights, const Item* x) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)four_bytes(x);
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
  }
};

struct Dot : Plain {
  static Ints add_quad(Ints sum, Ints weights, const Item* x) {
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(four_bytes(x)));
    return sum;
  }
};

#endif

template <class Body>
void with_multiplier(const Matrix& matrix, Body body) {
  matrix.arithmetic == Arithmetic::kInt8Dot ? body(Dot{}) : body(Plain{});
}

// One group of inputs, rounded.
template <class Multiplier>
struct Group {
  typename Multiplier::Item values[kGroup];
  float scale;
  int32_t start;  // Cancels the weights' offset.
};

// Compared as integers, NaN is the largest of all, and so it spreads to the result as it should.
inline float largest_magnitude(const Floats (&values)[kGroupVectors]) {
  Ints most{};
  for (Floats v : values) most = kLarger(most, (Ints)v & 0x7fffffff);
  int32_t bits = fold_lanes<int32_t>(most, kLarger);
  return load<float>(&bits);
}

// Writes round(value / scale) for a group, and returns the sum of what it wrote.
template <class Item>
inline int32_t round_group(const Floats (&values)[kGroupVectors], float scale, Item* to) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A smaller scale has no float32 inverse.
  float inverse = scale > 0x1p-126f ? 1 / scale : 0;
  typedef Item Items __attribute__((vector_size(kLanes * sizeof(Item))));
  Words total{};
  ODDSMITH_UNROLL
  for (int v = 0; v < kGroupVectors; v++) {
    Words rounded = (Words)(values[v] * inverse + 0x1.8p23f) - 0x4b400000;
    Items items = __builtin_convertvector(rounded, Items);
    std::memcpy(to + v * kLanes, &items, sizeof items);
    total += rounded;
  }
  return int16_t(fold_lanes<uint32_t>(total, kSum));  // All that a real sum needs, and it tames that of NaNs.
}

template <class Multiplier>
void round_inputs(const float* x, Index count, Group<Multiplier>& group) {
  Floats values[kGroupVectors];
  for (int v = 0; v < kGroupVectors; v++) values[v] = load_up_to(x + v * kLanes, count - v * kLanes);
  group.scale = largest_magnitude(values) / 127;
  group.start = -Multiplier::kOffset * round_group(values, group.scale, group.values);
}

template <class Multiplier, int Rows>
__attribute__((noinline)) void tile(const Matrix& matrix, const Product& product, const Group<Multiplier>* x,
                                    Index row, Index panel, Lookahead ahead) {
  const Index groups = matrix.groups();
  const char* weights = matrix.data + panel * matrix.panel_bytes();
  auto fetch_line = [&] {
    ahead.fetch<Rows>();
    ahead.from += ahead.step;
  };
  Pair sums[Rows] = {};
  x += row * groups;
  for (const auto* end = x + groups; x < end; x++, weights += kGroupBytes) {
    Ints low[Rows], high[Rows];
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++)
      low[r] = high[r] = Multiplier::kOffset ? four_bytes(&x[r * groups].start) : Ints{};
    fetch_line();
    ODDSMITH_UNROLL
    for (int quad = 0; quad < kQuads; quad++) {
      const char* from = weights + (1 + 2 * quad) * kVectorBytes;
      if (2 * quad * kVectorBytes % kCacheLine == 0) fetch_line();
      if (kVectorBytes == kCacheLine) fetch_line();
      Ints first = load<Ints>(from), second = load<Ints>(from + kVectorBytes);
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++) {
        low[r] = Multiplier::add_quad(low[r], first, x[r * groups].values + 4 * quad);
        high[r] = Multiplier::add_quad(high[r], second, x[r * groups].values + 4 * quad);
      }
    }
    Pair scales = Bfloat16::widen(weights);
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++) {
      float scale = x[r * groups].scale;
      sums[r].low = multiply_add(__builtin_convertvector(low[r], Floats), scales.low * scale, sums[r].low);
      sums[r].high =
          multiply_add(__builtin_convertvector(high[r], Floats), scales.high * scale, sums[r].high);
    }
  }
  Pair totals[Rows];  // A copy, so that the sums have no address and can stay in registers.
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) totals[r] = sums[r];
  finish(matrix, product, row, Rows, panel, totals);
}

template <class Multiplier>
Index byte_offset(Place place, int input) {
  return (1 + input / 4 * 2 + place.half) * kVectorBytes + 4 * place.lane + Multiplier::byte_of(input % 4);
}

template <class Multiplier, class Format>
void pack_group(const char* from, Index count, Index stride, Place place, char* to) {
  using Item = typename Format::Item;
  Item items[kGroup] = {};
  for (Index i = 0; i < std::min<Index>(count, kGroup); i++) items[i] = load<Item>(from + i * stride);
  Floats values[kGroupVectors];
  for (int v = 0; v < kGroupVectors; v++) values[v] = Format::widen_in_order(items + v * kLanes);
  // The scale is rounded up to what can be stored before it is used, so its own rounding costs nothing.
  float scale = largest_magnitude(values) / 127;
  uint32_t bits = (std::min(load<uint32_t>(&scale), 0x7fc00000u) + 0xffff) & 0xffff0000;
  reinterpret_cast<uint16_t*>(to)[Bfloat16::offset(place.half, place.lane)] = bits >> 16;
  int8_t rounded[kGroup];
  round_group(values, load<float>(&bits), rounded);
  ODDSMITH_UNROLL
  for (int i = 0; i < kGroup; i++) to[byte_offset<Multiplier>(place, i)] = rounded[i] + Multiplier::kOffset;
}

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

void pack_int8(ThreadPool& pool, const Matrix& matrix, Index first, Index count, const void* source,
               Index row_stride, Index input_stride) {
  const Index size = matrix.item_bytes();
  with_multiplier(matrix, [&](auto multiplier) {
    with_format(matrix.type, [&](auto format) {
      pool.run(ceil_div(count, kPanelWidth), [&](Index task) {
        for (Index r = task * kPanelWidth; r < std::min(count, (task + 1) * kPanelWidth); r++) {
          Place place = place_of(matrix, first + r);
          char* to = matrix.data + place.panel * matrix.panel_bytes();
          for (Index i = 0; i < matrix.inputs; i += kGroup, to += kGroupBytes) {
            const char* from = static_cast<const char*>(source) + (r * row_stride + i * input_stride) * size;
            pack_group<decltype(multiplier), decltype(format)>(from, matrix.inputs - i, input_stride * size,
                                                               place, to);
          }
        }
      });
    });
  });
}

void unpack_int8(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out) {
  with_multiplier(matrix, [&](auto multiplier) {
    pool.run(count, [&](Index r) {
      Place place = place_of(matrix, rows[r]);
      for (Index i = 0; i < matrix.inputs; i++) {
        const char* group = matrix.data + place.panel * matrix.panel_bytes() + i / kGroup * kGroupBytes;
        Pair scales = Bfloat16::widen(group);
        int8_t value = group[byte_offset<decltype(multiplier)>(place, i % kGroup)] - multiplier.kOffset;
        out[r * matrix.inputs + i] = value * (place.half ? scales.high : scales.low)[place.lane];
      }
    });
  });
}

void multiply_int8(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  with_multiplier(matrix, [&](auto multiplier) {
    using Multiplier = decltype(multiplier);
    const Index groups = matrix.groups(), row_bytes = groups * sizeof(Group<Multiplier>);
    const Index rows = product.rows, inputs = matrix.inputs, rows_per_task = ceil_div(kGroupsPerTask, groups);
    auto* x = reinterpret_cast<Group<Multiplier>*>(thread_scratch(rows * row_bytes / sizeof(float)));
    pool.run(ceil_div(rows, rows_per_task), [&](Index task) {
      for (Index r = task * rows_per_task; r < std::min(rows, (task + 1) * rows_per_task); r++) {
        for (Index g = 0; g < groups; g++)
          round_inputs(product.x + r * inputs + g * kGroup, inputs - g * kGroup, x[r * groups + g]);
      }
    });
    Tiling tiling{kTileRows, 1, kCacheLine, row_bytes};
    for_each_tile(pool, matrix, rows, tiling,
                  [&](Index row, Index count, Index panel, Index, Lookahead ahead) {
                    with_constant<kTileRows>(count, [&](auto r) {
                      tile<Multiplier, decltype(r)::value>(matrix, product, x, row, panel, ahead);
                    });
                  });
  });
}

}  // namespace ODDSMITH_NAMESPACE
