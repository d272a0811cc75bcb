// A mixture of experts, in two ops: the router's weights, and the sum of experts under them.
#pragma once

#include "ops/mlp.h"

namespace hpu_runner {

// x -> each expert's weight, which is 0 unless it is chosen. See `specs.RouteSpec`.
class Route final : public Op {
 public:
  Route(std::shared_ptr<Linear> router, Index top_k, bool normalize,
        std::span<const float> routing_bias);

  void run(const Step&, Operands in, Operands out) override;

 private:
  void choose(float* logits, float* weights) const;

  std::shared_ptr<Linear> router_;
  Index top_k_;
  bool normalize_;
  std::vector<float> routing_bias_;
};

// (x, weights) -> the weighted sum of the experts. Each runs on the tokens that give it a weight.
class MixExperts final : public Op {
 public:
  MixExperts(std::shared_ptr<Machine> owner, std::vector<std::shared_ptr<Mlp>> experts,
             Index first_expert);

  void run(const Step&, Operands in, Operands out) override;

 private:
  std::vector<std::shared_ptr<Mlp>> experts_;
  Index first_expert_;
};

}  // namespace hpu_runner
