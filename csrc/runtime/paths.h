// The instruction-set paths that this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace hpu_runner {

struct Path {
  std::string name;
  const Kernels* (*open)();  // null if the system refuses
  bool emulated = false;
};

std::vector<Path> supported_paths();  // the default first
bool is_amd();

}  // namespace hpu_runner
