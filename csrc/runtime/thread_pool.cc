#include "runtime/thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace hpu_runner {
namespace {

using namespace std::chrono_literals;

constexpr auto kIdleSpin = 1000us;      // outlasts the host's work between two steps
constexpr auto kStragglerSpin = 200us;  // then its thread has lost its core, and may have ours
constexpr int kSharesPerLook = 8;       // at the count of tasks, which all threads write

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::await(std::chrono::microseconds spin, Ready ready) {
  const auto ready_soon = [&] {
    for (int i = 0; i < 256; ++i, relax()) {
      if (ready()) return true;
    }
    return false;
  };
  // After a sleep it spins again: the job that woke it may be over, but others will follow.
  while (!ready_soon()) {
    const auto deadline = std::chrono::steady_clock::now() + spin;
    while (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();  // the thread that it waits for may be on this very core
      if (ready_soon()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) changed_.wait(lock);
    --sleepers_;
  }
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard past_its_last_look(mutex_);
  }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    start();
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::start() {
  for (int thread = int(workers_.size()) + 1; thread < size(); ++thread) {
    workers_.emplace_back(&ThreadPool::serve, this, thread);
  }
}

void ThreadPool::forget_workers() {
  abandon(workers_), abandon(posted_), abandon(finished_);
  for (Share& share : shares_) share.unclaimed = Range{};  // another thread may have had a job out
}

void ThreadPool::stop() {
  stopping_ = true;
  posted_.notify();
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
  stopping_ = false;
}

void ThreadPool::share_out(Index tasks, const void* work, Call call) {
  if (tasks > UINT32_MAX) throw std::length_error("too many tasks for one job");
  if (workers_.empty()) start();
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](int thread) {
    return uint32_t((tasks * thread + size() - 1) / size());
  };
  for (int thread = 0; thread < size(); ++thread) {
    if (boundary(thread) == boundary(thread + 1)) continue;  // its thread is left in peace
    Share& share = shares_[thread];
    share.call = call, share.work = work;
    share.unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  // A worker that falls asleep just now may miss this job, and leaves its share to the others.
  posted_.notify();
  work_off(0);
  finished_.await(kStragglerSpin, [&] { return unfinished_ == 0; });
}

// Tasks count as done share by share, so the end of a job waits for nobody's search for more.
void ThreadPool::work_off(Share& share, bool own, int thread) {
  Index done = 0;
  for (Range seen = share.unclaimed; seen.begin < seen.end;) {
    const Range rest = own ? Range{seen.begin + 1, seen.end} : Range{seen.begin, seen.end - 1};
    if (!share.unclaimed.compare_exchange_weak(seen, rest)) continue;
    share.call(share.work, own ? seen.begin : rest.end, thread);
    ++done, seen = rest;
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

// The search stops with the job, or once the next job has given this thread tasks of its own.
void ThreadPool::work_off(int thread) {
  work_off(shares_[thread], true, thread);
  for (int distance = 1; distance < size(); ++distance) {
    if (distance % kSharesPerLook == 0 && (unfinished_ == 0 || has_tasks(thread))) return;
    work_off(shares_[(thread + distance) % size()], false, thread);
  }
}

bool ThreadPool::has_tasks(int thread) const {
  const Range seen = shares_[thread].unclaimed;
  return seen.begin < seen.end;
}

void ThreadPool::serve(int thread) {
  while (!stopping_) {
    posted_.await(kIdleSpin, [&] { return has_tasks(thread) || stopping_; });
    work_off(thread);
  }
}

}  // namespace hpu_runner
