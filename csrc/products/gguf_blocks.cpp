// GGUF's blocks, taken apart into codes and scales.
#include "products/packing.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// The low nibbles of `count` bytes, then their high ones.
void split_nibbles(const uint8_t* __restrict bytes, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < count; i++) codes[i] = bytes[i] & 15, codes[count + i] = bytes[i] >> 4;
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: a scale, a minimum, a word of fifth bits, and the nibbles.
template <int Bits, bool HasMinimum>
void read_nibble_block(const uint8_t* block, int number, RowChunk& to) {
  to.scales[number] = load<uint16_t>(block);
  if (HasMinimum) to.minimums[number] = load<uint16_t>(block + 2);
  const uint8_t* rest = block + (HasMinimum ? 4 : 2);
  uint8_t* codes = to.codes + number * kGroup;
  split_nibbles(rest + (Bits == 5 ? 4 : 0), 16, codes);
  if (Bits < 5) return;
  const uint32_t fifth_bits = load<uint32_t>(rest);
  for (int i = 0; i < kGroup; i += 4) {
    // The product spreads four bits over four bytes.
    uint32_t four = load<uint32_t>(codes + i) | ((fifth_bits >> i & 15) * 0x02040810 & 0x10101010);
    std::memcpy(codes + i, &four, 4);
  }
}

void read_q8_0(const uint8_t* __restrict block, int number, RowChunk& to) {
  to.scales[number] = load<uint16_t>(block);
  for (int i = 0; i < kGroup; i++) to.codes[number * kGroup + i] = block[2 + i] ^ 0x80;
}

// The scale is 2^(byte - 127), which as a bfloat16 is subnormal for byte 0.
void read_mxfp4(const uint8_t* block, int number, RowChunk& to) {
  to.scales[number] = block[0] ? block[0] << 7 : 1 << 6;
  split_nibbles(block + 1, 16, to.codes + number * kGroup);
}

// Q4_K and Q5_K. Twelve bytes hold six bits of subscale and six of minimum for each group.
template <int Bits>
void read_k_block(const uint8_t* __restrict block, int, RowChunk& to) {
  to.scales[0] = load<uint16_t>(block);
  to.minimums[0] = load<uint16_t>(block + 2);
  const uint8_t *packed = block + 4, *fifth_bits = block + 16, *nibbles = block + (Bits == 5 ? 48 : 16);
  for (int g = 0; g < 4; g++) {
    to.subscales[g] = packed[g] & 63;
    to.offset_bytes[g] = -(packed[g + 4] & 63);
    to.subscales[g + 4] = (packed[g + 8] & 15) | packed[g] >> 6 << 4;
    to.offset_bytes[g + 4] = -(packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4);
  }
  for (int i = 0; i < kChunk; i += 64) split_nibbles(nibbles + i / 2, 32, to.codes + i);
  if (Bits < 5) return;
  ODDSMITH_UNROLL
  for (int g = 0; g < kChunkGroups; g++) {
    for (int i = 0; i < kGroup; i++) to.codes[g * kGroup + i] |= fifth_bits[i] & 1 << g ? 16 : 0;
  }
}

void read_q6_k(const uint8_t* __restrict block, int, RowChunk& to) {
  for (int half = 0; half < 2; half++) {
    uint8_t* codes = to.codes + 128 * half;
    const uint8_t* high_bits = block + 128 + 32 * half;
    split_nibbles(block + 64 * half, 64, codes);
    ODDSMITH_UNROLL
    for (int g = 0; g < 4; g++) {
      for (int i = 0; i < kGroup; i++) codes[g * kGroup + i] |= (high_bits[i] >> 2 * g & 3) << 4;
    }
  }
  std::memcpy(to.subscales, block + 192, 16);
  to.scales[0] = load<uint16_t>(block + 208);
}

void read_iq4_xs(const uint8_t* block, int, RowChunk& to) {
  to.scales[0] = load<uint16_t>(block);
  const int high_bits = load<uint16_t>(block + 2);
  for (int g = 0; g < kChunkGroups; g++) {
    to.subscales[g] = ((block[4 + g / 2] >> g % 2 * 4 & 15) | (high_bits >> 2 * g & 3) << 4) - 32;
    split_nibbles(block + 8 + 16 * g, 16, to.codes + g * kGroup);
  }
}

constexpr Layout by_group(Codes codes, Offsets offsets = Offsets::kNone) {
  return {codes, FloatType::kFloat16, kGroup, false, offsets};
}

constexpr Layout by_chunk(Codes codes, Offsets offsets = Offsets::kNone) {
  return {codes, FloatType::kFloat16, kChunk, true, offsets};
}

constexpr BlockFormat kFormats[] = {
    {"Q4_0", 18, by_group(Codes::kUint4), read_nibble_block<4, false>},
    {"Q4_1", 20, by_group(Codes::kUint4, Offsets::kMinimums), read_nibble_block<4, true>},
    {"Q5_0", 22, by_group(Codes::kUint5), read_nibble_block<5, false>},
    {"Q5_1", 24, by_group(Codes::kUint5, Offsets::kMinimums), read_nibble_block<5, true>},
    {"Q8_0", 34, by_group(Codes::kUint8), read_q8_0},
    {"IQ4_NL", 18, by_group(Codes::kNonLinear), read_nibble_block<4, false>},
    {"MXFP4", 17, {Codes::kE2m1, FloatType::kBfloat16}, read_mxfp4},
    {"Q4_K", 144, by_chunk(Codes::kUint4, Offsets::kMinimums), read_k_block<4>},
    {"Q5_K", 176, by_chunk(Codes::kUint5, Offsets::kMinimums), read_k_block<5>},
    {"Q6_K", 210, by_chunk(Codes::kUint6), read_q6_k},
    {"IQ4_XS", 136, by_chunk(Codes::kNonLinear), read_iq4_xs},
};

}  // namespace

const BlockFormat* block_format(std::string_view name) {
  for (const BlockFormat& format : kFormats) {
    if (format.name == name) return &format;
  }
  return nullptr;
}

}  // namespace ODDSMITH_NAMESPACE
