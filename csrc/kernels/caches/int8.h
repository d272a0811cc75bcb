// The reader and writer of a cache in int8. Each key and each value has a scale of its own.
//
// Keys and queries are first mixed as in quantize.h, since a few channels of a key are often far
// larger than the rest. Queries and softmax weights then become 16-bit integers, so both products
// are exact. A value that a query cannot see has a weight of 0, and no byte can be a NaN.
//
//   keys    [bundle][scales | word][key]     a word has four neighbouring channels of one key
//   values  [bundle][scales | quad][channel] and here one channel of four neighbouring positions
//
// A word holds its four in the order 0, 2, 1, 3, so that shifts make two pairs of them.
#pragma once

#include "kernels/attention.h"
#include "kernels/quantize.h"

namespace hpu_runner {
namespace {

constexpr Index kBundleRowBytes = 4 * kInt8Bundle;  // the scales, or one word of each key
constexpr float kMostInByte = 127, kMostInShort = 32767;

// A row of 16-bit integers: a query, or the weights of a segment.
using ShortRow = Scores;
static_assert(sizeof(ShortRow) >= 2 * kMaxInt8HeadDim);

// Mixes each run of a head. The last run ends where the head does, so it may overlap another.
INLINE void mix_head(const float* x, Index n, float* out) {
  for (Index at = 0; at < n; at += kLanes) store(out + at, load_first(x + at, n - at));
  for (Index at = 0; at < n && n >= kRun; at += kRun) {
    float* values = out + min(at, n - kRun);
    Run run;
    UNROLL for (int v = 0; v < kRunVectors; ++v) run[v] = load(values + v * kLanes);
    scale_by_signs(run);
    hadamard(run);
    UNROLL for (int v = 0; v < kRunVectors; ++v) store(values + v * kLanes, run[v]);
  }
}

// Rounds x to 16-bit integers within +-`most`, and returns their scale, which is not finite if a
// value was not. It fills whole vectors, and `out` may be x.
INLINE float to_shorts(const float* x, Index n, float most, void* out) {
  using HalfVector = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  Ints peak = {};  // magnitudes order as their bits do, with NaN on top
  for (Index at = 0; at < n; at += kLanes) {
    peak = max(peak, Ints(load_first(x + at, n - at)) & 0x7fffffff);
  }
  const float scale = max(1e-36f, __builtin_bit_cast(float, max_lanes(peak)) * (1 / most));
  const Floats inverse = splat(1 / scale);
  for (Index at = 0; at < n; at += kLanes) {
    const Words rounded = Words(fma(load_first(x + at, n - at), inverse, splat(kRounder)));
    store(static_cast<uint16_t*>(out) + at, __builtin_convertvector(rounded, HalfVector));
  }
  return scale;
}

// Adds two vectors of words times four 16-bit integers of each row, from `at` on.
template <int kRows>
INLINE void add_words(Words (&sums)[kRows][2], const Byte* first, const Byte* second,
                      const ShortRow* rows, Index at) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const auto widen = [&](const Byte* words) {
      return Shorts(load<Halves>(words) << (half ? 0 : 8)) >> 8;
    };
    const Shorts a = widen(first), b = widen(second);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Shorts x = Shorts(Words{} + load<uint32_t>(rows[r] + at / 2 + half));
      sums[r][0] = dot_shorts(sums[r][0], a, x), sums[r][1] = dot_shorts(sums[r][1], b, x);
    }
  }
}

INLINE Floats to_floats(Words sums) { return __builtin_convertvector(Ints(sums), Floats); }

class Int8Reader {
 public:
  // Where `dot_shorts` is two instructions, it needs a register for their temporary.
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 4;

  static constexpr Index vector_bytes(Index head_dim) { return 4 + round_up(head_dim, 4); }

  // A tile's sums, and the queries.
  static constexpr Index scratch_bytes(Index head_dim) {
    return kTileRows * head_bytes(head_dim) + kMaxQueries * sizeof(ShortRow);
  }

  static INLINE Pair in_order(Pair sums) { return sums; }

  // It stores single bytes, since another thread may be writing the next position.
  static void write(const HeadCache& cache, Index slot, const float* key, const float* value) {
    const Index n = cache.head_dim, offset = slot % cache.block_size, lane = offset % kInt8Bundle;
    Byte* keys = cache.data + slot / cache.block_size * cache.block_bytes +
                 (offset - lane) * cache.vector_bytes;
    Byte* values = keys + cache.values_offset;
    float mixed[kMaxInt8HeadDim];
    uint16_t codes[kMaxInt8HeadDim];

    mix_head(key, n, mixed);
    store(keys + 4 * lane, to_shorts(mixed, n, kMostInByte, codes));
    for (Index i = 0; i < n; i += 4) {
      const auto two = [&](Index at) { return load<uint32_t>(codes + at) & 0x00ff00ff; };
      store(keys + (1 + i / 4) * kBundleRowBytes + 4 * lane, two(i) | two(i + 2) << 8);
    }

    store(values + 4 * lane, to_shorts(value, n, kMostInByte, codes));
    Byte* quad = values + kBundleRowBytes + lane / 4 * 4 * n + lane % 2 * 2 + lane % 4 / 2;
    for (Index i = 0; i < n; ++i) quad[4 * i] = Byte(codes[i]);
  }

  Int8Reader(const QueryRun& run, int, Lookahead& ahead, Byte* scratch)
      : run_(run),
        cache_(run.cache),
        ahead_(ahead),
        queries_(reinterpret_cast<ShortRow*>(scratch)) {
    for (int r = 0; r < run.rows; ++r) {
      float mixed[kMaxInt8HeadDim];
      mix_head(run.queries[r].vector, cache_.head_dim, mixed);
      query_scales_[r] = to_shorts(mixed, cache_.head_dim, kMostInShort, queries_[r]);
    }
  }

  // Blocks outside the keys may be gone, so there the nearest bundle stands in.
  void open(Index base, Keys keys) {
    const Index first = keys.begin / kInt8Bundle, last = (keys.end - 1) / kInt8Bundle;
    const Index size = cache_.block_size, position = base + first * kInt8Bundle;
    const int32_t* id = run_.blocks.ids + (position / size - run_.blocks.first_column);
    for (Index b = first, offset = position % size; b <= last; ++b, offset += kInt8Bundle) {
      if (offset == size) offset = 0, ++id;
      bundles_[b] = cache_.data + *id * cache_.block_bytes + offset * cache_.vector_bytes;
    }
    bundles_[first & -2] = bundles_[first];
    bundles_[last | 1] = bundles_[last];
  }

  void score(int first, int rows, Keys keys, Scores* scores) {
    for (Index at = keys.begin & -kPanelWidth; at < keys.end; at += kPanelWidth) {
      with_rows<kTileRows>(rows, [&]<int kRows> { score_pair<kRows>(first, at, scores); });
    }
  }

  // A weight takes in the scale of its value.
  INLINE float soften(int row, float* scores, Keys keys, float largest) {
    const auto scaled = [&](Index i, Floats weights) {
      return weights == 0 ? Floats{} : weights * load(lanes_at(i) + cache_.values_offset);
    };
    const float total = weights_of<true>(scores, keys, largest, [&](Index i, Pair weights) {
      store(scores + i, Pair{scaled(i, weights.first), scaled(i + kLanes, weights.second)});
    });
    const Index first = keys.begin & -kPanelWidth, end = round_up(keys.end, kPanelWidth);
    weight_scales_[row] = to_shorts(scores + first, end - first, kMostInShort, scores + first / 2);
    return total;
  }

  void weigh(int rows, Scores* weights, const Keys* seen, Pair* out) {
    const Index pairs = ceil_div(run_.value_dim, kPanelWidth);
    const Keys all = {seen[0].begin & -kInt8Bundle, round_up(seen[rows - 1].end, kInt8Bundle)};
    for (int r = 0; r < rows; ++r) {
      const auto clear = [&](Index from, Index to) {
        if (from < to) std::memset(weights[r] + from / 2, 0, 2 * (to - from));
      };
      clear(all.begin, seen[r].empty() ? all.end : seen[r].begin & -kPanelWidth);
      if (!seen[r].empty()) clear(round_up(seen[r].end, kPanelWidth), all.end);
    }
    for (Index pair = 0; pair < pairs; ++pair) {
      with_rows<kTileRows>(
          rows, [&]<int kRows> { weigh_pair<kRows>(weights, all, pair, pairs, out + pair); });
    }
  }

 private:
  // The scales of a vector of keys. Each of their words is one row of the bundle further on.
  const Byte* lanes_at(Index key) const {
    return bundles_[size_t(key) / kInt8Bundle] + 4 * (size_t(key) % kInt8Bundle);
  }

  template <int kRows>
  KERNEL void score_pair(int first, Index key, Scores* scores) const {
    const Byte* keys[2] = {lanes_at(key), lanes_at(key + kLanes)};
    const ShortRow* queries = queries_ + first;
    Words sums[kRows][2] = {};
    Lookahead ahead = ahead_;
    ahead.after_reading(4 * kVectorBytes);  // the scales of the keys, and later of their values
    for (size_t i = 0, at = kBundleRowBytes; i < size_t(cache_.head_dim); i += 4) {
      ahead.after_reading(2 * kVectorBytes);
      add_words(sums, keys[0] + at, keys[1] + at, queries, i);
      at += kBundleRowBytes;
    }
    ahead_ = ahead;
    UNROLL for (int b = 0; b < 2; ++b) {
      const Floats scales = load(keys[b]);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats score = to_floats(sums[r][b]) * (scales * query_scales_[first + r]);
        store(scores[r] + key + b * kLanes, score);
      }
    }
  }

  // The last pair of a head may read on into the next quad, but those lanes are dropped.
  template <int kRows>
  KERNEL void weigh_pair(const ShortRow* weights, Keys keys, Index pair, Index pairs, Pair* out) {
    const Index quad_bytes = 4 * cache_.head_dim;
    const Index start = cache_.values_offset + kBundleRowBytes + pair * 2 * kVectorBytes;
    Words sums[kRows][2] = {};
    Lookahead ahead = ahead_;
    for (size_t key = keys.begin; key < size_t(keys.end); key += kInt8Bundle) {
      const Byte* quad = bundles_[key / kInt8Bundle] + start;
#pragma GCC unroll 1
      for (size_t i = key; i < key + kInt8Bundle; i += 4, quad += quad_bytes) {
        ahead.after_reading(2 * kVectorBytes);
        add_words(sums, quad, quad + kVectorBytes, weights, i);
      }
    }
    ahead_ = ahead;
    UNROLL for (int r = 0; r < kRows; ++r) {
      out[r * pairs] = {to_floats(sums[r][0]) * weight_scales_[r],
                        to_floats(sums[r][1]) * weight_scales_[r]};
    }
  }

  const QueryRun& run_;
  const HeadCache& cache_;
  Lookahead& ahead_;
  ShortRow* queries_;
  float query_scales_[kMaxQueries], weight_scales_[kTileRows] = {};
  const Byte* bundles_[kSegment / kInt8Bundle];  // of keys
};

}  // namespace
}  // namespace hpu_runner
