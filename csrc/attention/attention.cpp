#include "attention/attention.h"

#include <algorithm>
#include <cmath>

#include "products/activation.h"
#include "runtime/sums.h"

namespace ODDSMITH_NAMESPACE {
namespace {

constexpr int kTileRows = 6, kTileVectors = kAccumulators / kTileRows;
// Queries that share one pass over the keys and values.
constexpr Index kQueriesPerChunk = 8 * kTileRows;
// Values that stay in the L1 cache while every tile of a chunk reads them.
constexpr Index kPositionsPerPass = 4 * kBlockSize;
// Long enough for a fold to cost little beside it. Changing it changes results' last bits.
constexpr Index kSegment = 256;
// Of a query's scores. An odd number of cache lines, so that a tile's rows fall into different cache sets.
constexpr Index kStride = kSegment + 16;

inline Floats read(const float* from) { return load(from); }
inline Floats read(const Half* from) { return widen_halves(from); }
inline void put(float* to, float value) { *to = value; }
inline void put(Half* to, float value) { *to = to_half(value); }

// The positions of one segment that a chunk sees, on one key head.
template <class Item>
struct Pages {
  Item* base;
  Index block_stride, page;
  const Index* blocks;
  Index first, end;  // The first is at the start of a block.

  Item* keys(Index position) const { return base + blocks[position / kBlockSize] * block_stride; }
  Item* values(Index position) const { return keys(position) + page; }
};

// Softmax-weighted values of some queries, still to be divided by their totals. A total of 0 means no
// positions.
struct Mixture {
  float *mixed, *peaks, *totals;

  static Index floats(Index queries, Index padded_dim) { return round_up(queries * (padded_dim + 2), 16); }
  Mixture(float* memory, Index queries, Index padded_dim)
      : mixed(memory), peaks(memory + queries * padded_dim), totals(peaks + queries) {}

  void absorb(const Mixture& next, Index queries, Index padded_dim) {
    for (Index q = 0; q < queries; q++) {
      if (next.totals[q] == 0) continue;
      float *to = mixed + q * padded_dim, *from = next.mixed + q * padded_dim;
      if (totals[q] == 0) {
        peaks[q] = next.peaks[q], totals[q] = next.totals[q];
        std::copy_n(from, padded_dim, to);
        continue;
      }
      bool rises = next.peaks[q] > peaks[q];
      Floats shrink = exponential(broadcast(-std::abs(next.peaks[q] - peaks[q])));
      Floats old = rises ? shrink : broadcast(1), added = rises ? broadcast(1) : shrink;
      if (rises) peaks[q] = next.peaks[q];
      totals[q] = totals[q] * old[0] + next.totals[q] * added[0];
      for (Index d = 0; d < padded_dim; d += kLanes)
        store(to + d, load(to + d) * old + load(from + d) * added);
    }
  }
};

template <class Body>
void with_tile(Index rows, Index vectors, Body body) {
  with_constant<kTileRows>(
      rows, [&](auto r) { with_constant<kTileVectors>(vectors, [&](auto v) { body(r, v); }); });
}

// scores[r][position...] = queries[r] . keys[position...]
template <int Rows, int Vectors, class Item>
void score_tile(const float* queries, Index dim, const Pages<Item>& pages, Index position, float* scores) {
  const Item* keys[Vectors];
  ODDSMITH_UNROLL
  for (int v = 0; v < Vectors; v++)
    keys[v] = pages.keys(position + v * kLanes) + (position + v * kLanes) % kBlockSize;
  Floats sums[Rows][Vectors] = {};
  for (Index d = 0; d < dim; d++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) {
      Floats key = read(keys[v] + d * kBlockSize);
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
    for (int v = 0; v < Vectors; v++)
      store(scores + r * kStride + position - pages.first + v * kLanes, sums[r][v]);
  }
}

// mixed[r][d...] += weights[r][p] * values[p][d...], for p from `position` to `stop`
template <int Rows, int Vectors, class Item>
void mix_tile(const float* weights, const Pages<Item>& pages, const Pages<Item>& next, Index position,
              Index stop, Index d, float* mixed) {
  const Index padded_dim = pages.page / kBlockSize;
  Floats sums[Rows][Vectors];
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = load(mixed + r * padded_dim + d + v * kLanes);
  }
  weights += position - pages.first;
  while (position < stop) {
    const Item* values = pages.values(position) + position % kBlockSize * padded_dim + d;
    Index block_end = std::min(stop, round_up(position + 1, kBlockSize));
    // Just as the scores fetched these values, the values fetch the keys that come next.
    const Index to_next_keys =
        next.keys(std::min(next.first + position - pages.first, next.end - 1)) - pages.values(position);
    for (; position < block_end; position++, weights++, values += padded_dim) {
      ODDSMITH_UNROLL
      for (int v = 0; v < Vectors; v++) {
        Floats value = read(values + v * kLanes);
        if (v * kLanes % 16 == 0) __builtin_prefetch(values + v * kLanes + to_next_keys, 0, 2);
        ODDSMITH_UNROLL
        for (int r = 0; r < Rows; r++)
          sums[r][v] = multiply_add(broadcast(weights[r * kStride]), value, sums[r][v]);
      }
    }
  }
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) store(mixed + r * padded_dim + d + v * kLanes, sums[r][v]);
  }
}

// Turns scores [first, end) into softmax weights that still have to be divided by the total.
void exponentiate(float* scores, Index first, Index end, float cap, float& peak, float& total) {
  const Index start = first - first % kSumLanes, padded = round_up(end, kLanes);
  for (Index i = start; cap && i < padded; i += kLanes) store(scores + i, soft_cap(load(scores + i), cap));
  std::fill(scores + start, scores + first, -kInfinity);
  std::fill(scores + end, scores + padded, -kInfinity);
  const float highest = largest(scores + start, padded - start);
  peak = highest;
  total = sum_of(padded - start, [&](Index i) {
    const Floats weight = exponential(load(scores + start + i) - highest);
    store(scores + start + i, weight);
    return weight;
  });
}

}  // namespace

// A plan at work on one layer.
template <class Item>
class AttentionPlan::Layer {
 public:
  const AttentionPlan& plan;
  const float* qkv;
  LayerCache<Item> cache;
  const float* sinks;
  float* out;
  const Heads& heads = plan.heads_;
  const Index dim = heads.dim, padded_dim = heads.padded_dim(), group = heads.group();

  void run(ThreadPool& pool) const {
    const Index chunks = plan.chunks_.size(), tasks = chunks * heads.kv_heads;
    const bool too_few = pool.threads() > 1 && tasks < 4 * pool.threads();
    if (too_few && Index(plan.segments_.size()) > chunks) return run_by_segments(pool);
    // A chunk reads what earlier chunks of its span write. Where there are none, one pass does both.
    if (plan.has_split_span_)
      pool.run(tasks, [&](Index task) { write_all(plan.chunks_[task % chunks], task / chunks); });
    // Head by head, so that a thread meets the pages that sequences share while they are in its cache.
    pool.run(tasks, [&](Index task) {
      Index next = std::min(task + 1, tasks - 1);
      if (!plan.has_split_span_) write_all(plan.chunks_[task % chunks], task / chunks);
      attend(plan.chunks_[task % chunks], task / chunks,
             pages_from(plan.chunks_[next % chunks], next / chunks, 0));
    });
  }

 private:
  Pages<Item> pages_from(const Chunk& chunk, Index kv_head, Index position) const {
    Index first = std::max(position, heads.first_seen(chunk.start)) / kBlockSize * kBlockSize;
    Index end = std::min(chunk.start + chunk.count, round_up(first + 1, kSegment));
    const Index* table = plan.spans_[chunk.span].tables[cache.table].data();
    return {cache.items + kv_head * 2 * heads.page(), cache.page_stride, heads.page(), table, first, end};
  }

  void rotate(const float* from, Index row, float scale, float* __restrict to) const {
    const Index pairs = plan.pairs_;
    const float *cosines = plan.cosines_.data() + row * pairs, *sines = plan.sines_.data() + row * pairs;
    for (Index i = 0; i < pairs; i += kLanes) {
      Index left = pairs - i;
      Floats a = load_up_to(from + i, left), b = load_up_to(from + pairs + i, left);
      Floats cosine = load_up_to(cosines + i, left), sine = load_up_to(sines + i, left);
      store_up_to(to + i, left, (a * cosine - b * sine) * scale);
      store_up_to(to + pairs + i, left, (b * cosine + a * sine) * scale);
    }
    for (Index i = 2 * pairs; i < dim; i++) to[i] = from[i] * scale;
  }

  void write(const Chunk& chunk, Index kv_head, Index first, Index end) const {
    if (heads.queries_only) return;
    const Pages<Item> pages = pages_from(chunk, kv_head, 0);
    float* rotated = thread_scratch(dim);
    for (Index position = std::max(first, chunk.start); position < end; position++) {
      Index row = chunk.row + position - chunk.start, slot = position % kBlockSize;
      const float* key = qkv + row * heads.qkv_width() + (heads.query_heads + kv_head) * dim;
      rotate(key, row, 1, rotated);
      Item *column = pages.keys(position) + slot, *value = pages.values(position) + slot * padded_dim;
      for (Index d = 0; d < dim; d++) put(column + d * kBlockSize, rotated[d]);
      for (Index d = 0; d < dim; d++) put(value + d, key[heads.kv_heads * dim + d]);
    }
  }

  void write_all(const Chunk& chunk, Index kv_head) const {
    write(chunk, kv_head, 0, chunk.start + chunk.count);
  }

  // Scratch memory that starts with the rotated queries' scores. The queries follow, then `extra` floats.
  float* prepare_queries(const Chunk& chunk, Index kv_head, Index extra) const {
    const Index count = chunk.count * group;
    float* scores = thread_scratch(count * (kStride + padded_dim) + extra);
    for (Index q = 0; q < count; q++) {
      Index row = chunk.row + q / group, head = kv_head * group + q % group;
      rotate(qkv + row * heads.qkv_width() + head * dim, row, plan.query_scales_[row],
             scores + count * kStride + q * dim);
    }
    return scores;
  }

  void mix_segment(const Chunk& chunk, const Pages<Item>& pages, const Pages<Item>& next, float* scores,
                   Mixture result) const {
    const Index count = chunk.count * group;
    const float* queries = scores + count * kStride;
    for (Index position = pages.first; position < pages.end; position += kTileVectors * kLanes) {
      for (Index q = 0; q < count; q += kTileRows) {
        with_tile(count - q, ceil_div(pages.end - position, kLanes), [&](auto rows, auto vectors) {
          score_tile<rows(), vectors()>(queries + q * dim, dim, pages, position, scores + q * kStride);
        });
      }
    }
    auto first_of = [&](Index t) {
      return std::clamp(heads.first_seen(chunk.start + t), pages.first, pages.end);
    };
    auto end_of = [&](Index t) { return std::clamp(chunk.start + t + 1, pages.first, pages.end); };
    for (Index t = 0; t < chunk.count; t++) {
      Index first = first_of(t) - pages.first, end = end_of(t) - pages.first;
      for (Index q = t * group; q < (t + 1) * group; q++) {
        result.totals[q] = 0;
        if (first < end)
          exponentiate(scores + q * kStride, first, end, heads.soft_cap, result.peaks[q], result.totals[q]);
      }
    }

    std::fill_n(result.mixed, count * padded_dim, 0.0f);
    auto mix = [&](Index q, Index q_stop, Index position, Index stop) {
      for (; q < q_stop && position < stop; q += kTileRows) {
        for (Index d = 0; d < dim; d += kTileVectors * kLanes) {
          with_tile(q_stop - q, ceil_div(dim - d, kLanes), [&](auto rows, auto vectors) {
            mix_tile<rows(), vectors()>(scores + q * kStride, pages, next, position, stop, d,
                                        result.mixed + q * padded_dim);
          });
        }
      }
    };
    // What every token sees is taken together, and what lies on either side token by token. A weight of
    // zero would not do to hide a position, whose value may be NaN.
    const Index shared = first_of(chunk.count - 1), shared_end = std::max(shared, end_of(0));
    for (Index t = 0; t < chunk.count; t++)
      mix(t * group, (t + 1) * group, first_of(t), std::min(shared, end_of(t)));
    for (Index position = shared; position < shared_end; position += kPositionsPerPass)
      mix(0, count, position, std::min(shared_end, position + kPositionsPerPass));
    for (Index t = 1; t < chunk.count; t++) mix(t * group, (t + 1) * group, shared_end, end_of(t));
  }

  void deliver(const Chunk& chunk, Index kv_head, const Mixture& whole) const {
    for (Index q = 0; q < chunk.count * group; q++) {
      const Index head = kv_head * group + q % group;
      float* to = out + ((chunk.row + q / group) * heads.query_heads + head) * dim;
      const float total =
          whole.totals[q] + (sinks ? exponential(broadcast(sinks[head] - whole.peaks[q]))[0] : 0);
      for (Index d = 0; d < dim; d += kLanes)
        store_up_to(to + d, dim - d, load(whole.mixed + q * padded_dim + d) / total);
    }
  }

  // `after` is what this thread will probably attend to next.
  void attend(const Chunk& chunk, Index kv_head, const Pages<Item>& after) const {
    const Index count = chunk.count * group, size = Mixture::floats(count, padded_dim);
    float *scores = prepare_queries(chunk, kv_head, 2 * size),
          *memory = scores + count * (kStride + padded_dim);
    Mixture whole(memory, count, padded_dim), part(memory + size, count, padded_dim);
    Pages<Item> pages = pages_from(chunk, kv_head, 0);
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      is_last = pages.end == chunk.start + chunk.count;
      Pages<Item> next = is_last ? after : pages_from(chunk, kv_head, pages.end);
      mix_segment(chunk, pages, next, scores, is_first ? whole : part);
      if (!is_first) whole.absorb(part, count, padded_dim);
      pages = next;
    }
    deliver(chunk, kv_head, whole);
  }

  // A few long sequences would leave threads idle, so each segment is a task.
  void run_by_segments(ThreadPool& pool) const {
    const auto& segments = plan.segments_;
    Index most_tokens = 0;
    for (const Chunk& chunk : plan.chunks_) most_tokens = std::max(most_tokens, chunk.count);
    const Index per_head = segments.size(), tasks = per_head * heads.kv_heads;
    const Index size = Mixture::floats(most_tokens * group, padded_dim);
    std::unique_ptr<float[]> parts(new float[tasks * size]);
    auto chunk_of = [&](Index task) -> const Chunk& { return plan.chunks_[segments[task % per_head].first]; };
    auto pages_of = [&](Index task) {
      return pages_from(chunk_of(task), task / per_head, segments[task % per_head].second);
    };
    auto part_of = [&](Index task) {
      return Mixture(&parts[task * size], chunk_of(task).count * group, padded_dim);
    };
    pool.run(tasks, [&](Index task) {
      Pages<Item> pages = pages_of(task);
      write(chunk_of(task), task / per_head, pages.first, pages.end);
      float* scores = prepare_queries(chunk_of(task), task / per_head, 0);
      mix_segment(chunk_of(task), pages, pages_of(std::min(task + 1, tasks - 1)), scores, part_of(task));
    });
    for (Index first = 0, task = 0; first < tasks; first = task) {
      const Chunk& chunk = chunk_of(first);
      Mixture whole = part_of(first);
      while (++task % per_head && &chunk_of(task) == &chunk)
        whole.absorb(part_of(task), chunk.count * group, padded_dim);
      deliver(chunk, first / per_head, whole);
    }
  }
};

AttentionPlan::AttentionPlan(const AttentionShape& shape, const std::vector<Span>& spans)
    : heads_(shape.heads), spans_(spans.data()), pairs_(shape.frequencies.size()) {
  const Heads& heads = heads_;
  Index tokens_per_chunk = ceil_div(kQueriesPerChunk, heads.group()), rows = 0;
  for (Index s = 0; s < Index(spans.size()); s++) {
    const Span& span = spans_[s];
    for (Index done = 0; done < span.count; done += tokens_per_chunk) {
      chunks_.push_back({s, rows + done, span.start + done, std::min(tokens_per_chunk, span.count - done)});
    }
    has_split_span_ |= span.count > tokens_per_chunk;
    rows += span.count;
    for (Index position = span.start; position < span.start + span.count; position++) {
      query_scales_.push_back(heads.scale *
                              (1 + shape.growth * logarithm(1 + position / shape.growth_length)));
      for (float frequency : shape.frequencies) {
        // The angle is rounded to float32, as it was when the model was trained.
        const Turn turn = turn_by(float(position) * frequency);
        cosines_.push_back(shape.rotary_scale * turn.cosine);
        sines_.push_back(shape.rotary_scale * turn.sine);
      }
    }
  }
  for (Index c = 0; c < Index(chunks_.size()) && !has_split_span_; c++) {
    Index position = heads.first_seen(chunks_[c].start) / kSegment * kSegment;
    for (; position < chunks_[c].start + chunks_[c].count; position += kSegment)
      segments_.emplace_back(c, position);
  }
}

template <class Item>
void AttentionPlan::run(ThreadPool& pool, const float* qkv, LayerCache<Item> cache, const float* sinks,
                        float* out) const {
  Layer<Item>{*this, qkv, cache, sinks, out}.run(pool);
}

template void AttentionPlan::run(ThreadPool&, const float*, LayerCache<float>, const float*, float*) const;
template void AttentionPlan::run(ThreadPool&, const float*, LayerCache<Half>, const float*, float*) const;

}  // namespace ODDSMITH_NAMESPACE
