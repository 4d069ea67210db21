#include "runtime/program.h"

namespace ODDSMITH_NAMESPACE {

Index Program::new_tensor(Index width) {
  widths_.push_back(width);
  return tensors() - 1;
}

// Rows are rounded up so that every tensor starts on a cache line.
Index Program::floats_of(Index tensor, Index rows) const { return width(tensor) * round_up(rows, 16); }

Index Program::workspace_floats(const Frame& frame) const {
  Index floats = 0;
  for (Index tensor = 0; tensor < tensors(); tensor++) {
    if (!frame[tensor]) floats += floats_of(tensor, frame.rows);
  }
  return floats;
}

void Program::run(Frame frame, float* workspace) const {
  for (Index tensor = 0; tensor < tensors(); tensor++) {
    if (frame[tensor]) continue;
    frame.tensors[tensor] = workspace;
    workspace += floats_of(tensor, frame.rows);
  }
  for (const Call& call : calls_) call(frame);
}

}  // namespace ODDSMITH_NAMESPACE
