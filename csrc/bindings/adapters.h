// LoRA adapters, and which rows of a run have which.
#pragma once

#include <unordered_map>

#include "bindings/checked.h"
#include "products/low_rank.h"

namespace ODDSMITH_NAMESPACE {

struct Adapter {
  struct Change {
    Index inputs, outputs;
    std::vector<LowRank> runs;
  };
  std::unordered_map<Index, Change> changes;   // By the site of the layer.
  std::vector<Array<const float, 3>> factors;  // Kept for as long as the runs point into them.
};

struct Selection {
  std::vector<std::pair<std::shared_ptr<Adapter>, std::vector<Index>>> groups;  // Each row is in one.
  Index rows;
};

// Fills `terms` for the layer at a site, and gives it. Gives null if no row's adapter changes that layer.
const float* adapters_terms(const Frame& frame, Index site, const float* x, Index inputs, float* terms,
                            Index outputs);

}  // namespace ODDSMITH_NAMESPACE
