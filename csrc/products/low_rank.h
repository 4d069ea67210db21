// What LoRA adapters add to a layer's sums. Each row of a step may have another adapter.
#pragma once

#include <vector>

#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

// The factors lie in panels of so many outputs, at every vector width: [panels, inputs, kFactorPanel].
constexpr int kFactorPanel = 16;

// Some consecutive outputs of a layer gain up(down(x)). At rank 0 they gain nothing.
struct LowRank {
  Index outputs, rank;
  const float *down, *up;
};

struct AdaptedRows {
  const std::vector<LowRank>* runs;  // One after another, they cover the layer's outputs.
  const std::vector<Index>* rows;
};

// x is [rows, inputs], and terms is [rows, outputs]. A row's terms do not depend on the rows beside it.
void low_rank_terms(ThreadPool& pool, const std::vector<AdaptedRows>& groups, const float* x, Index inputs,
                    float* terms, Index outputs);

}  // namespace ODDSMITH_NAMESPACE
