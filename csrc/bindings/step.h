// The cache, and where one step's tokens lie in it.
#pragma once

#include "attention/attention.h"
#include "bindings/checked.h"

namespace ODDSMITH_NAMESPACE {

// Which of a block's or a state's pages something lies in, and at which byte there.
using Offset = std::pair<Index, Index>;

struct Cache {
  Array<uint8_t, 2> memory;  // [pages, bytes]
  bool has_halves;           // Keys and values are float16.
  std::vector<std::vector<Offset>>
      offsets;  // For each layer: of its keys and values, or of its state's pieces.

  Index pages() const { return extent(memory, 0); }
  Index page_bytes() const { return extent(memory, 1); }

  const std::vector<Offset>& offsets_of(Index layer) const {
    require(within(layer, 0, Index(offsets.size()) - 1) && !offsets[layer].empty(),
            "the layer lies outside the cache");
    return offsets[layer];
  }

  // Where so many bytes at this offset lie in page 0.
  char* at(Offset offset, Index bytes) const {
    require(offset.second + bytes <= page_bytes(), "the cache has the wrong shape");
    return reinterpret_cast<char*>(memory.data()) + offset.second;
  }
};

struct Step {
  std::shared_ptr<Cache> cache;
  std::shared_ptr<const std::vector<Span>> spans;
  Index rows;
  std::vector<AttentionPlan> plans;  // One for each shape of attention in the model.
};

inline const Step& step_of(const Frame& frame) {
  require(frame.step, "the op has no step");
  require(frame.step->rows == frame.rows, "the input has the wrong shape");
  return *frame.step;
}

}  // namespace ODDSMITH_NAMESPACE
