#include "recurrent/delta_rule.h"

#include <algorithm>
#include <cmath>

#include "products/activation.h"
#include "runtime/sums.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// A state lies in strips of so many vectors of its value dimensions, [key_dim, strip]. Each lane owns one
// value dimension, and a strip stays in the L1 cache while a tile of tokens passes over it.
constexpr int kStripVectors = 4;
constexpr Index kStrip = kStripVectors * kLanes, kTileTokens = 32;
constexpr float kNormEpsilon = 1e-6f;

// Some tokens of one head. Their queries and keys stay as they are, and the scales go into scalars.
struct Tile {
  Index tokens, stride, key_dim;
  const float *queries, *keys, *values;
  float query_scales[kTileTokens], key_scales[kTileTokens], decays[kTileTokens], betas[kTileTokens];
};

float inverse_length(const float* x, Index count) {
  return 1 / std::sqrt(sum_of_squares(x, count) + kNormEpsilon);
}

Tile tile_of(const DeltaRule& rule, Index head, const float* qkv, const float* gates, Index tokens) {
  const Index dim = rule.key_dim, stride = rule.qkv_width();
  const float *queries = qkv + rule.key_head(head) * dim, *keys = queries + rule.key_heads * dim;
  const float* values = qkv + 2 * rule.key_heads * dim + head * rule.value_dim;
  Tile tile{tokens, stride, dim, queries, keys, values, {}, {}, {}, {}};
  for (Index t = 0; t < tokens; t++, gates += 2 * rule.value_heads) {
    tile.query_scales[t] = inverse_length(queries + t * stride, dim) / std::sqrt(float(dim));
    tile.key_scales[t] = inverse_length(keys + t * stride, dim);
    tile.decays[t] = gates[rule.value_heads + head] + rule.biases[head];
    tile.betas[t] = gates[head];
  }
  for (Index t = 0; t < tokens; t += kLanes) {
    store(tile.decays + t, exponential(rule.rates[head] * softplus(load(tile.decays + t))));
    store(tile.betas + t, sigmoid(load(tile.betas + t)));
  }
  return tile;
}

// The strip that starts at value dimension `first` goes from `from` to `to`, which may be the same.
template <int Vectors>
void advance_strip(const Tile& tile, Index first, Index width, const float* from, float* to, float* out,
                   Index out_stride) {
  for (Index t = 0; t < tile.tokens; t++, from = to, out += out_stride) {
    const float *query = tile.queries + t * tile.stride, *key = tile.keys + t * tile.stride;
    const float decay = tile.decays[t], key_scale = tile.key_scales[t];
    // Two sums for each lane, or the multipliers would wait for their own results.
    Floats even[Vectors] = {}, odd[Vectors] = {};
    auto recall = [&](Index i, Floats* sums) {
      ODDSMITH_UNROLL
      for (int v = 0; v < Vectors; v++)
        sums[v] = multiply_add(broadcast(key[i]), load(from + (i * Vectors + v) * kLanes), sums[v]);
    };
    for (Index i = 0; i + 1 < tile.key_dim; i += 2) recall(i, even), recall(i + 1, odd);
    if (tile.key_dim % 2) recall(tile.key_dim - 1, even);

    Floats deltas[Vectors], results[Vectors] = {};
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) {
      Floats value = load_up_to(tile.values + t * tile.stride + first + v * kLanes, width - v * kLanes);
      deltas[v] = (value - (even[v] + odd[v]) * (decay * key_scale)) * (tile.betas[t] * key_scale);
    }
    for (Index i = 0; i < tile.key_dim; i++) {
      const Floats key_part = broadcast(key[i]), query_part = broadcast(query[i]);
      ODDSMITH_UNROLL
      for (int v = 0; v < Vectors; v++) {
        const Index at = (i * Vectors + v) * kLanes;
        const Floats updated = multiply_add(key_part, deltas[v], load(from + at) * decay);
        store(to + at, updated);
        results[v] = multiply_add(query_part, updated, results[v]);
      }
    }
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++)
      store_up_to(out + first + v * kLanes, width - v * kLanes, results[v] * tile.query_scales[t]);
  }
}

void advance(const DeltaRule& rule, const Tile& tile, const float* from, float* to, float* out) {
  for (Index first = 0; first < rule.value_dim; first += kStrip) {
    const Index width = std::min(kStrip, rule.value_dim - first), offset = first * rule.key_dim;
    with_constant<kStripVectors>(ceil_div(width, kLanes), [&](auto vectors) {
      advance_strip<vectors()>(tile, first, width, from + offset, to + offset, out, rule.out_width());
    });
  }
}

}  // namespace

void apply_delta_rule(ThreadPool& pool, const DeltaRule& rule, const std::vector<Span>& spans,
                      const std::vector<StatePiece>& states, const float* qkv, const float* gates,
                      float* out) {
  const std::vector<Index> rows = first_rows(spans);
  const Index count = spans.size();
  // Head by head, so that the threads' shares are even however unequal the spans are.
  pool.run(rule.value_heads * count, [&](Index task) {
    const Index head = task / count;
    const Span& span = spans[task % count];
    float* from = states[head].in(span.start ? span.state : span.saves[0].pages);
    if (span.start == 0) std::fill_n(from, rule.state_floats(), 0.0f);
    Index position = span.start;
    for (const Save& save : span.saves) {
      for (float* to = states[head].in(save.pages); position < save.end; from = to) {
        const Index row = rows[task % count] + position - span.start;
        const Tile tile =
            tile_of(rule, head, qkv + row * rule.qkv_width(), gates + row * 2 * rule.value_heads,
                    std::min(kTileTokens, save.end - position));
        advance(rule, tile, from, to, out + row * rule.out_width() + head * rule.value_dim);
        position += tile.tokens;
      }
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
