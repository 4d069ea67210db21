// Cuts a step's attention into tasks.
#include <algorithm>

#include "attention/attention.h"
#include "runtime/elementary.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// Queries that share one pass over the keys and values.
constexpr Index kQueriesPerPass = 48;

// How many positions, in whole blocks, both have computed in the same pages.
Index shared_positions(const Span& one, const Span& other) {
  const auto first = one.tables[0].begin(), end = first + std::min(one.start, other.start) / kBlockSize;
  return (std::mismatch(first, end, other.tables[0].begin()).first - first) * kBlockSize;
}

}  // namespace

AttentionPlan::AttentionPlan(const AttentionShape& shape, const std::vector<Span>& spans, int threads)
    : heads_(shape.heads), pairs_(shape.frequencies.size()) {
  const Index most_tokens = ceil_div(kQueriesPerPass, heads_.group());
  std::vector<Chunk> chunks;
  Index rows = 0;
  for (const Span& span : spans) {
    for (Index done = 0; done < span.count; done += most_tokens)
      chunks.push_back({&span, rows + done, span.start + done, std::min(most_tokens, span.count - done), 0});
    has_split_span_ |= span.count > most_tokens;
    rows += span.count;
    add_rotations(shape, span);
  }
  const Index to_go_round = threads == 1 ? rows : rows * heads_.kv_heads / (kTasksPerThread * threads);
  // A sliding layer's pages are its own, and its window soon leaves a prefix behind.
  bundle(std::move(chunks), heads_.window ? 0 : std::min(most_tokens, to_go_round));

  for (Index b = 0; b < Index(bundles_.size()) && !has_split_span_; b++) {
    Index position = heads_.first_seen(bundles_[b].chunks[0].start) / kSegment * kSegment;
    for (; position < bundles_[b].end; position += kSegment) segments_.emplace_back(b, position);
  }
}

void AttentionPlan::add_rotations(const AttentionShape& shape, const Span& span) {
  for (Index position = span.start; position < span.start + span.count; position++) {
    query_scales_.push_back(heads_.scale *
                            (1 + shape.growth * logarithm(1 + position / shape.growth_length)));
    for (float frequency : shape.frequencies) {
      // The angle is rounded to float32, as it was when the model was trained.
      const Turn turn = turn_by(float(position) * frequency);
      cosines_.push_back(shape.rotary_scale * turn.cosine);
      sines_.push_back(shape.rotary_scale * turn.sine);
    }
  }
}

void AttentionPlan::bundle(std::vector<Chunk> chunks, Index most_tokens) {
  std::stable_sort(chunks.begin(), chunks.end(), [](const Chunk& a, const Chunk& b) {
    return a.span != b.span && a.span->tables[0] < b.span->tables[0];
  });
  for (Chunk& chunk : chunks) {
    Index shared = 0;
    if (!bundles_.empty() && bundles_.back().tokens + chunk.count <= most_tokens) {
      const Bundle& last = bundles_.back();
      const Index members = last.chunks.size();
      shared = shared_positions(*last.chunks[0].span, *chunk.span);
      if (members > 1) shared = std::min(shared, last.shared);
      // It joins only if fewer positions are then read in all.
      if (shared * members <= last.shared * (members - 1)) shared = 0;
    }
    Bundle& bundle = shared ? bundles_.back() : bundles_.emplace_back();
    chunk.token = bundle.tokens;
    bundle.chunks.push_back(chunk);
    bundle.tokens += chunk.count;
    bundle.shared = shared;
    bundle.end = std::max(bundle.end, chunk.end());
  }
}

}  // namespace ODDSMITH_NAMESPACE
