#include "products/low_rank.h"

#include <algorithm>

namespace ODDSMITH_NAMESPACE {
namespace {

constexpr int kVectors = kFactorPanel / kLanes;
constexpr int kTileRows = std::min(8, kAccumulators / kVectors);
constexpr int kFloatsAhead = 512;

template <int Rows>
void multiply(const float* const* x, Index inputs, const float* factor, Index outputs, float* const* out) {
  for (Index first = 0; first < outputs; first += kFactorPanel) {
    Floats sums[Rows][kVectors] = {};
    for (Index i = 0; i < inputs; i++, factor += kFactorPanel) {
      __builtin_prefetch(factor + kFloatsAhead);
      ODDSMITH_UNROLL
      for (int r = 0; r < Rows; r++) {
        const Floats input = broadcast(x[r][i]);
        ODDSMITH_UNROLL
        for (int v = 0; v < kVectors; v++)
          sums[r][v] = multiply_add(input, load(factor + v * kLanes), sums[r][v]);
      }
    }
    ODDSMITH_UNROLL
    for (int r = 0; r < Rows; r++) {
      ODDSMITH_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const Index at = first + v * kLanes;
        store_up_to(out[r] + at, outputs - at, sums[r][v]);
      }
    }
  }
}

struct Tile {
  const LowRank* run;
  Index first_output;
  const Index* rows;
  Index count;
};

std::vector<Tile> tiles_of(const std::vector<AdaptedRows>& groups) {
  std::vector<Tile> tiles;
  for (auto [runs, rows] : groups) {
    const Index count = rows->size(), parts = ceil_div(count, kTileRows);
    Index first_output = 0;
    for (const LowRank& run : *runs) {
      for (Index part = 0; part < parts; part++) {
        const Index first = cut(count, parts, part);
        tiles.push_back({&run, first_output, rows->data() + first, cut(count, parts, part + 1) - first});
      }
      first_output += run.outputs;
    }
  }
  return tiles;
}

}  // namespace

void low_rank_terms(ThreadPool& pool, const std::vector<AdaptedRows>& groups, const float* x, Index inputs,
                    float* terms, Index outputs) {
  const std::vector<Tile> tiles = tiles_of(groups);
  pool.run(tiles.size(), [&](Index task) {
    const Tile& tile = tiles[task];
    const LowRank& run = *tile.run;
    float* scratch = thread_scratch(kTileRows * (run.rank + 1));
    const float* from[kTileRows];
    float *narrow[kTileRows], *to[kTileRows];
    for (Index r = 0; r < tile.count; r++) {
      from[r] = x + tile.rows[r] * inputs;
      narrow[r] = scratch + r * run.rank;
      to[r] = terms + tile.rows[r] * outputs + tile.first_output;
    }
    with_constant<kTileRows>(tile.count, [&](auto rows) {
      multiply<decltype(rows)::value>(from, inputs, run.down, run.rank, narrow);
      multiply<decltype(rows)::value>(narrow, run.rank, run.up, run.outputs, to);
    });
  });
}

}  // namespace ODDSMITH_NAMESPACE
