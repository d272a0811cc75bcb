// Reading the rows of weights that a checkpoint stores, to pack them into panels.
#pragma once

#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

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

// The `n` weights from there on, which are whole vectors.
INLINE void read_stored(const StoredRow& row, Index at, Index n, Index depth, float* out) {
  for (Index i = 0; i < n; i += kLanes) store(out + i, read_stored(row, at + i, depth));
}

// A vector of the bytes of a row of codes, likewise.
INLINE Words read_codes(const StoredRow& row, Index at, Index depth) {
  Words codes = {};
  if (!row.data || at >= depth) return codes;
  if (at + kVectorBytes <= depth) return load<Words>(row.data + at);
  std::memcpy(&codes, row.data + at, depth - at);
  return codes;
}

struct StoredScale {
  float scale;
  int zero_point;
};

INLINE StoredScale read_scale(const StoredRow& row, Index group, const Panels& weights) {
  if (!row.data || group * weights.coding->group >= weights.depth) return {};
  return {row.scales[group], row.zero_points[group]};
}

// Adds to `shares` the square of each weight of a row, over the sum of those squares.
inline void add_shares(const StoredRow& row, Index depth, float* shares) {
  Floats squares = {};
  for (Index at = 0; at < depth; at += kLanes) {
    const Floats weights = read_stored(row, at, depth);
    squares = fma(weights, weights, squares);
  }
  const float sum = sum_lanes(squares);
  if (!(sum > 1e-30f && sum < kInfinity)) return;
  for (Index at = 0; at < depth; at += kLanes) {
    const Floats weights = read_stored(row, at, depth),
                 before = load_first(shares + at, depth - at);
    store_first(shares + at, depth - at, fma(weights, weights * (1 / sum), before));
  }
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
