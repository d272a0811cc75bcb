// Prefetches the next segment of keys and values while one is computed. Inner loops pay for it a
// line at a time, since bursts of prefetches leave memory idle between them.
#pragma once

#include "kernels/softmax.h"

namespace hpu_runner {
namespace {

// Keys that lie together. Their values do too.
struct Span {
  const Byte *begin, *end;
};

// A kernel works on a copy, which can live in registers.
class Lookahead {
 public:
  using Spans = Span[kSegment + 1];

  // Aims at `next`, up to the end of its first segment, to be through when `bytes` have been read.
  void aim(const HeadCache& cache, const Upcoming& next, Index bytes, Spans& spans) {
    const Index size = cache.block_size, unit = size % kMaxLanes ? 1 : kMaxLanes;
    const Index end = min(round_up(next.end, unit), (next.begin / kSegment + 1) * kSegment);
    const Index begin = next.begin & -unit;
    Span* span = spans;
    Index lines = 0, column = begin / size - next.blocks.first_column;
    for (Index at = begin, offset = begin % size; at < end; offset = 0) {
      const Index count = min(size - offset, end - at), length = count * cache.vector_bytes;
      const Byte* keys =
          next.data + next.blocks.ids[column++] * cache.block_bytes + offset * cache.vector_bytes;
      *span++ = {keys, keys + length};
      lines += ceil_div(length, 64), at += count;
    }
    *span = {};
    line_ = spans->begin, span_ = spans, values_offset_ = cache.values_offset;
    rate_ = ceil_div(lines * kLine, bytes), due_ = 0;
  }

  INLINE void after_reading(Index bytes) {
    for (due_ += bytes * rate_; due_ > 0 && line_; due_ -= kLine) {
      __builtin_prefetch(line_), __builtin_prefetch(line_ + values_offset_);
      line_ = span_->end - line_ > 64 ? line_ + 64 : (++span_)->begin;
    }
  }

 private:
  static constexpr Index kLine = 1 << 20;  // in the units of `rate_` and `due_`

  const Byte* line_;
  const Span* span_;
  Index values_offset_, rate_, due_;
};

}  // namespace
}  // namespace hpu_runner
