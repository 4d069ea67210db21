// A list of kernel calls that runs without going back to Python.
//
// Between two calls from Python, every worker and the memory bus stand idle for microseconds, which
// came to a seventh of a small model's decoding step.
#pragma once

#include <functional>
#include <vector>

#include "attention/attention.h"
#include "products/linear.h"
#include "norms/norm.h"

namespace ODDSMITH_NAMESPACE {

// Works on numbered tensors, all with the same rows. Tensor 0 is the caller's, and each call that
// gives a result makes the next.
class Program {
 public:
  using Attend = std::function<void(const float* qkv, float* out)>;

  explicit Program(Index width) : tensors_{{0, width}} {}

  Index tensors() const { return tensors_.size(); }
  Index width(Index tensor) const { return tensors_[tensor].width; }
  Index workspace_floats(Index rows) const { return end_ * round_up(rows, 16); }

  Index norm(Index x, Norm norm);
  void norm_heads(Index x, Index first, Index count, Norm norm);
  Index linear(Index x, Matrix matrix, const float* bias, Activation activation);
  void add_linear(Index total, Index x, Matrix matrix, const float* bias);
  void add(Index total, Index x);
  Index attention(Index qkv, Index width);

  void run(ThreadPool& pool, float* x, Index rows, float* workspace, const Attend& attend) const;

 private:
  struct Tensor {
    Index start, width;  // For each row of the workspace.
  };
  struct Frame;

  Index new_tensor(Index width);

  std::vector<Tensor> tensors_;
  Index end_ = 0;
  std::vector<std::function<void(const Frame&)>> calls_;
};

}  // namespace ODDSMITH_NAMESPACE
