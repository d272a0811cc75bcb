// The residual stream: sums and norms.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

// (x, y) -> x + y
class Add final : public Op {
 public:
  using Op::Op;

  void run(const Step&, Operands in, Operands out) override {
    const Index width = in.empty() ? 0 : in[0].width, rows = require_shapes(in, 2, width);
    require_shapes(out, 1, width, rows);
    machine->for_rows(rows, width, [&](Index r) {
      machine->kernels.add_scaled(in[0][r], in[1][r], 1, width, out[0][r]);
    });
  }
};

// x -> norm(x), or (x, residual) -> (norm(x + residual), x + residual)
class AddNorm final : public Op {
 public:
  AddNorm(std::shared_ptr<Machine> owner, std::span<const float> weight,
          std::span<const float> bias, float eps, bool centered)
      : Op(std::move(owner)),
        weight_(weight.begin(), weight.end()),
        bias_(bias.begin(), bias.end()),
        norm_{weight_.data(), bias.empty() ? nullptr : bias_.data(), std::ssize(weight), eps,
              centered} {
    require(bias.empty() || bias.size() == weight.size(), "a norm's bias does not fit its weight");
  }

  Index width() const { return norm_.width; }

  void apply(const float* x, float* out) const { machine->kernels.normalize(norm_, x, out); }

  void run(const Step&, Operands in, Operands out) override {
    const size_t count = in.size() == 2 ? 2 : 1;
    const Index rows = require_shapes(in, count, width());
    require_shapes(out, count, width(), rows);
    machine->for_rows(rows, width(), [&](Index r) {
      if (count == 2) machine->kernels.add_scaled(in[0][r], in[1][r], 1, width(), out[1][r]);
      apply(count == 2 ? out[1][r] : in[0][r], out[0][r]);
    });
  }

 private:
  std::vector<float> weight_, bias_;
  Norm norm_;
};

}  // namespace hpu_runner
