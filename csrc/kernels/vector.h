// The vector types that every kernel is written over. All that differs between paths is here.
//
// Arithmetic, comparisons and `mask ? a : b` come with the compiler's vector extension. It never
// fuses or reorders them (-ffp-contract=off), so the source fixes the rounding of every result.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/kernels.h"

#define INLINE inline __attribute__((always_inline))
#define KERNEL __attribute__((noinline))  // an inner loop, with all the registers to itself
#define UNROLL _Pragma("GCC unroll 16")   // so that an array of vectors can live in registers

namespace hpu_runner {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr Index kVectorBytes = 4 * kLanes;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = Byte __attribute__((vector_size(kVectorBytes)));

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// These two touch the first n lanes alone. n may be negative, or more than a vector holds.
INLINE Floats load_first(const float* from, Index n, float rest = 0) {
  if (__builtin_expect(n >= kLanes, true)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < n ? from[i] : rest;
  return load(lanes);
}

INLINE void store_first(float* to, Index n, Floats value) {
  if (__builtin_expect(n >= kLanes, true)) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  if (n > 0) std::memcpy(to, lanes, n * sizeof(float));
}

// Asks for a line in the second-level cache. Any address will do, so it is an integer.
INLINE void prefetch(const void* base, Index offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

// The same for a line that will be written, which other cores must first give up.
INLINE void prefetch_to_write(const void* base, Index offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), 1, 2);
}

// Lane i of the result is lane `pick(i)` of a and b laid end to end.
template <auto pick, class V>
INLINE V shuffle(V a, V b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, pick(i)...);
#else
    return __builtin_shuffle(a, b, Ints{pick(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// a * b + c
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Whether one instruction adds to each lane the dot product of two bfloat16 with two more.
#if defined(__AVX512BF16__)
constexpr bool kBfloat16Dots = true;
#else
constexpr bool kBfloat16Dots = false;
#endif

// Adds a times one word of x to each lane. Words are floats, or with `kInDots`, two bfloat16.
template <bool kInDots>
INLINE Floats add_product(Floats sums, Floats a, const void* x) {
#if defined(__AVX512BF16__)
  if constexpr (kInDots) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(Words{} + load<uint32_t>(x)));
  }
#endif
  return fma(a, splat(load<float>(x)), sums);
}

// The same with a word of its own for each lane.
template <bool kInDots>
INLINE Floats add_products(Floats sums, Floats a, Floats b) {
#if defined(__AVX512BF16__)
  if constexpr (kInDots) return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#endif
  return fma(a, b, sums);
}

// x86 multiplies unsigned by signed bytes, so there weights are stored with an offset. Without VNNI
// it also adds bytes 0 and 1, and 2 and 3, in 16 bits: such a pair of x must sum to at most 128.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kOffsetWeights = true, kLimitPairs = false;
#elif defined(__AVX2__)
constexpr bool kOffsetWeights = true, kLimitPairs = true;
#else
constexpr bool kOffsetWeights = false, kLimitPairs = false;
#endif

// Adds to each lane the dot product of its four bytes of weights and of x. x never holds -128.
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints x) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(x)));
#elif defined(__AVX512F__)
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(x));
  return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(x));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  const auto low = [](Ints v) { return Shorts(Halves(v) << 8) >> 8; };
  const auto high = [](Ints v) { return Shorts(v) >> 8; };
  const Words pairs = Words(low(weights) * low(x) + high(weights) * high(x));
  return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

// Adds to each lane the dot product of its two 16-bit integers of a and of b. Sums may wrap.
INLINE Words dot_shorts(Words sums, Shorts a, Shorts b) {
#if defined(__AVX512VNNI__)
  return Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Words(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX512F__)
  return sums + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sums + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sums + Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Shorts v) { return Ints(Words(v) << 16) >> 16; };
  return sums + Words(low(a) * low(b)) + Words((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// table[index] for each byte, where the table repeats 16 bytes.
INLINE Bytes look_up(Bytes table, Bytes indexes) {
#if defined(__AVX512F__)
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indexes)));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indexes)));
#elif defined(__aarch64__)
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indexes)));
#else
  for (int i = 0; i < kVectorBytes; ++i) indexes[i] = table[indexes[i]];
  return indexes;
#endif
}

// table[index % 128] for each byte.
template <class V>
INLINE V look_up_128(const Byte* table, V indexes) {
#if defined(__AVX512VBMI__)
  return V(
      _mm512_permutex2var_epi8(load<__m512i>(table), __m512i(indexes), load<__m512i>(table + 64)));
#else
  for (int i = 0; i < kVectorBytes; ++i) indexes[i] = table[indexes[i] % 128];
  return indexes;
#endif
}

// A byte for each lane of `Shorts` or `Ints`. GCC would widen them piece by piece.
template <class V>
INLINE V load_signed_bytes(const Byte* from) {
  [[maybe_unused]] constexpr bool kShorts = std::is_same_v<V, Shorts>;
#if defined(__AVX512F__)
  if constexpr (kShorts) return V(_mm512_cvtepi8_epi16(load<__m256i>(from)));
  else return V(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (kShorts) return V(_mm256_cvtepi8_epi16(load<__m128i>(from)));
  else return V(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  using Eight = int8_t __attribute__((vector_size(8)));
  using Four = int8_t __attribute__((vector_size(4)));
  return __builtin_convertvector(load<std::conditional_t<kShorts, Eight, Four>>(from), V);
#endif
}

// Stores the lanes that lie strictly between low and high, and counts them. Writes a whole vector.
INLINE int store_between(float* to, Floats x, Floats low, Floats high) {
#if defined(__AVX512F__)
  const __mmask16 kept = _mm512_mask_cmplt_ps_mask(_mm512_cmplt_ps_mask(low, x), x, high);
  store(to, _mm512_maskz_compress_ps(kept, x));
  return __builtin_popcount(kept);
#elif defined(__AVX2__)
  static constexpr struct Orders {
    uint32_t of[256] = {};  // for each mask, its lanes' numbers in four bits each
    constexpr Orders() {
      for (int mask = 0; mask < 256; ++mask)
        for (int lane = 7; lane >= 0; --lane) {
          if (mask >> lane & 1) of[mask] = of[mask] << 4 | lane;
        }
    }
  } kOrders;
  const int kept = _mm256_movemask_ps(Floats((low < x) & (x < high)));
  const Words order = (Words{} + kOrders.of[kept]) >> Words{0, 4, 8, 12, 16, 20, 24, 28};
  store(to, _mm256_permutevar8x32_ps(x, __m256i(order)));
  return __builtin_popcount(kept);
#else
  int count = 0;
  for (int i = 0; i < kLanes; ++i) {
    to[count] = x[i];
    count += (low[i] < x[i]) & (x[i] < high[i]);
  }
  return count;
#endif
}

}  // namespace
}  // namespace hpu_runner
