#include "ops/logit_row.h"

#include <algorithm>
#include <cmath>

namespace hpu_runner {
namespace {

// Floats in a scratch array of about n.
Index room(Index n) { return (ceil_div(n, kStrip) + 1) * kStrip; }

// The floor of a test for "above" that lets `least` itself pass.
float just_below(float least) { return std::nextafter(least, -INFINITY); }

}  // namespace

Index LogitRow::scratch_floats(Index size) {
  return 2 * room(ceil_div(size, kStrip)) + 3 * room(size);
}

LogitRow::LogitRow(const Kernels& kernels, const float* logits, Index size, float* scratch)
    : kernels_(kernels), logits_(logits), size_(size), strips_(ceil_div(size, kStrip)) {
  maxima_ = scratch;
  peaks_ = maxima_ + room(strips_);
  weights_ = peaks_ + room(strips_);
  partitions_[0] = weights_ + room(size);
  partitions_[1] = partitions_[0] + room(size);
  sound_ = kernels.strip_maxima(logits, size, maxima_);
  largest_ = *std::max_element(maxima_, maxima_ + strips_);
  sound_ &= largest_ > -INFINITY;
}

Index LogitRow::strip_size(Index strip) const { return std::min(kStrip, size_ - strip * kStrip); }

Index LogitRow::argmax() const {
  const Index strip = std::find(maxima_, maxima_ + strips_, largest_) - maxima_;
  return std::find(logits_ + strip * kStrip, logits_ + size_, largest_) - logits_;
}

// Of the values above `floor`, those stay whose betters do not yet amount to `enough`, in number or
// by mass. Returns the floor that lets just those pass.
float LogitRow::cutoff(const float* values, Index n, float floor, double enough, bool by_mass) {
  const auto amount_above = [&](float least) {
    const Tally tally = kernels_.tally_above(values, n, least);
    return by_mass ? tally.sum : double(tally.count);
  };
  float ceiling = INFINITY;  // the least that is known to stay
  for (int round = 0; n > 0; ++round) {
    float samples[9];
    for (Index i = 0; i < 9; ++i) samples[i] = values[(2 * i + 1) * n / 18];
    std::nth_element(samples, samples + 4, samples + 9);
    const float pivot = std::max(samples[4], floor);
    if (pivot > floor) {
      if (amount_above(pivot) >= enough) {
        floor = pivot;
      } else {
        ceiling = pivot;
        enough -= amount_above(just_below(pivot));
        if (enough <= 0) return just_below(pivot);
      }
    }
    n = kernels_.keep_between(values, n, floor, ceiling, partitions_[round % 2]);
    values = partitions_[round % 2];
  }
  return floor;
}

Index LogitRow::draw(const Truncation& truncation, float noise) {
  const auto [temperature, min_p, top_p, top_k] = truncation;
  const bool has_top_k = top_k > 0 && top_k < size_;

  // Each strip's peak is one of the weights, so the k-th peak is a floor for the k-th weight.
  float floor = min_p > 0 ? just_below(std::min(min_p, 1.0f)) : 0;
  kernels_.exponentiate(maxima_, strips_, largest_, temperature, peaks_);
  if (has_top_k) floor = cutoff(peaks_, strips_, floor, top_k, false);
  const float least_peak = floor;
  Index n = 0;
  for (Index strip = 0; strip < strips_; ++strip) {
    if (peaks_[strip] <= least_peak) continue;
    kernels_.exponentiate(logits_ + strip * kStrip, strip_size(strip), largest_, temperature,
                          weights_ + n);
    n += strip_size(strip);
  }

  if (has_top_k) floor = cutoff(weights_, n, floor, top_k, false);
  if (top_p < 1) {
    floor = cutoff(weights_, n, floor, top_p * kernels_.tally_above(weights_, n, floor).sum, true);
  }

  // Walk strip by strip, then token by token. Rounding may leave a little over at the end.
  double left = noise * kernels_.tally_above(weights_, n, floor).sum;
  const float *weights = weights_, *chosen_weights = nullptr;
  Index chosen = 0;
  for (Index strip = 0; strip < strips_; ++strip) {
    if (peaks_[strip] <= least_peak) continue;
    if (peaks_[strip] > floor) {
      const double mass = kernels_.tally_above(weights, strip_size(strip), floor).sum;
      chosen = strip, chosen_weights = weights;
      if (mass > left) break;
      left -= mass;
    }
    weights += kStrip;
  }
  if (chosen_weights != weights) left = INFINITY;
  Index token = argmax();
  for (Index i = 0; chosen_weights && i < strip_size(chosen) && left >= 0; ++i) {
    if (chosen_weights[i] > floor) token = chosen * kStrip + i, left -= chosen_weights[i];
  }
  return token;
}

float LogitRow::log_total() {
  kernels_.exponentiate(logits_, size_, largest_, 1, weights_);
  return std::log(kernels_.tally_above(weights_, size_, 0).sum);
}

void LogitRow::find_top(std::span<int32_t> tokens) {
  const Index wanted = tokens.size();
  if (wanted == 0) return;
  const float floor = cutoff(maxima_, strips_, -INFINITY, wanted, false);
  const auto likelier = [&](int32_t a, int32_t b) { return logits_[a] > logits_[b]; };
  Index found = 0;
  for (Index strip = 0; strip < strips_; ++strip) {
    if (maxima_[strip] < floor) continue;
    for (Index id = strip * kStrip; id < strip * kStrip + strip_size(strip); ++id) {
      if (found == wanted && !likelier(id, tokens.back())) continue;
      found = std::min(found + 1, wanted);
      const auto last = tokens.begin() + found - 1;
      const auto place = std::upper_bound(tokens.begin(), last, id, likelier);
      std::move_backward(place, last, last + 1);
      *place = id;
    }
  }
}

}  // namespace hpu_runner
