// The exponential, and the activations that are made of it. All keep a NaN.
#pragma once

#include "kernels/vector.h"

namespace hpu_runner {
namespace {

// Adding this rounds a small float to an integer, which lands in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class... Rest>
INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(constant);
  else return fma(polynomial(x, rest...), x, splat(constant));
}

// For x <= 88, to about 2 ulp. Exactly 1 at 0, and exactly 0 where it would be subnormal.
INLINE Floats exp(Floats x) {
  const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const Floats power = Floats((Words(rounded) << 23) + Words(splat(1)));
  const Floats near_one =
      polynomial(r, 1, 1, 0.49999994f, 0.16666521f, 0.04166839f, 0.00836871f, 0.00138146f);
  return x < -87.0f ? Floats{} : near_one * power;
}

// The same to one part in 10,000, for a result that is about to be rounded to 16 bits.
INLINE Floats rough_exp(Floats x) {
#if defined(__AVX512F__)
  const Floats power = x * 1.44269504f;
  const Floats fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmpnlt_ps_mask(x, splat(-87)),
                                polynomial(fraction, 1, 0.695117f, 0.227645f, 0.077067f), power);
#else
  const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder));
  const Floats fraction = fma(x, splat(1.44269504f), kRounder - rounded);
  const Floats power = Floats((Words(rounded) << 23) + Words(splat(1)));
  return x < -87.0f ? Floats{} : polynomial(fraction, 1, 0.693283f, 0.242211f, 0.055009f) * power;
#endif
}

// x * sigmoid(gate)
INLINE Floats times_sigmoid(Floats x, Floats gate) {
  return gate < -87.0f ? Floats{} : x / (1 + exp(-gate));
}

// With formula 7.1.26 of Abramowitz and Stegun for the normal tail, good to 1e-7.
INLINE Floats gelu(Floats x) {
  const Floats z = max(x, -x) * 0.70710678f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1));
  const Floats series =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats tail = 0.5f * t * series * exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE Floats clamped_gate(Clamp clamp, Floats gate, Floats up) {
  const Floats limit = splat(clamp.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return times_sigmoid(gate, gate * clamp.slope) * (up + 1);
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone: break;
    case Activation::kSilu: return times_sigmoid(x, x);
    case Activation::kGelu: return gelu(x);
    case Activation::kGeluTanh:
      return times_sigmoid(x, x * polynomial(x * x, 1.59576912f, 0.07135482f));
    case Activation::kRelu: return max(Floats{}, x);
    case Activation::kTanh: return times_sigmoid(splat(2), 2 * x) - 1;
  }
  return x;
}

}  // namespace
}  // namespace hpu_runner
