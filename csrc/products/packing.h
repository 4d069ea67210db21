// Lays a checkpoint's rows out in panels. Only `pack_rounded` changes a value.
#pragma once

#include <string_view>

#include "products/matrix.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

// The rows of a matrix that one call writes. Its memory starts as zeros.
struct Destination {
  ThreadPool& pool;
  const Matrix& matrix;
  Index first, count;
};

// A checkpoint need not align its tensors. Strides are in items.
struct FloatRows {
  const char* data;
  FloatType type;
  Index row_stride, input_stride;
};

void pack_floats(Destination to, FloatRows from);

constexpr Layout kRoundedLayout{Codes::kUint8, FloatType::kBfloat16};
void pack_rounded(Destination to, FloatRows from);

// A byte for each code, and for each block of the layout a scale and perhaps a zero.
struct GroupedRows {
  const uint8_t* codes;
  const char* scales;
  const uint8_t* zeros;
};

void pack_grouped(Destination to, GroupedRows from);

// One output's part of a chunk, on its way from a checkpoint's format to a panel.
struct RowChunk {
  uint8_t codes[kChunk];
  uint32_t scales[kChunkGroups], minimums[kChunkGroups];  // Their bits.
  int8_t subscales[2 * kChunkGroups], offset_bytes[kChunkGroups];
};

// One of GGUF's quantised types.
struct BlockFormat {
  std::string_view name;
  Index block_bytes;
  Layout layout;  // Its block is the format's.
  void (*read)(const uint8_t* block, int number, RowChunk& to);
};

// Null if there is none.
const BlockFormat* block_format(std::string_view name);
void pack_blocks(Destination to, const BlockFormat& format, const uint8_t* rows);

}  // namespace ODDSMITH_NAMESPACE
