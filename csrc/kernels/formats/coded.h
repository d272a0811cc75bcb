// A checkpoint's codes of one byte, FP8 or integers, which widen in registers to the weights of a
// format of floats. Products have the very bits that the widened weights would give in that format.
//
// In a panel, each group begins with a pair of scales, and for integers a pair of zero points. Then
// each input has a byte for each output.
#pragma once

#include "kernels/formats/bfloat16.h"

namespace hpu_runner {
namespace {

// What widens the codes of one group.
template <bool kFp8>
struct Widener {
  static constexpr Index kBytes = (kFp8 ? 2 : 4) * kVectorBytes;
  // Moved up by 7 bits, an FP8 number is a float16 of this many times less.
  static constexpr float kScale = kFp8 ? 256 : 1;

  Pair scales, zeros;

  Widener() = default;
  INLINE explicit Widener(const Byte* from) : scales(load_pair(from)) {
    if (!kFp8) zeros = load_pair(from + 2 * kVectorBytes);
  }

  INLINE Pair operator()(const Byte* codes) const {
    if constexpr (kFp8) {
      const Pair halves = widen_float16(Halves(load_signed_bytes<Shorts>(codes)) << 7 & 0xbfff);
      return {halves.first * scales.first, halves.second * scales.second};
    }
    const auto read = [&](Index at) { return to_floats(load_signed_bytes<Ints>(codes + at)); };
    return {(read(0) - zeros.first) * scales.first, (read(kLanes) - zeros.second) * scales.second};
  }
};

template <class Wide>
struct Coded : Wide {
  using Expanded = Wide;
  static constexpr Index kStepBytes = Wide::kStepInputs * kPanelWidth;
  static constexpr int kStreams = 2;
  static constexpr auto squeeze_panel = nullptr;
  static constexpr auto add_weight_row = nullptr;

  static constexpr Index padded(Index depth) {
    return round_up(depth, kChunkSteps * Wide::kStepInputs);
  }

  static constexpr Index panel_bytes(const Panels& weights) {
    const Index head = weights.coding->fp8 ? Widener<true>::kBytes : Widener<false>::kBytes;
    return padded(weights.depth) * kPanelWidth +
           ceil_div(weights.depth, weights.coding->group) * head;
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    using Quarter = Byte __attribute__((vector_size(kLanes)));
    const Index depth = weights.depth, group = weights.coding->group;
    const bool fp8 = weights.coding->fp8;
    for (Index first = 0; first < padded(depth); first += kVectorBytes) {
      Words squares[2][kLanes];
      for (int r = 0; r < kPanelWidth; ++r) {
        squares[r / kLanes][r % kLanes] = read_codes(rows[r], first, depth);
      }
      transpose(squares[0]), transpose(squares[1]);
      for (Index i = 0; i < min(kVectorBytes, padded(depth) - first); ++i) {
        if ((first + i) % kBlock == 0 && (first + i) % group == 0) {
          for (int r = 0; r < kPanelWidth; ++r) {
            const auto [scale, zero] = read_scale(rows[r], (first + i) / group, weights);
            store(panel + 4 * r, fp8 ? scale * Widener<true>::kScale : scale);
            if (!fp8) store(panel + 4 * (kPanelWidth + r), float(zero));
          }
          panel += fp8 ? Widener<true>::kBytes : Widener<false>::kBytes;
        }
        for (const auto& square : squares) {
          store(panel, __builtin_convertvector(square[i / 4] >> i % 4 * 8, Quarter));
          panel += kLanes;
        }
      }
    }
  }

  template <bool kFp8, int kRows, int kStreams>
  static KERNEL void sweep_codes(const Sweep sweep, Pair* __restrict out) {
    Pair sums[kStreams][kRows] = {};
    Cursor<Coded> cursors[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) cursors[s] = {sweep, s};
    Pair* keep = reinterpret_cast<Pair*>(sweep.keep);
    const Index group_chunks = sweep.coding->group / (kChunkSteps * Wide::kStepInputs);
    for (Index chunk = 0; chunk < sweep.chunks;) {
      Widener<kFp8> widen[kStreams];
      UNROLL for (int s = 0; s < kStreams; ++s) {
        widen[s] = Widener<kFp8>(cursors[s].template take<Widener<kFp8>::kBytes>());
      }
      for (const Index end = min(chunk + group_chunks, sweep.chunks); chunk < end; ++chunk) {
        const Byte* x = sweep.tile + chunk * kRows * kChunkBytes;
#pragma GCC unroll 1
        for (Index step = 0; step < kChunkSteps; ++step) {
          UNROLL for (int s = 0; s < kStreams; ++s) {
            const Byte* codes = cursors[s].template take<kStepBytes>();
            Pair w = widen[s](codes);
            if constexpr (Wide::kInDots) {
              const Pair next = widen[s](codes + kPanelWidth);
              w = {Floats(bfloat16_pair(w.first, next.first)),
                   Floats(bfloat16_pair(w.second, next.second))};
            }
            if (kStreams == 1 && keep) keep->first = w.first, keep++->second = w.second;
            add_step<Wide>(sums[s], w, x + 4 * step);
          }
        }
      }
    }
    UNROLL for (int s = 0; s < kStreams; ++s) {
      UNROLL for (int r = 0; r < kRows; ++r) out[s * kRows + r] = sums[s][r];
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    if (sweep.coding->fp8) sweep_codes<true, kRows, kStreams>(sweep, out);
    else sweep_codes<false, kRows, kStreams>(sweep, out);
  }
};

// Where bfloat16 would be widened again to be multiplied, rounding to it would gain nothing.
using CodedBfloat16 = Coded<std::conditional_t<kBfloat16Dots, Bfloat16, Float32>>;

}  // namespace
}  // namespace hpu_runner
