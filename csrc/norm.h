#pragma once

#include "thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct Norm {
  Index width;
  const float* weight;
  const float* bias;  // or null
  float epsilon;
  bool centered;  // Layer norm subtracts the mean; RMS norm does not.
};

void normalize(ThreadPool& pool, const Norm& norm, const float* x, Index rows, float* out);

}  // namespace ODDSMITH_NAMESPACE
