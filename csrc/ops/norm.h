// Norms, of the residual stream and of single heads.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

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

// x -> the norm of each of its heads
class HeadNorm final : public Op {
 public:
  explicit HeadNorm(std::shared_ptr<AddNorm> norm) : Op(norm->machine), norm_(std::move(norm)) {}

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 1, out);
    const Index size = norm_->width();
    require(size > 0 && y.width % size == 0, "a norm does not fit the head size");
    machine->for_rows(y.rows, y.width, [&](Index r) {
      for (Index at = 0; at < y.width; at += size) norm_->apply(in[0][r] + at, y[r] + at);
    });
  }

 private:
  std::shared_ptr<AddNorm> norm_;
};

}  // namespace hpu_runner
