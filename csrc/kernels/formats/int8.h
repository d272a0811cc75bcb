// Weights and activations in int8, with a scale for each group of inputs. See quantize.h.
//
// In a panel, each group begins with a pair of scales. A tile ends with [group][row] GroupScale.
#pragma once

#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "kernels/stored.h"

namespace hpu_runner {
namespace {

static_assert(kChunkBytes == kRun);

struct Int8 {
  static constexpr Index kStepInputs = 4, kStepBytes = 2 * kVectorBytes;
  // Where `dot_bytes` is several instructions, it needs registers for its temporaries.
  static constexpr int kTileRows =
      kRegisters == 32 || (kOffsetWeights && !kLimitPairs) ? kFloatTileRows : 4;
  static constexpr auto squeeze_panel = nullptr;

  static constexpr Index panel_bytes(Index depth) {
    return (count_chunks<Int8>(depth) * kChunkSteps + ceil_div(depth, kGroup)) * kStepBytes;
  }

  // Fills one of each pair of vectors.
  static void pack_half(const StoredRow* rows, Index depth, Byte* to) {
    for (Index at = 0; at < depth; at += kGroup) {
      const Index n = round_up(min(kGroup, depth - at), kRun);
      Byte bytes[kLanes][kGroup];
      for (int r = 0; r < kLanes; ++r) {
        float values[kGroup];
        for (Index i = 0; i < n; i += kLanes) {
          store(values + i, read_stored(rows[r], at + i, depth));
        }
        store(to + 4 * r, quantize_group<false>(values, n, bytes[r], kRun).scale);
      }
      to += kStepBytes;
      for (Index i = 0; i < n; i += kVectorBytes, to += kLanes * kStepBytes) {
        store_steps(to, kStepBytes,
                    [&](int r) { return load<Words>(bytes[r] + i) ^ kWeightOffset; });
      }
    }
  }

  static void pack_panel(const StoredRow* rows, Index depth, Byte* panel) {
    pack_half(rows, depth, panel);
    pack_half(rows + kLanes, depth, panel + kVectorBytes);
  }

  static void add_weight_row(const Panels& weights, Index row, float* out) {
    const Index panel = row / kPanelWidth, column = row % kPanelWidth, depth = weights.depth;
    const Byte* words = weights.data + panel * weights.panel_bytes + 4 * column;
    Index step = 0;
    const auto next_word = [&] { return load<uint32_t>(words + step++ * kStepBytes); };
    float scale = 0;
    for (Index at = 0; at < depth; at += kRun) {
      if (at % kGroup == 0) scale = __builtin_bit_cast(float, next_word());
      Byte bytes[kRun];
      for (Index i = 0; i < kRun; i += 4) store(bytes + i, next_word() ^ kWeightOffset);
      Run run;
      dequantize_run(bytes, scale, run);
      for (Index i = at; i < min(at + kRun, depth); i += kLanes) {
        store_first(out + i, depth - i, load_first(out + i, depth - i) + run[(i - at) / kLanes]);
      }
    }
  }

  static constexpr Index tile_row_bytes(Index depth) {
    const Index scales = ceil_div(depth, kGroup) * sizeof(GroupScale);
    return count_chunks<Int8>(depth) * kChunkBytes + round_up(scales, kChunkBytes);
  }

  static void pack_tile(const float* const* rows, int count, Index depth, Byte* tile) {
    const Index chunks = count_chunks<Int8>(depth), stride = count * kChunkBytes;
    for (int r = 0; r < count; ++r) {
      const float* x = rows[r];
      Byte* words = tile + r * kChunkBytes;
      Byte* scale = tile + chunks * stride + r * sizeof(GroupScale);
      for (Index at = 0; at < depth; at += kGroup, scale += count * sizeof(GroupScale)) {
        store(scale, quantize_group<kLimitPairs>(x + at, min(kGroup, depth - at),
                                                 words + at / kRun * stride, stride));
      }
    }
  }

  template <int kRows, int kStreams>
  static KERNEL void sweep(const Sweep& sweep, Pair* out) {
    UNROLL for (int i = 0; i < kStreams * kRows; ++i) out[i] = Pair{};
    const Byte *weights = sweep.panel, *x = sweep.tile;
    auto* groups = reinterpret_cast<const GroupScale*>(x + sweep.chunks * kRows * kChunkBytes);
    Index ahead = sweep.ahead;
    for (Index left = sweep.chunks; left > 0; left -= kGroup / kRun, groups += kRows) {
      const Byte* scales = weights;
      UNROLL for (int s = 0; s < kStreams; ++s) {
        prefetch_bytes<kStepBytes>(sweep.panel, ahead + s * sweep.stream_bytes);
      }
      weights += kStepBytes, ahead += sweep.ahead_step;

      Ints first[kStreams][kRows], second[kStreams][kRows];
      UNROLL for (int s = 0; s < kStreams; ++s) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          first[s][r] = second[s][r] = Ints{} + groups[r].offset;
        }
      }
      const Byte* end = x + min(left, kGroup / kRun) * kRows * kChunkBytes;
      do {
#pragma GCC unroll 2
        for (Index step = 0; step < kChunkSteps; ++step) {
          UNROLL for (int s = 0; s < kStreams; ++s) {
            prefetch_bytes<kStepBytes>(sweep.panel, ahead + s * sweep.stream_bytes);
            const Pair w = load_pair(weights + s * sweep.stream_bytes);
            UNROLL for (int r = 0; r < kRows; ++r) {
              const Ints bytes = Ints{} + load<int32_t>(x + r * kChunkBytes + 4 * step);
              first[s][r] = dot_bytes(first[s][r], Ints(w.first), bytes);
              second[s][r] = dot_bytes(second[s][r], Ints(w.second), bytes);
            }
          }
          weights += kStepBytes, ahead += sweep.ahead_step;
        }
      } while ((x += kRows * kChunkBytes) != end);

      UNROLL for (int s = 0; s < kStreams; ++s) {
        const Pair scale = load_pair(scales + s * sweep.stream_bytes);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const auto add = [&](Floats& total, Ints dots, Floats weight_scale) {
            total =
                fma(__builtin_convertvector(dots, Floats), weight_scale * groups[r].scale, total);
          };
          add(out[s * kRows + r].first, first[s][r], scale.first);
          add(out[s * kRows + r].second, second[s][r], scale.second);
        }
      }
    }
  }
};

}  // namespace
}  // namespace hpu_runner
