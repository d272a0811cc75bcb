// Attention of a few queries over a paged cache.
//
// Keys are taken in segments that begin at multiples of `kSegment`, each with a softmax of its own,
// and merged in order. A score adds its terms in a lane of its own, and so does an output. Nothing
// depends on the other queries or on the block size, and a value that it cannot see is never used.
#pragma once

#include "kernels/cache.h"
#include "kernels/latents.h"
#include "kernels/softmax.h"

namespace hpu_runner {
namespace {

constexpr int kQueryRows = kFloatTileRows;

// Scores two bundles of keys, while it prefetches their values and the next two bundles.
template <class F, int kRows>
KERNEL void score_keys(const HeadCache& cache, const Byte* queries, const Byte* const (&keys)[2],
                       const Byte* const (&next)[2], Scores* scores, Index column) {
  constexpr int kPerWord = F::kWordValues / F::kStepInputs;  // steps, and words of the query
  const Index bytes = cache.vector_bytes * kLanes, to_values = cache.values_offset;
  Floats sums[kRows][2] = {};
  for (Index at = 0, d = 0; at < bytes; at += kVectorBytes, d += kPerWord) {
    const Byte* query = queries + (d & -kChunkSteps) * 4 * kRows + (d & (kChunkSteps - 1)) * 4;
    UNROLL for (int b = 0; b < 2; ++b) prefetch(keys[b], to_values + at), prefetch(next[b], at);
    UNROLL for (int half = 0; half < kPerWord; ++half) {
      Floats key[2];
      UNROLL for (int b = 0; b < 2; ++b) key[b] = F::load_keys(keys[b] + at, half);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int b = 0; b < 2; ++b) {
          sums[r][b] =
              add_product<F::kInDots>(sums[r][b], key[b], query + r * kChunkBytes + 4 * half);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int b = 0; b < 2; ++b) store(scores[r] + column + b * kLanes, sums[r][b]);
  }
}

// Keys to prefetch, one with each value: key i is at `values[i] + offset`.
struct Ahead {
  const Byte* const* values;
  Index offset;
};

// The even and the odd places of two values, with one of each value in every word.
INLINE Pair side_by_side(const Byte* first, const Byte* second) {
  const Words a = load<Words>(first), b = load<Words>(second);
  return {Floats((a & 0xffff) | b << 16), Floats(a >> 16 | (b & 0xffff0000))};
}

// Adds values `begin` up to `end`, each times its weight, to out[row][pair]. The last pair of a
// head may read on into its neighbour, but those lanes are dropped.
//
// `kInDots`, an even position and the next share a step. If one of them is out of range, its weight
// is 0, and the other's value stands in for it.
template <class F, int kRows>
KERNEL void weigh_values(const Scores* weights, const Byte* const* values, const Ahead& ahead,
                         Index begin, Index end, Index pairs, Pair* out) {
  constexpr Index kEach = F::kStepInputs, kPairBytes = 2 * kVectorBytes / F::kWordValues;
  const auto [keys, to_keys] = ahead;
  for (Index pair = 0; pair < pairs; ++pair) {
    Pair sums[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) sums[r] = out[r * pairs + pair];
    const Index at = pair * kPairBytes;
    for (Index step = begin / kEach; step * kEach < end; ++step) {
      Pair value;
      if constexpr (F::kInDots) {
        const Index even = max(2 * step, begin), odd = min(2 * step + 1, end - 1);
        prefetch(keys[even], to_keys + at), prefetch(keys[odd], to_keys + at);
        value = side_by_side(values[even] + at, values[odd] + at);
      } else {
        prefetch_bytes<kPairBytes>(keys[step], to_keys + at);
        value = F::load_values(values[step] + at);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r].first = add_product<F::kInDots>(sums[r].first, value.first, weights[r] + step);
        sums[r].second = add_product<F::kInDots>(sums[r].second, value.second, weights[r] + step);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) out[r * pairs + pair] = sums[r];
  }
}

// Packed queries, a segment's sums, and two spare bundles.
constexpr Index attention_scratch_bytes(Index head_dim) {
  return (2 * kQueryRows + 2 * kLanes) * head_bytes(head_dim);
}

// Scores keys `begin` up to `end` of the segment whose values have been located.
template <class F, int kRows>
INLINE void score_segment(const HeadCache& cache, const Byte* queries, const Byte* const* values,
                          Index begin, Index end, Byte* spare, Scores* scores) {
  for (Index at = begin & -kLanes; at < end; at += kPanelWidth) {
    const Byte *keys[2], *next[2];
    for (int b = 0; b < 2; ++b) {
      const Index i = min(at + b * kLanes, (end - 1) & -kLanes);
      keys[b] = key_bundle(cache, values + i, end - i, spare + b * kLanes * cache.vector_bytes);
      next[b] = values[i + kPanelWidth < end ? i + kPanelWidth : i] - cache.values_offset;
    }
    score_keys<F, kRows>(cache, queries, keys, next, scores, at);
  }
}

// Finds `count` values from the tile's segment at `base`, or if there is none, from the next tile.
INLINE bool locate_later(const QueryTile& tile, Index base, Index count, const Byte** values) {
  HeadCache cache = tile.cache;
  Blocks blocks = tile.blocks;
  Index left = tile.queries[tile.rows - 1].end - base;
  if (left <= 0) {
    cache.data = tile.upcoming.data;
    blocks = tile.upcoming.blocks;
    base = tile.upcoming.begin;
    left = tile.upcoming.end - base;
  }
  if (left <= 0) return false;
  locate_values(cache, blocks, base, min(count, left), values);
  for (Index i = left; i < count; ++i) values[i] = values[left - 1];
  return true;
}

INLINE void add_position_bias(const Query& query, Index reach, Index base, Index begin, Index end,
                              float* scores) {
  for (Index i = begin; i < end; ++i) {
    scores[i] += query.bias[max(-reach, min(base + i - query.position, reach))];
  }
}

// The keys of a segment that one query sees. There are none unless `begin < end`.
struct Seen {
  Index begin, end;
};

// All rows take together the whole steps that they all see, and each takes the rest on its own.
template <class F, int kRows>
INLINE void weigh_segment(const Scores* weights, const Byte* const* values, const Ahead& ahead,
                          const Seen (&seen)[kRows], Index pairs, Pair* out) {
  const Seen first = seen[0], last = seen[kRows - 1];
  const Index begin = first.begin == last.begin ? last.begin : round_up(last.begin, F::kStepInputs);
  const Index end = first.end == last.end ? first.end : first.end & -F::kStepInputs;
  const auto alone = [&](int r, Index from, Index to) {
    if (from < to) weigh_values<F, 1>(weights + r, values, ahead, from, to, pairs, out + r * pairs);
  };
  for (Index i = 0; i < kRows * pairs; ++i) out[i] = Pair{};
  for (int r = 0; r < kRows; ++r) alone(r, seen[r].begin, begin < end ? begin : seen[r].end);
  if (begin >= end) return;
  weigh_values<F, kRows>(weights, values, ahead, begin, end, pairs, out);
  for (int r = 0; r < kRows; ++r) alone(r, end, seen[r].end);
}

template <class F, int kRows>
KERNEL void attend_rows(const QueryTile& tile, Segments segments, Byte* scratch, Summary& summary) {
  const HeadCache& cache = tile.cache;
  const Index pairs = ceil_div(tile.value_dim, kPanelWidth);
  const Index tile_bytes = kRows * head_bytes(cache.head_dim);
  Byte *queries = scratch, *spare = scratch + 2 * tile_bytes;
  Pair *sums = summary.sums(), *added = reinterpret_cast<Pair*>(scratch + tile_bytes);

  const float* vectors[kRows];
  for (int r = 0; r < kRows; ++r) vectors[r] = tile.queries[r].vector;
  if (holds_latents(cache)) pack_latent_queries<F>(vectors, kRows, cache, queries);
  else F::pack_tile(vectors, kRows, cache.head_dim, queries);
  for (Index i = 0; i < kRows * pairs; ++i) sums[i] = Pair{};
  summary = {};

  for (Index base = segments.first * kSegment; base < segments.end * kSegment; base += kSegment) {
    const Index begin = max<Index>(tile.queries[0].begin - base, 0);
    const Index end = min(tile.queries[kRows - 1].end - base, kSegment);
    if (end <= begin) break;
    const Byte* values[kSegment];
    locate_segment(cache, tile.blocks, base, begin, end, values);
    alignas(64) Scores scores[kRows];
    if (holds_latents(cache)) {
      score_latents<F, kRows>(queries, values, cache.vector_bytes, begin, end, scores);
    } else {
      score_segment<F, kRows>(cache, queries, values, begin, end, spare, scores);
    }

    Softmax segment[kRows];
    Seen seen[kRows];
    for (int r = 0; r < kRows; ++r) {
      const Query& query = tile.queries[r];
      const Index from = max(query.begin - base, begin), to = min(query.end - base, end);
      seen[r] = {from, to};
      if (from >= to) continue;
      if (tile.soft_cap) cap_scores(scores[r], from, to, tile.soft_cap);
      if (query.bias) add_position_bias(query, tile.bias_reach, base, from, to, scores[r]);
      segment[r] = soften<F>(scores[r], from, to);
    }

    // Few rows wait for memory more than they compute, so they keep it busy in both halves.
    const Byte* later[kSegment];
    Ahead ahead = {values, 0};
    if (3 * kRows <= 2 * kQueryRows &&
        locate_later(tile, base + kSegment, end - begin, later + begin)) {
      ahead = {later, -cache.values_offset};
    }

    weigh_segment<F, kRows>(scores, values, ahead, seen, pairs, added);
    for (int r = 0; r < kRows; ++r) {
      if (seen[r].begin >= seen[r].end) continue;
      merge(summary.rows[r], sums + r * pairs, segment[r], added + r * pairs, pairs);
    }
  }
}

template <class F, int kRows = kQueryRows>
void attend(const QueryTile& tile, Segments segments, Byte* scratch, Byte* summary) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return attend<F, kRows - 1>(tile, segments, scratch, summary);
  }
  attend_rows<F, kRows>(tile, segments, scratch, *reinterpret_cast<Summary*>(summary));
}

}  // namespace
}  // namespace hpu_runner
