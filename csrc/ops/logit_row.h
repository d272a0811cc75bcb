// Questions about one row of logits. None sorts it: each first rules out most slices of the row by
// their maxima, and a cutoff is found by partitioning.
#pragma once

#include <span>

#include "ops/pass.h"
#include "runtime/support.h"

namespace hpu_runner {

struct Truncation {
  float temperature, min_p, top_p;
  Index top_k;
};

// Copies the logits, with -inf added to those whose bit is 0. So a NaN or +inf among them shows.
void apply_bitmask(const float* logits, Index size, IntSpan bitmask, float* out);

class LogitRow {
 public:
  static Index scratch_floats(Index size);

  LogitRow(const Kernels& kernels, const float* logits, Index size, float* scratch);

  // No NaN, no +inf, and not all -inf. The questions below need that.
  bool finite() const { return finite_; }
  float largest() const { return largest_; }

  // Ask these before any edit.
  float log_total();                         // of exp(logit - largest)
  void find_top(std::span<int32_t> tokens);  // likeliest first, then lowest id

  // Edits go to a copy of the token's slice, and count once they are settled.
  float& edit(Index token);
  void keep_only(IntSpan bitmask);  // before any other edit
  void settle_edits();

  Index argmax() const;
  Index draw(const Truncation& truncation, float noise);

 private:
  Index slice_size(Index slice) const;
  const float* slice_logits(Index slice) const;
  void find_largest();
  float cutoff(const float* values, Index n, float floor, double enough, bool by_mass);
  Index walk(float least_peak, float floor, float noise);

  const Kernels& kernels_;
  const float* logits_;
  Index size_, slices_;
  float *maxima_, *peaks_;                     // by slice: the largest logit, and its weight
  Byte* is_copied_;                            // by slice
  float *copies_, *weights_, *partitions_[2];  // each as long as the row
  float largest_;
  bool finite_;
};

}  // namespace hpu_runner
