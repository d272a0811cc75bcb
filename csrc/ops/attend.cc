#include "ops/attend.h"

#include <utility>

namespace hpu_runner {

constexpr Index kTasksPerThread = 8;  // enough to even out their sizes
constexpr Index kFewTokens = 16;      // a row of up to this many reads its keys once

Attend::Attend(std::shared_ptr<KvCache> kv_cache, KvCache::Place where, Heads sizes, float factor,
               const Options& options)
    : Op(kv_cache->machine),
      cache(std::move(kv_cache)),
      place(where),
      heads(sizes),
      scale(factor),
      causal_(options.causal),
      window_(options.window),
      soft_cap_(options.soft_cap),
      bias_(options.position_bias.begin(), options.position_bias.end()),
      sinks_(options.sinks.begin(), options.sinks.end()) {
  const Index count = heads.query_heads;
  require(heads.head_dim > 0 && heads.kv_heads > 0 && count > 0 && count % heads.kv_heads == 0,
          "the query heads do not divide among the KV heads");
  bias_reach_ = std::ssize(bias_) / count / 2;
  require(bias_.empty() || std::ssize(bias_) == count * (2 * bias_reach_ + 1),
          "the position bias does not fit the heads");
  require(sinks_.empty() || std::ssize(sinks_) == count, "the sinks do not fit the heads");
  require(heads.latent_dim >= 0 && heads.latent_dim <= heads.head_dim,
          "the latent does not fit the head size");
  require(window_ == 0 || (window_ > 0 && causal_), "a window must be positive and causal");
}

Attend::Task Attend::whole_task(const Pass::Row& row, Index first_query, Index queries) const {
  const Index first = first_key(row, position_of(row, first_query)) / kSegment;
  const Index end =
      ceil_div(end_of_keys(row, position_of(row, first_query + queries - 1)), kSegment);
  return {&row, 0, first_query, queries, {first, std::max(first + 1, end)}};
}

Upcoming Attend::keys_of(const Pass& pass, const Task& task) const {
  const Pass::Row& row = *task.row;
  const Index begin = first_key(row, position_of(row, task.first_query));
  const Index end = end_of_keys(row, position_of(row, task.first_query + task.queries - 1));
  return {cache->head(place, task.kv_head).data, pass.blocks_of(row),
          std::max(begin, task.segments.first * kSegment),
          std::min(end, task.segments.end * kSegment)};
}

Index Attend::cost_of(const Pass& pass, const Task& task) const {
  const Upcoming keys = keys_of(pass, task);
  return (task.queries + kReadCost) * std::max<Index>(keys.end - keys.begin, 1);
}

void Attend::Plan::add_by_segment(Task task) {
  const auto [first, end] = task.segments;
  task.first_summary = summaries;
  merges.push_back(task);
  for (Index segment = first; segment < end; ++segment, summaries += task.queries) {
    task.segments = {segment, segment + 1}, task.first_summary = summaries;
    tasks.push_back(task);
  }
}

// A task that would be too large a share of the whole is cut: into fewer queries if its row has
// many tokens, and then into segments. Neighbouring tasks read the same keys.
Attend::Plan Attend::split(const Pass& pass) const {
  const Index group = heads.query_heads / heads.kv_heads, threads = machine->pool.size();
  const Index tile = cache->kernels.tile_rows;
  const auto for_runs = [&](const Pass::Row& row, Index most, const auto& visit) {
    const Index queries = row.tokens * group;
    const Index each = ceil_div(ceil_div(queries, ceil_div(queries, most)), tile) * tile;
    for (Index first = 0; first < queries; first += each) {
      visit(whole_task(row, first, std::min(each, queries - first)));
    }
  };
  Index total = 0;
  for (const Pass::Row& row : pass.rows) {
    for_runs(row, kMaxQueries, [&](const Task& task) { total += cost_of(pass, task); });
  }
  const Index limit = total * heads.kv_heads / (threads > 1 ? kTasksPerThread * threads : 1);

  Plan plan;
  std::vector<std::pair<Task, bool>> runs;  // of one KV head, and whether each is cut
  for (const Pass::Row& row : pass.rows) {
    const Index queries = row.tokens * group;
    Index most = kMaxQueries;
    while (row.tokens > kFewTokens && most > tile) {
      const Index count = std::min(most, queries);
      if (cost_of(pass, whole_task(row, queries - count, count)) <= limit) break;
      most -= tile;
    }
    runs.clear();
    for_runs(row, most, [&](const Task& task) {
      const bool cut = task.segments.end - task.segments.first > 1 && cost_of(pass, task) > limit;
      runs.emplace_back(task, cut);
    });
    for (Index head = 0; head < heads.kv_heads; ++head) {
      for (auto [task, cut] : runs) {
        task.kv_head = head;
        if (cut) plan.add_by_segment(task);
        else plan.tasks.push_back(task);
      }
    }
  }
  return plan;
}

QueryRun Attend::make_run(const Pass& pass, const Task& task, Matrix queries, Matrix out) const {
  const Pass::Row& row = *task.row;
  QueryRun run;
  run.cache = cache->head(place, task.kv_head);
  run.blocks = pass.blocks_of(row);
  run.value_dim = heads.value_dim();
  run.soft_cap = soft_cap_;
  run.bias_reach = bias_reach_;
  run.rows = task.queries;
  run.upcoming = {};
  const Index out_stride = out.width / heads.query_heads;
  const Index group = heads.query_heads / heads.kv_heads;
  for (Index r = 0; r < task.queries; ++r) {
    const Index offset = (task.first_query + r) / group;
    const Index head = task.kv_head * group + (task.first_query + r) % group;
    const Index token = row.first_token + offset, position = row.first_position + offset;
    run.queries[r] = {
        .vector = queries[token] + head * heads.head_dim,
        .out = out[token] + head * out_stride,
        .begin = first_key(row, position),
        .end = end_of_keys(row, position),
        .position = position,
        .bias = bias_.empty() ? nullptr : &bias_[head * (2 * bias_reach_ + 1) + bias_reach_],
        .sink = sinks_.empty() ? nullptr : &sinks_[head],
    };
  }
  return run;
}

const Pass& Attend::checked_pass(const Step& step) const {
  const Pass& pass = require_pass(step, place.group);
  const KvCache::Group& group = cache->require_fits(pass, place);
  require(group.heads == heads.kv_heads && group.head_dim == heads.head_dim &&
              group.latent == (heads.latent_dim > 0),
          "the cache was not allocated for this layer");
  for (const Pass::Row& row : pass.rows) {
    require(row.first_column * pass.block_size <= first_key(row, row.first_position),
            "a row's blocks begin after the first key that it sees");
  }
  return pass;
}

void Attend::run(const Step& step, Operands in, Operands out) {
  const Pass& pass = checked_pass(step);
  require_shapes(out, 1, heads.out_width(), require_shapes(in, 1, heads.width(), pass.tokens()));
  const Matrix queries = machine->inner.matrix(pass.tokens(), heads.width());
  machine->for_rows(queries.rows, queries.width, [&](Index t) {
    machine->kernels.scale(in[0][t], queries.width, scale, queries[t]);
  });
  apply(pass, queries, out[0]);
}

void Attend::apply(const Pass& pass, Matrix queries, Matrix out) {
  float* padding = out.data;  // what lies between real tokens
  for (const Pass::Row& row : pass.rows) {
    std::fill(padding, out[row.first_token], 0.0f);
    padding = out[row.first_token + row.tokens];
  }
  std::fill(padding, out[out.rows], 0.0f);

  const Plan plan = split(pass);
  const CacheKernels& kernels = cache->kernels;
  const Index summary_bytes = machine->kernels.summary_bytes(heads.value_dim());
  const Index own_bytes = kMaxQueries * summary_bytes;
  const Index each = own_bytes + kernels.scratch_bytes(heads.head_dim);
  Byte* memory = machine->per_thread.get<Byte>(machine->pool.size() * each);
  Byte* shared = machine->tiles.get<Byte>(plan.summaries * summary_bytes);

  const auto attend = [&](Index i, int thread) {
    const Task& task = plan.tasks[i];
    QueryRun run = make_run(pass, task, queries, out);
    if (i + 1 < std::ssize(plan.tasks)) run.upcoming = keys_of(pass, plan.tasks[i + 1]);
    thread_local Index expected = 0;
    run.prefetched = std::exchange(expected, i + 1) == i && i > 0;
    Byte* own = memory + thread * each;
    const bool whole = task.first_summary < 0;
    Byte* summaries = whole ? own : shared + task.first_summary * summary_bytes;
    kernels.attend(run, task.segments, own + own_bytes, summaries);
    if (whole) kernels.conclude(run, summaries, 1);
  };
  machine->pool.run(plan.tasks.size(), attend, [&](Index i) {
    return cost_of(pass, plan.tasks[i]) * (heads.head_dim + heads.value_dim());
  });

  const auto segments = [&](Index i) {
    return plan.merges[i].segments.end - plan.merges[i].segments.first;
  };
  const auto merge = [&](Index i, int) {
    const Task& task = plan.merges[i];
    kernels.conclude(make_run(pass, task, queries, out),
                     shared + task.first_summary * summary_bytes, segments(i));
  };
  machine->pool.run(plan.merges.size(), merge, [&](Index i) {
    return segments(i) * plan.merges[i].queries * heads.value_dim();
  });
}

}  // namespace hpu_runner
