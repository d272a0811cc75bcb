// The passes over a row of logits that the sampler is made of.
#pragma once

#include "kernels/functions.h"
#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

inline bool slice_maxima(const float* x, Index n, float* maxima) {
  Ints finite = ~Ints{};
  for (Index slice = 0; slice < n; slice += kSlice) {
    Floats peak = splat(-kInfinity);
    UNROLL for (Index i = slice; i < slice + kSlice; i += kLanes) {
      prefetch(x, 4 * i + 4096);
      const Floats logits = load_first(x + i, n - i, -kInfinity);
      finite &= logits < kInfinity;
      peak = max(peak, logits);
    }
    *maxima++ = max_lanes(peak);
  }
  return sum_lanes(finite) == -kLanes;
}

inline void exponentiate(const float* x, Index n, float largest, float temperature, float* out) {
  const float inverse = min(1 / temperature, __FLT_MAX__);
  for (Index i = 0; i < n; i += kLanes) {
    store(out + i, exp((load_first(x + i, n - i) - largest) * inverse));
  }
}

// Lanes add up a few values in float32, and hand them on to float64.
inline Tally tally_above(const float* x, Index n, float floor) {
  constexpr Index kBatch = 8 * kLanes;
  Ints count = {};
  double total = 0;
  for (Index batch = 0; batch < n; batch += kBatch) {
    Floats sum = {};
    UNROLL for (Index i = batch; i < batch + kBatch; i += kLanes) {
      const Floats values = load_first(x + i, n - i, floor);
      count = values > floor ? count + 1 : count;
      sum = values > floor ? sum + values : sum;
    }
    total += sum_lanes(sum);
  }
  return {sum_lanes(count), total};
}

inline Index keep_between(const float* x, Index n, float low, float high, float* out) {
  Index kept = 0;
  for (Index i = 0; i < n; i += kLanes) {
    kept += store_between(out + kept, load_first(x + i, n - i, low), splat(low), splat(high));
  }
  return kept;
}

}  // namespace
}  // namespace hpu_runner
