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

  // With no seats at all, no projection is updated.
  void assign(IntSpan seats) {
    rows_.resize(seats.size());
    std::iota(rows_.begin(), rows_.end(), 0);
    std::ranges::stable_sort(rows_, {}, [&](int32_t row) { return seats[row]; });
    bands.clear();
    for (Index first = 0, end = 0; first < tokens(); first = end) {
      const Index seat = seats[rows_[first]], limit = first + LowRankRows::kMost;
      while (end < std::min(tokens(), limit) && seats[rows_[end]] == seat) ++end;
      bands.push_back({seat, IntSpan(rows_).subspan(first, end - first)});
    }
  }

  Index tokens() const { return rows_.size(); }

  std::vector<Band> bands;
  Scratch inner, addend;  // the results of the two products

 private:
  std::vector<int32_t> rows_;  // by seat
};

// The updates of one `Linear`, whose parts have these widths. It adds them while this lives.
class LowRankUpdate {
 public:
  LowRankUpdate(std::shared_ptr<Linear> base, std::shared_ptr<Seating> seating,
                std::vector<Index> widths, Index seats, bool in_bfloat16)
      : kernels_(base->machine->kernels.low_rank[in_bfloat16]),
        base_(base),
        seating_(std::move(seating)),
        widths_(std::move(widths)),
        factors_(seats * widths_.size()) {
    for (Index width : widths_) starts_.push_back(starts_.back() + width);
    require(starts_.back() == base->sums(), "the parts do not fit their projection");
    base->addend = [this](Matrix x) { return compute(x); };
  }
  LowRankUpdate(const LowRankUpdate&) = delete;
  ~LowRankUpdate() { base_->addend = nullptr; }

  // a is [rank, depth] and b [rank, width]. Both are empty if the adapter leaves the part alone.
  void put(Index seat, Index part, std::span<const float> a, std::span<const float> b) {
    require(seat >= 0 && seat < seats() && part >= 0 && part < parts(), "there is no such seat");
    LowRank sizes = {nullptr, std::ssize(a) / base_->depth(), base_->depth(), widths_[part]};
    require(std::ssize(a) == sizes.rank * sizes.depth && std::ssize(b) == sizes.rank * sizes.width,
            "an adapter does not fit its projection");
    Factors& factors = factors_[seat * parts() + part];
    factors.lines.resize(ceil_div(kernels_.bytes(sizes), sizeof(Line)));
    sizes.data = reinterpret_cast<Byte*>(factors.lines.data());
    kernels_.pack(factors.packed = sizes, a.data(), b.data());
    rank_ = std::max(rank_, ceil_div(sizes.rank, kRankGroup) * kRankGroup);
  }

  // [rows of x, all parts], or null if no row has an update here.
  const float* compute(Matrix x) const {
    bool any = false;
    for (const Seating::Band& band : seating_->bands) {
      for (Index part = 0; part < parts(); ++part) any |= find(band.seat, part) != nullptr;
    }
    if (!any) return nullptr;
    require(x.rows == seating_->tokens(), "the seats are those of another pass");

    // A line apart, since different threads write them.
    const Index each = ceil_div(rank_, 16) * 16;
    const Matrix inner = seating_->inner.matrix(x.rows, parts() * each);
    const Matrix addend = seating_->addend.matrix(x.rows, starts_.back());
    const Index ranks = kRankGroup * ceil_div(kTaskWeights, kRankGroup * x.width);
    for_pieces(rank_, ranks, [&](const Seating::Band& band, Index part, Index first) {
      if (const LowRank* factors = find(band.seat, part)) {
        kernels_.shrink(*factors, rows_of(band, x, 0, inner, part * each), first, first + ranks);
      }
    });
    const Index widest = std::ranges::max(widths_);
    for_pieces(widest, kTaskColumns, [&](const Seating::Band& band, Index part, Index first) {
      const LowRankRows rows = rows_of(band, inner, part * each, addend, starts_[part]);
      const Index end = std::min(first + kTaskColumns, widths_[part]);
      if (const LowRank* factors = find(band.seat, part)) {
        kernels_.expand(*factors, rows, first, end);
      } else if (first < end) {
        for (Index r = 0; r < rows.count; ++r) std::fill(rows.out[r] + first, rows.out[r] + end, 0);
      }
    });
    return addend.data;
  }

 private:
  static constexpr Index kTaskWeights = 16384, kTaskColumns = 1024;

  struct alignas(64) Line {
    Byte bytes[64];
  };
  struct Factors {
    LowRank packed = {};
    std::vector<Line> lines;
  };

  Index parts() const { return widths_.size(); }
  Index seats() const { return std::ssize(factors_) / parts(); }

  const LowRank* find(Index seat, Index part) const {
    if (seat < 0 || seat >= seats()) return nullptr;
    const LowRank& factors = factors_[seat * parts() + part].packed;
    return factors.rank ? &factors : nullptr;
  }

  // Calls work(band, part, first) on the threads, for each `piece` of `total` outputs.
  template <class Work>
  void for_pieces(Index total, Index piece, const Work& work) const {
    const Index pieces = ceil_div(total, piece), each = parts() * pieces;
    base_->machine->pool.run(seating_->bands.size() * each, [&](Index task, int) {
      work(seating_->bands[task / each], task % each / pieces, task % pieces * piece);
    });
  }

  static LowRankRows rows_of(const Seating::Band& band, Matrix in, Index from, Matrix out,
                             Index to) {
    LowRankRows rows;
    rows.count = band.rows.size();
    for (Index r = 0; r < rows.count; ++r) {
      rows.in[r] = in[band.rows[r]] + from, rows.out[r] = out[band.rows[r]] + to;
    }
    return rows;
  }

  const LowRankKernels& kernels_;
  std::shared_ptr<Linear> base_;
  std::shared_ptr<Seating> seating_;
  std::vector<Index> widths_, starts_ = {0};
  std::vector<Factors> factors_;  // [seats, parts]
  Index rank_ = 0;                // the highest so far, in whole groups
};

}  // namespace hpu_runner
