// Run under ThreadSanitizer by sanitize.sh. The counts are plain integers, so any hole in the
// pool's ordering shows as a race.
#include "runtime/thread_pool.h"

#include <cstdio>

int main() {
  using namespace std::chrono_literals;
  for (int threads : {1, 2, 3, 20}) {
    hpu_runner::ThreadPool pool(threads);
    std::vector<int> runs(40), by_thread(threads);
    for (int job = 0; job < 5000; ++job) {
      const int tasks = job * 7 % 40;
      if (job % 700 == 699) pool.stop();
      if (job % 100 == 0) std::this_thread::sleep_for(3ms);  // the workers fall asleep
      pool.run(tasks, [&](hpu_runner::Index task, int thread) {
        if (job % 50 == 0) std::this_thread::sleep_for(thread * 500us);  // and so does the caller
        ++runs[task], ++by_thread[thread];
      });
      for (int task = 0; task < 40; ++task) {
        if (runs[task] != (task < tasks)) return std::puts("a task did not run exactly once"), 1;
        runs[task] = 0;
      }
    }
    if (by_thread.back() == 0) return std::puts("a worker never worked"), 1;
  }
  std::puts("thread pool: passed");
}
