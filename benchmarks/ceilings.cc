// The most that this CPU can read and multiply, with the best instructions it has.
// Usage: ceilings THREADS BYTES. Prints JSON; a multiply-add counts as two operations.
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX512BW__
#define SIMD(name) _mm512_##name
using Floats = __m512;
using Ints = __m512i;
#else
#define SIMD(name) _mm256_##name
using Floats = __m256;
using Ints = __m256i;
#endif

namespace {

int threads;

// The best of several runs of `work(thread)` on every thread, in `amount` a second.
template <class Work>
double best_rate(double amount, Work work) {
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int t = 0; t < threads; ++t) pool.emplace_back(work, t);
    for (auto& thread : pool) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / took.count());
  }
  return best;
}

// Twelve independent chains hide the instruction's latency.
template <class Vector, class Step>
double peak(int operations_per_byte, Step step) {
  constexpr long kRounds = 10'000'000, kChains = 12;
  return best_rate(1.0 * threads * kRounds * kChains * sizeof(Vector) * operations_per_byte / 2,
                   [=](int) {
                     Vector sums[kChains] = {}, x = {};
                     for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
                       for (auto& sum : sums) {
                         asm volatile("" : "+v"(x));
                         sum = step(sum, x);
                         asm volatile("" : "+v"(sum));
                       }
                     }
                   });
}

// A core reads fastest with several streams and some prefetch; which is best differs by CPU.
double bandwidth(size_t bytes) {
  constexpr int kPasses = 4;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  double best = 0;
  for (size_t streams : {1, 2, 4, 8}) {
    for (size_t ahead : {0, 2048}) {
      const size_t length = bytes / threads / streams / 64 * 64;
      const auto read = [=](int thread) {
        const char* own = static_cast<char*>(memory) + thread * streams * length;
        Ints seen = {};
        for (int pass = 0; pass < kPasses; ++pass) {
          for (size_t at = 0; at < length; at += 64) {
            for (size_t stream = 0; stream < streams; ++stream) {
              const char* line = own + stream * length + at;
              if (ahead) __builtin_prefetch(line + ahead, 0, 2);
              seen |= *reinterpret_cast<const Ints*>(line);
            }
          }
          asm volatile("" : "+v"(seen)::"memory");
        }
      };
      best = std::max(best, best_rate(1.0 * kPasses * threads * streams * length, read));
    }
  }
  return best;
}

}  // namespace

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  const double fp32 = peak<Floats>(1, [](Floats sum, Floats x) { return SIMD(fmadd_ps)(x, x, sum); });
  double bf16 = 0;
#ifdef __AVX512BF16__
  bf16 = peak<Floats>(2, [](Floats sum, Floats x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
  });
#endif
  const double int8 = peak<Ints>(4, [](Ints sum, Ints x) {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(sum, x, x);
#else
    return SIMD(add_epi32)(sum, SIMD(madd_epi16)(SIMD(maddubs_epi16)(x, x), SIMD(set1_epi16)(1)));
#endif
  });
  std::printf(R"({"bytes": %g, "fp32": %g, "bf16": %g, "int8": %g})",
              bandwidth(std::atoll(arguments[2])), fp32, bf16, int8);
}
