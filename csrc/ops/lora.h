// LoRA: each row of a projection gains b @ (a @ x), with the a and b of its own adapter.
#pragma once

#include <numeric>

#include "ops/linear.h"

namespace hpu_runner {

// Which seat's adapter each token of the step uses. All of a back end's updates share one.
class Seating {
 public:
  // A few rows of one seat, which a thread multiplies together. Seat -1 has no adapter.
  struct Band {
    Index seat;
    IntSpan rows;
  };
  static constexpr Index kBandRows = 24;

  // With no seats at all, no projection is updated.
  void assign(IntSpan seats) {
    rows_.resize(seats.size());
    std::iota(rows_.begin(), rows_.end(), 0);
    std::ranges::stable_sort(rows_, {}, [&](int32_t row) { return seats[row]; });
    bands.clear();
    for (Index first = 0, end = 0; first < tokens(); first = end) {
      const Index seat = seats[rows_[first]];
      while (end < std::min(tokens(), first + kBandRows) && seats[rows_[end]] == seat) ++end;
      bands.push_back({seat, IntSpan(rows_).subspan(first, end - first)});
    }
  }

  Index tokens() const { return rows_.size(); }

  std::vector<Band> bands;
  Scratch addend;

 private:
  std::vector<int32_t> rows_;  // by seat
};

// The updates of one `Linear`, whose parts have these widths. It adds them while this lives.
class LowRankUpdate {
 public:
  // Both are null where the seat's adapter leaves the part alone.
  struct Factors {
    std::shared_ptr<Linear> a, b;
  };

  LowRankUpdate(std::shared_ptr<Linear> base, std::shared_ptr<Seating> seating,
                std::vector<Index> widths, Index seats)
      : machine_(base->machine),
        base_(base),
        seating_(std::move(seating)),
        depth_(base->depth()),
        widths_(std::move(widths)),
        factors_(seats * widths_.size()) {
    for (Index width : widths_) starts_.push_back(starts_.back() + width);
    require(starts_.back() == base->sums(), "the parts do not fit their projection");
    base->addend = [this](Matrix x) { return compute(x); };
  }
  LowRankUpdate(const LowRankUpdate&) = delete;
  ~LowRankUpdate() { base_->addend = nullptr; }

  void put(Index seat, Index part, Factors factors) {
    const auto& [a, b] = factors;
    require(seat >= 0 && seat < seats() && part >= 0 && part < parts(), "there is no such seat");
    require(a ? b && a->machine == machine_ && b->machine == machine_ && a->depth() == depth_ &&
                    a->width() == b->depth() && b->width() == widths_[part]
              : !b,
            "an adapter does not fit its projection");
    if (a) {
      const Index rows = Seating::kBandRows;
      packing_bytes_ = std::max({packing_bytes_, a->scratch_bytes(rows), b->scratch_bytes(rows)});
      most_values_ = std::max(most_values_, depth_ + a->width() + b->width());
    }
    factors_[seat * parts() + part] = std::move(factors);
  }

  // [rows of x, all parts], or null if no row has an update here.
  const float* compute(Matrix x) const {
    const std::vector<Seating::Band>& bands = seating_->bands;
    bool any = false;
    for (const Seating::Band& band : bands) {
      for (Index part = 0; part < parts(); ++part) any |= find(band.seat, part) != nullptr;
    }
    if (!any) return nullptr;
    require(x.rows == seating_->tokens(), "the seats are those of another pass");

    const Matrix addend = seating_->addend.matrix(x.rows, starts_.back());
    const Index packing = ceil_div(packing_bytes_, 64) * 64;
    const Index each = packing + ceil_div(Seating::kBandRows * most_values_, 16) * 64;
    Byte* scratch = machine_->per_thread.get<Byte>(machine_->pool.size() * each);
    machine_->pool.run(bands.size() * parts(), [&](Index task, int thread) {
      const auto& [seat, rows] = bands[task / parts()];
      const Index part = task % parts(), count = rows.size(), width = widths_[part];
      const Factors* factors = find(seat, part);
      if (!factors) {
        for (int32_t row : rows) std::fill_n(addend[row] + starts_[part], width, 0.0f);
        return;
      }
      Byte* own = scratch + thread * each;
      const Matrix inputs = {reinterpret_cast<float*>(own + packing), count, depth_};
      const Matrix outputs = {inputs[count], count, width};
      const Matrix inner = {outputs[count], count, factors->a->width()};
      for (Index r = 0; r < count; ++r) std::copy_n(x[rows[r]], depth_, inputs[r]);
      factors->a->apply_here(inputs.data, depth_, inner, own);
      factors->b->apply_here(inner.data, inner.width, outputs, own);
      for (Index r = 0; r < count; ++r) {
        std::copy_n(outputs[r], width, addend[rows[r]] + starts_[part]);
      }
    });
    return addend.data;
  }

 private:
  Index parts() const { return widths_.size(); }
  Index seats() const { return std::ssize(factors_) / parts(); }

  const Factors* find(Index seat, Index part) const {
    if (seat < 0 || seat >= seats()) return nullptr;
    const Factors& factors = factors_[seat * parts() + part];
    return factors.a ? &factors : nullptr;
  }

  const std::shared_ptr<Machine> machine_;
  std::shared_ptr<Linear> base_;
  std::shared_ptr<Seating> seating_;
  Index depth_;
  std::vector<Index> widths_, starts_ = {0};
  std::vector<Factors> factors_;  // [seats, parts]
  Index packing_bytes_ = 0, most_values_ = 0;
};

}  // namespace hpu_runner
