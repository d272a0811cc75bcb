// Weights and activations in int8, with a scale for each group of inputs. See quantize.h.
#pragma once

#include "kernels/integers.h"
#include "kernels/stored.h"

namespace hpu_runner {
namespace {

struct Int8 {
  using Expanded = Int8;
  static constexpr Index kStepInputs = 4, kStepBytes = 2 * kVectorBytes;
  static constexpr int kTileRows = kIntegerTileRows, kStreams = kMaxStreams;
  static constexpr auto squeeze_panel = nullptr;

  struct Reader {
    INLINE explicit Reader(const Coding* = nullptr) {}
    INLINE void begin_group(const Byte* /*scales*/) {}
    INLINE void begin_block(Cursor<Int8>&, bool /*odd*/) {}
    INLINE Pair next(Cursor<Int8>& cursor) const { return load_pair(cursor.take<kStepBytes>()); }
  };

  static constexpr Index panel_bytes(const Panels& weights) {
    return (count_chunks<Int8>(weights.depth) * kChunkSteps + count_groups(weights)) * kStepBytes;
  }

  // Fills one of each pair of vectors.
  static void pack_half(const StoredRow* rows, Index depth, Byte* to) {
    for (Index at = 0; at < depth; at += kGroup) {
      const Index n = round_up(min(kGroup, depth - at), kRun);
      Byte bytes[kLanes][kGroup];
      for (int r = 0; r < kLanes; ++r) {
        float values[kGroup];
        read_stored(rows[r], at, n, depth, values);
        store(to + 4 * r, quantize_group<false>(values, n, bytes[r], kRun).scale);
      }
      to += kStepBytes;
      for (Index i = 0; i < n; i += kVectorBytes, to += kLanes * kStepBytes) {
        store_steps(to, kStepBytes,
                    [&](int r) { return load<Words>(bytes[r] + i) ^ kWeightOffset; });
      }
    }
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    pack_half(rows, weights.depth, panel);
    pack_half(rows + kLanes, weights.depth, panel + kVectorBytes);
  }

  static constexpr auto add_weight_row = add_mixed_row<Int8>;

  static constexpr Index tile_row_bytes(const Panels& weights) {
    const Index scales = count_groups(weights) * sizeof(GroupScale);
    return count_chunks<Int8>(weights.depth) * kChunkBytes + round_up(scales, kChunkBytes);
  }

  static void pack_row(const Panels& weights, const float* x, TileRow to) {
    const Index depth = weights.depth, stride = to.rows * kChunkBytes;
    Byte* words = to.tile + to.row * kChunkBytes;
    Byte* scale = to.tile + count_chunks<Int8>(depth) * stride + to.row * sizeof(GroupScale);
    for (Index at = 0; at < depth; at += kGroup, scale += to.rows * sizeof(GroupScale)) {
      store(scale, quantize_group<kLimitPairs>(x + at, min(kGroup, depth - at),
                                               words + at / kRun * stride, stride));
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    sweep_integers<Int8, kRows, kStreams>(sweep, out);
  }
};

}  // namespace
}  // namespace hpu_runner
