// tokens[id] + positions[position] + token_types[type]
#pragma once

#include "ops/linear.h"

namespace hpu_runner {

// The tables are packed like any weights, so that a tied head can multiply by the same memory.
class Embedding final : public Op {
 public:
  using Table = std::shared_ptr<Linear>;

  Embedding(Table tokens, Index first_token, Table positions, Table token_types)
      : Op(tokens->machine),
        tokens_(std::move(tokens)),
        positions_(std::move(positions)),
        types_(std::move(token_types)),
        first_token_(first_token) {
    for (const Table& table : {tokens_, positions_, types_}) {
      require(!table || table->has_weight_rows(), "an embedding table holds codes");
      require(!table || table->depth() == tokens_->depth(), "embedding tables differ in width");
    }
  }

  void run(const Step& step, Operands, Operands out) override {
    const Pass& pass = require_pass(step);
    require_shapes(out, 1, tokens_->depth(), pass.tokens());
    require(std::ssize(step.ids) == pass.tokens(), "the token ids are not those of this pass");
    require(!positions_ || pass.position_limit <= positions_->width(),
            "a position has no embedding");
    require(!types_ || pass.type_limit <= types_->width(), "a token type has no embedding");

    machine->for_rows(pass.tokens(), out[0].width, [&](Index t) {
      float* row = out[0][t];
      std::fill_n(row, out[0].width, 0.0f);
      const Index id = step.ids[t] - first_token_;
      if (id >= 0 && id < tokens_->width()) tokens_->add_weight_row(id, row);
      if (positions_) positions_->add_weight_row(pass.positions[t], row);
      if (types_) types_->add_weight_row(pass.token_types.empty() ? 0 : pass.token_types[t], row);
    });
  }

 private:
  Table tokens_, positions_, types_;
  Index first_token_;
};

}  // namespace hpu_runner
