// down(up(x)), where `up` has the activation and any gate.
#pragma once

#include "ops/linear.h"

namespace hpu_runner {

class Mlp final : public Op {
 public:
  Mlp(std::shared_ptr<Linear> up, std::shared_ptr<Linear> down)
      : Op(up->machine), up_(std::move(up)), down_(std::move(down)) {
    require(down_->machine == machine && down_->depth() == up_->width(),
            "an MLP's projections do not fit each other");
  }

  Index depth() const { return up_->depth(); }
  Index width() const { return down_->width(); }

  // As `Linear::apply`.
  void apply(Matrix x, Matrix out, const int32_t* picked = nullptr) const {
    const Matrix inner = machine->inner.matrix(out.rows, up_->width());
    up_->apply(x, inner, picked);
    down_->apply(inner, out);
  }

  void run(const Step&, Operands in, Operands out) override {
    require_shapes(out, 1, width(), require_shapes(in, 1, depth()));
    apply(in[0], out[0]);
  }

 private:
  std::shared_ptr<Linear> up_, down_;
};

}  // namespace hpu_runner
