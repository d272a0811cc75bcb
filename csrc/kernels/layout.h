// How the two sides of a matrix product lie in memory, and what a format's traits type says of it.
//
// A product advances in steps. A step takes one 32-bit word of each row of activations (a float,
// two bfloat16 on a path with `kBfloat16Dots`, or four int8), and the matching weights of two
// vectors of outputs. Sixteen steps make a chunk, and inputs are padded with zeros to whole chunks.
//
//   panel  [step][pair of vectors]
//   tile   [chunk][row][16 words]
//
// A traits type has the members of `WeightKernels` but `multiply` and `expanded_bytes`, and:
//
//   kStepInputs, kStepBytes   the inputs that a step takes, and the bytes of its weights
//   kStreams                  the most panels that a sweep reads side by side
//   Expanded                  the format in which a sweep keeps the panel for later tiles
//   sweep<kRows, kStreams>    the inner loop, which writes out[stream][row]
//
// formats/float32.h is the shortest, and also shows what a format of the cache has.
#pragma once

#include "kernels/squeeze.h"

namespace hpu_runner {
namespace {

constexpr Index kChunkSteps = 16;
constexpr Index kChunkBytes = 4 * kChunkSteps;
constexpr Index kPanelWidth = 2 * kLanes;

// As many rows of sums as leave registers for the weights.
constexpr int kFloatTileRows = kRegisters == 32 ? 12 : 6;

template <class F>
constexpr Index count_chunks(Index depth) {
  return ceil_div(depth, kChunkSteps * F::kStepInputs);
}

// One pass of a tile over a few panels, `stream_bytes` apart.
struct Sweep {
  const Byte* tile;
  const Byte* panel;
  Index stream_bytes;
  Index chunks;
  Index ahead;               // weights to prefetch, in bytes from `panel`
  Index ahead_step;          // and how far that moves with each step
  const Expander* squeezed;  // one for each panel, or null
  Byte* keep;                // where to leave the expanded panel, or null
  const Coding* coding;      // as in `Panels`
};

// A place in one stream of a sweep. It prefetches as it moves.
template <class F>
struct Cursor {
  const Byte* at;
  Index ahead, ahead_step;  // as in `Sweep`, but from the address 0

  Cursor() = default;
  INLINE Cursor(const Sweep& sweep, int stream)
      : at(sweep.panel + stream * sweep.stream_bytes),
        ahead(intptr_t(at) + sweep.ahead),
        ahead_step(sweep.ahead_step) {}

  template <Index kBytes>
  INLINE const Byte* take() {
    prefetch_bytes<kBytes>(nullptr, ahead);
    ahead += ahead_step * (kBytes / F::kStepBytes), at += kBytes;
    return at - kBytes;
  }
};

template <class F, int kRows>
INLINE void add_step(Pair (&sums)[kRows], Pair weights, const Byte* words) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Byte* word = words + r * kChunkBytes;
    sums[r].first = add_product<F::kInDots>(sums[r].first, weights.first, word);
    sums[r].second = add_product<F::kInDots>(sums[r].second, weights.second, word);
  }
}

// The inner loop of the formats whose sums are floats throughout.
template <class F, int kRows, int kStreams>
KERNEL void sweep_floats(const Sweep& sweep, Pair* out) {
  Pair sums[kStreams][kRows] = {};
  const Byte* weights = sweep.panel;
  Index ahead = sweep.ahead;
  for (Index chunk = 0; chunk < sweep.chunks; ++chunk) {
    const Byte* x = sweep.tile + chunk * kRows * kChunkBytes;
#pragma GCC unroll 2
    for (Index step = 0; step < kChunkSteps; ++step) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        prefetch_bytes<F::kStepBytes>(sweep.panel, ahead + s * sweep.stream_bytes);
        add_step<F>(sums[s], F::load_step(weights + s * sweep.stream_bytes), x + 4 * step);
      }
      weights += F::kStepBytes, ahead += sweep.ahead_step;
    }
  }
  UNROLL for (int s = 0; s < kStreams; ++s) {
    UNROLL for (int r = 0; r < kRows; ++r) out[s * kRows + r] = sums[s][r];
  }
}

}  // namespace
}  // namespace hpu_runner
