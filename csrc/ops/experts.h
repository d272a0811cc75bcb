// A mixture of experts, as `specs.ExpertsSpec` describes it.
#pragma once

#include "ops/mlp.h"

namespace hpu_runner {

class Experts final : public Op {
 public:
  Experts(std::shared_ptr<Linear> router, std::vector<std::shared_ptr<Mlp>> experts,
          Index first_expert, Index top_k, bool normalize, std::span<const float> routing_bias);

  void run(const Step&, Operands in, Operands out) override;

 private:
  struct Choice {
    Index expert;
    float weight;
  };

  void choose(float* logits, Choice* choices) const;

  std::shared_ptr<Linear> router_;
  std::vector<std::shared_ptr<Mlp>> experts_;
  Index first_expert_, top_k_;
  bool normalize_;
  std::vector<float> routing_bias_;
};

}  // namespace hpu_runner
