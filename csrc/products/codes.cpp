#include "products/codes.h"

namespace ODDSMITH_NAMESPACE {
namespace {

Pair times_bytes(Pair factor, const char* bytes) {
  return {factor.low * widen_bytes(bytes), factor.high * widen_bytes(bytes + kLanes)};
}

// The offset for an origin that lies `distance` codes higher.
Pair moved(Pair offset, Pair scale, float distance) {
  return {multiply_add(scale.low, broadcast(distance), offset.low),
          multiply_add(scale.high, broadcast(distance), offset.high)};
}

template <bool Centered>
void set(Scales& to, int index, Offsets kind, Pair scale, Pair offset, float middle) {
  to.scales[index] = scale;
  if (kind == Offsets::kMinimums) {
    to.offsets[index] = Centered ? moved(offset, scale, middle) : offset;
  } else if (!Centered) {
    to.offsets[index] = moved(offset, scale, -middle);
  } else if (kind == Offsets::kZeros) {
    to.offsets[index] = offset;
  }
}

template <bool Centered, class Format, Offsets Kind>
void read_header(const Layout layout, const char* chunk, float middle, Scales& to) {
  constexpr Index kRowBytes = kPanelWidth * sizeof(typename Format::Item);
  constexpr bool kHasMinimums = Kind == Offsets::kMinimums;
  if (layout.has_subscales) {
    const int count = layout.subscale_rows();
    const Pair scale = Format::widen(chunk),
               minimum = kHasMinimums ? Format::widen(chunk + kRowBytes) : Pair{};
    const char* bytes = chunk + (kHasMinimums ? 2 : 1) * kRowBytes;
    for (int i = 0; i < count; i++, bytes += kPanelWidth) {
      Pair offset = kHasMinimums ? times_bytes(minimum, bytes + count * kPanelWidth) : Pair{};
      set<Centered>(to, i, Kind, times_bytes(scale, bytes), offset, middle);
    }
    return;
  }
  const int blocks = layout.scale_rows(), groups_per_block = layout.block / kGroup;
  const char* offsets = chunk + blocks * kRowBytes;
  for (int block = 0; block < blocks; block++) {
    Pair scale = Format::widen(chunk + block * kRowBytes), offset{};
    if (layout.codes == Codes::kE2m1) scale = {scale.low * 0.5f, scale.high * 0.5f};
    if (kHasMinimums) offset = Format::widen(offsets + block * kRowBytes);
    if (Kind == Offsets::kZeros)
      offset = times_bytes({-scale.low, -scale.high}, offsets + block * kPanelWidth);
    for (int i = 0; i < groups_per_block; i++)
      set<Centered>(to, block * groups_per_block + i, Kind, scale, offset, middle);
  }
}

template <bool Centered>
void read_any_header(const Layout& layout, const char* chunk, int middle, Scales& to) {
  with_format(layout.type, [&](auto format) {
    using Format = decltype(format);
    switch (layout.offsets) {
      case Offsets::kNone:
        return read_header<Centered, Format, Offsets::kNone>(layout, chunk, middle, to);
      case Offsets::kMinimums:
        return read_header<Centered, Format, Offsets::kMinimums>(layout, chunk, middle, to);
      case Offsets::kZeros:
        return read_header<Centered, Format, Offsets::kZeros>(layout, chunk, middle, to);
    }
  });
}

}  // namespace

void read_scales(const Layout& layout, const char* chunk, int middle, Scales& to) {
  read_any_header<false>(layout, chunk, middle, to);
}

void read_centered_scales(const Layout& layout, const char* chunk, int middle, Scales& to) {
  read_any_header<true>(layout, chunk, middle, to);
}

}  // namespace ODDSMITH_NAMESPACE
