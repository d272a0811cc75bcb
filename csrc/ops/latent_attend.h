// Attention over cached latents, with each head's two projections around it. See ops/latent.py.
#pragma once

#include "ops/attend.h"
#include "ops/heads.h"

namespace hpu_runner {

// (plain queries, rotated queries) -> each head's value
//
// Absorbed queries are far too large for a core's cache. So they are written once, already joined
// and scaled, and each is replaced by its sum of latents.
class LatentAttend final : public Op {
 public:
  LatentAttend(std::shared_ptr<HeadLinear> absorb, std::shared_ptr<Attend> attend,
               std::shared_ptr<HeadLinear> expand)
      : Op(attend->machine), absorb_(absorb), expand_(expand), attend_(attend) {
    const Heads heads = attend->heads;
    require(absorb->machine == machine && expand->machine == machine,
            "a projection is another back end's");
    require(absorb->heads() == heads.query_heads && expand->heads() == heads.query_heads &&
                absorb->width() == heads.latent_dim && expand->depth() == heads.latent_dim,
            "the projections do not fit the latents");
  }

  void run(const Step& step, Operands in, Operands out) override {
    const Pass& pass = attend_->checked_pass(step);
    const Heads heads = attend_->heads;
    const Index latent_dim = heads.latent_dim, rotated_dim = heads.head_dim - latent_dim;
    require(in.size() == 2, "an op got the wrong number of operands");
    require_shapes(in.first(1), 1, heads.query_heads * absorb_->depth(), pass.tokens());
    require_shapes(in.last(1), 1, heads.query_heads * rotated_dim, pass.tokens());
    require_shapes(out, 1, heads.query_heads * expand_->width(), pass.tokens());

    const Matrix queries = machine->outer.matrix(pass.tokens(), heads.width());
    absorb_->for_results(in[0], [&](Index token, Index head, const float* absorbed) {
      float* query = queries[token] + head * heads.head_dim;
      const float* rotated = in[1][token] + head * rotated_dim;
      machine->kernels.scale(absorbed, latent_dim, attend_->scale, query);
      machine->kernels.scale(rotated, rotated_dim, attend_->scale, query + latent_dim);
    });
    attend_->apply(pass, queries, queries);
    expand_->apply(queries, out[0]);
  }

 private:
  std::shared_ptr<HeadLinear> absorb_, expand_;
  std::shared_ptr<Attend> attend_;
};

}  // namespace hpu_runner
