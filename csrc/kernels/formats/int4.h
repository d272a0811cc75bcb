// Weights in 4.25 bits, which expand in registers to those of `Int8`, and meet the same
// activations.
//
// Weights are balanced (see `Panels`) and mixed, and a group shares a float scale, as in int8. Each
// block of 32 then picks the 16 evenly spaced bytes that fit it best: its grid. So the sums of a
// whole group stay integers.
//
// A chunk begins with a vector of grids, [first, second][block]. A step is one vector, with the
// first outputs' codes in the low half of each byte, and the second's in the high half.
#pragma once

#include "kernels/formats/int8.h"

namespace hpu_runner {
namespace {

// A grid is one byte. Its low half is the spacing less 1, and its high half shifts the levels by
// quarters of a spacing, with 7 for none.
template <class V>
INLINE V spacing_of(V grid) {
  return (grid & 15) + 1;
}

template <class V>
INLINE V lowest_of(V grid) {
  return -((37 - (grid >> 4)) * spacing_of(grid) >> 2);
}

// The nearest level to a weight is at most half a spacing beyond this, and so is a byte.
constexpr float kInt4Peak = 119;

INLINE Floats round_between(Floats x, float low, float high) {
  return (min(max(x, splat(low)), splat(high)) + kRounder) - kRounder;
}

// A grid for each lane, as what turns a weight into a place among the levels.
struct Grid {
  Floats inverse, zero;

  explicit Grid(Ints grid)
      : inverse(1 / to_floats(spacing_of(grid))), zero(-to_floats(lowest_of(grid)) * inverse) {}

  INLINE Floats place(Floats weight) const { return fma(weight, inverse, zero); }
};

// Tries the grids around the one that just spans a block. Each lane has a block of its own.
inline Ints choose_grid(const Floats* block) {
  Floats low = block[0], high = block[0];
  for (Index i = 1; i < kBlock; ++i) low = min(low, block[i]), high = max(high, block[i]);
  // Levels shift by two spacings at most, so a block that lies to one side needs wider ones.
  const Floats spanning = max((high - low) * (1 / 15.5f), max(high, -low) * (1 / 9.25f));
  const Floats middle = (high + low) * 0.5f;
  Floats least = splat(kInfinity);
  Ints best = {};
  for (int wider = -1; wider <= 1; ++wider) {
    const Floats spacing = round_between(spanning + float(wider), 1, 16);
    const Floats centred = round_between(4 * middle / spacing + 7, 1, 14);
    for (int shift = -1; shift <= 1; ++shift) {
      const Ints tried = (to_ints(centred) + shift) << 4 | (to_ints(spacing) - 1);
      const Grid grid(tried);
      Floats squares[2] = {};
      UNROLL for (Index i = 0; i < kBlock; ++i) {
        const Floats place = grid.place(block[i]), miss = place - round_between(place, 0, 15);
        squares[i % 2] = fma(miss, miss, squares[i % 2]);
      }
      const Floats error = (squares[0] + squares[1]) * spacing * spacing;
      best = error < least ? tried : best;
      least = min(error, least);
    }
  }
  return best;
}

struct Int4 : Int8 {
  static constexpr Index kStepBytes = kVectorBytes;
  static constexpr int kStreams = 2;

  struct Reader {
    const Byte* grids = nullptr;
    Halves spacings[2] = {}, lowest[2] = {};

    INLINE explicit Reader(const Coding* = nullptr) {}
    INLINE void begin_group(const Byte* /*scales*/) {}

    INLINE void begin_block(Cursor<Int4>& cursor, bool odd) {
      if (!odd) grids = cursor.take<kVectorBytes>();
      const Halves grid = load<Halves>(grids + odd) & 0xff;
      spread(spacing_of(grid), spacings);
      spread((lowest_of(grid) + 128) * 0x101, lowest);
    }

    // Two bytes share a multiplication, since neither result leaves its byte.
    INLINE Pair next(Cursor<Int4>& cursor) const {
      constexpr uint16_t kSigns = kOffsetWeights ? 0 : 0x8080;
      const Halves codes = load<Halves>(cursor.take<kStepBytes>());
      return {Floats(((codes & 0x0f0f) * spacings[0] + lowest[0]) ^ kSigns),
              Floats(((codes >> 4 & 0x0f0f) * spacings[1] + lowest[1]) ^ kSigns)};
    }

    // Each half of a word fills a word.
    static INLINE void spread(Halves both, Halves (&each)[2]) {
      const Words words = Words(both);
      each[0] = Halves(words << 16 | (words & 0xffff));
      each[1] = Halves(words >> 16 | (words & 0xffff0000));
    }
  };

  static constexpr Index panel_bytes(const Panels& weights) {
    const Index chunks = count_chunks<Int4>(weights.depth);
    return (chunks * (kChunkSteps + 1) + 2 * count_groups(weights)) * kVectorBytes;
  }

  // Adds one vector of outputs to a chunk. `mixed` is a run of each, in units of `scales`.
  static void pack_chunk(const Run* mixed, Index stride, Floats scales, int half, Words* chunk) {
    Floats weights[kChunkSteps][4];  // in the order of `quantize_group`
    const Floats inverse = 1 / scales;
    for (int v = 0; v < kRunVectors; ++v) {
      Words square[kLanes];
      for (int r = 0; r < kLanes; ++r) square[r] = Words(mixed[r * stride][v]);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) {
        weights[v / 4 * kLanes + i][v % 4] = Floats(square[i]) * inverse;
      }
    }
    for (int block = 0; block < 2; ++block) {
      const Ints best = choose_grid(&weights[0][0] + block * kBlock);
      const Grid grid(best);
      chunk[0] |= Words(best) << (16 * half + 8 * block);
      for (Index step = block * kBlockSteps; step < (block + 1) * kBlockSteps; ++step) {
        UNROLL for (int b = 0; b < 4; ++b) {
          const Ints code = to_ints(round_between(grid.place(weights[step][b]), 0, 15));
          chunk[1 + step] |= Words(code) << (8 * b + 4 * half);
        }
      }
    }
  }

  static void pack_panel(const Panels& weights, const StoredRow* rows, Byte* panel) {
    constexpr Index kRuns = kGroup / kRun;
    std::memset(panel, 0, panel_bytes(weights));
    Words* to = reinterpret_cast<Words*>(panel);
    for (Index at = 0; at < weights.depth; at += kGroup) {
      const Index runs = ceil_div(min(kGroup, weights.depth - at), kRun);
      for (int half = 0; half < 2; ++half) {
        Run mixed[kLanes * kRuns];
        Floats scales = {};
        for (int r = 0; r < kLanes; ++r) {
          float values[kGroup];
          read_stored(rows[half * kLanes + r], at, runs * kRun, weights.depth, values);
          for (Index i = 0; i < min(kGroup, weights.depth - at); ++i) {
            values[i] /= weights.balance[at + i];
          }
          const float peak = mix_group<false>(values, runs * kRun, mixed + r * kRuns);
          scales[r] = max(1e-30f, peak / kInt4Peak);
        }
        to[half] = Words(scales);
        for (Index run = 0; run < runs; ++run) {
          pack_chunk(mixed + run, kRuns, scales, half, to + 2 + run * (kChunkSteps + 1));
        }
      }
      to += 2 + runs * (kChunkSteps + 1);
    }
  }

  static constexpr auto add_weight_row = add_mixed_row<Int4>;

  template <int kRows, int kStreams>
  static INLINE void sweep(const Sweep& sweep, Pair* out) {
    sweep_integers<Int4, kRows, kStreams>(sweep, out);
  }
};

}  // namespace
}  // namespace hpu_runner
