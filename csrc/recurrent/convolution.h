// A causal convolution with a short filter for each channel. Its state is the latest inputs, [taps - 1,
// channels].
#pragma once

#include "products/activation.h"
#include "runtime/span.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct Convolution {
  Index channels, taps;
  const float* weight;  // [taps, channels], oldest first
  const float* bias;    // or null
  Activation activation;

  Index state_floats() const { return (taps - 1) * channels; }
};

void convolve(ThreadPool& pool, const Convolution& filter, const std::vector<Span>& spans, StatePiece state,
              const float* x, float* out);

}  // namespace ODDSMITH_NAMESPACE
