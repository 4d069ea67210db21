// New tokens of one sequence, and the pages of the cache that belong to it.
#pragma once

#include <vector>

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// The recurrent state after the tokens before position `end` goes into these pages.
struct Save {
  Index end;
  std::vector<Index> pages;
};

struct Span {
  Index start, count;
  // Each has a page for every block. The first is for layers that keep all positions. The others are for
  // sliding layers, and their entries before `first_window` mean nothing.
  std::vector<std::vector<Index>> tables;
  Index first_window;
  std::vector<Index> state;  // Before the first token.
  std::vector<Save> saves;   // In order. The last is at the span's end.
};

// One piece of a recurrent state: which of a state's pages it lies in, and where there.
struct StatePiece {
  char* in_page_zero;
  Index page_bytes, page;

  float* in(const std::vector<Index>& pages) const {
    return reinterpret_cast<float*>(in_page_zero + pages[page] * page_bytes);
  }
};

// The row at which each span starts.
inline std::vector<Index> first_rows(const std::vector<Span>& spans) {
  std::vector<Index> rows{0};
  for (const Span& span : spans) rows.push_back(rows.back() + span.count);
  return rows;
}

}  // namespace ODDSMITH_NAMESPACE
