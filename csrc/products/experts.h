// A mixture of experts: routing, each expert's products on its own rows, and their weighted sum.
//
// Experts are added in order of their numbers, so a row's result does not depend on the rows beside it.
#pragma once

#include <vector>

#include "products/linear.h"

namespace ODDSMITH_NAMESPACE {

struct Expert {
  Linear inner, out;
};

struct Experts {
  Linear router;
  std::vector<Expert> experts;
  Index chosen;     // For each row.
  bool normalized;  // The softmax is over the chosen ones, not over all.

  Index width() const { return router.inputs(); }
  Index scratch_per_row() const;
};

// total += the mixture of x. `scratch` has `scratch_per_row()` floats for each row.
void add_experts(ThreadPool& pool, const Experts& mixture, const float* x, Index rows, float* scratch,
                 float* total);

}  // namespace ODDSMITH_NAMESPACE
