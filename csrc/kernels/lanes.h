// Moving values between lanes, and between float32 and bfloat16.
#pragma once

#include "kernels/vector.h"

namespace hpu_runner {
namespace {

template <int kDistance>
constexpr int partner_of(int lane) {
  return lane ^ kDistance;
}

template <int kHalf>
constexpr int zipped_from(int lane) {
  return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}

template <int kDistance, class V>
INLINE V swap_lanes(V x) {
  return shuffle<partner_of<kDistance>>(x, x);
}

// Half 0 or 1 of a[0], b[0], a[1], b[1], ...
template <int kHalf, class V>
INLINE V zip(V a, V b) {
  return shuffle<zipped_from<kHalf>>(a, b);
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

template <int kDistance = kLanes / 2, class V>
INLINE auto sum_lanes(V x) {
  if constexpr (kDistance == 0) return +x[0];
  else return sum_lanes<kDistance / 2>(x + swap_lanes<kDistance>(x));
}

template <int kDistance = kLanes / 2, class V>
INLINE auto max_lanes(V x) {
  if constexpr (kDistance == 0) return +x[0];
  else return max_lanes<kDistance / 2>(max(x, swap_lanes<kDistance>(x)));
}

template <int kDistance, int kHalf>
constexpr int folded_from(int lane) {
  return (lane & kDistance ? kLanes : 0) + (lane & ~kDistance) + kHalf * kDistance;
}

// Lane i of the result is the sum of the lanes of x[i].
template <int kCount, int kDistance = kLanes / 2>
INLINE Floats fold(Floats* x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    constexpr int kLeft = min(kCount, kDistance);
    UNROLL for (int i = 0; i < kLeft; ++i) {
      const Floats a = x[i], b = x[i + kDistance < kCount ? i + kDistance : i];
      x[i] = shuffle<folded_from<kDistance, 0>>(a, b) + shuffle<folded_from<kDistance, 1>>(a, b);
    }
    return fold<kLeft, kDistance / 2>(x);
  }
}

// `sum_lanes` of each x[i], bit for bit, in fewer steps. Overwrites x, and writes whole vectors.
template <int kCount>
INLINE void sum_lanes_of_each(Floats* x, float* sums) {
  store(sums, fold<min(kCount, kLanes)>(x));
  if constexpr (kCount > kLanes) sum_lanes_of_each<kCount - kLanes>(x + kLanes, sums + kLanes);
}

INLINE void transpose(Words (&rows)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// The nearest bfloat16, ties to even, in the high half of each word.
INLINE Words round_to_bfloat16(Floats x) {
  const Words bits = Words(x);
  const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (x == x ? rounded : bits | 0x400000) & 0xffff0000;
}

struct Pair {
  Floats first, second;
};

// Two vectors that lie end to end.
INLINE Pair load_pair(const Byte* from) { return {load(from), load(from + kVectorBytes)}; }

// Two vectors of bfloat16, in the low and the high halves of one vector's words.
INLINE Pair widen_pair(const Byte* from) {
  const Words words = load<Words>(from);
  return {Floats(words << 16), Floats(words & 0xffff0000)};
}

// From the low half of each word.
INLINE Floats widen_float16(Words half) {
  const Words magnitude = (half & 0x7fff) << 13;
  const Words normal = magnitude + (112 << 23);
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = magnitude < (1 << 23) ? subnormal : normal;
  return Floats((magnitude < (31 << 23) ? finite : magnitude | 0x7f800000) | (half & 0x8000) << 16);
}

// Two vectors of float16 that lie end to end.
INLINE Pair widen_float16(Halves both) {
#if defined(__AVX512F__)
  const auto widen = [](__m256i half) { return _mm512_maskz_cvtph_ps(0xffff, half); };
  return {widen(load<__m256i>(&both)),
          widen(_mm512_maskz_extracti32x8_epi32(0xff, __m512i(both), 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(both))),
          _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(both), 1))};
#else
  const Words words = Words(both), even = words & 0xffff, odd = words >> 16;
  return {widen_float16(zip<0>(even, odd)), widen_float16(zip<1>(even, odd))};
#endif
}

template <Index kBytes>
INLINE void prefetch_bytes(const Byte* base, Index offset) {
  UNROLL for (Index line = 0; line < kBytes; line += 64) prefetch(base, offset + line);
}

INLINE Words bfloat16_pair(Floats first, Floats second) {
  return round_to_bfloat16(first) >> 16 | round_to_bfloat16(second);
}

template <int kParity>
constexpr int every_other(int lane) {
  return 2 * lane + kParity;
}

// a, then b, as bfloat16 in their order: each word has two neighbours.
INLINE Words narrow(Floats a, Floats b) {
#if defined(__AVX512BF16__)
  return Words(_mm512_cvtne2ps_pbh(b, a));
#else
  return bfloat16_pair(shuffle<every_other<0>>(a, b), shuffle<every_other<1>>(a, b));
#endif
}

// The first `n` values of x, then zeros.
INLINE Words narrow_first(const float* x, Index n) {
  return narrow(load_first(x, n), load_first(x + kLanes, n - kLanes));
}

}  // namespace
}  // namespace hpu_runner
