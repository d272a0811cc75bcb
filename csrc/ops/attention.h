// An attention block in one op, as `specs.AttentionSpec` describes it. One projection yields
// [queries | keys | values], and one sweep norms, rotates and caches them.
#pragma once

#include "ops/attend.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/rotary.h"

namespace hpu_runner {

class Attention final : public Op {
 public:
  struct Parts {
    std::shared_ptr<Linear> projection;  // of queries alone, in a layer with no keys of its own
    std::shared_ptr<AddNorm> query_norm, key_norm;  // or null
    std::shared_ptr<Rotary> rotary;                 // or null
    std::shared_ptr<Attend> attend;
    std::shared_ptr<Linear> output;
  };

  explicit Attention(Parts parts);

  void run(const Step& step, Operands in, Operands out) override;

 private:
  // Writes the cache. Each row of the result begins with its queries: normed, rotated and scaled.
  Matrix project(const Pass& pass, Matrix x) const;

  Parts parts_;
};

}  // namespace hpu_runner
