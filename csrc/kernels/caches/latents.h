// Scores against latents, which lie like values. A score's terms are spread over the lanes, always
// in the same way, and summed at the end. Latents are long, so that sum costs little.
#pragma once

#include "kernels/caches/words.h"
#include "kernels/lookahead.h"

namespace hpu_runner {
namespace {

// Lays queries out as [step][row], each step's values in the order that `F::load_keys` gives.
template <class F>
void pack_latent_queries(const float* const* rows, int count, const HeadCache& cache, Byte* to) {
  constexpr Index kValues = kLanes * F::kWordValues;
  for (Index at = 0; at < cache.vector_bytes / kVectorBytes * kValues; at += kValues) {
    for (int r = 0; r < count; ++r) {
      const float* x = rows[r] + at;
      const Index left = cache.head_dim - at;
      if constexpr (F::kWordValues == F::kStepInputs) {
        store(to + r * kVectorBytes, F::to_words(x, left));
      } else {
        const Floats a = load_first(x, left), b = load_first(x + kLanes, left - kLanes);
        store(to + r * kVectorBytes, shuffle<every_other<0>>(a, b));
        store(to + (count + r) * kVectorBytes, shuffle<every_other<1>>(a, b));
      }
    }
    to += F::kWordValues / F::kStepInputs * count * kVectorBytes;
  }
}

// Scores some latents, two at a time.
template <class F, int kRows>
KERNEL void score_latents(const Byte* queries, const Byte* const* latents, Index bytes, Keys keys,
                          Scores* scores, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  for (Index i = keys.begin; i < keys.end; i += 2) {
    const Byte *pair[2] = {latents[i], latents[min(i + 1, keys.end - 1)]}, *query = queries;
    Floats sums[2 * kRows] = {};  // [row][latent]
    for (Index at = 0; at < bytes; at += kVectorBytes) {
      ahead.after_reading(2 * kVectorBytes);
      UNROLL for (int half = 0; half < F::kWordValues / F::kStepInputs; ++half) {
        Floats key[2];
        UNROLL for (int b = 0; b < 2; ++b) key[b] = F::load_keys(pair[b] + at, half);
        UNROLL for (int r = 0; r < kRows; ++r, query += kVectorBytes) {
          const Floats part = load(query);
          UNROLL for (int b = 0; b < 2; ++b) {
            sums[2 * r + b] = add_products<F::kInDots>(sums[2 * r + b], key[b], part);
          }
        }
      }
    }
    float totals[round_up(2 * kRows, kLanes)];
    sum_lanes_of_each<2 * kRows>(sums, totals);
    UNROLL for (int r = 0; r < kRows; ++r) {
      std::memcpy(scores[r] + i, totals + 2 * r, 2 * sizeof(float));
    }
  }
  lookahead = ahead;
}

}  // namespace
}  // namespace hpu_runner
