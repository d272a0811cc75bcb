// Queries against the cached keys and values, as `specs.AttendSpec` describes it.
#pragma once

#include "ops/kv_cache.h"

namespace hpu_runner {

struct Heads {
  Index query_heads, kv_heads, head_dim;
  Index latent_dim;  // or 0

  Index value_dim() const { return latent_dim ? latent_dim : head_dim; }
  Index width() const { return query_heads * head_dim; }
  Index out_width() const { return query_heads * value_dim(); }
};

class Attend final : public Op {
 public:
  // Zero or empty turns one off.
  struct Options {
    bool causal;
    Index window;
    float soft_cap;
    std::span<const float> position_bias;  // [query heads, 2 * reach + 1]
    std::span<const float> sinks;          // [query heads]
  };

  Attend(std::shared_ptr<KvCache> cache, KvCache::Place place, Heads heads, float scale,
         const Options& options);

  void run(const Step& step, Operands in, Operands out) override;

  // The pass of this op's cache group, checked against the cache.
  const Pass& checked_pass(const Step& step) const;

  // Each row of `queries` begins with its queries, already times `scale`. Each head has an equal
  // part of a row of `out`, which may be `queries` itself if that holds nothing else.
  void apply(const Pass& pass, Matrix queries, Matrix out);

  const std::shared_ptr<KvCache> cache;
  const KvCache::Place place;
  const Heads heads;
  const float scale;

 private:
  // Some queries of one row and KV head, numbered by token and then by head, and their segments.
  struct Task {
    const Pass::Row* row;
    Index kv_head, first_query, queries;
    Segments segments;
    Index first_summary = -1;  // where it leaves its summaries, if others have further segments
  };

  // The second job merges the summaries of the runs that the first took a segment at a time.
  struct Plan {
    std::vector<Task> tasks, merges;
    Index summaries = 0;

    void add_by_segment(Task task);
  };

  Index first_key(const Pass::Row& row, Index position) const {
    return std::max(causal_ ? row.source_len : 0, window_ ? position + 1 - window_ : 0);
  }
  Index end_of_keys(const Pass::Row& row, Index position) const {
    return causal_ ? position + 1 : row.source_len;
  }

  Index position_of(const Pass::Row& row, Index query) const {
    return row.first_position + query / (heads.query_heads / heads.kv_heads);
  }

  Task whole_task(const Pass::Row& row, Index first_query, Index queries) const;  // of KV head 0
  Upcoming keys_of(const Pass& pass, const Task& task) const;
  Index cost_of(const Pass& pass, const Task& task) const;
  Plan split(const Pass& pass) const;
  QueryRun make_run(const Pass& pass, const Task& task, Matrix queries, Matrix out) const;

  bool causal_;
  Index window_;
  float soft_cap_;
  std::vector<float> bias_, sinks_;
  Index bias_reach_;
};

}  // namespace hpu_runner
