// Attention of a few queries over a paged cache.
//
// Keys are taken in segments that begin at multiples of `kSegment`, each with a softmax of its own,
// and merged in order. A score adds its terms in a lane of its own, and so does an output. Nothing
// depends on a query's company or on the block size, and a value that it cannot see is never used.
#pragma once

#include "kernels/cache.h"
#include "kernels/functions.h"
#include "kernels/layout.h"

namespace hpu_runner {
namespace {

constexpr int kQueryRows = tile_rows(Format::kFloat32);

// A row has room for the spare bundle of an odd count, and keeps its neighbours off its cache sets.
using Scores = float[kSegment + kPanelWidth];

// Scores two bundles of keys, while it prefetches their values and the next two bundles.
template <Format kFormat, int kRows>
KERNEL void score_keys(const HeadCache& cache, const Byte* queries, const Byte* const (&keys)[2],
                       const Byte* const (&next)[2], Scores* scores, Index column) {
  constexpr int kPerWord = kFormat == Format::kBfloat16 ? 2 : 1;
  const Index bytes = cache.vector_bytes * kLanes, to_values = values_offset(cache);
  Floats sums[kRows][2] = {};
  for (Index at = 0, d = 0; at < bytes; at += kVectorBytes, d += kPerWord) {
    const Byte* query = queries + (d & -kChunkSteps) * 4 * kRows + (d & (kChunkSteps - 1)) * 4;
    UNROLL for (int b = 0; b < 2; ++b) prefetch(keys[b], to_values + at), prefetch(next[b], at);
    UNROLL for (int half = 0; half < kPerWord; ++half) {
      Floats key[2];
      UNROLL for (int b = 0; b < 2; ++b) {
        if constexpr (kPerWord == 1) key[b] = load(keys[b] + at);
        else
          key[b] = half ? load_pair<kFormat>(keys[b] + at).second
                        : load_pair<kFormat>(keys[b] + at).first;
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats q = splat(load<float>(query + r * kChunkBytes + 4 * half));
        UNROLL for (int b = 0; b < 2; ++b) sums[r][b] = fma(key[b], q, sums[r][b]);
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int b = 0; b < 2; ++b) store(scores[r] + column + b * kLanes, sums[r][b]);
  }
}

// Adds values `begin` up to `end`, each times its weight, to out[row][pair]. The last pair of a
// head may read on into its neighbour, but those lanes are dropped.
template <Format kFormat, int kRows>
KERNEL void weigh_values(const Scores* weights, const Byte* const* values, Index begin, Index end,
                         Index pairs, Pair* out) {
  for (Index pair = 0; pair < pairs; ++pair) {
    Pair sums[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) sums[r] = out[r * pairs + pair];
    for (Index i = begin; i < end; ++i) {
      const Pair value = load_pair<kFormat>(values[i] + pair * kPairBytes<kFormat>);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(weights[r][i]);
        sums[r].first = fma(value.first, weight, sums[r].first);
        sums[r].second = fma(value.second, weight, sums[r].second);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) out[r * pairs + pair] = sums[r];
  }
}

// Weights are exp(score - largest).
struct Softmax {
  float largest = -kInfinity;
  float total = 0;
};

// Turns scores `begin` up to `end` into weights.
INLINE Softmax soften(float* scores, Index begin, Index end) {
  const Index first = begin & -kLanes, last = (end - 1) & -kLanes;
  const Floats hidden = splat(-kInfinity);
  store(scores + first, lane_numbers() < int(begin - first) ? hidden : load(scores + first));
  store(scores + last, lane_numbers() < int(end - last) ? load(scores + last) : hidden);
  Floats peak = hidden, total = {};
  for (Index i = first; i < end; i += kLanes) peak = max(peak, load(scores + i));
  const float largest = max_lanes(peak);
  for (Index i = first; i < end; i += kLanes) {
    const Floats weights = exp(load(scores + i) - largest);
    store(scores + i, weights);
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

template <Format kFormat>
INLINE void write_output(const Pair* sums, Softmax all, Index head_dim, float* out) {
  const float factor = all.total == 0 ? 0 : 1 / all.total;  // a query may see no key at all
  for (Index at = 0; at < head_dim; at += kPanelWidth) {
    Pair sum = *sums++;
    if (kFormat == Format::kBfloat16)
      sum = {zip<0>(sum.first, sum.second), zip<1>(sum.first, sum.second)};
    store_first(out + at, head_dim - at, sum.first * factor);
    store_first(out + at + kLanes, head_dim - at - kLanes, sum.second * factor);
  }
}

// Packed queries, running sums, a segment's sums, and two spare bundles.
constexpr Index attention_scratch_bytes(Index head_dim) {
  return (3 * kQueryRows + 2 * kLanes) * round_up(head_dim, 2 * kMaxLanes) * sizeof(float);
}

template <Format kFormat, int kRows>
void attend_rows(const QueryTile& tile, Byte* scratch) {
  const HeadCache& cache = tile.cache;
  const Index pairs = ceil_div(cache.head_dim, kPanelWidth);
  const Index row_bytes = round_up(cache.head_dim, 2 * kMaxLanes) * sizeof(float);
  Byte *queries = scratch, *spare = scratch + 3 * kRows * row_bytes;
  Pair* sums = reinterpret_cast<Pair*>(scratch + kRows * row_bytes);
  Pair* added = reinterpret_cast<Pair*>(scratch + 2 * kRows * row_bytes);

  const float* vectors[kRows];
  for (int r = 0; r < kRows; ++r) vectors[r] = tile.queries[r].vector;
  pack_tile(Format::kFloat32, vectors, kRows, cache.head_dim, queries);
  for (Index i = 0; i < kRows * pairs; ++i) sums[i] = Pair{};
  Softmax all[kRows];

  const Index last_end = tile.queries[kRows - 1].end;
  for (Index base = tile.begin & -kSegment; base < last_end; base += kSegment) {
    const Index begin = max<Index>(tile.begin - base, 0), end = min(last_end - base, kSegment);
    const Byte* values[kSegment];
    locate_values(cache, tile.blocks, base, end, values);

    alignas(64) Scores scores[kRows];
    for (Index at = begin & -kLanes; at < end; at += kPanelWidth) {
      const Byte *keys[2], *next[2];
      for (int b = 0; b < 2; ++b) {
        const Index i = min(at + b * kLanes, (end - 1) & -kLanes);
        keys[b] = key_bundle(cache, values + i, end - i, spare + b * kLanes * row_bytes);
        next[b] = values[i + kPanelWidth < end ? i + kPanelWidth : i] - values_offset(cache);
      }
      score_keys<kFormat, kRows>(cache, queries, keys, next, scores, at);
    }

    Softmax segment[kRows];
    Index ends[kRows];
    for (int r = 0; r < kRows; ++r) {
      const Query& query = tile.queries[r];
      ends[r] = max(begin, min(query.end - base, end));
      for (Index i = begin; query.bias && i < ends[r]; ++i) {
        scores[r][i] +=
            query.bias[max(-tile.bias_reach, min(base + i - query.position, tile.bias_reach))];
      }
      if (ends[r] > begin) segment[r] = soften(scores[r], begin, ends[r]);
    }

    // All rows take the values that the first one sees, then each takes the rest of its own.
    for (Index i = 0; i < kRows * pairs; ++i) added[i] = Pair{};
    weigh_values<kFormat, kRows>(scores, values, begin, ends[0], pairs, added);
    for (int r = 0; r < kRows; ++r) {
      Pair* row = added + r * pairs;
      if (ends[r] > ends[0])
        weigh_values<kFormat, 1>(scores + r, values, ends[0], ends[r], pairs, row);
      if (ends[r] > begin) merge(all[r], sums + r * pairs, segment[r], row, pairs);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    write_output<kFormat>(sums + r * pairs, all[r], cache.head_dim, tile.queries[r].out);
  }
}

template <int kRows = kQueryRows>
void attend(const QueryTile& tile, Byte* scratch) {
  if constexpr (kRows == 0) __builtin_trap();
  else if (tile.rows != kRows) attend<kRows - 1>(tile, scratch);
  else if (tile.cache.format == Format::kFloat32)
    attend_rows<Format::kFloat32, kRows>(tile, scratch);
  else attend_rows<Format::kBfloat16, kRows>(tile, scratch);
}

}  // namespace
}  // namespace hpu_runner
