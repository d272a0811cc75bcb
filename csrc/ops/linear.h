// activation(x @ weight.T + bias), on packed weights. Every matrix product goes through this.
#pragma once

#include <functional>

#include "ops/op.h"
#include "ops/stored_matrix.h"

namespace hpu_runner {

class Linear final : public Op {
 public:
  // The outputs are those of all `parts`, side by side. With `gated`, there are two parts, and the
  // outputs are activation(first) * second. `bias` is empty, or has a value for each row of them.
  // A `clamp` gates in place of the activation. Parts that hold codes come with their `codebook`.
  Linear(std::shared_ptr<Machine> owner, Format format, std::span<const StoredMatrix> parts,
         std::span<const float> bias, Activation activation, bool gated, Clamp clamp = {},
         const Codebook* codebook = nullptr);

  Index depth() const { return depth_; }
  Index width() const { return panels_.width; }
  Index sums() const { return width() << panels_.gated; }  // for each row, before any gating

  void run(const Step&, Operands in, Operands out) override;

  // Row r of `out` comes from row `picked[r]` of x, or with none picked, from row r.
  struct Use {
    const Linear* linear;
    Matrix x, out;
    const int32_t* picked = nullptr;
    const float* added = nullptr;  // as from `addend`
  };

  // Several products on one machine, each of some rows, which the threads share out together.
  static void apply_all(std::span<const Use> uses);

  void apply(Matrix x, Matrix out) const {
    if (out.rows == 0) return;
    const Use use = {this, x, out, nullptr, addend ? addend(x) : nullptr};
    apply_all({&use, 1});
  }

  // The same on the calling thread, for rows of x that lie `stride` values apart.
  void apply_here(const float* x, Index stride, Matrix out, Byte* scratch) const;
  Index scratch_bytes(Index rows) const {
    return kernels_.expanded_bytes(panels_) + rows * kernels_.tile_row_bytes(panels_);
  }

  bool has_weight_rows() const { return kernels_.add_weight_row; }
  void add_weight_row(Index row, float* out) const { kernels_.add_weight_row(panels_, row, out); }

  // If set, `apply` adds what this makes of x to the sums: [rows, sums()], or null for nothing.
  std::function<const float*(Matrix x)> addend;

 private:
  using Pack = std::function<void(Index panel, Byte* to)>;

  struct Split;

  Split split(Index rows, Index uses) const;
  bool try_squeezing(const Pack& pack);
  void pack_row(const float* x, Index row, Index rows, Index tile_rows, Byte* tiles) const;

  const WeightKernels& kernels_;
  Index depth_, panel_count_;
  Panels panels_;
  Codebook codebook_;
  std::shared_ptr<Byte> memory_;
  std::vector<float> bias_, balance_;
  std::vector<Patch> patches_;
  std::vector<Index> first_patches_;
};

}  // namespace hpu_runner
