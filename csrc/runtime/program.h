// A list of kernel calls that runs without going back to Python.
//
// Between two calls from Python, every worker and the memory bus stand idle for microseconds, which
// came to a seventh of a small model's decoding step.
#pragma once

#include <functional>
#include <vector>

#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct Selection;
struct Step;

// What a call sees of one run: numbered tensors, all with the same rows.
struct Frame {
  ThreadPool& pool;
  Index rows;
  const Step* step;            // Null where the program needs no cache.
  const Selection* selection;  // Null where no row has an adapter.
  std::vector<float*> tensors;

  float* operator[](Index tensor) const { return tensors[tensor]; }
};

class Program {
 public:
  using Call = std::function<void(const Frame&)>;

  Index tensors() const { return widths_.size(); }
  Index width(Index tensor) const { return widths_[tensor]; }
  Index new_tensor(Index width);
  void append(Call call) { calls_.push_back(std::move(call)); }

  // The caller gives some tensors their memory. Those that are null in the frame go into the workspace.
  Index workspace_floats(const Frame& frame) const;
  void run(Frame frame, float* workspace) const;

 private:
  Index floats_of(Index tensor, Index rows) const;

  std::vector<Index> widths_;
  std::vector<Call> calls_;
};

}  // namespace ODDSMITH_NAMESPACE
