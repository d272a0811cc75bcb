#include "ops/stored_matrix.h"

#include <cmath>

namespace hpu_runner {

Codebook::Codebook(Index group, bool fp8, std::array<int8_t, 16> levels, Index inputs,
                   std::vector<int32_t> order)
    : coding{group, fp8}, inputs(inputs), order(std::move(order)) {
  require(group > 0 && group % kBlock == 0, "a group of codes is not whole blocks");
  require(std::ranges::all_of(this->order, [&](int32_t input) { return input < inputs; }),
          "the order names an input that is not there");
  for (size_t i = 0; i < sizeof coding.levels; ++i) coding.levels[i] = levels[i % 16];
}

Index check_inputs(std::span<const StoredMatrix> parts, const Codebook* codebook) {
  const Index depth = parts[0].depth;
  if (!codebook) return depth;
  require(depth == (codebook->order.empty() ? codebook->inputs : std::ssize(codebook->order)),
          "the codes do not fit their inputs");
  for (const StoredMatrix& part : parts) {
    require(part.groups == ceil_div(depth, codebook->coding.group),
            "the scales do not fit their codes");
  }
  return codebook->inputs;
}

StoredRow find_row(std::span<const StoredMatrix> parts, Index row) {
  for (const StoredMatrix& part : parts) {
    if (row >= 0 && row < part.rows) {
      return {part.data + row * part.row_stride, part.stride, part.type,
              part.scales + row * part.groups, part.zero_points + row * part.groups};
    }
    row -= part.rows;
  }
  return {};
}

std::vector<float> find_balance(Machine& machine, std::span<const StoredMatrix> parts) {
  constexpr Index kSlices = 32;  // however many threads there are, so that the bits are the same
  constexpr float kLeast = 1.f / 32;  // for an input whose weights are all zero, or nearly
  const Index depth = parts[0].depth;
  std::vector<float> balance(depth, INFINITY);
  for (const StoredMatrix& part : parts) {
    std::vector<float> shares(kSlices * depth);
    machine.pool.run(kSlices, [&](Index slice, int) {
      for (Index r = slice * part.rows / kSlices; r < (slice + 1) * part.rows / kSlices; ++r) {
        machine.kernels.add_shares(find_row({&part, 1}, r), depth, &shares[slice * depth]);
      }
    });
    for (Index i = 0; i < depth && part.rows > 0; ++i) {
      float sum = 0;
      for (Index slice = 0; slice < kSlices; ++slice) sum += shares[slice * depth + i];
      balance[i] = std::clamp(std::sqrt(sum * depth / part.rows), kLeast, balance[i]);
    }
  }
  return balance;
}

}  // namespace hpu_runner
