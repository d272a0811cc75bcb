#include "ops/attention.h"

namespace hpu_runner {

Attention::Attention(Parts parts) : Op(parts.attend->machine), parts_(std::move(parts)) {
  const Heads heads = parts_.attend->heads;
  const Index projected = parts_.projection->width();
  require(parts_.projection->machine == machine && parts_.output->machine == machine,
          "a projection is another back end's");
  require(projected == heads.width() ||
              projected == heads.width() + 2 * heads.kv_heads * heads.head_dim,
          "the projections do not fit the heads");
  require(parts_.output->depth() == heads.out_width(),
          "the output projection does not fit the heads");
  for (const auto& norm : {parts_.query_norm, parts_.key_norm}) {
    require(!norm || norm->width() == heads.head_dim, "a norm does not fit the head size");
  }
  require(!parts_.rotary || parts_.rotary->head_dim() == heads.head_dim,
          "the rotary tables do not fit the head size");
}

Matrix Attention::project(const Pass& pass, Matrix x) const {
  const Attend& attend = *parts_.attend;
  const KvCache& cache = *attend.cache;
  const Heads heads = attend.heads;
  const Rotary* rotary = parts_.rotary.get();
  if (rotary) rotary->require_fits(pass);
  const Matrix projected = machine->inner.matrix(x.rows, parts_.projection->width());
  parts_.projection->apply(x, projected);

  const bool has_keys = projected.width > heads.width();
  machine->for_rows(pass.real_tokens.size(), projected.width, [&](Index i) {
    const Index token = pass.real_tokens[i];
    const auto prepare = [&](Index head, const AddNorm* norm) {
      float* vector = projected[token] + head * heads.head_dim;
      if (norm) norm->apply(vector, vector);
      if (rotary) rotary->apply(vector, pass.positions[token]);
      return vector;
    };
    for (Index h = 0; has_keys && h < heads.kv_heads; ++h) {
      const float* key = prepare(heads.query_heads + h, parts_.key_norm.get());
      cache.kernels.write(cache.head(attend.place, h), pass.cache_slots[token], key,
                          key + heads.kv_heads * heads.head_dim);
    }
    for (Index h = 0; h < heads.query_heads; ++h) prepare(h, parts_.query_norm.get());
    machine->kernels.scale(projected[token], heads.width(), attend.scale, projected[token]);
  });
  return projected;
}

void Attention::run(const Step& step, Operands in, Operands out) {
  const Pass& pass = parts_.attend->checked_pass(step);
  require_shapes(in, 1, parts_.projection->depth(), pass.tokens());
  require_shapes(out, 1, parts_.output->width(), pass.tokens());

  const Matrix queries = project(pass, in[0]);
  const Matrix attended = machine->outer.matrix(pass.tokens(), parts_.output->depth());
  parts_.attend->apply(pass, queries, attended);
  parts_.output->apply(attended, out[0]);
}

}  // namespace hpu_runner
