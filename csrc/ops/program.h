// Ops that were recorded once, to be replayed in one call from Python.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

class Program {
 public:
  // Operands are places in the list of buffers that `run` gets.
  struct Instruction {
    std::shared_ptr<Op> op;
    std::vector<size_t> in, out;
  };

  Program(std::shared_ptr<Machine> owner, std::vector<Instruction> instructions)
      : machine(std::move(owner)), instructions_(std::move(instructions)) {
    for (const Instruction& instruction : instructions_) {
      require(instruction.op && instruction.op->machine == machine, "an op is another back end's");
    }
  }

  void run(const Step& step, Op::Operands buffers) const {
    std::vector<Matrix> in, out;
    const auto pick = [&](const std::vector<size_t>& places, std::vector<Matrix>& operands) {
      operands.clear();
      for (size_t place : places) {
        require(place < buffers.size(), "a program got too few buffers");
        operands.push_back(buffers[place]);
      }
    };
    for (const Instruction& instruction : instructions_) {
      pick(instruction.in, in);
      pick(instruction.out, out);
      instruction.op->run(step, in, out);
    }
  }

  const std::shared_ptr<Machine> machine;

 private:
  std::vector<Instruction> instructions_;
};

}  // namespace hpu_runner
