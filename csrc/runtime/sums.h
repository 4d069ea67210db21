// Sums across a row, with the same bits at every vector width.
//
// A sum has a fixed number of lanes, however many vectors those take. Value i goes to lane i % Lanes, and
// at the end the lanes are folded in halves.
#pragma once

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// Changing it changes results' last bits.
constexpr int kSumLanes = 16;

template <int Lanes = kSumLanes>
struct Sum {
  static constexpr int kParts = Lanes / kLanes;
  Floats parts[kParts] = {};

  // Calls `add(i, part)` for each vector of a row, with its first index and the part that takes it.
  template <class Add>
  static ODDSMITH_INLINE void for_each_vector(Index count, Add add) {
    for (Index i = 0; i < count; i += Lanes) {
      ODDSMITH_UNROLL
      for (int part = 0; part < kParts; part++) {
        if (i + part * kLanes < count) add(i + part * kLanes, part);
      }
    }
  }

  ODDSMITH_INLINE float total() const {
    Sum folded = *this;
    ODDSMITH_UNROLL
    for (int half = kParts / 2; half > 0; half /= 2) {
      ODDSMITH_UNROLL
      for (int part = 0; part < half; part++) folded.parts[part] += folded.parts[part + half];
    }
    return fold_lanes<float>(folded.parts[0], [](auto a, auto b) { return a + b; });
  }
};

// Of `count` terms. `terms_at(i)` gives a vector of them, with zeros for any past the end.
template <int Lanes = kSumLanes, class Terms>
ODDSMITH_INLINE float sum_of(Index count, Terms terms_at) {
  Sum<Lanes> sum;
  sum.for_each_vector(count, [&](Index i, int part) { sum.parts[part] += terms_at(i); });
  return sum.total();
}

// Of each value's distance from `center`.
inline float sum_of_squares(const float* values, Index count, float center = 0) {
  Sum<> sum;
  sum.for_each_vector(count, [&](Index i, int part) {
    const Floats distance = load_up_to(values + i, count - i, center) - center;
    sum.parts[part] = multiply_add(distance, distance, sum.parts[part]);
  });
  return sum.total();
}

}  // namespace ODDSMITH_NAMESPACE
