// Sums, products, activations, norms and rotations of one row.
#pragma once

#include "kernels/functions.h"
#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

inline void add_scaled(const float* x, const float* y, float y_scale, Index n, float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    const Floats sum = fma(load_first(y + i, n - i), splat(y_scale), load_first(x + i, n - i));
    store_first(out + i, n - i, sum);
  }
}

inline void scale(const float* x, Index n, float factor, float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    store_first(out + i, n - i, load_first(x + i, n - i) * factor);
  }
}

inline void multiply_each(const float* x, const float* y, Index n, float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    store_first(out + i, n - i, load_first(x + i, n - i) * load_first(y + i, n - i));
  }
}

inline void activate_each(Activation activation, const float* x, Index n, float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    store_first(out + i, n - i, activate(activation, load_first(x + i, n - i)));
  }
}

inline void gate_each(Clamp clamp, const float* gate, const float* up, Index n, float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    const Floats y = clamped_gate(clamp, load_first(gate + i, n - i), load_first(up + i, n - i));
    store_first(out + i, n - i, y);
  }
}

inline void normalize(const Norm& norm, const float* x, float* out) {
  const Index n = norm.width;
  float mean = 0;
  if (norm.centered) {
    Floats sum = {};
    for (Index i = 0; i < n; i += kLanes) sum += load_first(x + i, n - i);
    mean = sum_lanes(sum) / n;
  }
  Floats squares = {};
  for (Index i = 0; i < n; i += kLanes) {
    const Floats deviation = load_first(x + i, n - i, mean) - mean;
    squares = fma(deviation, deviation, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / n + norm.eps);
  const float *weight = norm.weight, *bias = norm.bias;
  for (Index i = 0; i < n; i += kLanes) {
    Floats y = (load_first(x + i, n - i) - mean) * factor * load_first(weight + i, n - i);
    if (bias) y += load_first(bias + i, n - i);
    store_first(out + i, n - i, y);
  }
}

// Plain loops, which the compiler turns into vectors.
inline void rotate(float* __restrict x, const float* __restrict cos, const float* __restrict sin,
                   Index pairs, bool interleaved) {
  const auto turn = [&](Index i, float& a, float& b) {
    const float turned = a * cos[i] - b * sin[i];
    b = b * cos[i] + a * sin[i];
    a = turned;
  };
  if (interleaved) {
    for (Index i = 0; i < pairs; ++i) turn(i, x[2 * i], x[2 * i + 1]);
  } else {
    for (Index i = 0; i < pairs; ++i) turn(i, x[i], x[i + pairs]);
  }
}

}  // namespace
}  // namespace hpu_runner
