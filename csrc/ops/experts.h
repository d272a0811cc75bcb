// A mixture of experts, in two ops: the router's weights, and the sum of experts under them.
#pragma once

#include "ops/mlp.h"

namespace hpu_runner {

// x -> each expert's weight, which is 0 unless it is chosen. See `specs.RouteSpec`.
class Route final : public Op {
 public:
  struct Rule {
    Index top_k;
    bool normalize, sigmoid;
    float weight_scale;
    Index groups, kept_groups, judges;
  };

  Route(std::shared_ptr<Linear> router, Rule rule, std::span<const float> routing_bias);

  void run(const Step&, Operands in, Operands out) override;

 private:
  void share_out(float* logits) const;
  void close_groups(float* shares, float* group_scores) const;
  void choose(float* shares, float* weights, uint64_t* ranks) const;

  std::shared_ptr<Linear> router_;
  Rule rule_;
  std::vector<float> routing_bias_;
};

// (x, weights) -> the weighted sum of the experts. Each runs on the tokens that give it a weight.
class MixExperts final : public Op {
 public:
  MixExperts(std::shared_ptr<Machine> owner, std::vector<std::shared_ptr<Mlp>> experts,
             Index first_expert);

  void run(const Step&, Operands in, Operands out) override;

 private:
  // One expert's tokens, in order, and where their rows begin in its wave.
  struct Share {
    Index expert;
    IntSpan tokens;
    Index first_row;
  };

  void add_wave(std::span<const Share> wave, Index rows, Matrix x, Matrix weights,
                Matrix sums) const;

  std::vector<std::shared_ptr<Mlp>> experts_;
  Index first_expert_;
};

}  // namespace hpu_runner
