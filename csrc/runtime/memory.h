// Memory for weights, the cache and intermediate results.
#pragma once

#include <memory>

#include "runtime/support.h"

namespace hpu_runner {

// Zeros, on huge pages where there are any. The system commits a page when it is first written.
std::shared_ptr<Byte> map_pages(Index bytes);

// Lays weights end to end, so that small matrices share huge pages.
class Arena {
 public:
  std::shared_ptr<Byte> allocate(Index bytes);
  void take_back(Byte* latest) { used_ = latest - pages_.get(); }

 private:
  std::shared_ptr<Byte> pages_;
  Index used_ = 0, capacity_ = 0;
};

// A buffer that grows to the largest size asked for. What it holds lasts until the next `get`.
class Scratch {
 public:
  template <class T>
  T* get(Index count) {
    return reinterpret_cast<T*>(reserve(count * sizeof(T)));
  }

  Matrix matrix(Index rows, Index width) { return {get<float>(rows * width), rows, width}; }

 private:
  Byte* reserve(Index bytes);

  std::shared_ptr<Byte> pages_;
  Index capacity_ = 0;
};

}  // namespace hpu_runner
