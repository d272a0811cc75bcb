#include "ops/attend.h"

namespace hpu_runner {

constexpr Index kTasksPerThread = 4;  // enough to even out their sizes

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

// Neighbouring tasks read the same keys.
std::vector<Attend::Task> Attend::split(const Pass& pass) const {
  const Index most = machine->kernels.query_rows;
  const Index group = heads.query_heads / heads.kv_heads;
  std::vector<Task> tasks;
  for (const Pass::Row& row : pass.rows) {
    const Index queries = row.tokens * group;
    const Index each = ceil_div(queries, ceil_div(queries, most));
    for (Index head = 0; head < heads.kv_heads; ++head) {
      for (Index first = 0; first < queries; first += each) {
        const Index count = std::min(each, queries - first);
        const Index last_position = position_of(row, first + count - 1);
        const Index segment = first_key(row, position_of(row, first)) / kSegment;
        const Index end =
            std::max(segment + 1, ceil_div(end_of_keys(row, last_position), kSegment));
        tasks.push_back({&row, head, first, count, {segment, end}});
      }
    }
  }
  return tasks;
}

QueryTile Attend::make_tile(const Pass& pass, const Task& task, Matrix queries, Matrix out) const {
  const Pass::Row& row = *task.row;
  QueryTile tile;
  tile.cache = cache->head(place, task.kv_head);
  tile.blocks = pass.blocks_of(row);
  tile.value_dim = heads.value_dim();
  tile.soft_cap = soft_cap_;
  tile.bias_reach = bias_reach_;
  tile.rows = task.queries;
  tile.upcoming = {};
  const Index group = heads.query_heads / heads.kv_heads;
  for (Index r = 0; r < task.queries; ++r) {
    const Index offset = (task.first_query + r) / group;
    const Index head = task.kv_head * group + (task.first_query + r) % group;
    const Index token = row.first_token + offset, position = row.first_position + offset;
    tile.queries[r] = {
        .vector = queries[token] + head * heads.head_dim,
        .out = out[token] + head * tile.value_dim,
        .begin = first_key(row, position),
        .end = end_of_keys(row, position),
        .position = position,
        .bias = bias_.empty() ? nullptr : &bias_[head * (2 * bias_reach_ + 1) + bias_reach_],
        .sink = sinks_.empty() ? nullptr : &sinks_[head],
    };
  }
  return tile;
}

void Attend::attend_by_tile(const Pass& pass, std::span<const Task> tasks, Matrix queries,
                            Matrix out) {
  const Kernels& kernels = machine->kernels;
  const Index summary_bytes = kernels.summary_bytes(heads.value_dim());
  const Index each = summary_bytes + kernels.attention_scratch_bytes(heads.head_dim);
  Byte* memory = machine->per_thread.get<Byte>(machine->pool.size() * each);
  machine->pool.run(tasks.size(), [&](Index i, int thread) {
    QueryTile tile = make_tile(pass, tasks[i], queries, out);
    if (i + 1 < std::ssize(tasks)) {
      const Pass::Row& row = *tasks[i + 1].row;
      const Index position = position_of(row, tasks[i + 1].first_query);
      tile.upcoming = {cache->head(place, tasks[i + 1].kv_head).data, pass.blocks_of(row),
                       first_key(row, position), end_of_keys(row, position)};
    }
    Byte* summary = memory + thread * each;
    cache->kernels.attend(tile, tasks[i].segments, summary + summary_bytes, summary);
    cache->kernels.conclude(tile, summary, 1);
  });
}

// For a few queries with a long context, which would otherwise leave threads idle.
void Attend::attend_by_segment(const Pass& pass, std::span<const Task> tasks, Matrix queries,
                               Matrix out) {
  std::vector<Index> starts = {0};  // of each task's summaries
  for (const Task& task : tasks) {
    starts.push_back(starts.back() + task.segments.end - task.segments.first);
  }
  const Kernels& kernels = machine->kernels;
  const Index summary_bytes = kernels.summary_bytes(heads.value_dim());
  const Index each = kernels.attention_scratch_bytes(heads.head_dim);
  Byte* scratch = machine->per_thread.get<Byte>(machine->pool.size() * each);
  Byte* summaries = machine->tiles.get<Byte>(starts.back() * summary_bytes);
  machine->pool.run(starts.back(), [&](Index part, int thread) {
    const Index i = std::upper_bound(starts.begin(), starts.end(), part) - starts.begin() - 1;
    const Index segment = tasks[i].segments.first + part - starts[i];
    cache->kernels.attend(make_tile(pass, tasks[i], queries, out), {segment, segment + 1},
                          scratch + thread * each, summaries + part * summary_bytes);
  });
  machine->pool.run(tasks.size(), [&](Index i, int) {
    cache->kernels.conclude(make_tile(pass, tasks[i], queries, out),
                            summaries + starts[i] * summary_bytes, starts[i + 1] - starts[i]);
  });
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
  if (std::ssize(pass.real_tokens) < pass.tokens()) {
    std::fill_n(out.data, out.rows * out.width, 0.0f);
  }
  const std::vector<Task> tasks = split(pass);
  const auto is_long = [](const Task& task) { return task.segments.end - task.segments.first > 1; };
  if (std::ssize(tasks) < kTasksPerThread * machine->pool.size() &&
      std::any_of(tasks.begin(), tasks.end(), is_long)) {
    attend_by_segment(pass, tasks, queries, out);
  } else {
    attend_by_tile(pass, tasks, queries, out);
  }
}

}  // namespace hpu_runner
