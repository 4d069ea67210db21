// The vector type and the few operations that differ between instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// Several builds can be loaded in one process, and nanobind tells classes apart by their names.
#define ODDSMITH_NAMESPACE oddsmith::ODDSMITH_MODULE
#define ODDSMITH_UNROLL _Pragma("GCC unroll 16")
#define ODDSMITH_INLINE inline __attribute__((always_inline))

namespace ODDSMITH_NAMESPACE {

using Index = std::ptrdiff_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Three quarters of the vector registers hold sums; the rest hold the operands.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kAccumulators = 24;
#else
constexpr int kAccumulators = 12;
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The start of part `part` when `total` things are cut into `parts` near-equal parts.
constexpr Index cut(Index total, Index parts, Index part) { return total * part / parts; }

// Calls `body` with `n`, which must lie in 1..Max, as a compile-time constant.
template <int Max, class Body>
inline void with_constant(Index n, Body body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Subtracting zero, unlike adding it, keeps every value (-0 too), so it compiles to nothing.
inline Floats broadcast(float x) { return x - Floats{}; }

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// Tails go through the same vector arithmetic as the body of a loop, so they round alike.
inline Floats load_up_to(const float* from, Index count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

inline void store_up_to(float* to, Index count, Floats v) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (Index i = 0; i < count; i++) to[i] = lanes[i];
}

#if defined(__x86_64__) && !defined(__AVX2__)
// A fused multiply-add of the lower two lanes, for CPUs that have none. The product is exact in float64. If
// the sum is not, it takes whichever neighbour is odd, which can never be a tie between two float32 values.
ODDSMITH_INLINE Floats multiply_add_two(Floats a, Floats b, Floats c) {
  const __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), addend = _mm_cvtps_pd(c), sum = product + addend;
  const __m128d added = sum - product, error = (product - (sum - added)) + (addend - added);
  const __m128i overshot = (__m128i)(error * sum < 0), fell_short = (__m128i)(error * sum > 0);
  return _mm_cvtpd_ps((__m128d)(((__m128i)sum + overshot) | ((overshot | fell_short) & 1)));
}

// Inlined, it would make each unrolled kernel thirty times as long.
__attribute__((noinline)) inline Floats multiply_add_four(Floats a, Floats b, Floats c) {
  auto upper = [](Floats v) { return _mm_movehl_ps(v, v); };
  return _mm_movelh_ps(multiply_add_two(a, b, c), multiply_add_two(upper(a), upper(b), upper(c)));
}
#endif

// Rounded once, on every CPU.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return multiply_add_four(a, b, c);
#endif
}

// Has a value computed here. A compiler would put off an unrolled loop's sums, and spill all their terms.
template <class Vector>
ODDSMITH_INLINE Vector in_order(Vector v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
  return v;
}

// Has values loaded again from where they lie. A compiler would keep them, and spill what matters more.
ODDSMITH_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

inline bool any_greater(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(a > b));
#elif defined(__aarch64__)
  return vmaxvq_u32(vcgtq_f32(a, b));
#else
  return _mm_movemask_ps((Floats)(a > b));
#endif
}

inline Floats widen_halves(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  Words half = (Words)_mm_unpacklo_epi16(_mm_loadl_epi64((const __m128i*)from), __m128i{});
  Words magnitude = (half & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
  Words finite = (Words)((Floats)magnitude * 0x1p112f);
  Words not_finite = (Words)((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Floats)(finite | not_finite | (half & 0x8000) << 16);
#endif
}

// Rounds to the nearest float16, and to infinity past the largest.
inline uint16_t to_half(float x) {
#if defined(__F16C__)
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  __fp16 half = x;
  return load<uint16_t>(&half);
#else
  uint32_t bits = load<uint32_t>(&x), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (magnitude >= 0x38800000) return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // A subnormal counts in 2^-24, which is the last place of a float32 beside 0.5.
  float aligned = load<float>(&magnitude) + 0.5f;
  return sign | (load<uint32_t>(&aligned) & 0x7ff);
#endif
}

// Passes over a NaN in `b`.
inline Floats larger(Floats a, Floats b) { return b > a ? b : a; }

// Combines the two halves of a vector, and those of the result, down to one lane.
template <class Item, int Lanes = kLanes, class Vector, class Combine>
inline Item fold_lanes(Vector v, Combine combine) {
  if constexpr (Lanes == 2) {
    return combine(v[0], v[1]);
  } else {
    typedef Item Half __attribute__((vector_size(Lanes * 2)));
    Half halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_lanes<Item, Lanes / 2>(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto kLarger = [](auto a, auto b) { return b > a ? b : a; };

// The largest of `count` values, passing over NaN.
inline float largest(const float* values, Index count) {
  Floats even = broadcast(-kInfinity), odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = larger(even, load(values + i));
    odd = larger(odd, load(values + i + kLanes));
  }
  for (; i < count; i += kLanes) even = larger(even, load_up_to(values + i, count - i, -kInfinity));
  return fold_lanes<float>(larger(even, odd), kLarger);
}

}  // namespace ODDSMITH_NAMESPACE
