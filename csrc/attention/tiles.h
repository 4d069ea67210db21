// The arithmetic of attention, on one segment of one key head.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/attention.h"
#include "products/activation.h"
#include "runtime/sums.h"

namespace ODDSMITH_NAMESPACE::attention {

constexpr int kTileRows = 6, kTileVectors = kAccumulators / kTileRows;
// Values that stay in the L1 cache while every tile of a bundle reads them.
constexpr Index kPositionsPerPass = 4 * kBlockSize;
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

// sums[r][v] += factors[r * stride] * vectors[v]. Row by row, or the factors would crowd the sums out of
// registers.
template <int Rows, int Vectors>
ODDSMITH_INLINE void add_outer_product(const float* factors, Index stride, const Floats (&vectors)[Vectors],
                                       Floats (&sums)[Rows][Vectors]) {
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    const Floats factor = broadcast(factors[r * stride]);
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) sums[r][v] = multiply_add(factor, vectors[v], sums[r][v]);
  }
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
    Floats key[Vectors];
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) {
      key[v] = read(keys[v] + d * kBlockSize);
      // The values are wanted next, and pages are too scattered for the hardware to guess.
      if (v * kLanes % kBlockSize == 0) __builtin_prefetch(keys[v] + d * kBlockSize + pages.page, 0, 2);
    }
    add_outer_product(queries + d, dim, key, sums);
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
      Floats value[Vectors];
      ODDSMITH_UNROLL
      for (int v = 0; v < Vectors; v++) {
        value[v] = read(values + v * kLanes);
        if (v * kLanes % 16 == 0) __builtin_prefetch(values + v * kLanes + to_next_keys, 0, 2);
      }
      add_outer_product(weights, kStride, value, sums);
    }
  }
  ODDSMITH_UNROLL
  for (int r = 0; r < Rows; r++) {
    ODDSMITH_UNROLL
    for (int v = 0; v < Vectors; v++) store(mixed + r * padded_dim + d + v * kLanes, sums[r][v]);
  }
}

// Turns scores [first, end) into softmax weights that still have to be divided by the total.
inline void exponentiate(float* scores, Index first, Index end, float cap, float& peak, float& total) {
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

}  // namespace ODDSMITH_NAMESPACE::attention
