#include "products/packing.h"

#include <algorithm>

#include "products/codes.h"
#include "products/rounding.h"

namespace ODDSMITH_NAMESPACE {
namespace {

template <int Bits>
void write_codes(const uint8_t* codes, int groups, Place place, char* to) {
  to += vector_at(0, place.half) + 4 * place.lane;
  for (int group = 0; group < groups; group++, codes += kGroup, to += kGroupBytes<Unsigned<Bits>>) {
    uint32_t words[Bits] = {};
    ODDSMITH_UNROLL
    for (int quad = 0; quad < kQuads; quad++) {
      const uint32_t four = load<uint32_t>(codes + 4 * quad);
      if constexpr (Bits == 8) words[quad] = four;
      if constexpr (Bits < 8) words[quad / 2] |= (four & 0x0f0f0f0f) << (quad % 2 * 4);
      if constexpr (Bits == 5 || Bits == 6) {
        auto [vector, shift] = high_bits_of(Bits, quad);
        words[vector] |= (four & 0xf0f0f0f0) >> 4 << shift;
      }
    }
    ODDSMITH_UNROLL
    for (int i = 0; i < Bits; i++) std::memcpy(to + vector_at(i, 0), words + i, 4);
  }
}

void write_header(const Layout& layout, const RowChunk& row, Place place, char* to) {
  with_format(layout.type, [&](auto format) {
    using Item = typename decltype(format)::Item;
    auto write_floats = [&](const uint32_t* bits, int count) {
      for (int i = 0; i < count; i++, to += kPanelWidth * sizeof(Item))
        reinterpret_cast<Item*>(to)[format.offset(place.half, place.lane)] = bits[i];
    };
    write_floats(row.scales, layout.scale_rows());
    write_floats(row.minimums, layout.minimum_rows());
  });
  auto write_bytes = [&](const int8_t* bytes, int count) {
    for (int i = 0; i < count; i++, to += kPanelWidth) to[place.half * kLanes + place.lane] = bytes[i];
  };
  write_bytes(row.subscales, layout.subscale_rows());
  write_bytes(row.offset_bytes, layout.offset_byte_rows());
}

// `read(row, first input, count, chunk)` fills in each chunk of each row.
template <class Read>
void pack_chunks(Destination to, Read read) {
  const Matrix& matrix = to.matrix;
  const Layout layout = matrix.layout;
  const Index header_bytes = layout.header_bytes(), chunk_bytes = layout.chunk_bytes();
  void (*write)(const uint8_t*, int, Place, char*);
  with_codes(layout.codes, [&](auto reader) { write = write_codes<decltype(reader)::kStoredBits>; });
  to.pool.run(ceil_div(to.count, kPanelWidth), [&](Index task) {
    // The rows of a panel fill one chunk while it is in the L1 cache.
    const Index first_row = task * kPanelWidth, rows = std::min<Index>(kPanelWidth, to.count - first_row);
    Place places[kPanelWidth];
    char* chunks[kPanelWidth];
    for (Index r = 0; r < rows; r++) {
      places[r] = matrix.place_of(to.first + first_row + r);
      chunks[r] = matrix.panel(places[r].panel);
    }
    for (Index first = 0; first < matrix.inputs; first += kChunk) {
      const Index count = std::min<Index>(kChunk, matrix.inputs - first);
      for (Index r = 0; r < rows; chunks[r++] += chunk_bytes) {
        RowChunk row;
        if (count < kChunk) row = {};
        read(first_row + r, first, count, row);
        write_header(layout, row, places[r], chunks[r]);
        write(row.codes, ceil_div(count, kGroup), places[r], chunks[r] + header_bytes);
      }
    }
  });
}

// Gives the bits of the scale.
template <class Format>
uint32_t round_group(const char* from, Index count, Index stride, uint8_t* codes) {
  using Item = typename Format::Item;
  Item items[kGroup] = {};
  for (Index i = 0; i < std::min<Index>(count, kGroup); i++) items[i] = load<Item>(from + i * stride);
  Floats values[kGroupVectors];
  for (int v = 0; v < kGroupVectors; v++) values[v] = Format::widen_in_order(items + v * kLanes);
  // The scale is rounded up to what can be stored before it is used, so its own rounding costs nothing.
  const float scale = scale_for(values);
  const uint32_t bits = (std::min(load<uint32_t>(&scale), 0x7fc00000u) + 0xffff) & 0xffff0000;
  const float inverse = inverse_of(load<float>(&bits));
  for (int v = 0; v < kGroupVectors; v++) store_narrowed(codes + v * kLanes, nearest(values[v] * inverse));
  for (int i = 0; i < kGroup; i++) codes[i] ^= 0x80;
  return bits >> 16;
}

}  // namespace

void pack_floats(Destination to, FloatRows from) {
  const Matrix& matrix = to.matrix;
  with_format(from.type, [&](auto format) {
    using Item = typename decltype(format)::Item;
    // Both sides of a transposed patch this size stay in the L1 cache.
    constexpr Index kPatchRows = kPanelWidth, kPatchInputs = 128, kSize = sizeof(Item);
    to.pool.run(ceil_div(to.count, kPatchRows), [&](Index task) {
      for (Index start = 0; start < matrix.inputs; start += kPatchInputs) {
        Index stop = std::min(start + kPatchInputs, matrix.inputs);
        for (Index r = task * kPatchRows; r < std::min(to.count, (task + 1) * kPatchRows); r++) {
          Place place = matrix.place_of(to.first + r);
          Item* items =
              reinterpret_cast<Item*>(matrix.panel(place.panel)) + format.offset(place.half, place.lane);
          const char* row = from.data + r * from.row_stride * kSize;
          // The hardware cannot follow so many rows at once, and each piece would wait for memory.
          for (Index i = stop; i < stop + kPatchInputs; i += kCacheLine / kSize)
            __builtin_prefetch(row + i * from.input_stride * kSize, 0, 2);
          for (Index i = start; i < stop; i++)
            items[i * kPanelWidth] = load<Item>(row + i * from.input_stride * kSize);
        }
      }
    });
  });
}

void pack_rounded(Destination to, FloatRows from) {
  const Index size = item_bytes(from.type), stride = from.input_stride * size;
  with_format(from.type, [&](auto format) {
    pack_chunks(to, [&](Index row, Index first, Index count, RowChunk& chunk) {
      const char* values = from.data + row * from.row_stride * size + first * stride;
      for (Index i = 0; i < count; i += kGroup)
        chunk.scales[i / kGroup] =
            round_group<decltype(format)>(values + i * stride, count - i, stride, chunk.codes + i);
    });
  });
}

void pack_grouped(Destination to, GroupedRows from) {
  const Layout layout = to.matrix.layout;
  const Index inputs = to.matrix.inputs, blocks = ceil_div(inputs, layout.block),
              size = item_bytes(layout.type);
  const int middle = 1 << (bits_of(layout.codes) - 1);
  pack_chunks(to, [&](Index row, Index first, Index count, RowChunk& chunk) {
    std::memcpy(chunk.codes, from.codes + row * inputs + first, count);
    for (Index i = 0; i < ceil_div(count, layout.block); i++) {
      const Index block = row * blocks + first / layout.block + i;
      const char* scale = from.scales + block * size;
      chunk.scales[i] = size == 4 ? load<uint32_t>(scale) : load<uint16_t>(scale);
      if (from.zeros) chunk.offset_bytes[i] = from.zeros[block] - middle;
    }
  });
}

void pack_blocks(Destination to, const BlockFormat& format, const uint8_t* rows) {
  const Index block = format.layout.block, row_bytes = to.matrix.inputs / block * format.block_bytes;
  const Index chunk_bytes = kChunk / block * format.block_bytes;
  pack_chunks(to, [&](Index row, Index first, Index count, RowChunk& chunk) {
    const uint8_t* blocks = rows + row * row_bytes + first / kChunk * chunk_bytes;
    for (int i = 0; i * block < count; i++) format.read(blocks + i * format.block_bytes, i, chunk);
  });
}

}  // namespace ODDSMITH_NAMESPACE
