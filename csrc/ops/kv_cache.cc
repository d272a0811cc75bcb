#include "ops/kv_cache.h"

#include <cstring>

namespace hpu_runner {
namespace {

constexpr Index kPage = 4096;
constexpr Index kOverread = 2 * kMaxLanes * sizeof(float);  // see `weigh_values`
constexpr double kMostBytes = 0x1p60;

}  // namespace

KvCache::KvCache(std::shared_ptr<Machine> owner, Format format, Index block_size)
    : machine(std::move(owner)), kernels(machine->kernels.caches[int(format)]), block_size_(block_size) {
  require(kernels.write && block_size > 0, "the cache needs floats and a block size");
}

Index KvCache::block_bytes(Shape shape) const {
  require(shape.layers > 0 && shape.heads > 0 && shape.head_dim > 0 &&
              8.0 * shape.layers * shape.heads * shape.head_dim * block_size_ < kMostBytes,
          "the cache's shape is out of range");
  const Index bytes = shape.layers * shape.heads * 2 * block_size_ * kernels.vector_bytes(shape.head_dim);
  // At a rounder stride, one head's part of every block would compete for the same cache sets.
  return bytes % (8 * kPage) == 0 ? bytes + kPage : bytes;
}

void KvCache::allocate(Shape shape, Index blocks) {
  const Index bytes = block_bytes(shape);
  require(blocks > 0 && 1.0 * blocks * bytes < kMostBytes, "the number of blocks is out of range");
  memory_ = map_pages(blocks * bytes + kOverread);
  shape_ = shape, blocks_ = blocks, block_bytes_ = bytes;
}

Byte* KvCache::checked_block(Index id) const {
  require(id >= 0 && id < blocks_, "a block id lies outside the cache");
  return memory_.get() + id * block_bytes_;
}

void KvCache::fill(IntSpan blocks, float value) {
  for (int32_t id : blocks) checked_block(id);
  const std::vector<float> vector(shape_.head_dim, value);
  machine->pool.run(blocks.size() * shape_.layers, [&](Index task, int) {
    const Index first_slot = blocks[task / shape_.layers] * block_size_;
    for (Index h = 0; h < shape_.heads; ++h) {
      const HeadCache cache = head(task % shape_.layers, h);
      for (Index slot = first_slot; slot < first_slot + block_size_; ++slot) {
        kernels.write(cache, slot, vector.data(), vector.data());
      }
    }
  });
}

void KvCache::copy(IntSpan pairs) {
  for (int32_t id : pairs) checked_block(id);
  machine->pool.run(pairs.size() / 2, [&](Index i, int) {
    std::memmove(checked_block(pairs[2 * i + 1]), checked_block(pairs[2 * i]), block_bytes_);
  });
}

void KvCache::require_fits(const Pass& pass, Index layer, Index heads, Index head_dim) const {
  require(layer >= 0 && layer < shape_.layers && heads == shape_.heads &&
              head_dim == shape_.head_dim && pass.block_size == block_size_,
          "the cache was not allocated for this layer");
  require(pass.block_limit <= blocks_, "a block id lies outside the cache");
}

HeadCache KvCache::head(Index layer, Index head) const {
  const Index bytes = kernels.vector_bytes(shape_.head_dim);
  Byte* data = memory_.get() + (layer * shape_.heads + head) * 2 * block_size_ * bytes;
  return {data, block_bytes_, block_size_, shape_.head_dim, bytes};
}

}  // namespace hpu_runner
