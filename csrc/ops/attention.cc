#include "ops/heads.h"

namespace hpu_runner {

void Heads::require_consistent() const {
  require(cache->machine == projection->machine, "the cache is another back end's");
  require(head_dim > 0 && kv_heads > 0 && query_heads >= 0 && query_heads % kv_heads == 0,
          "the query heads do not divide among the KV heads");
  const Index projected = projection->width() / head_dim;
  require(projection->width() % head_dim == 0 &&
              (projected == query_heads || projected == query_heads + 2 * kv_heads),
          "the projections do not fit the heads");
  for (const auto& norm : {query_norm, key_norm}) {
    require(!norm || norm->width() == head_dim, "a norm does not fit the head size");
  }
  require(!rotary || rotary->head_dim() == head_dim, "the rotary tables do not fit the head size");
}

Matrix Heads::project(const Pass& pass, Matrix x) const {
  cache->require_fits(pass, layer, kv_heads, head_dim);
  require(!rotary || pass.position_limit <= rotary->positions(),
          "a position lies past the rotary tables");
  Machine& machine = *projection->machine;
  const Kernels& kernels = machine.kernels;
  const Matrix projected = machine.inner.matrix(x.rows, projection->width());
  projection->apply(x, projected);

  const bool has_keys = projected.width > query_heads * head_dim;
  machine.for_rows(pass.real_tokens.size(), projected.width, [&](Index i) {
    const Index token = pass.real_tokens[i];
    const auto prepare = [&](Index head, const AddNorm* norm) {
      float* vector = projected[token] + head * head_dim;
      if (norm) norm->apply(vector, vector);
      if (rotary) rotary->apply(kernels, vector, pass.positions[token]);
      return vector;
    };
    for (Index h = 0; has_keys && h < kv_heads; ++h) {
      const float* key = prepare(query_heads + h, key_norm.get());
      cache->kernels.write(cache->head(layer, h), pass.cache_slots[token], key,
                          key + kv_heads * head_dim);
    }
    for (Index h = 0; h < query_heads; ++h) prepare(h, query_norm.get());
    kernels.scale(projected[token], query_heads * head_dim, scale, projected[token]);
  });
  return projected;
}

}  // namespace hpu_runner
