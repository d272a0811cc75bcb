// The two products of a LoRA update, in float32. Panels would pad a rank of 16 to twice its size.
//
// Factors are packed in the order in which they are read, as pairs of vectors:
//   a: [rank / kRankGroup][depth / pair][kRankGroup]    b: [width / two pairs][rank][2]
// A row's terms are added in one order, whatever rows are beside it.
#pragma once

#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

template <bool kNarrow>  // the factors are kept in bfloat16
struct LowRankProducts {
  static constexpr Index kPair = 2 * kLanes, kPairBytes = kNarrow ? kVectorBytes : 2 * kVectorBytes;
  static constexpr Index kLead = 4096;
  static constexpr int kTileRows = kRegisters / 8;

  static Index group_bytes(Index depth) { return ceil_div(depth, kPair) * kRankGroup * kPairBytes; }
  static Index a_bytes(const LowRank& f) {
    return ceil_div(f.rank, kRankGroup) * group_bytes(f.depth);
  }
  static Index bytes(const LowRank& f) {
    return a_bytes(f) + ceil_div(f.width, 2 * kPair) * f.rank * 2 * kPairBytes;
  }

  static INLINE Pair read(const Byte* from) { return kNarrow ? widen_pair(from) : load_pair(from); }

  static void pack(const LowRank& f, const float* a, const float* b) {
    Byte* to = f.data;
    const auto append = [&](const float* from, Index n) {
      const Floats first = load_first(from, n), second = load_first(from + kLanes, n - kLanes);
      if constexpr (kNarrow) store(to, bfloat16_pair(first, second));
      else store(to, Pair{first, second});
      to += kPairBytes;
    };
    for (Index group = 0; group < f.rank; group += kRankGroup) {
      for (Index at = 0; at < f.depth; at += kPair) {
        for (Index k = group; k < group + kRankGroup; ++k) {
          append(a + min(k, f.rank - 1) * f.depth + at, f.depth - at);
        }
      }
    }
    for (Index at = 0; at < f.width; at += 2 * kPair) {
      for (Index k = 0; k < f.rank; ++k) {
        append(b + k * f.width + at, f.width - at);
        append(b + k * f.width + at + kPair, f.width - at - kPair);
      }
    }
  }

  template <int kRows = kTileRows>
  static KERNEL void shrink_tile(const Byte* a, Index depth, const float* const* x,
                                 float* const* inner, Index column, Index rows) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return shrink_tile<kRows - 1>(a, depth, x, inner, column, rows);
    }
    Floats sums[kRows][kRankGroup] = {};
    const auto add = [&](Index at, Index n) __attribute__((always_inline)) {
      Pair values[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        values[r] = {load_first(x[r] + at, n), load_first(x[r] + at + kLanes, n - kLanes)};
      }
      prefetch_bytes<kRankGroup * kPairBytes>(a, kLead);
      UNROLL for (int k = 0; k < kRankGroup; ++k, a += kPairBytes) {
        const Pair weights = read(a);
        UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][k] = fma(weights.first, values[r].first, sums[r][k]);
          sums[r][k] = fma(weights.second, values[r].second, sums[r][k]);
        }
      }
    };
    Index at = 0;
    for (; at + kPair <= depth; at += kPair) add(at, kPair);
    if (at < depth) add(at, depth - at);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int k = 0; k < kRankGroup; ++k) inner[r][column + k] = sum_lanes(sums[r][k]);
    }
  }

  template <int kRows = kTileRows>
  static KERNEL void expand_tile(const Byte* b, Index rank, const float* const* inner,
                                 float* const* out, Index column, Index left, Index rows) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return expand_tile<kRows - 1>(b, rank, inner, out, column, left, rows);
    }
    Floats sums[kRows][4] = {};
    for (Index k = 0; k < rank; ++k, b += 2 * kPairBytes) {
      prefetch_bytes<2 * kPairBytes>(b, kLead);
      const Pair low = read(b), high = read(b + kPairBytes);
      const Floats weights[] = {low.first, low.second, high.first, high.second};
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats value = splat(inner[r][k]);
        UNROLL for (int v = 0; v < 4; ++v) sums[r][v] = fma(weights[v], value, sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < 4; ++v) {
        store_first(out[r] + column + v * kLanes, left - v * kLanes, sums[r][v]);
      }
    }
  }

  static void shrink(const LowRank& f, const LowRankRows& rows, Index first, Index end) {
    for (Index k = first; k < min(end, f.rank); k += kRankGroup) {
      const Byte* a = f.data + k / kRankGroup * group_bytes(f.depth);
      for (Index r = 0; r < rows.count; r += kTileRows) {
        shrink_tile(a, f.depth, rows.in + r, rows.out + r, k, rows.count - r);
      }
    }
  }

  static void expand(const LowRank& f, const LowRankRows& rows, Index first, Index end) {
    for (Index at = first; at < min(end, f.width); at += 2 * kPair) {
      const Byte* b = f.data + a_bytes(f) + at / kPair * f.rank * kPairBytes;
      for (Index r = 0; r < rows.count; r += kTileRows) {
        expand_tile(b, f.rank, rows.in + r, rows.out + r, at, f.width - at, rows.count - r);
      }
    }
  }
};

template <bool kNarrow, class P = LowRankProducts<kNarrow>>
constexpr LowRankKernels kLowRank = {P::bytes, P::pack, P::shrink, P::expand};

}  // namespace
}  // namespace hpu_runner
