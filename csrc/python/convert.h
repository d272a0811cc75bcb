// From NumPy arrays, and the dataclasses that hold them, to spans.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "ops/linear.h"
#include "ops/sampler.h"

namespace hpu_runner {

namespace nb = nanobind;

template <class T, class... Shape>
using Out = nb::ndarray<T, nb::c_contig, nb::device::cpu, Shape...>;
template <class T, class... Shape>
using In = Out<const T, Shape...>;
using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

template <class Array>
auto span_of(const Array& array) {
  return std::span(array.data(), array.size());
}

inline Matrix matrix_of(const Out<float, nb::ndim<2>>& array) {
  return {array.data(), Index(array.shape(0)), Index(array.shape(1))};
}

// NumPy has no bfloat16 of its own, so that comes as uint16.
inline StoredMatrix stored_matrix(const Weights& weights) {
  constexpr nb::dlpack::dtype kHalf = {uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  const auto dtype = weights.dtype();
  const Stored type = dtype == kHalf     ? Stored::kFloat16
                      : dtype.bits == 16 ? Stored::kBfloat16
                                         : Stored::kFloat32;
  require(dtype == kHalf || dtype == nb::dtype<uint16_t>() || dtype == nb::dtype<float>(),
          "weights must be float32, float16 or bfloat16");
  const Index size = weights.itemsize();
  return {static_cast<const Byte*>(weights.data()),
          Index(weights.shape(0)),
          Index(weights.shape(1)),
          weights.stride(0) * size,
          weights.stride(1) * size,
          type};
}

// The codes of a `codes.Codes`. Its arrays are never converted, so it keeps them alive.
inline StoredMatrix stored_codes(nb::handle part) {
  const auto codes = nb::cast<In<Byte, nb::ndim<2>>>(part.attr("codes"), false);
  const auto scales = nb::cast<In<float, nb::ndim<2>>>(part.attr("scales"), false);
  const auto zero_points = nb::cast<In<int8_t, nb::ndim<2>>>(part.attr("zero_points"), false);
  require(scales.shape(0) == codes.shape(0) && zero_points.shape(0) == codes.shape(0) &&
              zero_points.shape(1) == scales.shape(1),
          "the scales do not fit their codes");
  const Index rows = codes.shape(0), depth = codes.shape(1), groups = scales.shape(1);
  return {codes.data(),      rows, depth, depth, 1, Stored::kCodes, groups, scales.data(),
          zero_points.data()};
}

// Reads array fields by name, and keeps the arrays alive. None is an empty array.
class Fields {
 public:
  Fields() { held_.reserve(32); }

  IntSpan ints(nb::handle object, const char* name) { return read<const int32_t>(object, name); }
  IntSpan ints(const nb::object& array) { return hold<const int32_t>(array); }
  FloatSpan floats(nb::handle object, const char* name) { return read<const float>(object, name); }

  Part part(nb::handle part, Index group) {
    if (nb::len(nb::getattr(part, "token_starts")) == 0) {
      return {.num_tokens = nb::cast<Index>(part.attr("num_tokens"))};
    }
    const nb::object view = part.attr("blocks")[group];
    return {ints(part, "token_starts"),
            ints(part, "token_counts"),
            ints(part, "context_lens"),
            ints(part, "source_lens"),
            ints(view, "block_starts"),
            ints(view, "block_counts"),
            ints(view, "block_list"),
            ints(view, "first_columns"),
            nb::cast<Index>(part.attr("num_tokens"))};
  }

  TokenTable table(nb::handle table) {
    if (table.is_none()) return {};
    return {ints(table, "starts"), ints(table, "tokens"), floats(table, "values")};
  }

  Sampling sampling(nb::handle meta) {
    return {.temperature = floats(meta, "temperature"),
            .top_p = floats(meta, "top_p"),
            .min_p = floats(meta, "min_p"),
            .noise = floats(meta, "noise"),
            .repetition_penalty = floats(meta, "repetition_penalty"),
            .presence_penalty = floats(meta, "presence_penalty"),
            .frequency_penalty = floats(meta, "frequency_penalty"),
            .top_k = ints(meta, "top_k"),
            .forced = ints(meta, "forced"),
            .bitmask = ints(meta, "bitmask"),
            .allowed = ints(meta, "allowed"),
            .bias = table(meta.attr("bias")),
            .history = table(meta.attr("history"))};
  }

  Samples samples(nb::handle samples) {
    return {.tokens = read<int32_t>(samples, "tokens"),
            .ranks = read<int32_t>(samples, "ranks"),
            .top_tokens = read<int32_t>(samples, "top_tokens"),
            .logprobs = read<float>(samples, "logprobs"),
            .top_logprobs = read<float>(samples, "top_logprobs")};
  }

 private:
  template <class T>
  std::span<T> read(nb::handle object, const char* name) {
    return hold<T>(object.attr(name));
  }

  template <class T>
  std::span<T> hold(const nb::object& field) {
    if (field.is_none()) return {};
    const auto array = nb::cast<Out<T>>(field, /*convert=*/std::is_const_v<T>);
    held_.emplace_back(array);
    return span_of(array);
  }

  std::vector<nb::ndarray<nb::ro>> held_;
};

}  // namespace hpu_runner
