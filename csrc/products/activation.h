#pragma once

#include <cmath>

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh };

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0.0f ? Floats{} : x;
    case Activation::kSilu:
      return x / (1.0f + exponential(-x));
    case Activation::kGelu:
      for (int i = 0; i < kLanes; i++) x[i] *= 0.5f * std::erfc(x[i] * -0.70710678f);
      break;
    case Activation::kGeluTanh:
      // (1 + tanh u) / 2 is the logistic function of 2u, and 1.5957691 is 2 sqrt(2 / pi).
      return x / (1.0f + exponential(-1.5957691f * (x + 0.044715f * x * x * x)));
  }
  return x;
}

// cap * tanh(x / cap)
inline Floats soft_cap(Floats x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1.0f); }

}  // namespace ODDSMITH_NAMESPACE
