#include "ops/kv_cache.h"

#include <cstring>

namespace hpu_runner {
namespace {

constexpr Index kSystemPage = 4096;
constexpr Index kOverread = 2 * kMaxLanes * sizeof(float);  // see `weigh_values`
constexpr Index kCopiedAtOnce = 64 << 10;
constexpr double kMostBytes = 0x1p60;

}  // namespace

KvCache::KvCache(std::shared_ptr<Machine> owner, Format format, Index block_size)
    : machine(std::move(owner)),
      kernels(machine->kernels.caches[int(format)]),
      in_int8_(format == Format::kInt8),
      block_size_(block_size) {
  require(kernels.write && block_size > 0, "the cache needs one of its formats and a block size");
  require(!in_int8_ || block_size % kInt8Bundle == 0,
          "an int8 KV cache needs a block size that is a multiple of 16");
}

Index KvCache::vector_bytes(const Group& group) const {
  const Index unit = group.latent ? kMaxLanes * sizeof(float) : 1;
  return ceil_div(kernels.vector_bytes(group.head_dim), unit) * unit;
}

Index KvCache::head_bytes(const Group& group) const {
  return (group.latent ? 1 : 2) * block_size_ * vector_bytes(group);
}

Index KvCache::page_bytes(const Layout& layout) const {
  Index most = 0;
  for (const Group& group : layout) {
    require(group.layers > 0 && group.heads > 0 && group.head_dim > 0 &&
                8.0 * group.heads * group.head_dim * block_size_ < kMostBytes,
            "the cache's layout is out of range");
    require(!in_int8_ || !group.latent, "an int8 KV cache cannot hold latents");
    require(!in_int8_ || group.head_dim <= kMaxInt8HeadDim,
            "an int8 KV cache takes heads of up to 512 values");
    most = std::max(most, group.heads * head_bytes(group));
  }
  return most;
}

Index KvCache::block_bytes(const Layout& layout) const {
  const Index page = page_bytes(layout);
  Index pages = 0;
  for (const Group& group : layout) pages = std::max(pages, group.layers);
  require(pages > 0 && 1.0 * pages * page < kMostBytes, "the cache's layout is out of range");
  const Index bytes = pages * page;
  // At a rounder stride, one head's part of every block would compete for the same cache sets.
  return bytes % (8 * kSystemPage) == 0 ? bytes + kSystemPage : bytes;
}

void KvCache::allocate(const Layout& layout, Index blocks) {
  const Index bytes = block_bytes(layout);
  require(blocks > 0 && 1.0 * blocks * bytes < kMostBytes, "the number of blocks is out of range");
  memory_ = map_pages(blocks * bytes + kOverread);
  layout_ = layout, blocks_ = blocks, block_bytes_ = bytes, page_bytes_ = page_bytes(layout);
}

Byte* KvCache::checked_block(Index id) const {
  require(id >= 0 && id < blocks_, "a block id lies outside the cache");
  return memory_.get() + id * block_bytes_;
}

void KvCache::fill(IntSpan blocks, float value) {
  for (int32_t id : blocks) checked_block(id);
  for (Index g = 0; g < std::ssize(layout_); ++g) {
    const Group& group = layout_[g];
    const std::vector<float> vector(group.head_dim, value);
    machine->pool.run(blocks.size() * group.layers, [&](Index task, int) {
      const Index first_slot = blocks[task / group.layers] * block_size_;
      for (Index h = 0; h < group.heads; ++h) {
        const HeadCache cache = head({g, task % group.layers}, h);
        for (Index slot = first_slot; slot < first_slot + block_size_; ++slot) {
          kernels.write(cache, slot, vector.data(), vector.data());
        }
      }
    });
  }
}

void KvCache::copy(IntSpan pairs) {
  for (int32_t id : pairs) checked_block(id);
  const Index pieces = ceil_div(block_bytes_, kCopiedAtOnce);
  machine->pool.run(pairs.size() / 2 * pieces, [&](Index task, int) {
    const Index i = task / pieces, at = task % pieces * kCopiedAtOnce;
    std::memmove(checked_block(pairs[2 * i + 1]) + at, checked_block(pairs[2 * i]) + at,
                 std::min(kCopiedAtOnce, block_bytes_ - at));
  });
}

const KvCache::Group& KvCache::require_fits(const Pass& pass, Place place) const {
  require(place.group >= 0 && place.group < std::ssize(layout_) && place.layer >= 0 &&
              place.layer < layout_[place.group].layers && pass.block_size == block_size_,
          "the cache was not allocated for this layer");
  require(pass.block_limit <= blocks_, "a block id lies outside the cache");
  return layout_[place.group];
}

HeadCache KvCache::head(Place place, Index head) const {
  const Group& group = layout_[place.group];
  const Index bytes = vector_bytes(group);
  Byte* data = memory_.get() + place.layer * page_bytes_ + head * head_bytes(group);
  return {data,           block_bytes_, block_size_,
          group.head_dim, bytes,        group.latent ? 0 : block_size_ * bytes};
}

void WriteCache::run(const Step& step, Operands in, Operands) {
  const Pass& pass = require_pass(step, place_.group);
  const KvCache::Group& group = cache_->require_fits(pass, place_);
  require_shapes(in, group.latent ? 1 : 2, group.heads * group.head_dim, pass.tokens());
  machine->for_rows(pass.real_tokens.size(), 2 * in[0].width, [&](Index i) {
    const Index token = pass.real_tokens[i];
    for (Index h = 0, at = 0; h < group.heads; ++h, at += group.head_dim) {
      cache_->kernels.write(cache_->head(place_, h), pass.cache_slots[token], in[0][token] + at,
                            in.back()[token] + at);
    }
  });
}

}  // namespace hpu_runner
