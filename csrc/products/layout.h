// How a panel's weights lie in memory.
//
// Floats lie input by input. Quantised weights lie in chunks of 256 inputs: the chunk's scales, then its
// codes, group by group. Every format is one kind of codes with one scheme of scales, and means
//
//     weight = code * scale + offset.
#pragma once

#include <tuple>

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kGroup = 32, kChunk = 256, kChunkGroups = kChunk / kGroup;

// A value for each output of a panel.
struct Pair {
  Floats low, high;

  Floats& operator[](int half) { return half ? high : low; }
  const Floats& operator[](int half) const { return half ? high : low; }
};

enum class FloatType { kBfloat16, kFloat16, kFloat32 };

constexpr Index item_bytes(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// A word holds one output of each vector, so widening takes a shift or a mask and no shuffle.
struct Bfloat16 {
  using Item = uint16_t;
  static int offset(int half, int lane) { return 2 * lane + half; }
  static Pair widen(const char* from) {
    Words words = load<Words>(from);
    return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
  }
  static Floats widen_in_order(const Item* from) {
    using Items = Item __attribute__((vector_size(kLanes * 2)));
    return (Floats)(__builtin_convertvector(load<Items>(from), Words) << 16);
  }
};

struct Float16 {
  using Item = uint16_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {widen_halves(from), widen_halves(from + 2 * kLanes)}; }
  static Floats widen_in_order(const Item* from) { return widen_halves(from); }
};

struct Float32 {
  using Item = uint32_t;
  static int offset(int half, int lane) { return half * kLanes + lane; }
  static Pair widen(const char* from) { return {load(from), load(from + 4 * kLanes)}; }
  static Floats widen_in_order(const Item* from) { return load(from); }
};

template <class Body>
void with_format(FloatType type, Body body) {
  if (type == FloatType::kBfloat16) return body(Bfloat16{});
  if (type == FloatType::kFloat16) return body(Float16{});
  body(Float32{});
}

// Unsigned integers; four bits that index a table of GGUF's; small floats.
enum class Codes { kNone, kUint4, kUint5, kUint6, kUint8, kNonLinear, kE2m1, kE4m3 };

constexpr int bits_of(Codes codes) {
  if (codes == Codes::kUint8 || codes == Codes::kE4m3) return 8;
  if (codes == Codes::kUint6) return 6;
  return codes == Codes::kUint5 ? 5 : 4;
}

// Six-bit codes have a scale for each half of a group.
constexpr int scales_per_group(Codes codes) { return codes == Codes::kUint6 ? 2 : 1; }

enum class Offsets {
  kNone,      // The middle code stands for 0.
  kMinimums,  // What code 0 stands for, stored as the scales are.
  kZeros,     // A signed byte for each block: the code that stands for 0, less the middle one.
};

struct Layout {
  Codes codes;
  FloatType type;      // Of the scales, or of weights that have no codes.
  int block = kGroup;  // So many inputs share a float scale.
  // A block is then a whole chunk, and its scale is multiplied by a signed byte for each group.
  bool has_subscales = false;
  Offsets offsets = Offsets::kNone;

  bool operator==(const Layout& other) const {
    auto fields = [](const Layout& l) {
      return std::tie(l.codes, l.type, l.block, l.has_subscales, l.offsets);
    };
    return fields(*this) == fields(other);
  }

  bool quantized() const { return codes != Codes::kNone; }
  bool has_integers() const { return quantized() && codes != Codes::kE4m3; }

  // A chunk starts with so many rows of each kind, in this order. A row has a value for each output.
  int scale_rows() const { return kChunk / block; }
  int minimum_rows() const { return offsets == Offsets::kMinimums ? scale_rows() : 0; }
  int subscale_rows() const { return has_subscales ? kChunkGroups * scales_per_group(codes) : 0; }
  int offset_byte_rows() const {
    if (offsets == Offsets::kNone) return 0;
    return offsets == Offsets::kZeros ? scale_rows() : subscale_rows();
  }

  Index header_bytes() const {
    Index floats = scale_rows() + minimum_rows(), bytes = subscale_rows() + offset_byte_rows();
    return round_up((floats * item_bytes(type) + bytes) * kPanelWidth, sizeof(Floats));
  }
  Index group_bytes() const { return kGroup * kPanelWidth * bits_of(codes) / 8; }
  Index chunk_bytes() const { return header_bytes() + kChunkGroups * group_bytes(); }

  Index panel_bytes(Index inputs) const {
    if (!quantized()) return inputs * kPanelWidth * item_bytes(type);
    return ceil_div(inputs, kChunk) * header_bytes() + ceil_div(inputs, kGroup) * group_bytes();
  }
};

}  // namespace ODDSMITH_NAMESPACE
