#include "attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ODDSMITH_NAMESPACE {

// The pages of one sequence on one layer and key head.
struct AttentionPlan::Pages {
  float* base;
  Index block_stride, page;
  const Index* blocks;
  Index length;
  const Pages* next;  // What this thread will probably attend to after these.

  float* keys(Index position) const { return base + blocks[position / kBlockSize] * block_stride; }
  float* values(Index position) const { return keys(position) + page; }
};

namespace {

constexpr int kTileRows = 6, kTileVectors = kAccumulators / kTileRows;
// Queries that share one pass over the keys and values.
constexpr Index kQueriesPerChunk = 8 * kTileRows;
// Values that stay in the L1 cache while every tile of a chunk reads them.
constexpr Index kPositionsPerPass = 4 * kBlockSize;

template <class Body>
void with_tile(Index rows, Index vectors, Body body) {
  with_constant<kTileRows>(
      rows, [&](auto r) { with_constant<kTileVectors>(vectors, [&](auto v) { body(r, v); }); });
}

// scores[r][position...] = queries[r] . keys[position...]
template <int Rows, int Vectors, class Pages>
void score_tile(const float* queries, Index dim, const Pages& pages, Index position, float* scores,
                Index stride) {
  const float* keys[Vectors];
  ODDSMITH_UNROLL
  for (int v = 0; v < Vectors; v++)
    keys[v] = pages.keys(position + v * kLanes) + (position + v * kLanes) % kBlockSize;
  Floats sums[Rows][Vectors] = {};
  for (Index d = 0; d < dim; d++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) {
      Floats key = load(keys[v] + d * kBlockSize);
      // The values are wanted next, and pages are too scattered for the hardware to guess.
      if (v * kLanes % kBlockSize == 0) __builtin_prefetch(keys[v] + d * kBlockSize + pages.page, 0, 2);
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++)
        sums[r][v] = multiply_add(broadcast(queries[r * dim + d]), key, sums[r][v]);
    }
  }
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) store(scores + r * stride + position + v * kLanes, sums[r][v]);
  }
}

// mixed[r][d...] += weights[r][p] * values[p][d...], for p from `position` to `stop`
template <int Rows, int Vectors, class Pages>
void mix_tile(const float* weights, Index stride, const Pages& pages, Index position, Index stop, Index d,
              float* mixed) {
  const Index padded_dim = pages.page / kBlockSize;
  Floats sums[Rows][Vectors];
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = load(mixed + r * padded_dim + d + v * kLanes);
  }
  while (position < stop) {
    const float* values = pages.values(position) + position % kBlockSize * padded_dim + d;
    Index block_end = std::min(stop, round_up(position + 1, kBlockSize));
    // Just as the scores fetched these values, the values fetch the next task's keys.
    const Index to_next_keys =
        pages.next->keys(std::min(position, pages.next->length - 1)) - pages.values(position);
    for (; position < block_end; position++, values += padded_dim) {
      ODDSMITH_UNROLL
      for (int v = 0; v < Vectors; v++) {
        Floats value = load(values + v * kLanes);
        if (v * kLanes % 16 == 0) __builtin_prefetch(values + v * kLanes + to_next_keys, 0, 2);
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++) {
          sums[r][v] = multiply_add(broadcast(weights[r * stride + position]), value, sums[r][v]);
        }
      }
    }
  }
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) store(mixed + r * padded_dim + d + v * kLanes, sums[r][v]);
  }
}

// Turns scores into softmax weights that still have to be divided by the returned total.
float exponentiate(float* scores, Index length) {
  Index padded = round_up(length, kLanes);
  std::fill(scores + length, scores + padded, -kInfinity);
  float peak = largest(scores, padded);
  Floats total{};
  for (Index i = 0; i < padded; i += kLanes) {
    Floats weight = exponential(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  return sum_of_lanes(total);
}

}  // namespace

AttentionPlan::AttentionPlan(Heads heads, std::vector<Span> spans, const std::vector<float>& frequencies)
    : heads_(heads), spans_(std::move(spans)), pairs_(frequencies.size()) {
  Index tokens_per_chunk = ceil_div(kQueriesPerChunk, heads.group());
  for (Index s = 0; s < Index(spans_.size()); s++) {
    const Span& span = spans_[s];
    for (Index done = 0; done < span.count; done += tokens_per_chunk) {
      chunks_.push_back({s, rows_ + done, span.start + done, std::min(tokens_per_chunk, span.count - done)});
    }
    has_split_span_ |= span.count > tokens_per_chunk;
    rows_ += span.count;
    for (Index block : span.blocks) highest_block_ = std::max(highest_block_, block);
    for (Index position = span.start; position < span.start + span.count; position++) {
      for (float frequency : frequencies) {
        // The angle is rounded to float32, as it was when the model was trained.
        double angle = float(position) * frequency;
        cosines_.push_back(std::cos(angle));
        sines_.push_back(std::sin(angle));
      }
    }
  }
}

void AttentionPlan::rotate(const float* from, Index row, float scale, float* __restrict to) const {
  const float *cosines = cosines_.data() + row * pairs_, *sines = sines_.data() + row * pairs_;
  for (Index i = 0; i < pairs_; i += kLanes) {
    Index left = pairs_ - i;
    Floats a = load_up_to(from + i, left), b = load_up_to(from + pairs_ + i, left);
    Floats cosine = load_up_to(cosines + i, left), sine = load_up_to(sines + i, left);
    store_up_to(to + i, left, (a * cosine - b * sine) * scale);
    store_up_to(to + pairs_ + i, left, (b * cosine + a * sine) * scale);
  }
  for (Index i = 2 * pairs_; i < heads_.dim; i++) to[i] = from[i] * scale;
}

void AttentionPlan::write(const Chunk& chunk, Index kv_head, const float* qkv, const Pages& pages) const {
  const Index dim = heads_.dim;
  float* rotated = thread_scratch(dim);
  for (Index t = 0; t < chunk.count; t++) {
    Index row = chunk.row + t, position = chunk.start + t, slot = position % kBlockSize;
    const float* key = qkv + row * heads_.qkv_width() + (heads_.query_heads + kv_head) * dim;
    rotate(key, row, 1, rotated);
    float* column = pages.keys(position) + slot;
    for (Index d = 0; d < dim; d++) column[d * kBlockSize] = rotated[d];
    std::copy_n(key + heads_.kv_heads * dim, dim, pages.values(position) + slot * heads_.padded_dim());
  }
}

void AttentionPlan::attend(const Chunk& chunk, Index kv_head, const float* qkv, const Pages& pages,
                           float* out) const {
  const Index dim = heads_.dim, padded_dim = heads_.padded_dim(), group = heads_.group();
  const Index count = chunk.count * group, longest = chunk.start + chunk.count;
  // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
  const Index stride = round_up(longest, 32) + 16;
  float* scores = thread_scratch(count * (stride + padded_dim + dim + 1));
  float *mixed = scores + count * stride, *queries = mixed + count * padded_dim,
        *totals = queries + count * dim;
  auto head_of = [&](Index q) { return kv_head * group + q % group; };

  for (Index q = 0; q < count; q++) {
    Index row = chunk.row + q / group;
    rotate(qkv + row * heads_.qkv_width() + head_of(q) * dim, row, heads_.scale, queries + q * dim);
  }
  for (Index position = 0; position < longest; position += kTileVectors * kLanes) {
    for (Index q = 0; q < count; q += kTileRows) {
      with_tile(count - q, ceil_div(longest - position, kLanes), [&](auto rows, auto vectors) {
        score_tile<rows(), vectors()>(queries + q * dim, dim, pages, position, scores + q * stride, stride);
      });
    }
  }
  for (Index q = 0; q < count; q++)
    totals[q] = exponentiate(scores + q * stride, chunk.start + q / group + 1);

  std::fill_n(mixed, count * padded_dim, 0.0f);
  auto mix = [&](Index q, Index q_stop, Index position, Index stop) {
    for (; q < q_stop; q += kTileRows) {
      for (Index d = 0; d < dim; d += kTileVectors * kLanes) {
        with_tile(q_stop - q, ceil_div(dim - d, kLanes), [&](auto rows, auto vectors) {
          mix_tile<rows(), vectors()>(scores + q * stride, stride, pages, position, stop, d,
                                      mixed + q * padded_dim);
        });
      }
    }
  };
  // First what every token sees, then the rest token by token. A weight of zero would not do to
  // hide a later token, whose value may be NaN.
  const Index shared = chunk.start + 1;
  for (Index position = 0; position < shared; position += kPositionsPerPass) {
    mix(0, count, position, std::min(shared, position + kPositionsPerPass));
  }
  for (Index t = 1; t < chunk.count; t++) mix(t * group, (t + 1) * group, shared, shared + t);

  for (Index q = 0; q < count; q++) {
    float* to = out + ((chunk.row + q / group) * heads_.query_heads + head_of(q)) * dim;
    for (Index d = 0; d < dim; d += kLanes)
      store_up_to(to + d, dim - d, load(mixed + q * padded_dim + d) / totals[q]);
  }
}

void AttentionPlan::run(ThreadPool& pool, const float* qkv, float* layer, Index block_stride,
                        float* out) const {
  // Head by head, so that a thread meets the pages that sequences share while they are in its cache.
  const Index chunks = chunks_.size(), tasks = chunks * heads_.kv_heads, page = heads_.page();
  auto pages_of = [&](Index task, const Pages* next) {
    const Chunk& chunk = chunks_[task % chunks];
    const Index* blocks = spans_[chunk.span].blocks.data();
    return Pages{layer + task / chunks * 2 * page, block_stride, page, blocks,
                 chunk.start + chunk.count,        next};
  };
  auto for_each_chunk = [&](auto body) {
    pool.run(tasks, [&](Index task) {
      Pages next = pages_of(std::min(task + 1, tasks - 1), nullptr);
      body(chunks_[task % chunks], task / chunks, pages_of(task, &next));
    });
  };
  // A chunk reads what earlier chunks of its span write. Where there are none, one pass does both.
  if (has_split_span_) {
    for_each_chunk(
        [&](const Chunk& chunk, Index kv_head, const Pages& pages) { write(chunk, kv_head, qkv, pages); });
  }
  for_each_chunk([&](const Chunk& chunk, Index kv_head, const Pages& pages) {
    if (!has_split_span_) write(chunk, kv_head, qkv, pages);
    attend(chunk, kv_head, qkv, pages, out);
  });
}

}  // namespace ODDSMITH_NAMESPACE
