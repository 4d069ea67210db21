#include "attention/attention.h"

#include "attention/tiles.h"

namespace ODDSMITH_NAMESPACE {

using namespace attention;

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
    const Index bundles = plan.bundles_.size(), tasks = bundles * heads.kv_heads;
    const bool too_few = pool.threads() > 1 && tasks < kTasksPerThread * pool.threads();
    if (too_few && Index(plan.segments_.size()) > bundles) return run_by_segments(pool);
    // Head by head, so that a thread meets the pages that bundles share while they are in its cache.
    auto start_of = [&](Index task) { return segment_at(plan.bundles_[task % bundles], task / bundles, 0); };
    auto write_all = [&](Index task) { write(plan.bundles_[task % bundles], task / bundles, 0, kNoEnd); };
    // A chunk reads what earlier chunks of its span write. Where there are none, one pass does both.
    if (plan.has_split_span_) pool.run(tasks, write_all);
    pool.run(tasks, [&](Index task) {
      if (!plan.has_split_span_) write_all(task);
      attend(start_of(task), start_of(std::min(task + 1, tasks - 1)));
    });
  }

 private:
  static constexpr Index kNoEnd = std::numeric_limits<Index>::max();

  // The positions of one segment that a bundle sees, on one key head.
  struct Segment {
    const Bundle* bundle;
    Index kv_head, first, end;
  };

  Segment segment_at(const Bundle& bundle, Index kv_head, Index position) const {
    const Index first_seen = heads.first_seen(bundle.chunks[0].start);
    const Index first = std::max(position, first_seen) / kBlockSize * kBlockSize;
    return {&bundle, kv_head, first, std::min(bundle.end, round_up(first + 1, kSegment))};
  }

  Pages<Item> pages_of(const Segment& segment, const Chunk& chunk) const {
    Item* base = cache.items + segment.kv_head * 2 * heads.page();
    const Index* table = chunk.span->tables[cache.table].data();
    return {base, cache.page_stride, heads.page(), table, segment.first, std::min(segment.end, chunk.end())};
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

  // The keys and values of the new tokens that lie between two positions.
  void write(const Bundle& bundle, Index kv_head, Index first, Index end) const {
    if (heads.queries_only) return;
    float* rotated = thread_scratch(dim);
    for (const Chunk& chunk : bundle.chunks) {
      const Pages<Item> pages = pages_of({&bundle, kv_head, first, end}, chunk);
      for (Index position = std::max(first, chunk.start); position < pages.end; position++) {
        Index row = chunk.row + position - chunk.start, slot = position % kBlockSize;
        const float* key = qkv + row * heads.qkv_width() + (heads.query_heads + kv_head) * dim;
        rotate(key, row, 1, rotated);
        Item *column = pages.keys(position) + slot, *value = pages.values(position) + slot * padded_dim;
        for (Index d = 0; d < dim; d++) put(column + d * kBlockSize, rotated[d]);
        for (Index d = 0; d < dim; d++) put(value + d, key[heads.kv_heads * dim + d]);
      }
    }
  }

  // Calls `body(query, row, head)`, where `query` counts through the bundle's.
  template <class Body>
  void for_each_query(const Segment& segment, Body body) const {
    Index query = 0;
    for (const Chunk& chunk : segment.bundle->chunks) {
      for (Index row = chunk.row; row < chunk.row + chunk.count; row++) {
        for (Index member = 0; member < group; member++) body(query++, row, segment.kv_head * group + member);
      }
    }
  }

  // Scratch memory that starts with the rotated queries' scores. The queries follow, then `extra` floats.
  float* prepare_queries(const Segment& segment, Index extra) const {
    const Index count = segment.bundle->tokens * group;
    float* scores = thread_scratch(count * (kStride + padded_dim) + extra);
    for_each_query(segment, [&](Index query, Index row, Index head) {
      rotate(qkv + row * heads.qkv_width() + head * dim, row, plan.query_scales_[row],
             scores + count * kStride + query * dim);
    });
    return scores;
  }

  // A bundle's queries at work on one segment. Ranges of queries and of positions leave out their ends.
  struct Work {
    const float* queries;
    float* scores;
    Mixture result;
  };

  void score(const Work& work, Index first_query, Index end_query, const Pages<Item>& pages, Index position,
             Index end) const {
    for (; position < end; position += kTileVectors * kLanes) {
      for (Index q = first_query; q < end_query; q += kTileRows) {
        with_tile(end_query - q, ceil_div(end - position, kLanes), [&](auto rows, auto vectors) {
          score_tile<rows(), vectors()>(work.queries + q * dim, dim, pages, position,
                                        work.scores + q * kStride);
        });
      }
    }
  }

  void mix(const Work& work, Index first_query, Index end_query, const Pages<Item>& pages,
           const Pages<Item>& next, Index position, Index end) const {
    for (; position < end; position += kPositionsPerPass) {
      const Index stop = std::min(end, position + kPositionsPerPass);
      for (Index q = first_query; q < end_query; q += kTileRows) {
        for (Index d = 0; d < dim; d += kTileVectors * kLanes) {
          with_tile(end_query - q, ceil_div(dim - d, kLanes), [&](auto rows, auto vectors) {
            mix_tile<rows(), vectors()>(work.scores + q * kStride, pages, next, position, stop, d,
                                        work.result.mixed + q * padded_dim);
          });
        }
      }
    }
  }

  // Turns a chunk's scores into weights, of the positions that each of its tokens sees.
  void weigh(const Work& work, const Chunk& chunk, const Pages<Item>& pages) const {
    for (Index t = 0; t < chunk.count; t++) {
      const Index first = std::max(heads.first_seen(chunk.start + t), pages.first) - pages.first;
      const Index end = std::min(chunk.start + t + 1, pages.end) - pages.first;
      for (Index q = (chunk.token + t) * group; q < (chunk.token + t + 1) * group; q++) {
        float &peak = work.result.peaks[q], &total = work.result.totals[q];
        total = 0;
        if (first < end) exponentiate(work.scores + q * kStride, first, end, heads.soft_cap, peak, total);
      }
    }
  }

  // What every token of a chunk sees is taken together, and what lies on either side token by token. A
  // weight of zero would not do to hide a position, whose value may be NaN.
  void mix_own(const Work& work, const Chunk& chunk, const Pages<Item>& pages, const Pages<Item>& next,
               Index from) const {
    if (from >= pages.end) return;
    auto first_of = [&](Index t) { return std::clamp(heads.first_seen(chunk.start + t), from, pages.end); };
    auto end_of = [&](Index t) { return std::clamp(chunk.start + t + 1, from, pages.end); };
    auto mix_tokens = [&](Index first, Index end, Index position, Index stop) {
      mix(work, (chunk.token + first) * group, (chunk.token + end) * group, pages, next, position, stop);
    };
    const Index common = first_of(chunk.count - 1), common_end = std::max(common, end_of(0));
    for (Index t = 0; t < chunk.count; t++) mix_tokens(t, t + 1, first_of(t), std::min(common, end_of(t)));
    mix_tokens(0, chunk.count, common, common_end);
    for (Index t = 1; t < chunk.count; t++) mix_tokens(t, t + 1, common_end, end_of(t));
  }

  // `next` is what this thread will probably attend to after it.
  void mix_segment(const Segment& segment, const Segment& next, float* scores, Mixture result) const {
    const std::vector<Chunk>&chunks = segment.bundle->chunks, &next_chunks = next.bundle->chunks;
    const Index count = segment.bundle->tokens * group;
    const Work work{scores + count * kStride, scores, result};
    const Pages<Item> shared = pages_of(segment, chunks[0]);
    const Index shared_end = std::clamp(segment.bundle->shared, segment.first, segment.end);

    score(work, 0, count, shared, segment.first, shared_end);
    for (const Chunk& chunk : chunks) {
      const Pages<Item> own = pages_of(segment, chunk);
      score(work, chunk.token * group, (chunk.token + chunk.count) * group, own, shared_end, own.end);
      weigh(work, chunk, own);
    }
    std::fill_n(result.mixed, count * padded_dim, 0.0f);
    mix(work, 0, count, shared, pages_of(next, next_chunks[0]), segment.first, shared_end);
    for (size_t c = 0; c < chunks.size(); c++) {
      const Chunk& successor = next_chunks[std::min(c, next_chunks.size() - 1)];
      mix_own(work, chunks[c], pages_of(segment, chunks[c]), pages_of(next, successor), shared_end);
    }
  }

  void deliver(const Segment& segment, const Mixture& whole) const {
    for_each_query(segment, [&](Index q, Index row, Index head) {
      float* to = out + (row * heads.query_heads + head) * dim;
      const float total =
          whole.totals[q] + (sinks ? exponential(broadcast(sinks[head] - whole.peaks[q]))[0] : 0);
      for (Index d = 0; d < dim; d += kLanes)
        store_up_to(to + d, dim - d, load(whole.mixed + q * padded_dim + d) / total);
    });
  }

  // From a bundle's first segment to its last.
  void attend(const Segment& first, const Segment& after) const {
    const Bundle& bundle = *first.bundle;
    const Index count = bundle.tokens * group, size = Mixture::floats(count, padded_dim);
    float *scores = prepare_queries(first, 2 * size), *memory = scores + count * (kStride + padded_dim);
    Mixture whole(memory, count, padded_dim), part(memory + size, count, padded_dim);
    Segment segment = first;
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      is_last = segment.end == bundle.end;
      const Segment next = is_last ? after : segment_at(bundle, first.kv_head, segment.end);
      mix_segment(segment, next, scores, is_first ? whole : part);
      if (!is_first) whole.absorb(part, count, padded_dim);
      segment = next;
    }
    deliver(first, whole);
  }

  // A few long sequences would leave threads idle, so each segment is a task.
  void run_by_segments(ThreadPool& pool) const {
    Index most_tokens = 0;
    for (const Bundle& bundle : plan.bundles_) most_tokens = std::max(most_tokens, bundle.tokens);
    const Index per_head = plan.segments_.size(), tasks = per_head * heads.kv_heads;
    const Index size = Mixture::floats(most_tokens * group, padded_dim);
    std::unique_ptr<float[]> parts(new float[tasks * size]);
    auto bundle_of = [&](Index task) { return &plan.bundles_[plan.segments_[task % per_head].first]; };
    auto segment_of = [&](Index task) {
      return segment_at(*bundle_of(task), task / per_head, plan.segments_[task % per_head].second);
    };
    auto part_of = [&](Index task) {
      return Mixture(&parts[task * size], bundle_of(task)->tokens * group, padded_dim);
    };
    pool.run(tasks, [&](Index task) {
      const Segment segment = segment_of(task);
      write(*segment.bundle, segment.kv_head, segment.first, segment.end);
      mix_segment(segment, segment_of(std::min(task + 1, tasks - 1)), prepare_queries(segment, 0),
                  part_of(task));
    });
    for (Index first = 0, task = 0; first < tasks; first = task) {
      Mixture whole = part_of(first);
      while (++task % per_head && bundle_of(task) == bundle_of(first))
        whole.absorb(part_of(task), bundle_of(first)->tokens * group, padded_dim);
      deliver(segment_of(first), whole);
    }
  }
};

template <class Item>
void AttentionPlan::run(ThreadPool& pool, const float* qkv, LayerCache<Item> cache, const float* sinks,
                        float* out) const {
  Layer<Item>{*this, qkv, cache, sinks, out}.run(pool);
}

template void AttentionPlan::run(ThreadPool&, const float*, LayerCache<float>, const float*, float*) const;
template void AttentionPlan::run(ThreadPool&, const float*, LayerCache<Half>, const float*, float*) const;

}  // namespace ODDSMITH_NAMESPACE
