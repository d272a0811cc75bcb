#include "ops/linear.h"

namespace hpu_runner {
namespace {

// With fewer, as in a pruned or heavily padded matrix, patching costs more than squeezing saves.
constexpr Index kWeightsPerPatch = 128;

}  // namespace

Linear::Linear(std::shared_ptr<Machine> owner, Format format, std::span<const StoredMatrix> parts,
               std::span<const float> bias, Activation activation, bool gated, Clamp clamp,
               const Codebook* codebook)
    : Op(std::move(owner)), kernels_(machine->kernels.weights[int(format)]) {
  Index rows = 0;
  for (const StoredMatrix& part : parts) {
    require(part.depth > 0 && part.depth == parts[0].depth, "weights differ in their input size");
    rows += part.rows;
  }
  require(rows > 0, "weights are empty");
  require(bias.empty() || std::ssize(bias) == rows, "a bias does not fit its weights");
  require(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows),
          "a gate differs in size from what it gates");
  require(gated || !clamp.limit, "only a gate can be clamped");
  require(!codebook == has_weight_rows(), "the weights are not of their format");
  depth_ = check_inputs(parts, codebook);

  const Index lanes = machine->kernels.lanes, depth = parts[0].depth;
  const Index width = gated ? rows / 2 : rows;
  panel_count_ = ceil_div(rows, 2 * lanes);
  if (!bias.empty()) bias_.resize(panel_count_ * 2 * lanes);
  panels_ = {.depth = depth,
             .width = width,
             .bias = bias.empty() ? nullptr : bias_.data(),
             .activation = activation,
             .gated = gated,
             .clamp = clamp};
  if (codebook) codebook_ = *codebook, panels_.coding = &codebook_.coding;
  if (format == Format::kInt4) {
    balance_ = find_balance(*machine, parts);
    panels_.balance = balance_.data();
  }
  const Index panel_bytes = panels_.panel_bytes = kernels_.panel_bytes(panels_);

  const auto pack = [&](Index panel, Byte* to) {
    StoredRow stored[2 * kMaxLanes] = {};
    for (Index i = 0; i < 2 * lanes; ++i) {
      const Index output = gated ? panel * lanes + i % lanes : panel * 2 * lanes + i;
      if (output >= width) continue;
      const Index row = gated && i >= lanes ? width + output : output;
      stored[i] = find_row(parts, row);
      if (!bias.empty()) bias_[panel * 2 * lanes + i] = bias[row];
    }
    kernels_.pack_panel(panels_, stored, to);
  };
  if (!kernels_.squeeze_panel || !try_squeezing(pack)) {
    memory_ = machine->weights.allocate(panel_count_ * panel_bytes);
    machine->pool.run(panel_count_,
                      [&](Index panel, int) { pack(panel, memory_.get() + panel * panel_bytes); });
  }
  panels_.data = memory_.get();
}

bool Linear::try_squeezing(const Pack& pack) {
  const Index whole = panels_.panel_bytes, squeezed = whole / 4 * 3, weights = whole / 2;
  const Index most = panel_count_ * weights / kWeightsPerPatch, threads = machine->pool.size();
  Byte* panels = machine->per_thread.get<Byte>(threads * whole);
  Patch* found = machine->tiles.get<Patch>(threads * (weights + 1));
  std::vector<std::vector<Patch>> lists(panel_count_);
  std::atomic<Index> count = 0;
  memory_ = machine->weights.allocate(panel_count_ * squeezed);
  machine->pool.run(panel_count_, [&](Index panel, int thread) {
    if (count > most) return;
    Byte *from = panels + thread * whole, *to = memory_.get() + panel * squeezed;
    Patch* own = found + thread * (weights + 1);
    pack(panel, from);
    lists[panel].assign(own, own + kernels_.squeeze_panel(from, whole, to, own));
    count += lists[panel].size();
  });
  if (count > most) {
    machine->weights.take_back(memory_.get());
    return false;
  }

  patches_.reserve(count);
  first_patches_ = {0};
  for (const std::vector<Patch>& list : lists) {
    patches_.insert(patches_.end(), list.begin(), list.end());
    first_patches_.push_back(patches_.size());
  }
  panels_.panel_bytes = squeezed;
  panels_.patches = patches_.data(), panels_.first_patches = first_patches_.data();
  return true;
}

void Linear::run(const Step&, Operands in, Operands out) {
  require_shapes(out, 1, width(), require_shapes(in, 1, depth()));
  apply(in[0], out[0]);
}

void Linear::pack_row(const float* x, Index row, Index rows, Index tile_rows, Byte* tiles) const {
  const std::vector<int32_t>& order = codebook_.order;
  if (!order.empty() || panels_.balance) {
    thread_local std::vector<float> own;
    if (std::ssize(own) < panels_.depth) own.resize(panels_.depth);
    float* inputs = own.data();
    if (panels_.balance) machine->kernels.multiply_each(x, panels_.balance, depth_, inputs);
    for (size_t i = 0; i < order.size(); ++i) inputs[i] = order[i] < 0 ? 0 : x[order[i]];
    x = inputs;
  }
  const Index first = row / tile_rows * tile_rows;
  kernels_.pack_row(panels_, x,
                    {.tile = tiles + first * kernels_.tile_row_bytes(panels_),
                     .row = int(row - first),
                     .rows = int(std::min(tile_rows, rows - first))});
}

void Linear::apply_here(const float* x, Index stride, Matrix out, Byte* scratch) const {
  const Index tile_rows = ceil_div(out.rows, ceil_div(out.rows, kernels_.tile_rows));
  Byte* packed = scratch + kernels_.expanded_bytes(panels_);
  for (Index r = 0; r < out.rows; ++r) pack_row(x + r * stride, r, out.rows, tile_rows, packed);
  const Index columns = ceil_div(panel_count_, std::min<Index>(2, kernels_.tile_rows / tile_rows));
  for (Index panel = 0; panel < columns; ++panel) {
    kernels_.multiply(panels_, {.tiles = packed,
                                .rows = out.rows,
                                .tile_rows = tile_rows,
                                .first_panel = panel,
                                .panel_step = columns,
                                .streams = int(ceil_div(panel_count_ - panel, columns)),
                                .out = out.data,
                                .spare = scratch});
  }
}

}  // namespace hpu_runner
