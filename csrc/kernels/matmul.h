// Tiles of activations times panels of weights.
//
// Each output has a lane to itself and adds its terms in input order. So its bits do not depend on
// how many rows or panels share the registers, nor on which thread has them.
#pragma once

#include "kernels/functions.h"
#include "kernels/layout.h"

namespace hpu_runner {
namespace {

// Picks the kernel that was compiled for these sizes.
template <class F, int kStreams = 1, int kRows = F::kTileRows / kStreams>
INLINE void run_sweep(int streams, int rows, const Sweep& sweep, Pair* out) {
  if constexpr (kStreams > F::kStreams || kRows == 0) __builtin_trap();
  else if (streams != kStreams) run_sweep<F, kStreams + 1>(streams, rows, sweep, out);
  else if (rows != kRows) run_sweep<F, kStreams, kRows - 1>(streams, rows, sweep, out);
  else F::template sweep<kRows, kStreams>(sweep, out);
}

INLINE Index panel_outputs(const Panels& weights) { return weights.gated ? kLanes : kPanelWidth; }

// The rows of an output lie far apart, so the CPU does not see these stores coming. And a thread
// cannot claim its next task until they are done.
INLINE void prefetch_outputs(const Panels& weights, Index panel, int rows, float* out) {
  const Index count = panel_outputs(weights);
  for (int r = 0; r < rows; ++r) {
    for (Index at = 0; at < count; at += 16) {
      prefetch_to_write(out, (r * weights.width + panel * count + at) * sizeof(float));
    }
  }
}

// Adds any addend and bias, activates, gates, and stores one panel's sums for a few rows.
inline void finish(const Panels weights, Index panel, const Pair* sums, int rows,
                   const float* addend, float* out) {
  const Index column = panel * panel_outputs(weights);
  const Index left = weights.width - column;
  for (int r = 0; r < rows; ++r) {
    float* to = out + r * weights.width + column;
    Pair sum = sums[r];
    if (addend) {
      const float* from = addend + (r * weights.width << weights.gated) + column;
      sum.first += load_first(from, left);
      sum.second += weights.gated ? load_first(from + weights.width, left)
                                  : load_first(from + kLanes, left - kLanes);
    }
    if (weights.bias) {
      sum.first += load(weights.bias + panel * kPanelWidth);
      sum.second += load(weights.bias + panel * kPanelWidth + kLanes);
    }
    if (weights.clamp.limit) {
      store_first(to, left, clamped_gate(weights.clamp, sum.first, sum.second));
      continue;
    }
    const Floats first = activate(weights.activation, sum.first);
    if (weights.gated) {
      store_first(to, left, first * sum.second);
    } else {
      store_first(to, left, first);
      store_first(to + kLanes, left - kLanes, activate(weights.activation, sum.second));
    }
  }
}

template <class F>
void multiply(const Panels& weights, const Product& product) {
  // A lone tile prefetches a little ahead of itself. Several share out the next panel, so that
  // memory stays busy all the while that they compute.
  const Index lead = product.streams > 2 ? 2048 : 4096;
  const Index step_bytes = F::kStepBytes * (weights.patches ? 3 : 4) / 4;
  const Index tiles = ceil_div(product.rows, product.tile_rows);
  const Index row_bytes = F::tile_row_bytes(weights);
  Sweep sweep = {
      .tile = product.tiles,
      .panel = weights.data + product.first_panel * weights.panel_bytes,
      .stream_bytes = product.panel_step * weights.panel_bytes,
      .chunks = count_chunks<F>(weights.depth),
      .ahead = tiles == 1 ? lead : weights.panel_bytes,
      .ahead_step = ceil_div(step_bytes, tiles),
      .coding = weights.coding,
  };
  Expander squeezed[kMaxStreams];
  if (weights.patches) {
    for (int s = 0; s < product.streams; ++s) {
      squeezed[s] = Expander(weights, product.first_panel + s * product.panel_step);
      prefetch(squeezed[s].patch, 256);
    }
    sweep.squeezed = squeezed;
  }
  constexpr bool kExpands = !std::is_same_v<F, typename F::Expanded>;
  if ((kExpands || weights.patches) && tiles > 2) sweep.keep = product.spare;
  for (Index row = 0; row < product.rows; row += product.tile_rows) {
    const int rows = min(product.tile_rows, product.rows - row);
    Pair sums[F::kTileRows];
    float* out = product.out + row * weights.width;
    const float* addend = product.addend;
    if (addend) addend += row * weights.width << weights.gated;
    for (int s = 0; s < product.streams; ++s) {
      prefetch_outputs(weights, product.first_panel + s * product.panel_step, rows, out);
    }
    if (kExpands && sweep.panel == product.spare)
      run_sweep<typename F::Expanded>(1, rows, sweep, sums);
    else run_sweep<F>(product.streams, rows, sweep, sums);
    for (int s = 0; s < product.streams; ++s) {
      const Index panel = product.first_panel + s * product.panel_step;
      finish(weights, panel, sums + s * rows, rows, addend, out);
    }
    sweep.tile += rows * row_bytes;
    sweep.ahead += weights.panel_bytes / tiles;
    if (sweep.keep) {  // the other tiles take what the first has expanded
      sweep.ahead += intptr_t(sweep.panel) - intptr_t(sweep.keep);
      sweep.panel = sweep.keep, sweep.keep = nullptr, sweep.squeezed = nullptr;
    }
  }
}

}  // namespace
}  // namespace hpu_runner
