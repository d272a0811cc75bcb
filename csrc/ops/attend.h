// An attention block, as `specs.AttentionSpec` describes it.
#pragma once

#include "ops/heads.h"

namespace hpu_runner {

class Attention final : public Op {
 public:
  // `position_bias` is empty, or [query heads, 2 * reach + 1].
  Attention(Heads heads, std::shared_ptr<Linear> output, bool causal,
            std::span<const float> position_bias);

  void run(const Step& step, Operands in, Operands out) override;

 private:
  // A row's queries for one KV head are numbered by token, then by head.
  struct Task {
    const Pass::Row* row;
    Index kv_head, first_query, queries;
    Segments segments;
  };

  Index first_key(const Pass::Row& row) const { return causal_ ? row.source_len : 0; }
  Index end_of_keys(const Pass::Row& row, Index position) const {
    return causal_ ? position + 1 : row.source_len;
  }

  std::vector<Task> plan(const Pass& pass) const;
  QueryTile make_tile(const Pass& pass, const Task& task, Matrix queries, Matrix out) const;
  void attend_by_tile(const Pass& pass, std::span<const Task> tasks, Matrix queries, Matrix out);
  void attend_by_segment(const Pass& pass, std::span<const Task> tasks, Matrix queries, Matrix out);

  Heads heads_;
  std::shared_ptr<Linear> output_;
  bool causal_;
  std::vector<float> bias_;
  Index bias_reach_;
};

}  // namespace hpu_runner
