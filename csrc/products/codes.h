// Reads the codes and the scales of a chunk.
//
// A quad is a vector of bytes, with four inputs of one output in each lane. A group has eight for each
// half of its panel. Eight-bit codes are stored as quads. Narrower ones put the low four bits of two
// quads into one vector, and any bits above those into one or two more.
#pragma once

#include "products/layout.h"
#include "runtime/bytes.h"

namespace ODDSMITH_NAMESPACE {

constexpr int kQuads = kGroup / 4;

// Where a group keeps its vector number `index` of one half.
constexpr Index vector_at(int index, int half) { return (2 * index + half) * sizeof(Words); }

// Where the bits of a quad above its low four lie.
struct HighBits {
  int vector, shift;
};

constexpr HighBits high_bits_of(int bits, int quad) {
  int position = quad * (bits - 4);
  return {kQuads / 2 + position / 8, position % 8};
}

template <int Bits>
struct Unsigned {
  static constexpr int kBits = Bits;        // In a quad's bytes.
  static constexpr int kStoredBits = Bits;  // In memory.
  static constexpr int kMiddle = 1 << (Bits - 1);
  static constexpr int kScales = Bits == 6 ? 2 : 1;

  static ODDSMITH_INLINE Words quad(const char* group, int quad, int half) {
    if constexpr (Bits == 8) return load<Words>(group + vector_at(quad, half));
    Words low = load<Words>(group + vector_at(quad / 2, half)) >> (quad % 2 * 4) & 0x0f0f0f0f;
    if constexpr (Bits == 4) return low;
    auto [vector, shift] = high_bits_of(Bits, quad);
    Words high = load<Words>(group + vector_at(vector, half));
    return low |
           ((shift <= 4 ? high << (4 - shift) : high >> (shift - 4)) & (Bits == 5 ? 0x10101010 : 0x30303030));
  }

  static ODDSMITH_INLINE Floats level(Words quad, int input) {
    return __builtin_convertvector(byte_of_lanes(quad, input), Floats);
  }
};

// Four bits that choose one of sixteen signed bytes.
template <const int8_t (&Levels)[16]>
struct Tabled : Unsigned<8> {
  static constexpr int kStoredBits = 4;

  static ODDSMITH_INLINE Words quad(const char* group, int quad, int half) {
    return look_up(load<Table>(Levels) ^ 0x80, Unsigned<4>::quad(group, quad, half));
  }
};

inline constexpr int8_t kNonLinearLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                              1,    13,   25,  38,  53,  69,  89,  113};
// Doubled, which makes them integers.
inline constexpr int8_t kE2m1Levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Its levels are not integers, so its products are always float32. Loaders refuse the code of NaN.
struct E4m3 : Unsigned<8> {
  static constexpr int kMiddle = 0;

  static ODDSMITH_INLINE Floats level(Words quad, int input) {
    Words code = (Words)byte_of_lanes(quad, input), magnitude = code & 0x7f;
    Floats normal = (Floats)((magnitude << 20) + (120 << 23));
    // Read as a normal number, a subnormal has a leading bit too many, and half its weight.
    Floats subnormal = multiply_add(normal, broadcast(2), broadcast(-0x1p-6f));
    return (Floats)((Words)(subnormal < normal ? subnormal : normal) | (code ^ magnitude) << 24);
  }
};

template <class Body>
void with_integer_codes(Codes codes, Body body) {
  if (codes == Codes::kUint4) return body(Unsigned<4>{});
  if (codes == Codes::kUint5) return body(Unsigned<5>{});
  if (codes == Codes::kUint6) return body(Unsigned<6>{});
  if (codes == Codes::kNonLinear) return body(Tabled<kNonLinearLevels>{});
  if (codes == Codes::kE2m1) return body(Tabled<kE2m1Levels>{});
  body(Unsigned<8>{});
}

template <class Body>
void with_codes(Codes codes, Body body) {
  codes == Codes::kE4m3 ? body(E4m3{}) : with_integer_codes(codes, body);
}

template <class Reader>
constexpr Index kGroupBytes = kGroup * kPanelWidth * Reader::kStoredBits / 8;

// For each group of a chunk, or each half of one: weight = (code - origin) * scale + offset.
struct Scales {
  Pair scales[2 * kChunkGroups], offsets[2 * kChunkGroups];
};

// The origin is 0.
void read_scales(const Layout& layout, const char* chunk, int middle, Scales& to);
// The origin is the middle code. Offsets are left unwritten if the layout has none.
void read_centered_scales(const Layout& layout, const char* chunk, int middle, Scales& to);

}  // namespace ODDSMITH_NAMESPACE
