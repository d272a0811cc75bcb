// The instruction-set paths that this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace hpu_runner {

struct Path {
  std::string name;
  const Kernels* kernels;
};

std::vector<Path> supported_paths();  // fastest first
bool is_amd();

}  // namespace hpu_runner
