// The ways in which a CPU can multiply a quad of codes by four 8-bit inputs.
//
// Each gives the exact sum of input * (code - middle) over a group. A multiplier has:
//   Item, kSteps   the type of an input, and the instructions that one quad takes
//   arranged       puts a vector of inputs in the order that its steps read
//   start          what a sum starts from, given the inputs' sums at each place of a quad
//   operand, add   one step
//   total          the sum as 32-bit integers
// They are written in assembly, so that the rest of the build cannot come to need a dot product, and
// since a compiler would issue all of a tile's multiplies first, and spill their results.
#pragma once

#include "runtime/bytes.h"

namespace ODDSMITH_NAMESPACE {

using QuadSums = uint32_t __attribute__((vector_size(16)));

struct Multiplier {
  using Item = int8_t;
  static constexpr int kSteps = 1;

  static Words arranged(Words inputs) { return inputs; }
  static uint32_t start(QuadSums sums, int middle) {
    return -middle * (sums[0] + sums[1] + sums[2] + sums[3]);
  }
  static ODDSMITH_INLINE Words operand(Words quad, int /* step */, int /* middle */) { return quad; }
  static ODDSMITH_INLINE Ints total(Words sum) { return (Ints)sum; }
};

#if defined(__x86_64__)

#if defined(__AVX512F__)
#define ODDSMITH_REGISTER "v"
#else
#define ODDSMITH_REGISTER "x"
#endif

// Widens the codes to 16 bits: the even bytes, then the odd ones, which takes no shuffle.
struct WordPairs : Multiplier {
  using Item = int16_t;
  static constexpr int kSteps = 2;

  static Words arranged(Words inputs) {
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_shuffle_epi32(0xffff, (__m512i)inputs, _MM_PERM_DBCA);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi32((__m256i)inputs, _MM_SHUFFLE(3, 1, 2, 0));
#else
    return (Words)_mm_shuffle_epi32((__m128i)inputs, _MM_SHUFFLE(3, 1, 2, 0));
#endif
  }

  static ODDSMITH_INLINE Words operand(Words quad, int step, int) {
    using Shorts = uint16_t __attribute__((vector_size(sizeof(Words))));
    return step ? (Words)((Shorts)quad >> 8) : quad & 0x00ff00ff;
  }

  static ODDSMITH_INLINE void add(Words& sum, Words codes, Words inputs) {
#if defined(__AVX2__)
    Words products;
    asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
                 : "+" ODDSMITH_REGISTER(sum), "=&" ODDSMITH_REGISTER(products)
                 : ODDSMITH_REGISTER(codes), ODDSMITH_REGISTER(inputs));
#else
    asm volatile("pmaddwd %2, %1\n paddd %1, %0" : "+x"(sum), "+x"(inputs) : "x"(codes));
#endif
  }
};

#if defined(__AVX2__)
// For codes of up to six bits. A lane has two 16-bit sums, which may wrap on the way, since each
// ends within 16 * 16 * 127 of 0; or 8 * 32 * 127, in the shorter groups of six-bit codes.
struct BytePairs : Multiplier {
  static uint32_t start(QuadSums sums, int middle) {
    return uint16_t(-middle * (sums[0] + sums[1])) | -middle * (sums[2] + sums[3]) << 16;
  }

  static ODDSMITH_INLINE void add(Words& sum, Words codes, Words inputs) {
    Words products;
    asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0"
                 : "+" ODDSMITH_REGISTER(sum), "=&" ODDSMITH_REGISTER(products)
                 : ODDSMITH_REGISTER(codes), ODDSMITH_REGISTER(inputs));
  }

  static ODDSMITH_INLINE Ints total(Words sum) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
#else
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#endif
  }
};
#else
using BytePairs = WordPairs;
#endif

template <int Bits>
using WithoutDot = std::conditional_t<Bits == 8, WordPairs, BytePairs>;

// Assemblers of the time before these compilers do not know the 256-bit form.
#if defined(__AVX512F__) || (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12))
#define ODDSMITH_VNNI
struct Dot : Multiplier {
  static ODDSMITH_INLINE void add(Words& sum, Words codes, Words inputs) {
#if defined(__AVX512F__)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
#else
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(inputs));
#endif
  }
};
#else
using Dot = WordPairs;
#endif

#else

// Arm multiplies signed bytes by signed bytes.
struct Widening : Multiplier {
  static uint32_t start(QuadSums, int) { return 0; }

  static ODDSMITH_INLINE Words operand(Words quad, int, int middle) {
    return (Words)((Bytes)quad - uint8_t(middle));
  }

  // Two products of at most 128 * 127 fit in 16 bits.
  static ODDSMITH_INLINE void add(Words& sum, Words codes, Words inputs) {
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)inputs;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    sum = in_order((Words)vpadalq_s16((int32x4_t)sum, pairs));
  }
};

template <int Bits>
using WithoutDot = Widening;

struct Dot : Widening {
  static ODDSMITH_INLINE void add(Words& sum, Words codes, Words inputs) {
#if defined(__ARM_FEATURE_DOTPROD)  // As on every Mac.
    sum = in_order((Words)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)inputs));
#else
    asm volatile(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(inputs));
#endif
  }
};

#endif

}  // namespace ODDSMITH_NAMESPACE
