#include "ops/experts.h"

#include <bit>
#include <cmath>
#include <utility>

namespace hpu_runner {
namespace {

// In place of a share, which is never negative.
constexpr float kTaken = -1, kClosed = -2;

// A wave of experts has no more rows than the step has tokens, or than a small one.
constexpr Index kWaveRowsPerThread = 256, kSmallWave = 256;

// A number above 0 that orders experts by score, then the earlier above the later. The highest of
// those is found without a branch, which routing would make unpredictable.
uint64_t rank_of(float score, Index expert) {
  const uint32_t bits = std::bit_cast<uint32_t>(score);
  const uint32_t ordered = score < 0 ? ~bits : bits | 0x80000000;
  return uint64_t{ordered} << 32 | ~uint32_t(expert);
}

}  // namespace

Route::Route(std::shared_ptr<Linear> router, Rule rule, std::span<const float> routing_bias)
    : Op(router->machine),
      router_(std::move(router)),
      rule_(rule),
      routing_bias_(routing_bias.begin(), routing_bias.end()) {
  const Index total = router_->width();
  if (routing_bias.empty()) routing_bias_.resize(total);
  require(rule.kept_groups > 0 && rule.kept_groups <= rule.groups && total % rule.groups == 0 &&
              rule.judges > 0 && rule.judges <= std::min<Index>(2, total / rule.groups),
          "the groups do not fit their router");
  require(rule.top_k > 0 && rule.top_k <= total / rule.groups * rule.kept_groups &&
              std::ssize(routing_bias_) == total,
          "the routing does not fit its router");
}

// Turns the logits into shares.
void Route::share_out(float* logits) const {
  const Index total = router_->width();
  if (rule_.sigmoid) {
    for (Index e = 0; e < total; ++e) logits[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  const float largest = *std::max_element(logits, logits + total);
  float sum = 0;
  for (Index e = 0; e < total; ++e) sum += logits[e] = std::exp(logits[e] - largest);
  for (Index e = 0; e < total; ++e) logits[e] /= sum;
}

// Closes the experts of all but the best groups. Of equal groups, the first is the better.
void Route::close_groups(float* shares, float* group_scores) const {
  const Index size = router_->width() / rule_.groups;
  for (Index g = 0; g < rule_.groups; ++g) {
    float best = -INFINITY, second = -INFINITY;
    for (Index e = g * size; e < (g + 1) * size; ++e) {
      const float score = shares[e] + routing_bias_[e];
      second = std::max(second, std::min(best, score));
      best = std::max(best, score);
    }
    group_scores[g] = rule_.judges == 2 ? best + second : best;
  }
  for (Index g = 0; g < rule_.groups; ++g) {
    Index better = 0;
    for (Index h = 0; h < rule_.groups; ++h) {
      better += h < g ? group_scores[h] >= group_scores[g] : group_scores[h] > group_scores[g];
    }
    if (better >= rule_.kept_groups) std::fill_n(shares + g * size, size, kClosed);
  }
}

// Overwrites the shares. NaN in them gives some experts, with NaN for weights.
void Route::choose(float* shares, float* weights, uint64_t* ranks) const {
  const Index total = router_->width();
  for (Index e = 0; e < total; ++e) {
    ranks[e] = shares[e] < 0 ? 0 : rank_of(shares[e] + routing_bias_[e], e);
  }
  float chosen_sum = 0;
  std::fill_n(weights, total, 0.0f);
  for (Index k = 0; k < rule_.top_k; ++k) {
    uint64_t highest = 0;
    for (Index e = 0; e < total; ++e) highest = std::max(highest, ranks[e]);
    const Index best = ~uint32_t(highest);
    ranks[best] = 0;
    chosen_sum += weights[best] = std::exchange(shares[best], kTaken);
  }
  const float divisor = rule_.normalize ? std::max(chosen_sum, 1e-20f) : 1;
  for (Index e = 0; e < total; ++e) {
    if (shares[e] == kTaken) weights[e] = weights[e] / divisor * rule_.weight_scale;
  }
}

void Route::run(const Step&, Operands in, Operands out) {
  const Index tokens = require_shapes(in, 1, router_->depth());
  require_shapes(out, 1, router_->width(), tokens);
  const Matrix logits = machine->inner.matrix(tokens, router_->width());
  router_->apply(in[0], logits);
  uint64_t* ranks = machine->outer.get<uint64_t>(tokens * logits.width);
  machine->for_rows(tokens, rule_.top_k * logits.width, [&](Index t) {
    share_out(logits[t]);
    if (rule_.kept_groups < rule_.groups) close_groups(logits[t], out[0][t]);
    choose(logits[t], out[0][t], ranks + t * logits.width);
  });
}

MixExperts::MixExperts(std::shared_ptr<Machine> owner, std::vector<std::shared_ptr<Mlp>> experts,
                       Index first_expert)
    : Op(std::move(owner)), experts_(std::move(experts)), first_expert_(first_expert) {
  for (const auto& expert : experts_) {
    require(expert && expert->machine == machine, "an expert is another back end's");
  }
}

void MixExperts::run(const Step&, Operands in, Operands out) {
  require(in.size() == 2, "an op got the wrong number of operands");
  const Matrix sums = require_alike(in.first(1), 1, out), weights = in[1];
  const Index hidden = sums.width, held = std::ssize(experts_);
  require(weights.rows == sums.rows && first_expert_ >= 0 && first_expert_ <= weights.width - held,
          "the experts do not fit their router");
  machine->for_rows(sums.rows, hidden, [&](Index t) { std::fill_n(sums[t], hidden, 0.0f); });

  std::vector<std::vector<int32_t>> tokens_of(held);
  for (Index t = 0; t < sums.rows; ++t) {
    for (Index e = 0; e < held; ++e) {
      if (weights[t][first_expert_ + e] != 0) tokens_of[e].push_back(t);
    }
  }

  // Experts run in waves, with enough rows that threads seldom wait, and few enough to cache.
  const Index most_rows =
      std::min(kWaveRowsPerThread * machine->pool.size(), std::max(sums.rows, kSmallWave));
  std::vector<Share> wave;
  Index rows = 0;
  for (Index e = 0; e < held; ++e) {
    const Index count = tokens_of[e].size();
    if (count == 0) continue;
    require(experts_[e]->depth() == hidden && experts_[e]->width() == hidden,
            "an expert's size is not its input's");
    if (rows > 0 && rows + count > most_rows) {
      add_wave(wave, rows, in[0], weights, sums);
      wave.clear(), rows = 0;
    }
    wave.push_back({e, tokens_of[e], rows});
    rows += count;
  }
  if (rows > 0) add_wave(wave, rows, in[0], weights, sums);
}

void MixExperts::add_wave(std::span<const Share> wave, Index rows, Matrix x, Matrix weights,
                          Matrix sums) const {
  Index widest = 0;
  for (const Share& share : wave) widest = std::max(widest, experts_[share.expert]->up().width());
  const Matrix inner = machine->inner.matrix(rows, widest);
  const Matrix results = machine->outer.matrix(rows, sums.width);
  std::vector<Linear::Use> ups, downs;
  for (const auto& [expert, tokens, first_row] : wave) {
    const Mlp& mlp = *experts_[expert];
    const Matrix own = {inner[first_row], std::ssize(tokens), mlp.up().width()};
    ups.push_back({&mlp.up(), x, own, tokens.data()});
    downs.push_back({&mlp.down(), own, {results[first_row], own.rows, sums.width}});
  }
  Linear::apply_all(ups);
  Linear::apply_all(downs);

  // A token adds up its experts in their order, whatever else is in the batch.
  machine->for_rows(sums.rows, ceil_div(rows * sums.width, sums.rows), [&](Index t) {
    for (const auto& [expert, tokens, first_row] : wave) {
      const float weight = weights[t][first_expert_ + expert];
      if (weight == 0) continue;
      const Index row = first_row + (std::ranges::lower_bound(tokens, t) - tokens.begin());
      machine->kernels.add_scaled(sums[t], results[row], weight, sums.width, sums[t]);
    }
  });
}

}  // namespace hpu_runner
