#pragma once

#include "runtime/elementary.h"

namespace ODDSMITH_NAMESPACE {

// The last two are the sides of gpt-oss's gate.
enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh, kSigmoid, kClampedGate, kClampedValue };

// What a gated layer applies to the values, where its gates get `activation`.
inline Activation of_values(Activation activation) {
  return activation == Activation::kClampedGate ? Activation::kClampedValue : Activation::kNone;
}

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// ln(1 + e^x) is max(x, 0) + ln(1 + y) for y = e^-|x|, and ln(1 + y) is 2 atanh(z) for z = y / (2 + y).
inline Floats softplus(Floats x) {
  const Floats y = exponential(x < 0.0f ? x : -x), z = y / (2.0f + y);
  // z <= 1/3, where the series to z^15 is off by less than 2e-9 of its sum.
  Floats series{};
  ODDSMITH_UNROLL
  for (int power = 15; power > 0; power -= 2) series = multiply_add(series, z * z, broadcast(2.0f / power));
  return multiply_add(series, z, x < 0.0f ? Floats{} : x);
}

ODDSMITH_INLINE Floats activate(Activation activation, Floats x) {
  constexpr float kClamp = 7;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0.0f ? Floats{} : x;
    case Activation::kSilu:
      return x / (1.0f + exponential(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:
      // (1 + tanh u) / 2 is the logistic function of 2u, and 1.5957691 is 2 sqrt(2 / pi).
      return x / (1.0f + exponential(-1.5957691f * (x + 0.044715f * x * x * x)));
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kClampedGate:
      x = x > kClamp ? broadcast(kClamp) : x;
      return x / (1.0f + exponential(-1.702f * x));
    case Activation::kClampedValue:
      x = x > kClamp ? broadcast(kClamp) : x;
      return (x < -kClamp ? broadcast(-kClamp) : x) + 1.0f;
  }
  return x;
}

// cap * tanh(x / cap)
inline Floats soft_cap(Floats x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1.0f); }

}  // namespace ODDSMITH_NAMESPACE
