// How the two sides of a matrix product lie in memory.
//
// A product advances in steps. A step takes one 32-bit word of each row of activations (a float,
// two bfloat16 on a path with `kBfloat16Dots`, or four int8), and the matching weights of two
// vectors of outputs. Sixteen steps make a chunk, and inputs are padded with zeros to whole chunks.
//
//   panel  [step][pair of vectors]     in int8, each group begins with a pair of scales
//   tile   [chunk][row][16 words]      in int8, followed by [group][row] GroupScale
#pragma once

#include "kernels/quantize.h"

namespace hpu_runner {
namespace {

constexpr Index kChunkSteps = 16;
constexpr Index kChunkBytes = 4 * kChunkSteps;
constexpr Index kPanelWidth = 2 * kLanes;
static_assert(kChunkBytes == kRun && (!kBfloat16Dots || kChunkBytes == kVectorBytes));

constexpr Index step_inputs(Format format) {
  return format == Format::kInt8 ? 4 : format == Format::kBfloat16 && kBfloat16Dots ? 2 : 1;
}

// What `load_pair` is to make of a step's weights: only those that meet floats are widened.
constexpr Format step_format(Format format) {
  return step_inputs(format) == 1 ? format : Format::kFloat32;
}

constexpr Index count_chunks(Format format, Index depth) {
  return ceil_div(depth, kChunkSteps * step_inputs(format));
}

constexpr Index count_groups(Format format, Index depth) {
  return format == Format::kInt8 ? ceil_div(depth, kGroup) : 0;
}

constexpr Index panel_bytes(Format format, Index depth) {
  const Index pairs = count_chunks(format, depth) * kChunkSteps + count_groups(format, depth);
  return pairs * (step_format(format) == Format::kBfloat16 ? kVectorBytes : 2 * kVectorBytes);
}

constexpr Index tile_row_bytes(Format format, Index depth) {
  const Index scales = count_groups(format, depth) * sizeof(GroupScale);
  return count_chunks(format, depth) * kChunkBytes + round_up(scales, kChunkBytes);
}

// As many rows as leave registers for the weights, and for any temporaries of `dot_bytes`.
constexpr int tile_rows(Format format) {
  if (kRegisters == 32) return 12;
  const bool one_instruction = kOffsetWeights && !kLimitPairs;
  return format != Format::kInt8 || one_instruction ? 6 : 4;
}

inline void pack_tile(Format format, const float* const* rows, int count, Index depth, Byte* tile) {
  const Index chunks = count_chunks(format, depth), stride = count * kChunkBytes;
  for (int r = 0; r < count; ++r) {
    const float* x = rows[r];
    Byte* words = tile + r * kChunkBytes;
    if (format == Format::kInt8) {
      Byte* scale = tile + chunks * stride + r * sizeof(GroupScale);
      for (Index at = 0; at < depth; at += kGroup, scale += count * sizeof(GroupScale)) {
        store(scale, quantize_group<kLimitPairs>(x + at, min(kGroup, depth - at),
                                                 words + at / kRun * stride, stride));
      }
    } else if (step_inputs(format) == 2) {
      for (Index at = 0; at < depth; at += 2 * kChunkSteps, words += stride) {
        store(words, narrow_first(x + at, depth - at));
      }
    } else {
      for (Index at = 0; at < depth; at += kChunkSteps, words += stride) {
        UNROLL for (Index i = 0; i < kChunkSteps; i += kLanes) {
          store(words + 4 * i, load_first(x + at + i, depth - at - i));
        }
      }
    }
  }
}

}  // namespace
}  // namespace hpu_runner
