#include "ops/logit_row.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace hpu_runner {
namespace {

// Floats in a scratch array of about n.
Index room(Index n) { return (ceil_div(n, kSlice) + 1) * kSlice; }

// The floor of a test for "above" that lets `least` itself pass.
float just_below(float least) { return std::nextafter(least, -INFINITY); }

// For each byte of a bitmask, what its eight logits gain.
constexpr auto kBans = [] {
  std::array<std::array<float, 8>, 256> bans{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0; bit < 8; ++bit) bans[byte][bit] = byte >> bit & 1 ? 0 : -INFINITY;
  }
  return bans;
}();

}  // namespace

void apply_bitmask(const float* __restrict logits, Index size, IntSpan bitmask,
                   float* __restrict out) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(bitmask.data());
  Index at = 0;
  for (; at + 8 <= size; at += 8) {
    const auto bans = kBans[*bytes++];
    for (int bit = 0; bit < 8; ++bit) out[at + bit] = logits[at + bit] + bans[bit];
  }
  for (; at < size; ++at) out[at] = logits[at] + kBans[*bytes][at % 8];
}

Index LogitRow::scratch_floats(Index size) {
  return 3 * room(ceil_div(size, kSlice)) + 4 * room(size);
}

LogitRow::LogitRow(const Kernels& kernels, const float* logits, Index size, float* scratch)
    : kernels_(kernels), logits_(logits), size_(size), slices_(ceil_div(size, kSlice)) {
  const auto take = [&](Index n) { return std::exchange(scratch, scratch + room(n)); };
  maxima_ = take(slices_), peaks_ = take(slices_);
  is_copied_ = reinterpret_cast<Byte*>(take(slices_));
  copies_ = take(size), weights_ = take(size), partitions_[0] = take(size),
  partitions_[1] = take(size);
  std::fill_n(is_copied_, slices_, false);
  finite_ = kernels.slice_maxima(logits, size, maxima_);
  find_largest();
}

void LogitRow::find_largest() {
  largest_ = *std::max_element(maxima_, maxima_ + slices_);
  finite_ &= largest_ > -INFINITY;
}

Index LogitRow::slice_size(Index slice) const { return std::min(kSlice, size_ - slice * kSlice); }

const float* LogitRow::slice_logits(Index slice) const {
  return (is_copied_[slice] ? copies_ : logits_) + slice * kSlice;
}

float& LogitRow::edit(Index token) {
  const Index slice = token / kSlice;
  if (!std::exchange(is_copied_[slice], true)) {
    std::copy_n(logits_ + slice * kSlice, slice_size(slice), copies_ + slice * kSlice);
  }
  return copies_[token];
}

void LogitRow::keep_only(IntSpan bitmask) {
  std::fill_n(is_copied_, slices_, true);
  apply_bitmask(logits_, size_, bitmask, copies_);
}

void LogitRow::settle_edits() {
  for (Index slice = 0; slice < slices_; ++slice) {
    if (is_copied_[slice]) {
      finite_ &= kernels_.slice_maxima(slice_logits(slice), slice_size(slice), maxima_ + slice);
    }
  }
  find_largest();
}

Index LogitRow::argmax() const {
  const Index slice = std::find(maxima_, maxima_ + slices_, largest_) - maxima_;
  const float* logits = slice_logits(slice);
  return slice * kSlice + (std::find(logits, logits + slice_size(slice), largest_) - logits);
}

// Of the values above `floor`, those stay whose betters do not yet amount to `enough`, in number or
// by mass. Returns the floor that lets just those pass.
float LogitRow::cutoff(const float* values, Index n, float floor, double enough, bool by_mass) {
  float low = floor, high = INFINITY;  // the values in between are still undecided
  for (int round = 0; n > 0; ++round) {
    float samples[9];
    for (Index i = 0; i < 9; ++i) samples[i] = values[(2 * i + 1) * n / 18];
    std::nth_element(samples, samples + 4, samples + 9);
    if (const float pivot = samples[4]; pivot > low) {
      const Tally upper = kernels_.tally_above(values, n, just_below(pivot));
      const double amount = by_mass ? upper.sum : upper.count;
      if (amount >= enough) {
        low = pivot, floor = just_below(pivot);
      } else {
        high = pivot, enough -= amount;
      }
    }
    n = kernels_.keep_between(values, n, low, high, partitions_[round % 2]);
    values = partitions_[round % 2];
  }
  return floor;
}

Index LogitRow::draw(const Truncation& truncation, float noise) {
  const auto [temperature, min_p, top_p, top_k] = truncation;
  const bool has_top_k = top_k > 0 && top_k < size_;

  // Each slice's peak is one of the weights, so the k-th peak is a floor for the k-th weight.
  float floor = min_p > 0 ? just_below(std::min(min_p, 1.0f)) : 0;
  kernels_.exponentiate(maxima_, slices_, largest_, temperature, peaks_);
  if (has_top_k) floor = cutoff(peaks_, slices_, floor, top_k, false);
  const float least_peak = floor;
  Index n = 0;
  for (Index slice = 0; slice < slices_; ++slice) {
    if (!(peaks_[slice] > least_peak)) continue;
    kernels_.exponentiate(slice_logits(slice), slice_size(slice), largest_, temperature,
                          weights_ + n);
    n += slice_size(slice);
  }

  if (has_top_k) floor = cutoff(weights_, n, floor, top_k, false);
  if (top_p < 1) {
    // Weights below an even share of the mass that must go cannot add up to it, so they all go.
    const double total = kernels_.tally_above(weights_, n, floor).sum;
    floor = std::max<float>(floor, 0.99 * (1 - top_p) * total / n);
    floor = cutoff(weights_, n, floor, top_p * total, true);
  }

  return walk(least_peak, floor, noise);
}

// The token at which the running sum of the weights above `floor` exceeds `noise` times their
// total. `weights_` holds the slices whose peak is above `least_peak`.
Index LogitRow::walk(float least_peak, float floor, float noise) {
  float* masses = partitions_[0];
  double total = 0;
  for (Index slice = 0, at = 0; slice<slices_; at += peaks_[slice++]> least_peak ? kSlice : 0) {
    const Index n = peaks_[slice] > floor ? slice_size(slice) : 0;
    total += masses[slice] = n ? kernels_.tally_above(weights_ + at, n, floor).sum : 0;
  }
  double left = noise * total;
  Index slice = 0, at = 0;
  for (; slice < slices_ && masses[slice] <= left; ++slice) {
    left -= masses[slice];
    if (peaks_[slice] > least_peak) at += kSlice;
  }
  if (slice == slices_ || masses[slice] == 0) return argmax();  // the options made no sense

  Index token = 0;  // if rounding leaves a little over, it is the slice's last
  for (Index i = 0; i < slice_size(slice) && !(left < 0); ++i) {
    if (weights_[at + i] > floor) token = slice * kSlice + i, left -= weights_[at + i];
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
  const float floor = cutoff(maxima_, slices_, -INFINITY, wanted, false);
  const auto likelier = [&](int32_t a, int32_t b) { return logits_[a] > logits_[b]; };
  Index found = 0;
  for (Index slice = 0; slice < slices_; ++slice) {
    if (maxima_[slice] < floor) continue;
    for (Index id = slice * kSlice; id < slice * kSlice + slice_size(slice); ++id) {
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
