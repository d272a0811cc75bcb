// Threads that share out numbered tasks, cheaply enough to do so every few microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/fork.h"

namespace hpu_runner {

// Each thread gets a run of neighbouring tasks, then takes from the far end of the others' runs.
// A job ends when its tasks are done, so nobody waits for a thread that has claimed none.
// A forked child starts workers of its own when it first needs them.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller of `run` is one of them
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls work(task, thread) for each task below `tasks`. `work` must not throw or call `run`.
  // Only a census asks for size_of(task): about how many values the task reads or multiplies.
  template <class Work, class Size = Index (*)(Index)>
  void run(Index tasks, const Work& work, Size size_of = one) {
    if (census && tasks > 0) {
      std::vector<Index>& sizes = census->emplace_back();
      for (Index task = 0; task < tasks; ++task) sizes.push_back(size_of(task));
    }
    if (tasks <= 1 || size() == 1 || census) {
      for (Index task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    share_out(tasks, &work, [](const void* erased, Index task, int thread) {
      (*static_cast<const Work*>(erased))(task, thread);
    });
  }

  void stop();  // ends the workers; a later `run` starts new ones

  // If set, each job adds its tasks' sizes to this, and runs on the calling thread. So a small
  // machine can show how a large one would share out the work.
  std::vector<std::vector<Index>>* census = nullptr;

 private:
  static Index one(Index) { return 1; }

  using Call = void (*)(const void* work, Index task, int thread);

  // Aligned as one word, or Clang turns its atomics into calls to a library that is not linked.
  struct alignas(8) Range {
    uint32_t begin, end;
  };

  // `call` and `work` hold still while one of the tasks is unfinished, so claim one, then read.
  struct alignas(128) Share {
    std::atomic<Range> unclaimed{Range{}};
    Call call = nullptr;
    const void* work = nullptr;
  };

  // A place to wait: spinning at first, since waking a thread takes longer than most jobs.
  class alignas(128) Signal {
   public:
    template <class Ready>
    void await(std::chrono::microseconds spin, Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void share_out(Index tasks, const void* work, Call call);
  void work_off(int thread);
  void work_off(Share& share, bool own, int thread);
  bool has_tasks(int thread) const;
  void serve(int thread);
  void start();
  void forget_workers();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<Index> unfinished_{0};
  Signal posted_, finished_;
  AfterFork in_child_{[this] { forget_workers(); }};
};

}  // namespace hpu_runner
