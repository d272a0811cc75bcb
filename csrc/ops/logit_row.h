// Questions about one row of logits. None sorts it: each first rules out most strips of the row by
// their maxima, and a cutoff is found by partitioning.
#pragma once

#include <span>

#include "runtime/support.h"

namespace hpu_runner {

struct Truncation {
  float temperature, min_p, top_p;
  Index top_k;
};

class LogitRow {
 public:
  static Index scratch_floats(Index size);

  LogitRow(const Kernels& kernels, const float* logits, Index size, float* scratch);

  bool sound() const { return sound_; }  // no NaN, no +inf, and not all -inf; all below need it
  Index argmax() const;
  Index draw(const Truncation& truncation, float noise);
  Index count_above(float logit) const { return kernels_.tally_above(logits_, size_, logit).count; }
  void find_top(std::span<int32_t> tokens);  // likeliest first, then lowest id

  float largest() const { return largest_; }
  float log_total();  // of exp(logit - largest)

 private:
  Index strip_size(Index strip) const;
  float cutoff(const float* values, Index n, float floor, double enough, bool by_mass);
  Index walk(float least_peak, float floor, float noise);

  const Kernels& kernels_;
  const float* logits_;
  Index size_, strips_;
  float *maxima_, *peaks_, *weights_, *partitions_[2];
  float largest_;
  bool sound_;
};

}  // namespace hpu_runner
