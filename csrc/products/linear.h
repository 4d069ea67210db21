// A linear layer: its weights, and what follows their product.
#pragma once

#include <vector>

#include "products/matrix.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct Linear {
  // One below the other. There are several only where a fused weight mixes layouts, and then none is gated.
  std::vector<Matrix> matrices;
  bool gated;
  const float* bias;  // [rows()], or null
  Activation activation;

  Index rows() const;
  Index inputs() const { return matrices[0].inputs; }
  Index outputs() const { return gated ? rows() / 2 : rows(); }

  // `terms` is [count, rows()], and is added before the activation.
  void apply(ThreadPool& pool, const float* x, Index count, float* out, Write write = Write::kReplace,
             const float* terms = nullptr) const;
};

// Rows of the weights, as float32.
void read_rows(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out);

}  // namespace ODDSMITH_NAMESPACE
