// The loops around a product with quantised weights, whichever its arithmetic.
//
// A few rows read the codes straight from memory. For more, a chunk is first unpacked into the L1
// cache, where every tile of rows then finds it ready to multiply.
#pragma once

#include <algorithm>

#include "products/codes.h"
#include "products/matrix.h"
#include "products/prefetch.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

// Unpacking a chunk costs as much as multiplying it by a few rows, so many share that.
constexpr Index kMostBlockRows = 128;
// Less work than this costs more to hand to another thread than to do.
constexpr Index kGroupsPerTask = 256;

// Memory to ask for while a tile runs, a little at each group.
struct ChunkLookahead {
  const char* from;
  Index step;

  template <bool ReadOnce>
  ODDSMITH_INLINE void fetch() {
    prefetch_burst<ReadOnce>(from, step);
    from += step;
  }
};

// A `Kernel` has:
//   Inputs, prepare    a group of one row's inputs, in the form that its tiles read
//   Unpacked, unpack   likewise a chunk's weights
//   read_scales
//   add_packed<Rows>   adds a chunk's products to a tile's sums, for up to kPackedRows rows
//   add_unpacked<Rows> the same, with the same bits, for up to kTileRows
template <class Kernel>
class ChunkLoop {
 public:
  static void multiply(ThreadPool& pool, const Matrix& matrix, const Product& product) {
    const ChunkLoop loop(matrix, product);
    const Index tiles = loop.tiles_, panels = matrix.panels();
    const Index preparations = std::min(tiles, ceil_div(product.rows * loop.groups_, kGroupsPerTask));
    pool.run(preparations, [&](Index task) {
      for (Index tile = cut(tiles, preparations, task); tile < cut(tiles, preparations, task + 1); tile++)
        loop.prepare(tile);
    });
    const Index blocks = ceil_div(tiles, kBlockTiles);
    pool.run(blocks * panels, [&](Index task) {
      Index block = task / panels;
      loop.multiply_panel(task % panels, cut(tiles, blocks, block), cut(tiles, blocks, block + 1));
    });
  }

 private:
  using Inputs = typename Kernel::Inputs;
  static constexpr Index kBlockTiles = ceil_div(kMostBlockRows, Kernel::kTileRows);

  ChunkLoop(const Matrix& matrix, const Product& product)
      : matrix_(matrix),
        product_(product),
        groups_(matrix.groups()),
        tiles_(ceil_div(product.rows, Kernel::kTileRows)),
        panel_bytes_(matrix.panel_bytes()),
        header_bytes_(matrix.layout.header_bytes()),
        chunk_bytes_(matrix.layout.chunk_bytes()),
        inputs_(reinterpret_cast<Inputs*>(
            thread_scratch(product.rows * groups_ * sizeof(Inputs) / sizeof(float)))) {}

  Index first_row(Index tile) const { return cut(product_.rows, tiles_, tile); }

  // A tile's inputs lie group by group, so that it reads them as one stream.
  void prepare(Index tile) const {
    const Index first = first_row(tile), rows = first_row(tile + 1) - first, width = matrix_.inputs;
    for (Index r = 0; r < rows; r++) {
      const float* x = product_.x + (first + r) * width;
      for (Index group = 0; group < groups_; group++)
        Kernel::prepare(x + group * kGroup, width - group * kGroup,
                        inputs_[first * groups_ + group * rows + r]);
    }
  }

  void multiply_panel(Index panel, Index first_tile, Index end_tile) const {
    const Index tiles = end_tile - first_tile;
    Index starts[kBlockTiles + 1];
    for (Index t = 0; t <= tiles; t++) starts[t] = first_row(first_tile + t);
    const Index first = starts[0], rows = starts[tiles] - first;
    Pair sums[kBlockTiles * Kernel::kTileRows];
    std::fill_n(sums, rows, Pair{});

    Scales scales;
    typename Kernel::Unpacked unpacked;
    const bool has_offsets = matrix_.layout.offsets != Offsets::kNone;
    const Index step = ceil_div(chunk_bytes_, tiles * kChunkGroups);
    const char* chunk = matrix_.data + panel * panel_bytes_;
    for (Index group = 0; group < groups_; group += kChunkGroups, chunk += chunk_bytes_) {
      const int groups = std::min<Index>(kChunkGroups, groups_ - group);
      const char* codes = chunk + header_bytes_;
      ChunkLookahead ahead{chunk + std::max(chunk_bytes_, kBytesInFlight), step};
      Kernel::read_scales(matrix_.layout, chunk, scales);
      if (product_.rows <= Kernel::kPackedRows) {
        with_constant<Kernel::kPackedRows>(rows, [&](auto count) {
          Kernel::template add_packed<decltype(count)::value>(codes, scales, has_offsets,
                                                              inputs_ + group * rows, groups, ahead, sums);
        });
        continue;
      }
      Kernel::unpack(codes, scales, groups, unpacked);
      for (Index t = 0; t < tiles; t++, ahead.from += groups * step) {
        const Index row = starts[t], tile_rows = starts[t + 1] - row;
        const Inputs* x = inputs_ + row * groups_ + group * tile_rows;
        with_constant<Kernel::kTileRows>(tile_rows, [&](auto count) {
          Kernel::template add_unpacked<decltype(count)::value>(unpacked, scales, has_offsets, x, groups,
                                                                ahead, sums + row - first);
        });
      }
    }
    finish(matrix_, product_, first, rows, panel, sums);
  }

  const Matrix& matrix_;
  const Product& product_;
  const Index groups_, tiles_, panel_bytes_, header_bytes_, chunk_bytes_;
  Inputs* const inputs_;
};

}  // namespace ODDSMITH_NAMESPACE
