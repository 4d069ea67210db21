#pragma once

#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct Norm {
  Index width;
  const float* weight;
  const float* bias;  // or null
  float epsilon;
  bool centered;  // Layer norm subtracts the mean; RMS norm does not.
};

void normalize(ThreadPool& pool, const Norm& norm, const float* x, Index rows, float* out);

// In place, on `count` neighbouring runs of `norm.width` values at the start of each row.
void normalize_heads(ThreadPool& pool, const Norm& norm, float* x, Index rows, Index row_stride, Index count);

void apply_soft_cap(ThreadPool& pool, float* x, Index count, float cap);

}  // namespace ODDSMITH_NAMESPACE
