#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <new>

#include "runtime/support.h"

#if defined(HPU_RUNNER_SANITIZE)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace hpu_runner {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kArenaBytes = 64 << 20;
constexpr Index kGap = 128;  // between allocations: keeps them aligned, and shows an overrun

bool addresses_are_limited() {
  rlimit all, data;
  getrlimit(RLIMIT_AS, &all), getrlimit(RLIMIT_DATA, &data);
  return all.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY;
}

}  // namespace

std::shared_ptr<Byte> map_pages(Index bytes) {
  const Index mapped = bytes + 2 * kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  Byte* aligned =
      static_cast<Byte*>(start) + (-reinterpret_cast<uintptr_t>(start) & (kHugePage - 1));
#if defined(MADV_HUGEPAGE)
  madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  ASAN_POISON_MEMORY_REGION(start, mapped);
  ASAN_UNPOISON_MEMORY_REGION(aligned, bytes);
  return {aligned, [=](Byte*) {
            ASAN_UNPOISON_MEMORY_REGION(start, mapped);
            munmap(start, mapped);
          }};
}

std::shared_ptr<Byte> Arena::allocate(Index bytes) {
  const Index taken = ceil_div(bytes + kGap, kGap) * kGap;
  if (used_ + taken > capacity_) {
    // Many times the request, so that the half-used huge page at the end is a small share.
    // Under `ulimit -v` untouched pages count too, so few are taken to spare.
    const Index ample = std::clamp(16 * taken, kArenaBytes, 16 * kArenaBytes);
    const Index capacity = std::max(taken, addresses_are_limited() ? kArenaBytes : ample);
    pages_ = map_pages(capacity);
    used_ = 0, capacity_ = capacity;
  }
  Byte* start = pages_.get() + used_;
  used_ += taken;
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  ASAN_POISON_MEMORY_REGION(start + bytes, taken - bytes);
  return {pages_, start};
}

Byte* Scratch::reserve(Index bytes) {
  if (bytes > capacity_) {
    pages_ = map_pages(2 * bytes);
    capacity_ = 2 * bytes;
  }
  ASAN_POISON_MEMORY_REGION(pages_.get(), capacity_);
  ASAN_UNPOISON_MEMORY_REGION(pages_.get(), bytes);
  return pages_.get();
}

}  // namespace hpu_runner
