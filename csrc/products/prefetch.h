// Asking for weights before they are needed.
#pragma once

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// Bytes on their way from memory at any time; fewer left it idle in measurements.
constexpr Index kBytesInFlight = 8192;

// A tile of a few rows reads each weight once. Keeping those out of the L2 cache, which then still
// holds Python, made a step 5% faster on Zen 5. No other CPU has been measured, so others go without.
template <bool ReadOnce>
ODDSMITH_INLINE void prefetch(const char* address) {
#if defined(__AVX512F__)
  if (ReadOnce && __builtin_cpu_is("amd")) return __builtin_prefetch(address, 0, 0);
#endif
  __builtin_prefetch(address, 0, 2);
}

}  // namespace ODDSMITH_NAMESPACE
