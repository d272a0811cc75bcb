// bfloat16 weights in 12 bits each, with no loss. Decoding waits for memory, and so gains.
//
// Nearly all of a panel's weights have one of its 16 highest exponents, which 4 bits can name. The
// few others are listed as patches. Four vectors fit in three: bits 11 to 14 of each hold a third
// of the fourth.
#pragma once

#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

// With narrower vectors, expanding takes longer than the bytes that it saves.
constexpr bool kSqueezes = kLanes >= 8;
constexpr int kRange = 16 << 7;  // of magnitudes, as bits
constexpr Index kVectorHalves = kVectorBytes / 2;

INLINE uint16_t lowest_in_range(const Byte* panel, Index bytes) {
  Shorts peak = Shorts{} + (kRange - 1);
  for (Index at = 0; at < bytes; at += kVectorBytes) {
    peak = max(peak, load<Shorts>(panel + at) & 0x7fff);
  }
  return (max_lanes(max(Ints(peak) >> 16, Ints(peak) & 0xffff)) | 0x7f) + 1 - kRange;
}

// Writes a patch for each weight outside the range, then `kEndOfPatches` with the range's start.
inline Index squeeze_bfloat16(const Byte* panel, Index bytes, Byte* to, Patch* patches) {
  const uint16_t base = lowest_in_range(panel, bytes);
  Index count = 0;
  for (Index at = 0; at < bytes; at += 4 * kVectorBytes, to += 3 * kVectorBytes) {
    Halves codes[4], borrows = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const Halves weights = load<Halves>(panel + at + i * kVectorBytes);
      const Halves above = (weights & 0x7fff) - base;
      codes[i] = (weights & 0x8000) | (above & 0x7ff);
      borrows |= above & 0x8000;
    }
    store(to, codes[0] | (codes[3] & 0x8000) >> 1 | (codes[3] & 0x700) << 3);
    store(to + kVectorBytes, codes[1] | (codes[3] & 0xf0) << 7);
    store(to + 2 * kVectorBytes, codes[2] | (codes[3] & 0xf) << 11);
    if (max_lanes(Words(borrows)) == 0) continue;
    for (Index place = at / 2; place < at / 2 + 4 * kVectorHalves; ++place) {
      const uint16_t weight = load<uint16_t>(panel + 2 * place);
      if ((weight & 0x7fff) < base) patches[count++] = {uint32_t(place), weight};
    }
  }
  patches[count] = {kEndOfPatches, base};
  return count + 1;
}

// Reads one squeezed panel from its start.
struct Expander {
  const Byte* from;
  const Patch* patch;
  Index done = 0;  // weights
  uint16_t base;

  Expander() = default;
  Expander(const Panels& weights, Index panel)
      : from(weights.data + panel * weights.panel_bytes),
        patch(weights.patches + weights.first_patches[panel]),
        base(weights.patches[weights.first_patches[panel + 1] - 1].weight) {}

  // Yields the next four vectors.
  INLINE void next(Halves* out) {
    UNROLL for (int i = 0; i < 3; ++i) out[i] = load<Halves>(from + i * kVectorBytes);
    out[3] =
        (Halves(Shorts(out[0] << 1) >> 4) & 0x8700) | (out[1] >> 7 & 0xf0) | (out[2] >> 11 & 0xf);
    UNROLL for (int i = 0; i < 3; ++i) out[i] &= 0x87ff;
    UNROLL for (int i = 0; i < 4; ++i) out[i] += base;
    from += 3 * kVectorBytes, done += 4 * kVectorHalves;
    for (; __builtin_expect(patch->place < done, false); ++patch) {
      const Halves places = Halves(lane_numbers() * 0x20002 + 0x10000);
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint16_t place = patch->place - done + (4 - i) * kVectorHalves;
        out[i] = places == place ? Halves{} + patch->weight : out[i];
      }
    }
  }
};

}  // namespace
}  // namespace hpu_runner
