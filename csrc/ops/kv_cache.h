// The paged cache: [block][page][head][keys, values]. Layer i of whichever group holds a block has
// its page i. A block is one piece of memory, so only those that have been used are resident.
#pragma once

#include "ops/op.h"

namespace hpu_runner {

class KvCache {
 public:
  struct Group {
    Index layers, heads, head_dim;
    bool latent;  // it holds no values
  };
  using Layout = std::vector<Group>;

  // One layer of one group.
  struct Place {
    Index group, layer;
  };

  KvCache(std::shared_ptr<Machine> owner, Format format, Index block_size);

  Index block_bytes(const Layout& layout) const;
  void allocate(const Layout& layout, Index blocks);
  void fill(IntSpan blocks, float value);
  void copy(IntSpan pairs);  // from, to, from, to, ...

  // The group of a layer that may read and write all that the pass names.
  const Group& require_fits(const Pass& pass, Place place) const;
  HeadCache head(Place place, Index head) const;

  const std::shared_ptr<Machine> machine;
  const CacheKernels& kernels;

 private:
  Index vector_bytes(const Group& group) const;
  Index head_bytes(const Group& group) const;  // in one block
  Index page_bytes(const Layout& layout) const;
  Byte* checked_block(Index id) const;

  bool in_int8_;
  Index block_size_;
  Layout layout_;
  Index blocks_ = 0, block_bytes_ = 0, page_bytes_ = 0;
  std::shared_ptr<Byte> memory_;
};

// (keys, values) or latents -> nothing. It takes the heads' number and size from the cache.
class WriteCache final : public Op {
 public:
  WriteCache(std::shared_ptr<KvCache> cache, KvCache::Place place)
      : Op(cache->machine), cache_(std::move(cache)), place_(place) {}

  void run(const Step& step, Operands in, Operands) override;

 private:
  std::shared_ptr<KvCache> cache_;
  KvCache::Place place_;
};

}  // namespace hpu_runner
