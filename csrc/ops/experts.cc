#include "ops/experts.h"

#include <cmath>
#include <utility>

namespace hpu_runner {

Experts::Experts(std::shared_ptr<Linear> router, std::vector<std::shared_ptr<Mlp>> experts,
                 Index first_expert, Index top_k, bool normalize,
                 std::span<const float> routing_bias)
    : Op(router->machine),
      router_(std::move(router)),
      experts_(std::move(experts)),
      first_expert_(first_expert),
      top_k_(top_k),
      normalize_(normalize),
      routing_bias_(routing_bias.begin(), routing_bias.end()) {
  const Index total = router_->width(), hidden = router_->depth();
  if (routing_bias.empty()) routing_bias_.resize(total);
  require(top_k > 0 && top_k <= total && std::ssize(routing_bias_) == total && first_expert >= 0 &&
              first_expert <= total - std::ssize(experts_),
          "the experts do not fit their router");
  for (const auto& expert : experts_) {
    require(expert && expert->machine == machine && expert->depth() == hidden &&
                expert->width() == hidden,
            "an expert's size is not the router's");
  }
}

// Overwrites the logits. NaN in them gives some experts, with NaN for weights.
void Experts::choose(float* logits, Choice* choices) const {
  const Index total = router_->width();
  const float largest = *std::max_element(logits, logits + total);
  float* shares = logits;
  float sum = 0, chosen_sum = 0;
  for (Index e = 0; e < total; ++e) sum += shares[e] = std::exp(logits[e] - largest);
  for (Index e = 0; e < total; ++e) shares[e] /= sum;

  constexpr float kTaken = -1;
  const auto score = [&](Index e) { return shares[e] + routing_bias_[e]; };
  for (Index k = 0; k < top_k_; ++k) {
    Index best = -1;
    for (Index e = 0; e < total; ++e) {
      if (shares[e] != kTaken && (best < 0 || score(e) > score(best))) best = e;
    }
    choices[k] = {best, shares[best]};
    chosen_sum += std::exchange(shares[best], kTaken);
  }
  for (Index k = 0; normalize_ && k < top_k_; ++k) {
    choices[k].weight /= std::max(chosen_sum, 1e-20f);
  }
}

void Experts::run(const Step&, Operands in, Operands out) {
  const Index hidden = router_->depth(), tokens = require_shapes(in, 1, hidden);
  require_shapes(out, 1, hidden, tokens);

  const Matrix logits = machine->inner.matrix(tokens, router_->width());
  router_->apply(in[0], logits);
  std::vector<Choice> choices(tokens * top_k_);
  machine->for_rows(tokens, hidden, [&](Index t) {
    choose(logits[t], &choices[t * top_k_]);
    std::fill_n(out[0][t], hidden, 0.0f);
  });

  struct Group {
    std::vector<int32_t> tokens;
    std::vector<float> weights;
  };
  std::vector<Group> groups(experts_.size());
  for (Index i = 0; i < std::ssize(choices); ++i) {
    const Index local = choices[i].expert - first_expert_;
    if (local < 0 || local >= std::ssize(groups)) continue;
    groups[local].tokens.push_back(i / top_k_);
    groups[local].weights.push_back(choices[i].weight);
  }

  // A token adds up its experts in their order, whatever its company.
  for (size_t e = 0; e < groups.size(); ++e) {
    const Group& group = groups[e];
    if (group.tokens.empty()) continue;
    const Matrix results = machine->outer.matrix(group.tokens.size(), hidden);
    experts_[e]->apply(in[0], results, group.tokens.data());
    machine->for_rows(results.rows, hidden, [&](Index r) {
      float* sum = out[0][group.tokens[r]];
      machine->kernels.add_scaled(sum, results[r], group.weights[r], hidden, sum);
    });
  }
}

}  // namespace hpu_runner
