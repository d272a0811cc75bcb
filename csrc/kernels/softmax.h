// A softmax, and the sum of values under it, taken one segment of keys at a time.
#pragma once

#include "kernels/functions.h"
#include "kernels/layout.h"

namespace hpu_runner {
namespace {

// Weights are exp(score - largest).
struct Softmax {
  float largest = -kInfinity;
  float total = 0;
};

// A row has room for the spare bundle of an odd count, and keeps its neighbours off its cache sets.
using Scores = float[kSegment + kPanelWidth];

// cap * tanh(score / cap), on the vectors that hold scores `begin` up to `end`.
INLINE void cap_scores(float* scores, Index begin, Index end, float cap) {
  for (Index i = begin & -kLanes; i < end; i += kLanes) {
    store(scores + i, cap * activate(Activation::kTanh, load(scores + i) * (1 / cap)));
  }
}

// Turns scores `begin` up to `end` into weights: floats, or `kInDots`, bfloat16.
template <class F>
INLINE Softmax soften(float* scores, Index begin, Index end) {
  const Index first = begin & -kLanes, last = (end - 1) & -kLanes;
  const Floats hidden = splat(-kInfinity);
  store(scores + first, lane_numbers() < int(begin - first) ? hidden : load(scores + first));
  store(scores + last, lane_numbers() < int(end - last) ? load(scores + last) : hidden);
  Floats peak = hidden, total = {};
  for (Index i = first; i < end; i += kLanes) peak = max(peak, load(scores + i));
  const float largest = max_lanes(peak);
  for (Index i = first; i < end; i += kLanes) {
    const Floats shifted = load(scores + i) - largest;
    const Floats weights = F::kInDots ? rough_exp(shifted) : exp(shifted);
    if constexpr (F::kInDots) {
      const Words narrowed = narrow(weights, weights);
      std::memcpy(scores + i / 2, &narrowed, kVectorBytes / 2);
    } else {
      store(scores + i, weights);
    }
    total += weights;
  }
  return {largest, sum_lanes(total)};
}

INLINE void merge(Softmax& all, Pair* sums, Softmax segment, const Pair* added, Index pairs) {
  const float largest = max(all.largest, segment.largest);
  const Floats keep = exp(splat(all.largest - largest)),
               take = exp(splat(segment.largest - largest));
  all = {largest, all.total * keep[0] + segment.total * take[0]};
  for (Index i = 0; i < pairs; ++i) {
    sums[i] = {fma(sums[i].first, keep, added[i].first * take),
               fma(sums[i].second, keep, added[i].second * take)};
  }
}

// Room for a query, a key or a sum of values, in whole pairs on any path.
constexpr Index head_bytes(Index head_dim) {
  return round_up(head_dim, 2 * kMaxLanes) * sizeof(float);
}

// What a tile of queries has made of some segments. Their sums of values follow, as [row][pair].
struct alignas(64) Summary {
  Softmax rows[kMaxTileRows];

  Pair* sums() { return reinterpret_cast<Pair*>(this + 1); }
};

constexpr Index summary_bytes(Index head_dim) {
  return sizeof(Summary) + kMaxTileRows * head_bytes(head_dim);
}

// Merges the summaries into the first, just as `attend` would have, and writes the outputs.
template <class F>
void conclude(const QueryTile& tile, Byte* summaries, Index count) {
  const Index n = tile.value_dim, pairs = ceil_div(n, kPanelWidth);
  const auto summary = [&](Index i) {
    return reinterpret_cast<Summary*>(summaries + i * summary_bytes(n));
  };
  for (int r = 0; r < tile.rows; ++r) {
    Softmax all = summary(0)->rows[r];
    Pair* sums = summary(0)->sums() + r * pairs;
    for (Index i = 1; i < count; ++i) {
      const Softmax segment = summary(i)->rows[r];
      if (segment.total != 0) merge(all, sums, segment, summary(i)->sums() + r * pairs, pairs);
    }
    if (const float* sink = tile.queries[r].sink) {
      const float largest = max(all.largest, *sink), keep = exp(splat(all.largest - largest))[0];
      all.total = (all.total * keep + exp(splat(*sink - largest))[0]) / keep;
    }
    const float factor = all.total == 0 ? 0 : 1 / all.total;  // a query may see no key at all
    for (Index at = 0; at < n; at += kPanelWidth) {
      const Pair sum = F::in_order(*sums++);
      store_first(tile.queries[r].out + at, n - at, sum.first * factor);
      store_first(tile.queries[r].out + at + kLanes, n - at - kLanes, sum.second * factor);
    }
  }
}

}  // namespace
}  // namespace hpu_runner
