// Small things that every op needs.
#pragma once

#include <stdexcept>

#include "kernels/kernels.h"

namespace hpu_runner {

// Python sees a ValueError.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }

// Contiguous float32 that someone else owns.
struct Matrix {
  float* data = nullptr;
  Index rows = 0, width = 0;

  float* operator[](Index row) const { return data + row * width; }
};

}  // namespace hpu_runner
