// Weights as a checkpoint has them, on their way to being packed.
#pragma once

#include <array>
#include <span>

#include "runtime/machine.h"

namespace hpu_runner {

// [rows, depth] weights, or codes. Strides are in bytes.
struct StoredMatrix {
  const Byte* data;
  Index rows, depth, row_stride, stride;
  Stored type;
  Index groups = 0;  // codes have [rows, groups] scales and zero points
  const float* scales = nullptr;
  const int8_t* zero_points = nullptr;
};

// What the codes of all the parts of a projection have in common.
struct Codebook {
  Codebook() = default;
  Codebook(Index group, bool fp8, std::array<int8_t, 16> levels, Index inputs,
           std::vector<int32_t> order);

  Coding coding = {};
  Index inputs = 0;
  std::vector<int32_t> order;  // the input of each column, or -1 for none; empty if they are alike
};

// Returns the number of inputs. `codebook` is null for floats.
Index check_inputs(std::span<const StoredMatrix> parts, const Codebook* codebook);

// A row of the parts, laid one below the other. Past their end, it is zeros.
StoredRow find_row(std::span<const StoredMatrix> parts, Index row);

// The typical size of each input's weights, relative to their rows, in the part where it is least.
// A large input tends to have small weights, which would drown in the rounding of their neighbours
// unless they were divided by this.
std::vector<float> find_balance(Machine& machine, std::span<const StoredMatrix> parts);

}  // namespace hpu_runner
