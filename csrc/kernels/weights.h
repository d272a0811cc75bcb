// From a checkpoint's rows to panels, and back for an embedding's sake.
#pragma once

#include "kernels/layout.h"
#include "kernels/squeeze.h"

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

// Fills one of each pair of vectors.
inline void pack_int8_half(const StoredRow* rows, Index depth, Byte* to) {
  constexpr Index kStepBytes = kPairBytes<Format::kInt8>;
  for (Index at = 0; at < depth; at += kGroup) {
    const Index n = round_up(min(kGroup, depth - at), kRun);
    Byte bytes[kLanes][kGroup];
    for (int r = 0; r < kLanes; ++r) {
      float values[kGroup];
      for (Index i = 0; i < n; i += kLanes) store(values + i, read_stored(rows[r], at + i, depth));
      store(to + 4 * r, quantize_group<false>(values, n, bytes[r], kRun).scale);
    }
    to += kStepBytes;
    for (Index i = 0; i < n; i += kVectorBytes, to += kLanes * kStepBytes) {
      store_steps(to, kStepBytes, [&](int r) { return load<Words>(bytes[r] + i) ^ kWeightOffset; });
    }
  }
}

inline void pack_panel(Format format, const StoredRow* rows, Index depth, Byte* panel) {
  if (format == Format::kInt8) {
    pack_int8_half(rows, depth, panel);
    pack_int8_half(rows + kLanes, depth, panel + kVectorBytes);
    return;
  }
  const Index inputs = step_inputs(format);
  for (Index step = 0; step < count_chunks(format, depth) * kChunkSteps; step += kLanes) {
    const auto read = [&](int r, Index later = 0) {
      return read_stored(rows[r], step * inputs + later, depth);
    };
    if (step_format(format) == Format::kBfloat16) {
      store_steps(panel + step * kVectorBytes, kVectorBytes,
                  [&](int r) { return bfloat16_pair(read(r), read(r + kLanes)); });
      continue;
    }
    for (int half = 0; half < 2; ++half) {
      store_steps(panel + (2 * step + half) * kVectorBytes, 2 * kVectorBytes, [&](int lane) {
        const int r = half * kLanes + lane;
        return inputs == 2 ? narrow(read(r), read(r, kLanes)) : Words(read(r));
      });
    }
  }
}

// `words` is the row's place in the panel's first pair.
inline void add_int8_row(const Byte* words, Index depth, float* out) {
  Index step = 0;
  const auto next_word = [&] { return load<uint32_t>(words + step++ * kPairBytes<Format::kInt8>); };
  float scale = 0;
  for (Index at = 0; at < depth; at += kRun) {
    if (at % kGroup == 0) scale = __builtin_bit_cast(float, next_word());
    Byte bytes[kRun];
    for (Index i = 0; i < kRun; i += 4) store(bytes + i, next_word() ^ kWeightOffset);
    Run run;
    dequantize_run(bytes, scale, run);
    for (Index i = at; i < min(at + kRun, depth); i += kLanes) {
      store_first(out + i, depth - i, load_first(out + i, depth - i) + run[(i - at) / kLanes]);
    }
  }
}

inline void add_bfloat16_row(const Panels& weights, Index panel, Index column, float* out) {
  constexpr Index kInputs = kChunkSteps * step_inputs(Format::kBfloat16);
  constexpr Index kBytes = panel_bytes(Format::kBfloat16, kInputs);
  Expander squeezed = weights.patches ? Expander(weights, panel) : Expander();
  for (Index at = 0; at < weights.depth; at += kInputs) {
    Halves expanded[kBytes / kVectorBytes];
    const Byte* chunk = reinterpret_cast<Byte*>(expanded);
    if (weights.patches) {
      for (Index i = 0; i < kBytes / kVectorBytes; i += 4) squeezed.next(expanded + i);
    } else {
      chunk = weights.data + panel * weights.panel_bytes + at / kInputs * kBytes;
    }
    for (Index i = 0; i < min(kInputs, weights.depth - at); ++i) {
      const Index place = kBfloat16Dots ? 2 * (i / 2 * kPanelWidth + column) + i % 2
                                        : 2 * (i * kLanes + column % kLanes) + column / kLanes;
      out[at + i] += __builtin_bit_cast(float, uint32_t{load<uint16_t>(chunk + 2 * place)} << 16);
    }
  }
}

inline void add_weight_row(const Panels& weights, Index row, float* out) {
  const Index panel = row / kPanelWidth, column = row % kPanelWidth;
  if (weights.format == Format::kBfloat16) return add_bfloat16_row(weights, panel, column, out);
  const Byte* words = weights.data + panel * weights.panel_bytes + 4 * column;
  if (weights.format == Format::kInt8) return add_int8_row(words, weights.depth, out);
  for (Index i = 0; i < weights.depth; ++i) out[i] += load<float>(words + 4 * i * kPanelWidth);
}

}  // namespace
}  // namespace hpu_runner
