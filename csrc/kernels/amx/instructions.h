// The tile instructions and the system call, as emulation.h has them too.
//
// GCC's intrinsics do not tell the compiler which memory they read, so it may drop or delay the
// stores before them. These do.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/amx/config.h"

namespace hpu_runner {
namespace {

inline long call_arch_prctl(int code, long argument) {
  return syscall(SYS_arch_prctl, code, argument);
}

inline void ldtilecfg(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

inline void tilerelease() { asm volatile("tilerelease"); }

template <int kTo>
inline void tilezero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}

template <int kTo>
inline void tileloadd(const void* from, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
inline void tilestored(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kFrom) : "memory");
}

template <int kSums, int kA, int kB>
inline void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
}

// A's bytes are signed, and B's unsigned.
template <int kSums, int kA, int kB>
inline void tdpbsud() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace
}  // namespace hpu_runner
