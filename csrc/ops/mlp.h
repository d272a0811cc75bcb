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

  const Linear& up() const { return *up_; }
  const Linear& down() const { return *down_; }

  void run(const Step&, Operands in, Operands out) override {
    require_shapes(out, 1, width(), require_shapes(in, 1, depth()));
    const Matrix inner = machine->inner.matrix(in[0].rows, up_->width());
    up_->apply(in[0], inner);
    down_->apply(inner, out[0]);
  }

 private:
  std::shared_ptr<Linear> up_, down_;
};

}  // namespace hpu_runner
