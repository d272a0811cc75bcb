// The rotary embedding: each head, less its last `unrotated` values, is turned by its position.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

class Rotary final : public Op {
 public:
  Rotary(std::shared_ptr<Machine> owner, std::span<const float> cos, std::span<const float> sin,
         Index pairs, bool interleaved, Index unrotated)
      : Op(std::move(owner)),
        cos_(cos.begin(), cos.end()),
        sin_(sin.begin(), sin.end()),
        pairs_(pairs),
        unrotated_(unrotated),
        interleaved_(interleaved) {
    require(pairs > 0 && cos.size() == sin.size(), "the rotary tables differ in size");
    require(0 <= unrotated && unrotated <= INT32_MAX, "a head's unrotated part is out of range");
  }

  Index head_dim() const { return 2 * pairs_ + unrotated_; }

  void require_fits(const Pass& pass) const {
    require(pass.position_limit <= std::ssize(cos_) / pairs_,
            "a position lies past the rotary tables");
  }

  void apply(float* head, Index position) const {
    const Index at = position * pairs_;
    machine->kernels.rotate(head, &cos_[at], &sin_[at], pairs_, interleaved_);
  }

  void run(const Step& step, Operands in, Operands out) override {
    const Pass& pass = require_pass(step);
    const Matrix y = require_alike(in, 1, out);
    require(y.rows == pass.tokens() && y.width % head_dim() == 0,
            "an operand does not fit the pass or the rotary tables");
    require_fits(pass);
    machine->for_rows(y.rows, y.width, [&](Index t) {
      std::copy_n(in[0][t], y.width, y[t]);
      for (Index at = 0; at < y.width; at += head_dim()) apply(y[t] + at, pass.positions[t]);
    });
  }

 private:
  std::vector<float> cos_, sin_;
  Index pairs_, unrotated_;
  bool interleaved_;
};

}  // namespace hpu_runner
