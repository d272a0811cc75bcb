#include "runtime/paths.h"

#if defined(HPU_RUNNER_X86)
#include <cpuid.h>
#endif

namespace hpu_runner {

namespace paths {
extern const Kernels avx512_bf16, avx512_vnni, avx512, avx2_vnni, avx2, portable;
const Kernels* amx();
const Kernels* amx_emulated();
}  // namespace paths

namespace {

template <const Kernels& kKernels>
const Kernels* table() {
  return &kKernels;
}

#if defined(HPU_RUNNER_X86)
// Whether the CPU has tiles with both kinds of product, and the system saves their state.
bool has_amx() {
  constexpr unsigned kFeatures = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
  constexpr unsigned kStates = 1 << 17 | 1 << 18;              // TILECFG and TILEDATA
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kFeatures) != kFeatures) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return (a & kStates) == kStates;
}
#endif

}  // namespace

bool is_amd() {
#if defined(HPU_RUNNER_X86)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::vector<Path> supported_paths() {
  std::vector<Path> found;
#if defined(HPU_RUNNER_X86)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  unsigned a = 0, b, c, d;  // Clang's builtin does not know AVX-VNNI
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);

  if (avx512 && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512_vnni", table<paths::avx512_vnni>});
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
      // Its dot product has twice the rate of float32 FMA on AMD's cores, and half on Intel's.
      found.insert(is_amd() ? found.begin() : found.end(),
                   {"avx512_bf16", table<paths::avx512_bf16>});
      // Nobody has measured it, so it is never the first.
      if (has_amx()) found.push_back({"amx", paths::amx});
      found.push_back({"amx_emulated", paths::amx_emulated, true});
    }
  }
  if (avx512) found.push_back({"avx512", table<paths::avx512>});
  if (avx2 && avx_vnni) found.push_back({"avx2_vnni", table<paths::avx2_vnni>});
  if (avx2) found.push_back({"avx2", table<paths::avx2>});
#endif
  found.push_back({"portable", table<paths::portable>});
  return found;
}

}  // namespace hpu_runner
