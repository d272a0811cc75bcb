// A checkpoint's 4-bit codes, as they are, times activations in int8. Nothing is mixed, since that
// would change the weights. So activations have a scale for each of the weights' short groups.
//
// A step is one vector, as in `Int4`. The lowest bits of a scale hold its zero point.
#pragma once

#include "kernels/formats/int8.h"

namespace hpu_runner {
namespace {

struct Nibbles : Int8 {
  static constexpr Index kStepBytes = kVectorBytes;
  static constexpr int kStreams = 2;
  // A level less its zero point, plus this, is an unsigned byte so small that no pair can saturate.
  static constexpr int kOffset = 32;
  static constexpr uint32_t kZeroBits = 31;

  struct Reader {
    Bytes levels, offsets[2];

    INLINE explicit Reader(const Coding* coding = nullptr) {
      if (coding) levels = load<Bytes>(coding->levels);
    }

    INLINE void begin_group(const Byte* scales) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Words zeros = load<Words>(scales + half * kVectorBytes) & kZeroBits;
        offsets[half] = Bytes((kOffset - zeros) * 0x01010101);
      }
    }

    INLINE void begin_block(Cursor<Nibbles>&, bool /*odd*/) {}

    INLINE Pair next(Cursor<Nibbles>& cursor) const {
      const Halves codes = load<Halves>(cursor.take<kStepBytes>());
      return {Floats(look_up(levels, Bytes(codes & 0x0f0f)) + offsets[0]),
              Floats(look_up(levels, Bytes(codes >> 4 & 0x0f0f)) + offsets[1])};
    }
  };

  static constexpr Index panel_bytes(const Panels& weights) {
    const Index steps = count_chunks<Nibbles>(weights.depth) * kChunkSteps;
    return (steps + 2 * count_groups(weights)) * kVectorBytes;
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    const Index group_steps = group_of(weights) / kStepInputs;
    for (Index first = 0; first < count_chunks<Nibbles>(weights.depth) * kChunkSteps;
         first += kLanes) {
      Words square[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        const auto read = [&](int row) { return read_codes(rows[row], 4 * first, weights.depth); };
        square[r] = read(r) | read(r + kLanes) << 4;
      }
      transpose(square);
      for (Index step = first; step < first + kLanes; ++step, panel += kStepBytes) {
        for (int r = 0; step % group_steps == 0 && r < kPanelWidth; ++r, panel += 4) {
          const auto [scale, zero] = read_scale(rows[r], step / group_steps, weights);
          store(panel, (__builtin_bit_cast(uint32_t, scale) & ~kZeroBits) | (zero & kZeroBits));
        }
        store(panel, square[step - first]);
      }
    }
  }

  static constexpr auto add_weight_row = nullptr;

  static void pack_row(const Panels& weights, const float* x, TileRow to) {
    using Quarter = int8_t __attribute__((vector_size(kLanes)));
    const Index depth = weights.depth, padded = round_up(depth, kRun), group = group_of(weights);
    GroupScale* scale = reinterpret_cast<GroupScale*>(to.tile + padded * to.rows) + to.row;
    for (Index begin = 0; begin < padded; begin += group, scale += to.rows) {
      const Index end = min(begin + group, padded);
      Ints peak = {}, sums = {};
      for (Index at = begin; at < end; at += kLanes) {
        peak = max(peak, Ints(load_first(x + at, depth - at)) & 0x7fffffff);
      }
      const float step = max(1e-30f, __builtin_bit_cast(float, max_lanes(peak)) / 127);
      const Floats inverse = splat(1 / step);
      for (Index at = begin; at < end; at += kLanes) {
        const Floats rounded = fma(load_first(x + at, depth - at), inverse, splat(kRounder));
        const Ints bytes = Ints(Words(rounded) << 24) >> 24;
        store(to.tile + (at / kRun * to.rows + to.row) * kChunkBytes + at % kRun,
              __builtin_convertvector(bytes, Quarter));
        sums += bytes;
      }
      *scale = {step, -kOffset * sum_lanes(sums)};
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    sweep_integers<Nibbles, kRows, kStreams>(sweep, out);
  }
};

}  // namespace
}  // namespace hpu_runner
