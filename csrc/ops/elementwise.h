// Ops that treat each value on its own, at any width.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

// (x, y) -> x + y
class Add final : public Op {
 public:
  using Op::Op;

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 2, out);
    machine->for_rows(y.rows, y.width, [&](Index r) {
      machine->kernels.add_scaled(in[0][r], in[1][r], 1, y.width, y[r]);
    });
  }
};

// (x, y) -> x * y
class Multiply final : public Op {
 public:
  using Op::Op;

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 2, out);
    machine->for_rows(y.rows, y.width, [&](Index r) {
      machine->kernels.multiply_each(in[0][r], in[1][r], y.width, y[r]);
    });
  }
};

// x -> activation(x)
class Activate final : public Op {
 public:
  Activate(std::shared_ptr<Machine> owner, Activation activation)
      : Op(std::move(owner)), activation_(activation) {}

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 1, out);
    machine->for_rows(y.rows, y.width, [&](Index r) {
      machine->kernels.activate_each(activation_, in[0][r], y.width, y[r]);
    });
  }

 private:
  Activation activation_;
};

// x -> x * factor
class Scale final : public Op {
 public:
  Scale(std::shared_ptr<Machine> owner, float factor) : Op(std::move(owner)), factor_(factor) {}

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 1, out);
    machine->for_rows(y.rows, y.width,
                      [&](Index r) { machine->kernels.scale(in[0][r], y.width, factor_, y[r]); });
  }

 private:
  float factor_;
};

// (gate, up) -> their clamped product
class ClampedGate final : public Op {
 public:
  ClampedGate(std::shared_ptr<Machine> owner, Clamp clamp) : Op(std::move(owner)), clamp_(clamp) {}

  void run(const Step&, Operands in, Operands out) override {
    const Matrix y = require_alike(in, 2, out);
    machine->for_rows(y.rows, y.width, [&](Index r) {
      machine->kernels.gate_each(clamp_, in[0][r], in[1][r], y.width, y[r]);
    });
  }

 private:
  Clamp clamp_;
};

// (x, weights) -> each row of x times its value in one column of the weights
class Weigh final : public Op {
 public:
  Weigh(std::shared_ptr<Machine> owner, Index column) : Op(std::move(owner)), column_(column) {}

  void run(const Step&, Operands in, Operands out) override {
    require(in.size() == 2, "an op got the wrong number of operands");
    const Matrix y = require_alike(in.first(1), 1, out), weights = in[1];
    require(weights.rows == y.rows && column_ >= 0 && column_ < weights.width,
            "the weights do not fit what they weigh");
    machine->for_rows(y.rows, y.width, [&](Index r) {
      machine->kernels.scale(in[0][r], y.width, weights[r][column_], y[r]);
    });
  }

 private:
  Index column_;
};

}  // namespace hpu_runner
