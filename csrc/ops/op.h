// An op owns its weights, and checks the shapes of what it is given each time that it runs.
#pragma once

#include <memory>
#include <optional>

#include "ops/pass.h"
#include "runtime/machine.h"

namespace hpu_runner {

// What changes from step to step, besides activations. Row-wise ops need neither.
struct Step {
  std::span<const Pass* const> passes;  // the same tokens, with the blocks of each cache group
  IntSpan ids;
};

class Op {
 public:
  using Operands = std::span<const Matrix>;

  explicit Op(std::shared_ptr<Machine> owner) : machine(std::move(owner)) {}
  virtual ~Op() = default;

  virtual void run(const Step& step, Operands in, Operands out) = 0;

  const std::shared_ptr<Machine> machine;

 protected:
  // Returns the number of rows that they all have.
  static Index require_shapes(Operands matrices, size_t count, Index width, Index rows = -1) {
    require(matrices.size() == count, "an op got the wrong number of operands");
    for (const Matrix& matrix : matrices) {
      if (rows < 0) rows = matrix.rows;
      require(matrix.rows == rows, "an op's operands differ in their number of rows");
      require(matrix.width == width, "an operand's width does not fit the op");
    }
    return rows;
  }

  // For an op of any width, whose operands all have one shape. Returns the output.
  static Matrix require_alike(Operands in, size_t count, Operands out) {
    const Index width = in.empty() ? 0 : in[0].width;
    require_shapes(out, 1, width, require_shapes(in, count, width));
    return out[0];
  }

  static const Pass& require_pass(const Step& step, Index group = 0) {
    require(group >= 0 && group < std::ssize(step.passes) && step.passes[group],
            "this op needs an uploaded pass that has its cache group");
    return *step.passes[group];
  }
};

}  // namespace hpu_runner
