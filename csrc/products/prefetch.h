// Asking for weights before they are needed.
#pragma once

#if defined(__AVX512F__)
#include <cpuid.h>
#endif

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// Bytes on their way from memory at any time; fewer left it idle in measurements.
constexpr Index kBytesInFlight = 8192;

// A tile of a few rows reads each weight once. Keeping those out of the L2 cache, which then still
// holds Python, makes a step up to 6% faster on Zen 4 and 5. Others have not been measured, and go without.
template <bool ReadOnce>
ODDSMITH_INLINE void prefetch(const char* address) {
#if defined(__AVX512F__)
  if (ReadOnce && __builtin_cpu_is("amd")) return __builtin_prefetch(address, 0, 0);
#endif
  __builtin_prefetch(address, 0, 2);
}

#if defined(__AVX512F__)
inline const bool kZen5OrLater = [] {
  unsigned eax, ebx, ecx, edx;
  __cpuid(1, eax, ebx, ecx, edx);
  const unsigned family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);
  return family >= 0x1a;
}();
#else
constexpr bool kZen5OrLater = false;
#endif

// Many lines at once. On Zen 4, a step is up to 1.3 times as fast if these do go to the L2 cache.
template <bool ReadOnce>
ODDSMITH_INLINE void prefetch_burst(const char* from, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += kCacheLine)
    kZen5OrLater ? prefetch<ReadOnce>(from + offset) : prefetch<false>(from + offset);
}

}  // namespace ODDSMITH_NAMESPACE
