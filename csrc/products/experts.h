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

// As Python's Routing.
struct Routing {
  Index chosen;  // For each row.
  bool normalized, sigmoid;
  const float *bias, *scales;  // [experts], or null
};

struct Experts {
  std::vector<Expert> experts;
  Routing routing;

  Index width() const { return experts[0].inner.inputs(); }
  Index scratch_per_row() const;
};

// total += the mixture of x that the router's logits ask for. `scratch` has `scratch_per_row()` floats a row.
void add_experts(ThreadPool& pool, const Experts& mixture, const float* x, const float* logits, Index rows,
                 float* scratch, float* total);

}  // namespace ODDSMITH_NAMESPACE
