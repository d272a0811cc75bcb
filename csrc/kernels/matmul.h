// Tiles of activations times panels of weights.
//
// Each output has a lane to itself and adds its terms in input order. So its bits do not depend on
// how many rows or panels share the registers, nor on which thread has them.
#pragma once

#include "kernels/layout.h"
#include "kernels/squeeze.h"

namespace hpu_runner {
namespace {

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
};

template <Format kFormat, int kRows>
INLINE void add_step(Pair (&sums)[kRows], Pair weights, const Byte* words) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Byte* word = words + r * kChunkBytes;
    sums[r].first = add_product<kFormat>(sums[r].first, weights.first, word);
    sums[r].second = add_product<kFormat>(sums[r].second, weights.second, word);
  }
}

// Each kernel writes out[stream][row].
template <Format kFormat, int kRows, int kStreams>
KERNEL void sweep_floats(const Sweep& sweep, Pair* out) {
  constexpr Format kStep = step_format(kFormat);
  Pair sums[kStreams][kRows] = {};
  const Byte* weights = sweep.panel;
  Index ahead = sweep.ahead;
  for (Index chunk = 0; chunk < sweep.chunks; ++chunk) {
    const Byte* x = sweep.tile + chunk * kRows * kChunkBytes;
#pragma GCC unroll 2
    for (Index step = 0; step < kChunkSteps; ++step) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        prefetch_pair<kStep>(sweep.panel, ahead + s * sweep.stream_bytes);
        add_step<kFormat>(sums[s], load_pair<kStep>(weights + s * sweep.stream_bytes),
                          x + 4 * step);
      }
      weights += kPairBytes<kStep>, ahead += sweep.ahead_step;
    }
  }
  UNROLL for (int s = 0; s < kStreams; ++s) {
    UNROLL for (int r = 0; r < kRows; ++r) out[s * kRows + r] = sums[s][r];
  }
}

template <int kRows, int kStreams>
KERNEL void sweep_squeezed(const Sweep sweep, Pair* out) {
  constexpr Format kFormat = Format::kBfloat16, kStep = step_format(kFormat);
  constexpr Index kSteps = 4 * kVectorBytes / kPairBytes<kStep>;  // in four vectors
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
          const Byte* pair = reinterpret_cast<Byte*>(vectors) + i * kPairBytes<kStep>;
          add_step<kFormat>(sums[s], load_pair<kStep>(pair), x + 4 * (step + i));
        }
      }
    }
  }
  UNROLL for (int s = 0; s < kStreams; ++s) {
    UNROLL for (int r = 0; r < kRows; ++r) out[s * kRows + r] = sums[s][r];
  }
}

template <int kRows, int kStreams>
KERNEL void sweep_int8(const Sweep& sweep, Pair* out) {
  constexpr Format kFormat = Format::kInt8;
  UNROLL for (int i = 0; i < kStreams * kRows; ++i) out[i] = Pair{};
  const Byte *weights = sweep.panel, *x = sweep.tile;
  auto* groups = reinterpret_cast<const GroupScale*>(x + sweep.chunks * kRows * kChunkBytes);
  Index ahead = sweep.ahead;
  for (Index left = sweep.chunks; left > 0; left -= kGroup / kRun, groups += kRows) {
    const Byte* scales = weights;
    UNROLL for (int s = 0; s < kStreams; ++s) {
      prefetch_pair<kFormat>(sweep.panel, ahead + s * sweep.stream_bytes);
    }
    weights += kPairBytes<kFormat>, ahead += sweep.ahead_step;

    Ints first[kStreams][kRows], second[kStreams][kRows];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      UNROLL for (int r = 0; r < kRows; ++r) first[s][r] = second[s][r] = Ints{} + groups[r].offset;
    }
    const Byte* end = x + min(left, kGroup / kRun) * kRows * kChunkBytes;
    do {
#pragma GCC unroll 2
      for (Index step = 0; step < kChunkSteps; ++step) {
        UNROLL for (int s = 0; s < kStreams; ++s) {
          prefetch_pair<kFormat>(sweep.panel, ahead + s * sweep.stream_bytes);
          const Pair w = load_pair<kFormat>(weights + s * sweep.stream_bytes);
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints bytes = Ints{} + load<int32_t>(x + r * kChunkBytes + 4 * step);
            first[s][r] = dot_bytes(first[s][r], Ints(w.first), bytes);
            second[s][r] = dot_bytes(second[s][r], Ints(w.second), bytes);
          }
        }
        weights += kPairBytes<kFormat>, ahead += sweep.ahead_step;
      }
    } while ((x += kRows * kChunkBytes) != end);

    UNROLL for (int s = 0; s < kStreams; ++s) {
      const Pair scale = load_pair<kFormat>(scales + s * sweep.stream_bytes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const auto add = [&](Floats& total, Ints dots, Floats weight_scale) {
          total = fma(__builtin_convertvector(dots, Floats), weight_scale * groups[r].scale, total);
        };
        add(out[s * kRows + r].first, first[s][r], scale.first);
        add(out[s * kRows + r].second, second[s][r], scale.second);
      }
    }
  }
}

// Picks the kernel that was compiled for these sizes.
template <Format kFormat, int kStreams = 1, int kRows = tile_rows(kFormat) / kStreams>
INLINE void run_sweep(int streams, int rows, const Sweep& sweep, Pair* out) {
  if constexpr (kStreams > kMaxStreams || kRows == 0) __builtin_trap();
  else if (streams != kStreams) run_sweep<kFormat, kStreams + 1>(streams, rows, sweep, out);
  else if (rows != kRows) run_sweep<kFormat, kStreams, kRows - 1>(streams, rows, sweep, out);
  else if constexpr (kFormat == Format::kInt8) sweep_int8<kRows, kStreams>(sweep, out);
  else if (kSqueezes && sweep.squeezed) sweep_squeezed<kRows, kStreams>(sweep, out);
  else sweep_floats<kFormat, kRows, kStreams>(sweep, out);
}

INLINE Index panel_outputs(const Panels& weights) { return weights.gated ? kLanes : kPanelWidth; }

// The rows of an output lie far apart, so the CPU does not see these stores coming.
INLINE void prefetch_outputs(const Panels& weights, Index panel, int rows, float* out) {
  const Index count = panel_outputs(weights);
  for (int r = 0; r < rows; ++r) {
    for (Index at = 0; at < count; at += 16) {
      prefetch(out, (r * weights.width + panel * count + at) * sizeof(float));
    }
  }
}

// Adds the bias, activates, gates, and stores one panel's sums for a few rows.
inline void finish(const Panels weights, Index panel, const Pair* sums, int rows, float* out) {
  const Index column = panel * panel_outputs(weights);
  const Index left = weights.width - column;
  for (int r = 0; r < rows; ++r) {
    float* to = out + r * weights.width + column;
    Pair sum = sums[r];
    if (weights.bias) {
      sum.first += load(weights.bias + panel * kPanelWidth);
      sum.second += load(weights.bias + panel * kPanelWidth + kLanes);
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

template <Format kFormat>
void multiply_as(const Panels& weights, const Product& product) {
  // A lone tile prefetches a little ahead of itself. Several share out the next panel, so that
  // memory stays busy all the while that they compute.
  const Index lead = product.streams > 2 ? 2048 : 4096;
  const Index step_bytes = kPairBytes<step_format(kFormat)> * (weights.patches ? 3 : 4) / 4;
  const Index tiles = ceil_div(product.rows, product.tile_rows);
  const Index row_bytes = tile_row_bytes(kFormat, weights.depth);
  Sweep sweep = {
      .tile = product.tiles,
      .panel = weights.data + product.first_panel * weights.panel_bytes,
      .stream_bytes = product.panel_step * weights.panel_bytes,
      .chunks = count_chunks(kFormat, weights.depth),
      .ahead = tiles == 1 ? lead : weights.panel_bytes,
      .ahead_step = ceil_div(step_bytes, tiles),
  };
  Expander squeezed[kMaxStreams];
  if (weights.patches) {
    for (int s = 0; s < product.streams; ++s) {
      squeezed[s] = Expander(weights, product.first_panel + s * product.panel_step);
      prefetch(squeezed[s].patch, 256);
    }
    sweep.squeezed = squeezed, sweep.keep = tiles > 1 ? product.spare : nullptr;
  }
  for (Index row = 0; row < product.rows; row += product.tile_rows) {
    const int rows = min(product.tile_rows, product.rows - row);
    Pair sums[tile_rows(kFormat)];
    float* out = product.out + row * weights.width;
    if (tiles > 1) prefetch_outputs(weights, product.first_panel, rows, out);
    run_sweep<kFormat>(product.streams, rows, sweep, sums);
    for (int s = 0; s < product.streams; ++s) {
      finish(weights, product.first_panel + s * product.panel_step, sums + s * rows, rows, out);
    }
    sweep.tile += rows * row_bytes;
    sweep.ahead += weights.panel_bytes / tiles;
    if (sweep.keep) {  // the other tiles take what the first has expanded
      sweep.ahead += intptr_t(sweep.panel) - intptr_t(sweep.keep);
      sweep.panel = sweep.keep, sweep.keep = nullptr, sweep.squeezed = nullptr;
    }
  }
}

inline void multiply(const Panels& weights, const Product& product) {
  switch (weights.format) {
    case Format::kFloat32: return multiply_as<Format::kFloat32>(weights, product);
    case Format::kBfloat16: return multiply_as<Format::kBfloat16>(weights, product);
    case Format::kInt8: return multiply_as<Format::kInt8>(weights, product);
  }
}

}  // namespace
}  // namespace hpu_runner
