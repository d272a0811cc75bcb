// Repairs for a forked child, which has a copy of its parent's objects but none of its threads.
#pragma once

#include <pthread.h>

#include <functional>
#include <mutex>
#include <new>
#include <set>

namespace hpu_runner {

// While this exists, each forked child calls `repair` before fork returns.
class AfterFork {
 public:
  explicit AfterFork(std::function<void()> repair) : repair_(std::move(repair)) {
    [[maybe_unused]] static const int registered =
        pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, repair_all);
    std::lock_guard lock(all().mutex);
    all().members.insert(this);
  }

  AfterFork(const AfterFork&) = delete;

  ~AfterFork() {
    std::lock_guard lock(all().mutex);
    all().members.erase(this);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::set<AfterFork*> members;
  };

  static Registry& all() {
    static Registry* registry = new Registry;  // never destroyed: a member may outlive statics
    return *registry;
  }

  static void repair_all() {
    for (AfterFork* member : all().members) member->repair_();
    all().mutex.unlock();
  }

  std::function<void()> repair_;
};

// Makes `object` anew without destroying it, which would wait for threads that are gone.
template <class T>
void abandon(T& object) {
  new (&object) T();
}

}  // namespace hpu_runner
