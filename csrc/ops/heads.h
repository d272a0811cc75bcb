// Ops that treat each head on its own.
#pragma once

#include "ops/linear.h"

namespace hpu_runner {

// A projection for each head. One is too small to share among threads, so each takes whole heads.
class HeadLinear final : public Op {
 public:
  HeadLinear(std::shared_ptr<Machine> owner, std::vector<std::shared_ptr<Linear>> heads)
      : Op(std::move(owner)), heads_(std::move(heads)) {
    require(!heads_.empty(), "weights are empty");
    for (const auto& head : heads_) {
      require(head && head->machine == machine, "a projection is another back end's");
      require(head->depth() == heads_[0]->depth() && head->width() == heads_[0]->width(),
              "the heads' projections differ in size");
      scratch_bytes_ = std::max(scratch_bytes_, head->scratch_bytes(kBandRows));
    }
  }

  Index heads() const { return heads_.size(); }
  Index depth() const { return heads_[0]->depth(); }
  Index width() const { return heads_[0]->width(); }

  void run(const Step&, Operands in, Operands out) override {
    require_shapes(out, 1, heads() * width(), require_shapes(in, 1, heads() * depth()));
    apply(in[0], out[0]);
  }

  // Each head has an equal part of a row of x, which begins with its input.
  void apply(Matrix x, Matrix out) const {
    for_results(x, [&](Index row, Index head, const float* result) {
      std::copy_n(result, width(), out[row] + head * width());
    });
  }

  // The same, but calls keep(row, head, result) while the result is at hand.
  template <class Keep>
  void for_results(Matrix x, const Keep& keep) const {
    const Index bands = ceil_div(x.rows, kBandRows), threads = machine->pool.size();
    Byte* scratch = machine->per_thread.get<Byte>(threads * scratch_bytes_);
    const Matrix results = machine->inner.matrix(threads * kBandRows, width());
    machine->pool.run(heads() * bands, [&](Index task, int thread) {
      const Index head = task / bands, first = task % bands * kBandRows;
      const Index rows = std::min(kBandRows, x.rows - first);
      const Matrix band = {results[thread * kBandRows], rows, width()};
      heads_[head]->apply_here(x[first] + head * (x.width / heads()), x.width, band,
                               scratch + thread * scratch_bytes_);
      for (Index r = 0; r < rows; ++r) keep(first + r, head, band[r]);
    });
  }

 private:
  static constexpr Index kBandRows = 48;

  std::vector<std::shared_ptr<Linear>> heads_;
  Index scratch_bytes_ = 0;
};

// (x, y) -> each head's part of x, then its part of y
class JoinHeads final : public Op {
 public:
  JoinHeads(std::shared_ptr<Machine> owner, Index heads) : Op(std::move(owner)), heads_(heads) {
    require(heads > 0, "there are no heads to join");
  }

  void run(const Step&, Operands in, Operands out) override {
    require(in.size() == 2, "an op got the wrong number of operands");
    const Index a = in[0].width / heads_, b = in[1].width / heads_;
    const Index rows = require_shapes(out, 1, heads_ * (a + b));
    require_shapes(in.first(1), 1, heads_ * a, rows);
    require_shapes(in.last(1), 1, heads_ * b, rows);
    machine->for_rows(rows, out[0].width, [&](Index r) {
      float* to = out[0][r];
      for (Index h = 0; h < heads_; ++h) {
        to = std::copy_n(in[1][r] + h * b, b, std::copy_n(in[0][r] + h * a, a, to));
      }
    });
  }

 private:
  Index heads_;
};

}  // namespace hpu_runner
