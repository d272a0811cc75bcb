// Reading the rows of weights that a checkpoint stores, to pack them into panels.
#pragma once

#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

INLINE Floats widen_float16(Words half) {
  const Words magnitude = (half & 0x7fff) << 13;
  const Words normal = magnitude + (112 << 23);
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = magnitude < (1 << 23) ? subnormal : normal;
  return Floats((magnitude < (31 << 23) ? finite : magnitude | 0x7f800000) | (half & 0x8000) << 16);
}

// A vector of `row` from input `at` on, with zeros past its `depth`.
INLINE Floats read_stored(const StoredRow& row, Index at, Index depth) {
  using HalfVector = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  if (!row.data || at >= depth) return Floats{};
  const Index n = min<Index>(depth - at, kLanes);
  const Byte* from = row.data + at * row.stride;
  const auto read = [&]<class V, class T>(V, T) {
    if (n == kLanes && row.stride == sizeof(T)) return load<V>(from);
    T values[kLanes] = {};
    for (Index i = 0; i < n; ++i) values[i] = load<T>(from + i * row.stride);
    return load<V>(values);
  };
  if (row.type == Stored::kFloat32) return read(Floats{}, float{});
  const Words half = __builtin_convertvector(read(HalfVector{}, uint16_t{}), Words);
  return row.type == Stored::kBfloat16 ? Floats(half << 16) : widen_float16(half);
}

// Takes a vector of steps from each of a vector of rows, and stores them step by step.
template <class Read>
INLINE void store_steps(Byte* to, Index step_bytes, Read read_row) {
  Words square[kLanes];
  for (int r = 0; r < kLanes; ++r) square[r] = read_row(r);
  transpose(square);
  for (int step = 0; step < kLanes; ++step) store(to + step * step_bytes, square[step]);
}

}  // namespace
}  // namespace hpu_runner
