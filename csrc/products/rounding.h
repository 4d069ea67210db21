// Rounds a group of floats to 8 bits.
#pragma once

#include "products/layout.h"

namespace ODDSMITH_NAMESPACE {

constexpr int kGroupVectors = kGroup / kLanes;

// Compared as integers, NaN is the largest of all, and so it spreads to the result as it should.
inline float scale_for(const Floats (&values)[kGroupVectors]) {
  Ints most{};
  for (Floats v : values) most = kLarger(most, (Ints)v & 0x7fffffff);
  int32_t bits = fold_lanes<int32_t>(most, kLarger);
  return load<float>(&bits) / 127;
}

// A smaller scale has no float32 inverse.
inline float inverse_of(float scale) { return scale > 0x1p-126f ? 1 / scale : 0; }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
inline Words nearest(Floats values) { return (Words)(values + 0x1.8p23f) - 0x4b400000; }

template <class Item>
inline void store_narrowed(Item* to, Words values) {
#if defined(__x86_64__) && !defined(__AVX512F__)
  // Left to itself, the compiler narrows lane by lane.
  __m128i halves[2] = {};
  std::memcpy(halves, &values, sizeof values);
  __m128i items = _mm_packs_epi32(halves[0], halves[1]);
  if (sizeof(Item) == 1) items = _mm_packs_epi16(items, items);
#else
  typedef Item Items __attribute__((vector_size(kLanes * sizeof(Item))));
  Items items = __builtin_convertvector(values, Items);
#endif
  std::memcpy(to, &items, kLanes * sizeof(Item));
}

}  // namespace ODDSMITH_NAMESPACE
