// Weights, keys and values in bfloat16. A path without `kBfloat16Dots` widens them as it reads,
// and keeps activations in float32.
#pragma once

#include "kernels/formats/float32.h"

namespace hpu_runner {
namespace {

static_assert(!kBfloat16Dots || kChunkBytes == kVectorBytes);

// `sweep_floats`, over squeezed panels.
template <class F, int kRows, int kStreams>
KERNEL void sweep_squeezed(const Sweep sweep, Pair* out) {
  constexpr Index kSteps = 4 * kVectorBytes / F::kStepBytes;  // in four vectors
  Pair sums[kStreams][kRows] = {};
  Expander panels[kStreams];
  UNROLL for (int s = 0; s < kStreams; ++s) panels[s] = sweep.squeezed[s];
  Halves* keep = reinterpret_cast<Halves*>(sweep.keep);
  Index ahead = sweep.ahead;
  for (Index chunk = 0; chunk < sweep.chunks; ++chunk) {
    const Byte* x = sweep.tile + chunk * kRows * kChunkBytes;
#pragma GCC unroll 1
    for (Index step = 0; step < kChunkSteps; step += kSteps, ahead += kSteps * sweep.ahead_step) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        UNROLL for (Index line = 0; line < 3 * kVectorBytes; line += 64) {
          prefetch(sweep.panel, ahead + s * sweep.stream_bytes + line);
        }
        Halves vectors[4];
        panels[s].next(vectors);
        if (kStreams == 1 && keep) {
          UNROLL for (int i = 0; i < 4; ++i)* keep++ = vectors[i];
        }
        UNROLL for (Index i = 0; i < kSteps; ++i) {
          const Byte* pair = reinterpret_cast<Byte*>(vectors) + i * F::kStepBytes;
          add_step<F>(sums[s], F::load_step(pair), x + 4 * (step + i));
        }
      }
    }
  }
  UNROLL for (int s = 0; s < kStreams; ++s) {
    UNROLL for (int r = 0; r < kRows; ++r) out[s * kRows + r] = sums[s][r];
  }
}

struct Bfloat16 {
  using Expanded = Bfloat16;
  static constexpr bool kInDots = kBfloat16Dots;
  static constexpr Index kStepInputs = kInDots ? 2 : 1, kStepBytes = kStepInputs * kVectorBytes;
  static constexpr int kTileRows = kFloatTileRows, kStreams = kMaxStreams;
  static constexpr auto squeeze_panel = kSqueezes ? squeeze_bfloat16 : nullptr;

  static INLINE Pair load_step(const Byte* from) {
    return kInDots ? load_pair(from) : widen_pair(from);
  }

  static constexpr Index panel_bytes(const Panels& weights) {
    return count_chunks<Bfloat16>(weights.depth) * kChunkSteps * kStepBytes;
  }

  // Padding repeats real weights, since each zero would need a patch once the panel is squeezed.
  // Padded inputs meet activations of zero, and padded outputs are dropped.
  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    const Index depth = weights.depth;
    for (Index step = 0; step < count_chunks<Bfloat16>(depth) * kChunkSteps; step += kLanes) {
      const auto read = [&](int r, Index later = 0) {
        return read_stored(rows[rows[r].data ? r : 0], step * kStepInputs + later, depth);
      };
      Byte* to = panel + step * kStepBytes;
      if constexpr (kInDots) {
        for (int first = 0; first < kPanelWidth; first += kLanes) {
          store_steps(to + 4 * first, kStepBytes,
                      [&](int r) { return narrow(read(first + r), read(first + r, kLanes)); });
        }
      } else {
        store_steps(to, kStepBytes,
                    [&](int r) { return bfloat16_pair(read(r), read(r + kLanes)); });
      }
    }
    for (Index step = ceil_div(depth, kStepInputs); step % kChunkSteps; ++step) {
      std::memcpy(panel + step * kStepBytes, panel, kStepBytes);
    }
  }

  static void add_weight_row(const Panels& weights, Index row, float* out) {
    constexpr Index kInputs = kChunkSteps * kStepInputs, kBytes = kChunkSteps * kStepBytes;
    const Index panel = row / kPanelWidth, column = row % kPanelWidth;
    Expander squeezed = weights.patches ? Expander(weights, panel) : Expander();
    for (Index at = 0; at < weights.depth; at += kInputs) {
      Halves expanded[kBytes / kVectorBytes];
      const Byte* chunk = reinterpret_cast<Byte*>(expanded);
      if (weights.patches) {
        for (Index i = 0; i < kBytes / kVectorBytes; i += 4) squeezed.next(expanded + i);
      } else {
        chunk = weights.data + panel * weights.panel_bytes + at / kInputs * kBytes;
      }
      for (Index i = 0; i < min(kInputs, weights.depth - at); ++i) {
        const Index place = kInDots ? 2 * (i / 2 * kPanelWidth + column) + i % 2
                                    : 2 * (i * kLanes + column % kLanes) + column / kLanes;
        out[at + i] += __builtin_bit_cast(float, uint32_t{load<uint16_t>(chunk + 2 * place)} << 16);
      }
    }
  }

  static constexpr Index tile_row_bytes(const Panels& weights) {
    return count_chunks<Bfloat16>(weights.depth) * kChunkBytes;
  }

  static INLINE void pack_row(const Panels& weights, const float* x, TileRow to) {
    if constexpr (!kInDots) return Float32::pack_row(weights, x, to);
    const Index depth = weights.depth;
    Byte* words = to.tile + to.row * kChunkBytes;
    for (Index at = 0; at < depth; at += 2 * kChunkSteps, words += to.rows * kChunkBytes) {
      store(words, narrow_first(x + at, depth - at));
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    if (kSqueezes && sweep.squeezed) sweep_squeezed<Bfloat16, kRows, kStreams>(sweep, out);
    else sweep_floats<Bfloat16, kRows, kStreams>(sweep, out);
  }

  // As a format of the cache. A word has two neighbouring values.

  static constexpr Index kWordValues = 2;

  static void pack_tile(const float* const* rows, int count, Index depth, Byte* tile) {
    for (int r = 0; r < count; ++r) pack_row({.depth = depth}, rows[r], {tile, r, count});
  }

  static INLINE Words to_words(const float* x, Index n) { return narrow_first(x, n); }

  static INLINE Floats load_keys(const Byte* from, int part) {
    const Pair halves = widen_pair(from);
    return kInDots ? load(from) : part ? halves.second : halves.first;
  }

  // The even places, then the odd ones.
  static INLINE Pair load_values(const Byte* from) { return widen_pair(from); }
  static INLINE Pair in_order(Pair sums) {
    return {zip<0>(sums.first, sums.second), zip<1>(sums.first, sums.second)};
  }
};

}  // namespace
}  // namespace hpu_runner
