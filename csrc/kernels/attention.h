// Attention of a run of queries over a paged cache.
//
// Keys are taken in segments that begin at multiples of `kSegment`, each with a softmax of its own,
// and merged in order. A segment is read from memory once, and serves one tile of queries after
// another. A score adds its terms in a lane of its own, and so does an output. Nothing depends on
// the other queries or on the block size, and a value that a query cannot see never reaches it.
//
// A format of the cache is a reader, in caches/. It has the members of `CacheKernels` but the last
// two, and:
//
//   open(base, keys)                      turns to the segment at `base`
//   score(first, rows, keys, scores)      the scores of the tile that begins with query `first`
//   soften(row, scores, keys, largest)    turns a row of isolated scores into weights, and adds
//   them weigh(rows, weights, seen, sums)      writes each row's sum of values, as [row][pair]
//   in_order(pair)                        undoes the order in which those sums lie
//
// `score` and `weigh` tell the `Lookahead` how much they read.
#pragma once

#include "kernels/lookahead.h"

namespace hpu_runner {
namespace {

INLINE void add_position_bias(const Query& query, Index reach, Index base, Keys keys,
                              float* scores) {
  for (Index i = keys.begin; i < keys.end; ++i) {
    scores[i] += query.bias[max(-reach, min(base + i - query.position, reach))];
  }
}

// The keys of the segment at `base` that any query from `first` to `last` sees.
INLINE Keys keys_seen(const Query& first, const Query& last, Index base) {
  return {max<Index>(first.begin - base, 0), min(last.end - base, kSegment)};
}

template <class Reader>
INLINE void attend_tile(const QueryRun& run, int first, int rows, Index base, Reader& reader,
                        Pair* sums, Byte* summaries) {
  const Query* queries = run.queries + first;
  const Keys keys = keys_seen(queries[0], queries[rows - 1], base);
  if (keys.empty()) return;
  alignas(64) Scores scores[Reader::kTileRows];
  reader.score(first, rows, keys, scores);

  // Each stage goes over all the rows, so that their chains of dependent steps overlap.
  Keys seen[Reader::kTileRows] = {};
  Softmax softmax[Reader::kTileRows];
  for (int r = 0; r < rows; ++r) {
    seen[r] = keys_seen(queries[r], queries[r], base);
    if (seen[r].empty()) continue;
    if (run.soft_cap) cap_scores(scores[r], seen[r], run.soft_cap);
    if (queries[r].bias) add_position_bias(queries[r], run.bias_reach, base, seen[r], scores[r]);
    softmax[r].largest = isolate(scores[r], seen[r]);
  }
  for (int r = 0; r < rows; ++r) {
    if (seen[r].empty()) continue;
    softmax[r].total = reader.soften(r, scores[r], seen[r], softmax[r].largest);
  }
  reader.weigh(rows, scores, seen, sums);
  const Index pairs = ceil_div(run.value_dim, kPanelWidth);
  for (int r = 0; r < rows; ++r) {
    if (seen[r].empty()) continue;
    merge(summary_at(summaries, first + r, run.value_dim), softmax[r], sums + r * pairs, pairs);
  }
}

template <class Reader>
void attend(const QueryRun& run, Segments segments, Byte* scratch, Byte* summaries) {
  const Index n = run.value_dim, pairs = ceil_div(n, kPanelWidth);
  const int tiles = ceil_div(run.rows, Reader::kTileRows), tile_rows = ceil_div(run.rows, tiles);
  const Query &first = run.queries[0], &last = run.queries[run.rows - 1];
  for (int r = 0; r < run.rows; ++r) {
    Summary& summary = summary_at(summaries, r, n) = {};
    for (Index i = 0; i < pairs; ++i) summary.sums()[i] = Pair{};
  }

  Lookahead ahead;
  Lookahead::Spans spans;
  if (!run.prefetched) {
    const Index begin = max(first.begin, segments.first * kSegment);
    ahead.aim(run.cache, {run.cache.data, run.blocks, begin, last.end}, 1, spans);
    ahead.after_reading(1);
  }
  Pair* sums = reinterpret_cast<Pair*>(scratch);
  Reader reader(run, tile_rows, ahead, scratch + Reader::kTileRows * head_bytes(n));
  for (Index segment = segments.first; segment < segments.end; ++segment) {
    const Index base = segment * kSegment;
    const Keys keys = keys_seen(first, last, base);
    if (keys.empty()) break;
    const Upcoming own = {run.cache.data, run.blocks, base + kSegment, last.end};
    const Index bytes = 2 * tiles * (keys.end - keys.begin) * run.cache.vector_bytes;
    ahead.aim(run.cache, segment + 1 < segments.end ? own : run.upcoming, bytes, spans);
    reader.open(base, keys);
    for (int r = 0; r < run.rows; r += tile_rows) {
      attend_tile(run, r, min(tile_rows, run.rows - r), base, reader, sums, summaries);
    }
  }
}

// Calls work<rows>(), which was compiled for each number of rows up to `kRows`.
template <int kRows, class Work>
INLINE void with_rows(int rows, const Work& work) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return with_rows<kRows - 1>(rows, work);
  }
  work.template operator()<kRows>();
}

}  // namespace
}  // namespace hpu_runner
