// The inner loop of the formats that multiply bytes: integer sums over a group of inputs, which its
// two scales then turn into floats. A tile ends with [group][row] GroupScale.
//
// In a panel, each group begins with a pair of scales. What follows is up to a format's reader:
//
//   begin_group(scales)        sees those scales
//   begin_block(cursor, odd)   reads what the format has before a block, which is half of a chunk
//   next(cursor)               the pair of vectors of bytes that one step multiplies
#pragma once

#include "kernels/layout.h"
#include "kernels/quantize.h"

namespace hpu_runner {
namespace {

static_assert(kChunkBytes == kRun && kRun == 2 * kBlock);

constexpr Index kBlockSteps = kBlock / 4;

// Where `dot_bytes` is several instructions, it needs registers for its temporaries.
constexpr int kIntegerTileRows =
    kRegisters == 32 || (kOffsetWeights && !kLimitPairs) ? kFloatTileRows : 4;

constexpr Index group_of(const Panels& weights) {
  return weights.coding ? weights.coding->group : kGroup;
}

constexpr Index count_groups(const Panels& weights) {
  return ceil_div(round_up(weights.depth, kRun), group_of(weights));
}

template <class F, int kRows, int kStreams>
KERNEL void sweep_integers(const Sweep sweep, Pair* __restrict out) {
  constexpr bool kMayKeep = kStreams == 1 && F::kStepBytes < 2 * kVectorBytes;
  Cursor<F> cursors[kStreams];
  typename F::Reader readers[kStreams];
  UNROLL for (int s = 0; s < kStreams; ++s) {
    cursors[s] = {sweep, s}, readers[s] = typename F::Reader(sweep.coding);
  }
  UNROLL for (int i = 0; i < kStreams * kRows; ++i) out[i] = Pair{};
  Pair* keep = reinterpret_cast<Pair*>(sweep.keep);
  const Index blocks = 2 * sweep.chunks;
  const Index group_blocks = (sweep.coding ? sweep.coding->group : kGroup) / kBlock;
  auto* groups = reinterpret_cast<const GroupScale*>(sweep.tile + blocks * kRows * kBlock);

  for (Index block = 0; block < blocks; groups += kRows) {
    const Byte* scales[kStreams];
    Ints first[kStreams][kRows], second[kStreams][kRows];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      scales[s] = cursors[s].template take<2 * kVectorBytes>();
      readers[s].begin_group(scales[s]);
      UNROLL for (int r = 0; r < kRows; ++r) first[s][r] = second[s][r] = Ints{} + groups[r].offset;
    }
    if (kMayKeep && keep) *keep++ = load_pair(scales[0]);

    const Index end = min(block + group_blocks, blocks);
    do {
      const Byte* x = sweep.tile + (block >> 1) * kRows * kChunkBytes + (block & 1) * kBlock;
      UNROLL for (int s = 0; s < kStreams; ++s) readers[s].begin_block(cursors[s], block & 1);
#pragma GCC unroll 2
      for (Index step = 0; step < kBlockSteps; ++step) {
        UNROLL for (int s = 0; s < kStreams; ++s) {
          const Pair w = readers[s].next(cursors[s]);
          if (kMayKeep && keep) keep->first = w.first, keep++->second = w.second;
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints bytes = Ints{} + load<int32_t>(x + r * kChunkBytes + 4 * step);
            first[s][r] = dot_bytes(first[s][r], Ints(w.first), bytes);
            second[s][r] = dot_bytes(second[s][r], Ints(w.second), bytes);
          }
        }
      }
    } while (++block != end);

    UNROLL for (int s = 0; s < kStreams; ++s) {
      const Pair scale = load_pair(scales[s]);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const auto add = [&](Floats& total, Ints dots, Floats weight_scale) {
          total = fma(to_floats(dots), weight_scale * groups[r].scale, total);
        };
        add(out[s * kRows + r].first, first[s][r], scale.first);
        add(out[s * kRows + r].second, second[s][r], scale.second);
      }
    }
  }
}

// Adds one output's weights to `out`, unmixed and unbalanced.
template <class F>
void add_mixed_row(const Panels& weights, Index row, float* out) {
  const Index column = row % kPanelWidth, depth = weights.depth;
  const Byte* panel = weights.data + row / kPanelWidth * weights.panel_bytes;
  Cursor<F> cursor({.panel = panel, .ahead = 2048, .ahead_step = F::kStepBytes}, 0);
  typename F::Reader reader;
  float scale = 0;
  for (Index at = 0; at < depth; at += kRun) {
    if (at % kGroup == 0)
      scale = load<float>(cursor.template take<2 * kVectorBytes>() + 4 * column);
    uint32_t words[kChunkSteps];
    for (Index step = 0; step < kChunkSteps; ++step) {
      if (step % kBlockSteps == 0) reader.begin_block(cursor, step > 0);
      const Pair pair = reader.next(cursor);
      words[step] = load<uint32_t>(reinterpret_cast<const Byte*>(&pair) + 4 * column);
      words[step] ^= kWeightOffset;
    }
    Run run;
    dequantize_run(reinterpret_cast<Byte*>(words), scale, run);
    for (Index i = at; i < min(at + kRun, depth); i += kLanes) {
      Floats values = run[(i - at) / kLanes];
      if (weights.balance) values *= load_first(weights.balance + i, depth - i);
      store_first(out + i, depth - i, load_first(out + i, depth - i) + values);
    }
  }
}

}  // namespace
}  // namespace hpu_runner
