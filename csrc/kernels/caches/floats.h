// The reader of a cache in float32 or bfloat16. words.h has its layout.
#pragma once

#include "kernels/attention.h"
#include "kernels/caches/latents.h"

namespace hpu_runner {
namespace {

// Scores two bundles of keys.
template <class F, int kRows>
KERNEL void score_keys(const Byte* queries, const Byte* const (&keys)[2], Index bytes,
                       Scores* scores, Index column, Lookahead& lookahead) {
  constexpr int kPerWord = F::kWordValues / F::kStepInputs;  // steps, and words of the query
  Floats sums[kRows][2] = {};
  Lookahead ahead = lookahead;
  for (Index at = 0, d = 0; at < bytes; at += kVectorBytes, d += kPerWord) {
    ahead.after_reading(2 * kVectorBytes);
    const Byte* query = queries + (d & -kChunkSteps) * 4 * kRows + (d & (kChunkSteps - 1)) * 4;
    UNROLL for (int half = 0; half < kPerWord; ++half) {
      Floats key[2];
      UNROLL for (int b = 0; b < 2; ++b) key[b] = F::load_keys(keys[b] + at, half);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int b = 0; b < 2; ++b) {
          sums[r][b] =
              add_product<F::kInDots>(sums[r][b], key[b], query + r * kChunkBytes + 4 * half);
        }
      }
      // GCC would interleave the two steps, and keep some sums on the stack.
      if constexpr (kPerWord > 1 && kRegisters == 16) asm volatile("" ::: "memory");
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int b = 0; b < 2; ++b) store(scores[r] + column + b * kLanes, sums[r][b]);
  }
  lookahead = ahead;
}

// The even and the odd places of two values, with one of each value in every word.
INLINE Pair side_by_side(const Byte* first, const Byte* second) {
  const Words a = load<Words>(first), b = load<Words>(second);
  return {Floats((a & 0xffff) | b << 16), Floats(a >> 16 | (b & 0xffff0000))};
}

// Adds the values of some keys, each times its weight, to out[row][pair]. The last pair of a head
// may read on into its neighbour, but those lanes are dropped.
//
// `kInDots`, an even position and the next share a step. If one of them is out of range, its weight
// is 0, and the other's value stands in for it.
template <class F, int kRows>
KERNEL void weigh_values(const Scores* weights, const Byte* const* values, Keys keys, Index pairs,
                         Pair* out, Lookahead& lookahead) {
  constexpr Index kEach = F::kStepInputs, kPairBytes = 2 * kVectorBytes / F::kWordValues;
  Lookahead ahead = lookahead;
  for (Index pair = 0; pair < pairs; ++pair) {
    Pair sums[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) sums[r] = out[r * pairs + pair];
    const Index at = pair * kPairBytes;
    for (Index step = keys.begin / kEach; step * kEach < keys.end; ++step) {
      ahead.after_reading(kEach * kPairBytes);
      Pair value;
      if constexpr (F::kInDots) {
        const Index even = max(2 * step, keys.begin), odd = min(2 * step + 1, keys.end - 1);
        value = side_by_side(values[even] + at, values[odd] + at);
      } else {
        value = F::load_values(values[step] + at);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r].first = add_product<F::kInDots>(sums[r].first, value.first, weights[r] + step);
        sums[r].second = add_product<F::kInDots>(sums[r].second, value.second, weights[r] + step);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) out[r * pairs + pair] = sums[r];
  }
  lookahead = ahead;
}

template <class F>
class FloatReader {
 public:
  static constexpr int kTileRows = kFloatTileRows;
  static constexpr auto vector_bytes = word_bytes<F>;
  static constexpr auto write = write_cache<F>;

  // A tile's sums, two spare bundles, and the packed queries.
  static constexpr Index scratch_bytes(Index head_dim) {
    return (kTileRows + 2 * kLanes + kMaxQueries) * head_bytes(head_dim);
  }

  static INLINE Pair in_order(Pair sums) { return F::in_order(sums); }

  FloatReader(const QueryRun& run, int tile_rows, Lookahead& ahead, Byte* scratch)
      : run_(run),
        cache_(run.cache),
        ahead_(ahead),
        spare_(scratch),
        queries_(scratch + 2 * kLanes * head_bytes(cache_.head_dim)) {
    for (int first = 0; first < run.rows; first += tile_rows) {
      const int rows = min(tile_rows, run.rows - first);
      const float* vectors[kTileRows];
      for (int r = 0; r < rows; ++r) vectors[r] = run.queries[first + r].vector;
      if (holds_latents(cache_)) pack_latent_queries<F>(vectors, rows, cache_, tile(first));
      else F::pack_tile(vectors, rows, cache_.head_dim, tile(first));
    }
  }

  void open(Index base, Keys keys) {
    locate_segment(cache_, run_.blocks, base, keys.begin, keys.end, values_);
  }

  void score(int first, int rows, Keys keys, Scores* scores) {
    const Byte* queries = tile(first);
    const Index bytes = cache_.vector_bytes;
    if (holds_latents(cache_)) {
      return with_rows<kTileRows>(rows, [&]<int kRows> {
        score_latents<F, kRows>(queries, values_, bytes, keys, scores, ahead_);
      });
    }
    for (Index at = keys.begin & -kLanes; at < keys.end; at += kPanelWidth) {
      const Byte* bundles[2];
      for (int b = 0; b < 2; ++b) {
        const Index i = min(at + b * kLanes, (keys.end - 1) & -kLanes);
        bundles[b] = key_bundle(cache_, values_ + i, keys.end - i, spare_ + b * kLanes * bytes);
      }
      with_rows<kTileRows>(rows, [&]<int kRows> {
        score_keys<F, kRows>(queries, bundles, bytes * kLanes, scores, at, ahead_);
      });
    }
  }

  // Weights are floats, or `kInDots`, bfloat16.
  INLINE float soften(int, float* scores, Keys keys, float largest) {
    return weights_of<F::kInDots>(scores, keys, largest, [&](Index i, Pair weights) {
      if constexpr (F::kInDots) store(scores + i / 2, narrow(weights.first, weights.second));
      else store(scores + i, weights);
    });
  }

  // All rows take together the whole steps that they all see, and each takes the rest on its own.
  void weigh(int rows, const Scores* weights, const Keys* seen, Pair* out) {
    const Index pairs = ceil_div(run_.value_dim, kPanelWidth);
    const Keys first = seen[0], last = seen[rows - 1];
    const Keys common = {
        first.begin == last.begin ? last.begin : round_up(last.begin, F::kStepInputs),
        first.end == last.end ? first.end : first.end & -F::kStepInputs};
    const auto alone = [&](int r, Keys keys) {
      if (keys.empty()) return;
      weigh_values<F, 1>(weights + r, values_, keys, pairs, out + r * pairs, ahead_);
    };
    for (Index i = 0; i < rows * pairs; ++i) out[i] = Pair{};
    for (int r = 0; r < rows; ++r) {
      alone(r, {seen[r].begin, common.empty() ? seen[r].end : common.begin});
    }
    if (common.empty()) return;
    with_rows<kTileRows>(rows, [&]<int kRows> {
      weigh_values<F, kRows>(weights, values_, common, pairs, out, ahead_);
    });
    for (int r = 0; r < rows; ++r) alone(r, {common.end, seen[r].end});
  }

 private:
  Byte* tile(int first) const { return queries_ + first * head_bytes(cache_.head_dim); }

  const QueryRun& run_;
  const HeadCache& cache_;
  Lookahead& ahead_;
  Byte *spare_, *queries_;
  const Byte* values_[kSegment];
};

}  // namespace
}  // namespace hpu_runner
