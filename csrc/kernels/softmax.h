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

// Some keys, numbered from the start of their segment.
struct Keys {
  Index begin, end;

  bool empty() const { return begin >= end; }
  bool operator==(const Keys&) const = default;
};

// A row has room for the spare bundle of an odd count, and keeps its neighbours off its cache sets.
using Scores = float[kSegment + 2 * kMaxLanes];

// cap * tanh(score / cap), on the vectors that hold the scores of these keys.
INLINE void cap_scores(float* scores, Keys keys, float cap) {
  for (Index i = keys.begin & -kLanes; i < keys.end; i += kLanes) {
    store(scores + i, cap * activate(Activation::kTanh, load(scores + i) * (1 / cap)));
  }
}

// Returns the largest score of these keys. The other scores in their pairs of vectors become -inf.
INLINE float isolate(float* scores, Keys keys) {
  const Index first = keys.begin & -kPanelWidth, last = (keys.end - 1) & -kPanelWidth;
  const Floats hidden = splat(-kInfinity);
  if ((keys.begin | keys.end) % kPanelWidth) {
    for (const Index i : {first, first + kLanes, last, last + kLanes}) {
      const Ints key = lane_numbers() + int(i);
      store(scores + i,
            (key >= int(keys.begin)) & (key < int(keys.end)) ? load(scores + i) : hidden);
    }
  }
  Pair peak = {hidden, hidden};
  for (Index i = first; i <= last; i += kPanelWidth) {
    peak = {max(peak.first, load(scores + i)), max(peak.second, load(scores + i + kLanes))};
  }
  return max_lanes(max(peak.first, peak.second));
}

// Calls keep(i, weights) for each pair of vectors of isolated scores, and returns their total.
template <bool kRough, class Keep>
INLINE float weights_of(const float* scores, Keys keys, float largest, Keep keep) {
  const auto weight = [&](Index i) {
    const Floats shifted = load(scores + i) - largest;
    return kRough ? rough_exp(shifted) : exp(shifted);
  };
  Floats total = {};
  for (Index i = keys.begin & -kPanelWidth; i < keys.end; i += kPanelWidth) {
    const Pair weights = {weight(i), weight(i + kLanes)};
    keep(i, weights);
    total += weights.first + weights.second;
  }
  return sum_lanes(total);
}

// Room for a query, a key or a sum of values, in whole pairs on any path.
constexpr Index head_bytes(Index head_dim) {
  return round_up(head_dim, 2 * kMaxLanes) * sizeof(float);
}

// What a query has made of some segments. Its sum of values follows.
struct alignas(64) Summary {
  Softmax softmax;

  Pair* sums() { return reinterpret_cast<Pair*>(this + 1); }
};

constexpr Index summary_bytes(Index value_dim) { return sizeof(Summary) + head_bytes(value_dim); }

INLINE Summary& summary_at(Byte* summaries, Index i, Index value_dim) {
  return *reinterpret_cast<Summary*>(summaries + i * summary_bytes(value_dim));
}

INLINE void merge(Summary& into, Softmax segment, const Pair* added, Index pairs) {
  const Softmax all = into.softmax;
  const float largest = max(all.largest, segment.largest);
  const Floats both = exp((lane_numbers() == 0 ? splat(all.largest) : segment.largest) - largest);
  const Floats keep = splat(both[0]), take = splat(both[1]);
  into.softmax = {largest, all.total * keep[0] + segment.total * take[0]};
  Pair* sums = into.sums();
  for (Index i = 0; i < pairs; ++i) {
    sums[i] = {fma(sums[i].first, keep, added[i].first * take),
               fma(sums[i].second, keep, added[i].second * take)};
  }
}

// Merges each query's summaries into its first, just as `attend` would have, and writes its output.
template <class Reader>
void conclude(const QueryRun& run, Byte* summaries, Index count) {
  const Index n = run.value_dim, pairs = ceil_div(n, kPanelWidth);
  for (int r = 0; r < run.rows; ++r) {
    Summary& whole = summary_at(summaries, r, n);
    for (Index i = 1; i < count; ++i) {
      Summary& part = summary_at(summaries, i * run.rows + r, n);
      if (part.softmax.total != 0) merge(whole, part.softmax, part.sums(), pairs);
    }
    Softmax all = whole.softmax;
    if (const float* sink = run.queries[r].sink) {
      const float largest = max(all.largest, *sink), keep = exp(splat(all.largest - largest))[0];
      all.total = (all.total * keep + exp(splat(*sink - largest))[0]) / keep;
    }
    const float factor = all.total == 0 ? 0 : 1 / all.total;  // a query may see no key at all
    for (Index at = 0; at < n; at += kPanelWidth) {
      const Pair sum = Reader::in_order(whole.sums()[at / kPanelWidth]);
      store_first(run.queries[r].out + at, n - at, sum.first * factor);
      store_first(run.queries[r].out + at + kLanes, n - at - kLanes, sum.second * factor);
    }
  }
}

}  // namespace
}  // namespace hpu_runner
