// The paged cache: [block][layer][head][keys, values]. A block is one piece of memory, so only
// those that have been used are resident.
#pragma once

#include "ops/pass.h"
#include "runtime/machine.h"

namespace hpu_runner {

class KvCache {
 public:
  struct Shape {
    Index layers, heads, head_dim;
  };

  KvCache(std::shared_ptr<Machine> owner, Format format, Index block_size);

  Shape shape() const { return shape_; }
  Index block_bytes(Shape shape) const;
  void allocate(Shape shape, Index blocks);
  void fill(IntSpan blocks, float value);
  void copy(IntSpan pairs);  // from, to, from, to, ...

  // Whether a layer of this shape may read and write all that the pass names.
  void require_fits(const Pass& pass, Index layer, Index heads, Index head_dim) const;
  HeadCache head(Index layer, Index head) const;

  const std::shared_ptr<Machine> machine;
  const CacheKernels& kernels;

 private:
  Byte* checked_block(Index id) const;

  Index block_size_;
  Shape shape_ = {};
  Index blocks_ = 0, block_bytes_ = 0;
  std::shared_ptr<Byte> memory_;
};

}  // namespace hpu_runner
