// What happens to a token's heads between their projection and attention.
#pragma once

#include "ops/kv_cache.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace hpu_runner {

class Rotary {
 public:
  Rotary(std::span<const float> cos, std::span<const float> sin, Index pairs, bool interleaved)
      : cos_(cos.begin(), cos.end()),
        sin_(sin.begin(), sin.end()),
        pairs_(pairs),
        interleaved_(interleaved) {
    require(pairs > 0 && cos.size() == sin.size(), "the rotary tables differ in size");
  }

  Index head_dim() const { return 2 * pairs_; }
  Index positions() const { return cos_.size() / pairs_; }

  void apply(const Kernels& kernels, float* head, Index position) const {
    kernels.rotate(head, &cos_[position * pairs_], &sin_[position * pairs_], pairs_, interleaved_);
  }

 private:
  std::vector<float> cos_, sin_;
  Index pairs_;
  bool interleaved_;
};

// One projection yields [queries | keys | values]. A layer that has no keys of its own leaves out
// the last two, and one that only writes the cache has no query heads.
struct Heads {
  std::shared_ptr<Linear> projection;
  std::shared_ptr<KvCache> cache;
  Index layer;
  Index query_heads, kv_heads, head_dim;
  float scale;
  std::shared_ptr<AddNorm> query_norm, key_norm;
  std::shared_ptr<Rotary> rotary;

  void require_consistent() const;

  // Writes the cache. Each row of the result begins with its queries: normed, rotated and scaled.
  Matrix project(const Pass& pass, Matrix x) const;
};

// Keys and values for a later cross-attention to read. It has no output, and takes its heads'
// number and size from the cache.
class CacheWriter final : public Op {
 public:
  CacheWriter(std::shared_ptr<Linear> projection, std::shared_ptr<KvCache> cache, Index layer,
              std::shared_ptr<AddNorm> key_norm)
      : Op(projection->machine),
        heads_{.projection = projection, .cache = cache, .layer = layer, .key_norm = key_norm} {}

  void run(const Step& step, Operands in, Operands) override {
    const Pass& pass = require_pass(step);
    require_shapes(in, 1, heads_.projection->depth(), pass.tokens());
    heads_.kv_heads = heads_.cache->shape().heads;
    heads_.head_dim = heads_.cache->shape().head_dim;
    heads_.require_consistent();
    heads_.project(pass, in[0]);
  }

 private:
  Heads heads_;
};

}  // namespace hpu_runner
