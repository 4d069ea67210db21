// Elementary functions, from operations that IEEE 754 rounds in one way. The system's libm is not used,
// since its last bits vary with its version and with the CPU.
#pragma once

#include <cmath>

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// The terms go from the highest power to the constant.
template <int Count>
ODDSMITH_INLINE Floats polynomial(const float (&terms)[Count], Floats x) {
  Floats sum = broadcast(terms[0]);
  ODDSMITH_UNROLL
  for (int i = 1; i < Count; i++) sum = multiply_add(sum, x, broadcast(terms[i]));
  return sum;
}

// e^x within two ulps; 0 below -87 and e^88 above 88, which keeps the result a normal number.
inline Floats exponential(Floats x) {
  x = x > 88.0f ? broadcast(88.0f) : x;
  // Adding 1.5 * 2^23 rounds to an integer n, and leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kRounder));
  Floats n = shifted - kRounder;
  // ln 2 in two parts; the first is short enough for its product with n to be exact.
  Floats r = multiply_add(n, broadcast(-0x1.62e4p-1f), x);
  r = multiply_add(n, broadcast(-0x1.7f7d1cp-20f), r);
  // |r| < 0.35, where Taylor's series to r^7 is off by less than 1e-8.
  constexpr float kTerms[] = {1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  Floats two_to_n = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : polynomial(kTerms, r) * two_to_n;
}

// The standard normal distribution's mass below x.
inline Floats normal_cdf(Floats x) {
  // The tail past |x| is e^(-x^2 / 2) t P(t). P is a least-squares fit at Chebyshev nodes, and is within
  // 7e-8 of the true factor for as long as the tail is a normal float32.
  constexpr float kTerms[] = {0.0269834641f, -0.158950567f, 0.308866888f,  -0.22046338f, 0.212002471f,
                              0.0285013132f, 0.104901463f,  0.0983507708f, 0.099807553f};
  const Floats t = 1.0f / (1.0f + 0.25f * (x < 0.0f ? -x : x));
  const Floats tail = exponential(-0.5f * x * x) * t * polynomial(kTerms, t);
  return x < 0.0f ? tail : 1.0f - tail;
}

// ln x, for x that is not negative.
inline double logarithm(double x) {
  if (x == 0) return -kInfinity;
  if (!std::isfinite(x)) return x;
  int exponent;
  double fraction = std::frexp(x, &exponent);
  if (fraction < 0.7071) fraction *= 2, exponent--;
  // ln f is 2 atanh(z). |z| < 0.172, where the series to z^19 is off by less than 1e-16 of its sum.
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;
  ODDSMITH_UNROLL
  for (int power = 19; power > 0; power -= 2) series = series * (z * z) + 2.0 / power;
  return exponent * 0.6931471805599453 + series * z;
}

struct Turn {
  double cosine, sine;
};

inline Turn turn_by(double angle) {
  // Adding 1.5 * 2^52 rounds to a number of quarter turns, and leaves that in the low bits.
  constexpr double kRounder = 0x1.8p52;
  const double shifted = angle * 0.6366197723675814 + kRounder, quarters = shifted - kRounder;
  // pi / 2 in two parts; the first is short enough for an exact product with up to 2^31 quarters.
  const double r = (angle - quarters * 0x1.921fb8p0) - quarters * -0x1.5dde973dcb3b4p-23;
  // |r| <= pi / 4, where Taylor's series to r^13 and r^12 are off by less than 1e-12.
  double cosine = 1, sine = 1;
  ODDSMITH_UNROLL
  for (int power = 12; power > 0; power -= 2) {
    cosine = 1 - cosine * (r * r * (1.0 / (power * (power - 1))));
    sine = 1 - sine * (r * r * (1.0 / (power * (power + 1))));
  }
  const uint64_t quadrant = load<uint64_t>(&shifted);
  const Turn turn = quadrant & 1 ? Turn{-sine * r, cosine} : Turn{cosine, sine * r};
  return quadrant & 2 ? Turn{-turn.cosine, -turn.sine} : turn;
}

}  // namespace ODDSMITH_NAMESPACE
