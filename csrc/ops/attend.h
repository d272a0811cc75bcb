// Queries against the cached keys and values, as `specs.AttendSpec` describes it.
#pragma once

#include "ops/kv_cache.h"

namespace hpu_runner {

struct Heads {
  Index query_heads, kv_heads, head_dim;

  Index width() const { return query_heads * head_dim; }
};

class Attend final : public Op {
 public:
  // `position_bias` is empty, or [query heads, 2 * reach + 1].
  Attend(std::shared_ptr<KvCache> cache, KvCache::Place place, Heads heads, float scale,
         bool causal, std::span<const float> position_bias);

  void run(const Step& step, Operands in, Operands out) override;

  // The pass of this op's cache group, checked against the cache.
  const Pass& checked_pass(const Step& step) const;

  // Each row of `queries` begins with its queries, already times `scale`.
  void apply(const Pass& pass, Matrix queries, Matrix out);

  const std::shared_ptr<KvCache> cache;
  const KvCache::Place place;
  const Heads heads;
  const float scale;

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

  std::vector<Task> split(const Pass& pass) const;
  QueryTile make_tile(const Pass& pass, const Task& task, Matrix queries, Matrix out) const;
  void attend_by_tile(const Pass& pass, std::span<const Task> tasks, Matrix queries, Matrix out);
  void attend_by_segment(const Pass& pass, std::span<const Task> tasks, Matrix queries, Matrix out);

  bool causal_;
  std::vector<float> bias_;
  Index bias_reach_;
};

}  // namespace hpu_runner
