// What the ops of one back end share.
#pragma once

#include <algorithm>
#include <mutex>

#include "runtime/fork.h"
#include "runtime/memory.h"
#include "runtime/support.h"
#include "runtime/thread_pool.h"

namespace hpu_runner {

// A weight or a key takes about as long to read from memory as to multiply by this many rows.
constexpr Index kReadCost = 8;

struct Machine {
  Machine(const Kernels& path, int threads) : kernels(path), pool(threads) {}

  // Calls work(row) for each row, on several threads if the rows are worth it.
  template <class Work>
  void for_rows(Index rows, Index width, const Work& work) {
    constexpr Index kTaskValues = 4096;
    const Index each = ceil_div(kTaskValues, std::max<Index>(width, 1));
    const auto end = [&](Index task) { return std::min(rows, (task + 1) * each); };
    pool.run(
        ceil_div(rows, each),
        [&](Index task, int) {
          for (Index row = task * each; row < end(task); ++row) work(row);
        },
        [&](Index task) { return (end(task) - task * each) * width; });
  }

  const Kernels& kernels;
  ThreadPool pool;
  std::mutex busy;  // held by the one call from Python that may use all this
  AfterFork unlock_in_child{[this] { abandon(busy); }};
  Arena weights;
  Scratch tiles;       // lives for one stage: the input of a product, or attention's summaries
  Scratch inner;       // what an op's first product yields
  Scratch outer;       // and its second stage
  Scratch per_thread;  // split evenly
};

}  // namespace hpu_runner
