// Weights and activations become int8 the same way: mix, then scale each group to +-127.
//
// Mixing multiplies each run of 64 values by one orthogonal matrix (fixed signs, then Hadamard's).
// Done to both sides, it leaves a dot product as it was, but spreads an outlier over its run. So a
// long group can share one scale, and the inner loop of a product is integer arithmetic alone.
#pragma once

#include "kernels/functions.h"
#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

constexpr Index kRun = 64;
constexpr Index kGroup = kLimitPairs ? 256 : 1024;  // wins back what the limit costs
constexpr uint32_t kWeightOffset = kOffsetWeights ? 0x80808080 : 0;  // in each byte
constexpr int kRunVectors = kRun / kLanes;

using Run = Floats[kRunVectors];

// Irregular signs keep a run of like values from piling up in one place.
INLINE void scale_by_signs(Run& run) {
  static constexpr struct Signs {
    float of[kRun] = {};
    constexpr Signs() {
      for (int i = 0; i < kRun; ++i) of[i] = 0x9e3779b97f4a7c15 >> i & 1 ? 0.125f : -0.125f;
    }
  } kSigns;
  UNROLL for (int v = 0; v < kRunVectors; ++v) run[v] *= load(kSigns.of + v * kLanes);
}

template <int kDistance = 1>
INLINE void hadamard(Run& run) {
  if constexpr (kDistance < kLanes) {
    const Floats sign = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
    UNROLL for (Floats& x : run) x = fma(x, sign, swap_lanes<kDistance>(x));
  } else {
    constexpr int kApart = kDistance / kLanes;
    UNROLL for (int v = 0; v < kRunVectors; ++v) {
      if (v & kApart) continue;
      const Floats a = run[v], b = run[v + kApart];
      run[v] = a + b, run[v + kApart] = a - b;
    }
  }
  if constexpr (2 * kDistance < kRun) hadamard<2 * kDistance>(run);
}

struct GroupScale {
  float scale;     // not finite if a value was not
  int32_t offset;  // cancels what `kWeightOffset` adds to a dot product with this group
};

// Mixes the runs of x[0:n], and returns the largest magnitude among the results. With `kInPairs`,
// the sums of what will be neighbouring bytes count too.
template <bool kInPairs>
INLINE float mix_group(const float* x, Index n, Run* mixed) {
  const Index runs = ceil_div(n, kRun);
  Ints peak = {};  // magnitudes order as their bits do, with NaN on top
  for (Index r = 0; r < runs; ++r) {
    Run run;
    UNROLL for (int v = 0; v < kRunVectors; ++v) {
      const Index at = r * kRun + v * kLanes;
      run[v] = load_first(x + at, n - at);
    }
    scale_by_signs(run);
    hadamard(run);
    UNROLL for (int v = 0; v < kRunVectors; ++v) {
      mixed[r][v] = run[v];
      peak = max(peak, Ints(run[v]) & 0x7fffffff);
      if (kInPairs && v % 2) peak = max(peak, Ints(run[v - 1] + run[v]) & 0x7fffffff);
    }
  }
  return __builtin_bit_cast(float, max_lanes(peak));
}

// Writes the runs of x[0:n] `stride` bytes apart. Byte b of a word comes from the b-th of four
// vectors, an order that costs no shuffle, and that no dot product can tell from another.
// `kInPairs` keeps the sums of neighbouring bytes within range too.
template <bool kInPairs>
GroupScale quantize_group(const float* x, Index n, Byte* out, Index stride) {
  const Index runs = ceil_div(n, kRun);
  Run mixed[kGroup / kRun];
  const float scale = max(1e-30f, mix_group<kInPairs>(x, n, mixed) / 127);
  const Floats inverse = splat(1 / scale);
  Ints offsets = {};
  for (Index r = 0; r < runs; ++r) {
    UNROLL for (int v = 0; v < kRunVectors; v += 4) {
      Words bytes = {};
      UNROLL for (int b = 0; b < 4; ++b) {
        bytes |= (Words(fma(mixed[r][v + b], inverse, splat(kRounder))) & 0xff) << 8 * b;
      }
      store(out + r * stride + v * kLanes, bytes);
      if (kOffsetWeights) offsets = dot_bytes(offsets, Ints(Words{} + kWeightOffset), Ints(bytes));
    }
  }
  return {scale, -sum_lanes(offsets)};
}

// Undoes `quantize_group` for one run.
INLINE void dequantize_run(const Byte* bytes, float scale, Run& run) {
  for (int v = 0; v < kRunVectors; ++v) {
    const Words words = load<Words>(bytes + v / 4 * kVectorBytes);
    run[v] = __builtin_convertvector(Ints(words << (24 - v % 4 * 8)) >> 24, Floats) * scale;
  }
  hadamard(run);
  scale_by_signs(run);
}

}  // namespace
}  // namespace hpu_runner
