// Causal grouped-query attention over a paged cache, with the rotary embedding applied on the way in.
//
// Keys and values are always read back from the cache. Positions are cut into fixed segments, each
// summed in order and then folded into those before it. So a token's result does not depend on how
// its sequence was cut into steps, on which tokens shared its pass, or on how many threads took its segments.
#pragma once

#include <utility>
#include <vector>

#include "runtime/span.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

constexpr Index kBlockSize = 16;
// Long enough for a fold to cost little beside it. Changing it changes results' last bits.
constexpr Index kSegment = 256;
using Half = uint16_t;

// A layer's part of a cache block is [kv_heads, 2, kBlockSize * padded_dim]: a page of keys, then one of
// values. Keys lie dimension by dimension and values token by token, so in both products each lane
// owns one result.
struct Heads {
  Index query_heads, kv_heads, dim;
  float scale;
  Index window;       // How many positions a token sees, its own included; 0 for all.
  float soft_cap;     // On the scores; 0 for none.
  bool queries_only;  // An earlier layer has stored the keys and values.

  Index group() const { return query_heads / kv_heads; }
  Index padded_dim() const { return round_up(dim, 16); }
  Index page() const { return kBlockSize * padded_dim(); }
  Index first_seen(Index position) const { return window && position >= window ? position - window + 1 : 0; }
  Index block_items() const { return kv_heads * 2 * page(); }
  Index out_width() const { return query_heads * dim; }
  Index qkv_width() const { return (query_heads + (queries_only ? 0 : 2 * kv_heads)) * dim; }
};

struct AttentionShape {
  Heads heads;
  // Dimension i rotates with dimension i + frequencies.size(); with no frequencies, nothing does.
  std::vector<float> frequencies;
  float rotary_scale;
  // A query is multiplied by 1 + growth * ln(1 + position / growth_length), in whole lengths.
  float growth;
  Index growth_length;
};

template <class Item>
struct LayerCache {
  Item* items;        // The layer's part of page 0.
  Index page_stride;  // From there to the next page's.
  Index table;        // Which of a span's tables has its pages.
};

// One step's work, laid out once for all layers.
class AttentionPlan {
 public:
  // The spans must outlive it.
  AttentionPlan(const AttentionShape& shape, const std::vector<Span>& spans, int threads);

  const Heads& heads() const { return heads_; }

  // `sinks` has a score for each query head, or is null.
  template <class Item>
  void run(ThreadPool& pool, const float* qkv, LayerCache<Item> cache, const float* sinks, float* out) const;

 private:
  // With fewer, threads would wait for the last task.
  static constexpr Index kTasksPerThread = 4;

  // Some consecutive tokens of a span.
  struct Chunk {
    const Span* span;
    Index row, start, count;
    Index token;  // Where its first stands among its bundle's.

    Index end() const { return start + count; }
  };
  // What one task attends for, on one key head: a chunk, or several whose common prefix is read once.
  struct Bundle {
    std::vector<Chunk> chunks;
    Index tokens = 0;
    Index shared = 0;  // So many positions lie in the same pages for all. It is 0 for a lone chunk.
    Index end = 0;     // Of the longest.
  };
  template <class Item>
  class Layer;

  void add_rotations(const AttentionShape& shape, const Span& span);
  void bundle(std::vector<Chunk> chunks, Index most_tokens);

  Heads heads_;
  std::vector<Bundle> bundles_;
  // For when there are too few bundles to go round: (bundle, position) for each segment that each sees.
  std::vector<std::pair<Index, Index>> segments_;
  bool has_split_span_ = false;
  Index pairs_;
  std::vector<float> cosines_, sines_;  // [rows, pairs]
  std::vector<float> query_scales_;     // [rows]
};

}  // namespace ODDSMITH_NAMESPACE
