// Operations on the bytes of a vector.
#pragma once

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
using Table = uint8_t __attribute__((vector_size(16)));

// Replaces each byte, which must be under 16, by that entry of the table.
ODDSMITH_INLINE Words look_up(Table table, Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, (__m128i)table), (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indices);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  Bytes bytes = (Bytes)indices;
  for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
  return (Words)bytes;
#endif
}

// Byte number `index` of each lane, in one instruction where there is a shuffle of bytes.
ODDSMITH_INLINE Ints byte_of_lanes(Words words, int index) {
  if (index == 0) return (Ints)(words & 0xff);
  if (index == 3) return (Ints)(words >> 24);
#if defined(__AVX512F__)
  Words picks = (Words)_mm512_set4_epi32(12, 8, 4, 0) + index + 0x80808000;
  return (Ints)_mm512_shuffle_epi8((__m512i)words, (__m512i)picks);
#elif defined(__AVX2__)
  Words picks = Words{0, 4, 8, 12, 0, 4, 8, 12} + index + 0x80808000;
  return (Ints)_mm256_shuffle_epi8((__m256i)words, (__m256i)picks);
#elif defined(__aarch64__)
  return (Ints)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t)(Words{0, 4, 8, 12} + index + 0x80808000));
#else
  return (Ints)(words >> 8 * index & 0xff);
#endif
}

// A signed byte for each lane.
ODDSMITH_INLINE Floats widen_bytes(const char* from) {
#if defined(__AVX512F__)
  Ints values = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  Ints values = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  Ints values = (Ints)((Words{} + load<uint32_t>(from)) << Words{24, 16, 8, 0}) >> 24;
#endif
  return __builtin_convertvector(values, Floats);
}

}  // namespace ODDSMITH_NAMESPACE
