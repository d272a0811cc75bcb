// Weights, keys and values in float32.
#pragma once

#include "kernels/layout.h"
#include "kernels/stored.h"

namespace hpu_runner {
namespace {

struct Float32 {
  using Expanded = Float32;
  static constexpr Index kStepInputs = 1, kStepBytes = 2 * kVectorBytes;
  static constexpr int kTileRows = kFloatTileRows, kStreams = kMaxStreams;
  static constexpr bool kInDots = false;  // see `add_product`
  static constexpr auto squeeze_panel = nullptr;

  static INLINE Pair load_step(const Byte* from) { return load_pair(from); }

  static constexpr Index panel_bytes(const Panels& weights) {
    return round_up(weights.depth, kChunkSteps) * kStepBytes;
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    const Index depth = weights.depth;
    for (Index step = 0; step < round_up(depth, kChunkSteps); step += kLanes) {
      for (int half = 0; half < 2; ++half) {
        store_steps(panel + step * kStepBytes + half * kVectorBytes, kStepBytes, [&](int lane) {
          return Words(read_stored(rows[half * kLanes + lane], step, depth));
        });
      }
    }
  }

  static void add_weight_row(const Panels& weights, Index row, float* out) {
    const Index panel = row / kPanelWidth, column = row % kPanelWidth;
    const Byte* words = weights.data + panel * weights.panel_bytes + 4 * column;
    for (Index i = 0; i < weights.depth; ++i) out[i] += load<float>(words + i * kStepBytes);
  }

  static constexpr Index tile_row_bytes(const Panels& weights) {
    return 4 * round_up(weights.depth, kChunkSteps);
  }

  static INLINE void pack_row(const Panels& weights, const float* x, TileRow to) {
    const Index depth = weights.depth;
    Byte* words = to.tile + to.row * kChunkBytes;
    for (Index at = 0; at < depth; at += kChunkSteps, words += to.rows * kChunkBytes) {
      UNROLL for (Index i = 0; i < kChunkSteps; i += kLanes) {
        store(words + 4 * i, load_first(x + at + i, depth - at - i));
      }
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    sweep_floats<Float32, kRows, kStreams>(sweep, out);
  }

  // As a format of the cache.

  static constexpr Index kWordValues = 1;  // in a 32-bit word

  static void pack_tile(const float* const* rows, int count, Index depth, Byte* tile) {
    for (int r = 0; r < count; ++r) pack_row({.depth = depth}, rows[r], {tile, r, count});
  }

  // A vector of words from the first `n` values of x, then zeros.
  static INLINE Words to_words(const float* x, Index n) { return Words(load_first(x, n)); }

  // What one step takes of a vector of words. It is step `part` of those that the words hold.
  static INLINE Floats load_keys(const Byte* from, int /*part*/) { return load(from); }

  // Two vectors of a cached value, in an order that `in_order` undoes.
  static INLINE Pair load_values(const Byte* from) { return load_pair(from); }
  static INLINE Pair in_order(Pair sums) { return sums; }
};

}  // namespace
}  // namespace hpu_runner
