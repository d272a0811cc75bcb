// A checkpoint's codes of one byte, FP8 or integers, times activations in a format of floats. Codes
// widen in registers with no loss, and each group's sums are then multiplied by its scales.
//
// In a panel, each group begins with a pair of scales, and for integers a pair of zero points. A
// step has a byte for each output. With `kInDots` it has two inputs, and a word holds their codes
// for one lane of both vectors: [input][first, second].
#pragma once

#include "kernels/formats/bfloat16.h"

namespace hpu_runner {
namespace {

// A reader widens one group's codes, a step at a time. The group's head has `kHeadBytes`.

template <bool kInDots>
struct Fp8Reader {
  static constexpr Index kHeadBytes = 2 * kVectorBytes, kStepBytes = kPanelWidth << kInDots;
  // Moved up by 7 bits, an FP8 number is a float16 of this many times less.
  static constexpr float kScale = 256;

  // Each byte of the bfloat16 of each magnitude.
  struct Tables {
    alignas(64) Byte low[128] = {}, high[128] = {};
    constexpr Tables() {
      for (int code = 0; code < 128; ++code) {
        const int units = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
        const uint32_t bits = __builtin_bit_cast(uint32_t, units * 0x1p-9f / kScale);
        low[code] = bits >> 16, high[code] = bits >> 24;
      }
    }
  };

  INLINE void begin_group(const Byte* /*head*/) {}

  INLINE Pair widen(const Byte* codes) const {
    if constexpr (kInDots) {
      static constexpr Tables kTables;
      const Bytes bytes = load<Bytes>(codes);
      const Halves low = Halves(look_up_128(kTables.low, bytes));
      const Halves high = Halves(look_up_128(kTables.high, bytes) | (bytes & 0x80));
      return {Floats(high << 8 | (low & 0xff)), Floats((high & 0xff00) | low >> 8)};
    }
    return widen_float16(Halves(load_signed_bytes<Shorts>(codes)) << 7 & 0xbfff);
  }
};

template <bool kInDots>
struct IntegerReader {
  static constexpr Index kHeadBytes = 4 * kVectorBytes, kStepBytes = kPanelWidth << kInDots;

  Pair zeros;

  INLINE void begin_group(const Byte* head) { zeros = load_pair(head + 2 * kVectorBytes); }

  INLINE Pair widen(const Byte* codes) const {
    if constexpr (kInDots) {  // a difference of two bytes fits in a bfloat16
      const auto read = [&](int byte, Floats zero) {
        return Words(to_floats(Ints(load<Words>(codes) << (24 - 8 * byte)) >> 24) - zero);
      };
      return {Floats(read(0, zeros.first) >> 16 | read(2, zeros.first)),
              Floats(read(1, zeros.second) >> 16 | read(3, zeros.second))};
    }
    const auto read = [&](Index at) { return to_floats(load_signed_bytes<Ints>(codes + at)); };
    return {read(0) - zeros.first, read(kLanes) - zeros.second};
  }
};

// Reads what an earlier sweep has widened.
struct KeptReader {
  static constexpr Index kHeadBytes = 2 * kVectorBytes, kStepBytes = 2 * kVectorBytes;

  INLINE void begin_group(const Byte* /*head*/) {}
  INLINE Pair widen(const Byte* kept) const { return load_pair(kept); }
};

template <class Wide, class Reader, int kRows, int kStreams>
KERNEL void sweep_codes(const Sweep sweep, Pair* __restrict out) {
  constexpr bool kMayKeep = kStreams == 1 && !std::is_same_v<Reader, KeptReader>;
  Cursor<Reader> cursors[kStreams];
  UNROLL for (int s = 0; s < kStreams; ++s) cursors[s] = {sweep, s};
  UNROLL for (int i = 0; i < kStreams * kRows; ++i) out[i] = Pair{};
  Pair* keep = reinterpret_cast<Pair*>(sweep.keep);
  const Index group_chunks = sweep.coding->group / (kChunkSteps * Wide::kStepInputs);

  for (Index chunk = 0; chunk < sweep.chunks;) {
    const Byte* heads[kStreams];
    Reader readers[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      readers[s].begin_group(heads[s] = cursors[s].template take<Reader::kHeadBytes>());
    }
    if (kMayKeep && keep) *keep++ = load_pair(heads[0]);

    Pair sums[kStreams][kRows] = {};
    const Index end = min(chunk + group_chunks, sweep.chunks);
    do {
      const Byte* x = sweep.tile + chunk * kRows * kChunkBytes;
#pragma GCC unroll 1
      for (Index step = 0; step < kChunkSteps; ++step) {
        UNROLL for (int s = 0; s < kStreams; ++s) {
          const Pair w = readers[s].widen(cursors[s].template take<Reader::kStepBytes>());
          if (kMayKeep && keep) keep->first = w.first, keep++->second = w.second;
          add_step<Wide>(sums[s], w, x + 4 * step);
        }
      }
    } while (++chunk != end);

    UNROLL for (int s = 0; s < kStreams; ++s) {
      const Pair scales = load_pair(heads[s]);
      UNROLL for (int r = 0; r < kRows; ++r) {
        Pair& total = out[s * kRows + r];
        total.first = fma(sums[s][r].first, scales.first, total.first);
        total.second = fma(sums[s][r].second, scales.second, total.second);
      }
    }
  }
}

template <class Wide>
struct Coded : Wide {
  using Fp8 = Fp8Reader<Wide::kInDots>;
  using Integer = IntegerReader<Wide::kInDots>;
  static constexpr Index kStepBytes = Fp8::kStepBytes;
  static constexpr int kStreams = 2;
  static constexpr auto squeeze_panel = nullptr;
  static constexpr auto add_weight_row = nullptr;

  template <class Reader>
  static constexpr Index bytes_for(const Panels& weights) {
    return count_chunks<Wide>(weights.depth) * kChunkSteps * Reader::kStepBytes +
           ceil_div(weights.depth, weights.coding->group) * Reader::kHeadBytes;
  }

  struct Expanded {
    static constexpr int kTileRows = Wide::kTileRows, kStreams = 1;
    static constexpr auto panel_bytes = bytes_for<KeptReader>;

    template <int kRows, int kStreams>
    static constexpr auto sweep = sweep_codes<Wide, KeptReader, kRows, kStreams>;
  };

  static constexpr Index panel_bytes(const Panels& weights) {
    return weights.coding->fp8 ? bytes_for<Fp8>(weights) : bytes_for<Integer>(weights);
  }

  static Byte* pack_head(const Panels& weights, const StoredRow* rows, Index group, Byte* head) {
    const bool fp8 = weights.coding->fp8;
    for (int r = 0; r < kPanelWidth; ++r) {
      const auto [scale, zero] = read_scale(rows[r], group, weights);
      store(head + 4 * r, fp8 ? scale * Fp8::kScale : scale);
      if (!fp8) store(head + 4 * (kPanelWidth + r), float(zero));
    }
    return head + (fp8 ? Fp8::kHeadBytes : Integer::kHeadBytes);
  }

  // From the lowest bytes of each word.
  static void pack_step(Words first, Words second, Byte* step) {
    using Quarter = Byte __attribute__((vector_size(kLanes)));
    if constexpr (Wide::kInDots) {
      const auto spread = [](Words two) { return (two & 0xff) | (two & 0xff00) << 8; };
      return store(step, spread(first) | spread(second) << 8);
    }
    store(step, __builtin_convertvector(first, Quarter));
    store(step + kLanes, __builtin_convertvector(second, Quarter));
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    const Index padded = round_up(weights.depth, kChunkSteps * Wide::kStepInputs);
    const Index group = weights.coding->group;
    for (Index at = 0; at < padded; at += kVectorBytes) {
      Words first[kLanes], second[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        first[r] = read_codes(rows[r], at, weights.depth);
        second[r] = read_codes(rows[kLanes + r], at, weights.depth);
      }
      transpose(first), transpose(second);
      for (Index i = 0; i < min(kVectorBytes, padded - at); i += Wide::kStepInputs) {
        if ((at + i) % group == 0) panel = pack_head(weights, rows, (at + i) / group, panel);
        pack_step(first[i / 4] >> i % 4 * 8, second[i / 4] >> i % 4 * 8, panel);
        panel += kStepBytes;
      }
    }
  }

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    if (sweep.coding->fp8) sweep_codes<Wide, Fp8, kRows, kStreams>(sweep, out);
    else sweep_codes<Wide, Integer, kRows, kStreams>(sweep, out);
  }
};

// Without dot products of bfloat16, activations stay in float32.
using CodedBfloat16 = Coded<std::conditional_t<kBfloat16Dots, Bfloat16, Float32>>;

}  // namespace
}  // namespace hpu_runner
