// How float keys and values lie in a block, in 32-bit words of `kWordValues` neighbouring values.
//
//   keys    [bundle][word][key]   a bundle is a vector of keys, so that each score has a lane
//   values  [value][word]
//
// Where the block size is no multiple of a vector, keys lie like values, and are bundled when read.
// Latents lie like values too, each padded with zeros to whole vectors.
#pragma once

#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

INLINE bool holds_latents(const HeadCache& cache) { return cache.values_offset == 0; }

INLINE bool keys_are_bundled(const HeadCache& cache) {
  return cache.block_size % kLanes == 0 && !holds_latents(cache);
}

template <class F>
constexpr Index word_bytes(Index head_dim) {
  return 4 * ceil_div(head_dim, F::kWordValues);
}

template <class F>
void write_words(const HeadCache& cache, const float* x, Byte* to, Index stride) {
  const Index n = cache.head_dim, count = cache.vector_bytes / 4;
  for (Index at = 0; at < count; at += kLanes) {
    const Words words = F::to_words(x + F::kWordValues * at, n - F::kWordValues * at);
    if (stride == 4 && at + kLanes <= count) {
      store(to + 4 * at, words);
    } else {
      for (Index i = 0; i < min<Index>(kLanes, count - at); ++i) {
        store(to + (at + i) * stride, +words[i]);
      }
    }
  }
}

template <class F>
void write_cache(const HeadCache& cache, Index slot, const float* key, const float* value) {
  Byte* block = cache.data + slot / cache.block_size * cache.block_bytes;
  const Index offset = slot % cache.block_size,
              lane = keys_are_bundled(cache) ? offset % kLanes : 0;
  write_words<F>(cache, key, block + (offset - lane) * cache.vector_bytes + 4 * lane,
                 keys_are_bundled(cache) ? kVectorBytes : 4);
  if (holds_latents(cache)) return;
  write_words<F>(cache, value, block + cache.values_offset + offset * cache.vector_bytes, 4);
}

// Sets values[i] to the value at position `begin + i`.
inline void locate_values(const HeadCache& cache, Blocks blocks, Index begin, Index count,
                          const Byte** values) {
  const Index size = cache.block_size, step = cache.vector_bytes;
  Index offset = begin % size;
  const int32_t* id = blocks.ids + (begin / size - blocks.first_column);
  for (Index i = 0; i < count; offset = 0) {
    const Byte* value =
        cache.data + *id++ * cache.block_bytes + cache.values_offset + offset * step;
    for (const Index end = min(count, i + size - offset); i < end; ++i, value += step) {
      values[i] = value;
    }
  }
}

// The same from `begin` up to `end` of the segment at `base`, and back to the start of a bundle.
// Blocks before that of `begin` may be gone, so there its own value stands in.
INLINE void locate_segment(const HeadCache& cache, Blocks blocks, Index base, Index begin,
                           Index end, const Byte** values) {
  const Index bundle = begin & -kLanes, first = keys_are_bundled(cache) ? bundle : begin;
  locate_values(cache, blocks, base + first, end - first, values + first);
  for (Index i = bundle; i < first; ++i) values[i] = values[first];
}

// The bundle of keys that goes with `count` values. It is put together in `spare` if need be.
INLINE const Byte* key_bundle(const HeadCache& cache, const Byte* const* values, Index count,
                              Byte* spare) {
  if (keys_are_bundled(cache)) return values[0] - cache.values_offset;
  for (Index lane = 0; lane < kLanes; ++lane) {
    const Byte* key = values[min(lane, count - 1)] - cache.values_offset;
    for (Index at = 0; at < cache.vector_bytes; at += 4) {
      store(spare + at * kLanes + 4 * lane, load<uint32_t>(key + at));
    }
  }
  return spare;
}

}  // namespace
}  // namespace hpu_runner
