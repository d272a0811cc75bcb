#include "ops/attention.h"

namespace hpu_runner {

constexpr Index kTasksPerThread = 4;  // enough to even out their sizes

Attention::Attention(Heads heads, std::shared_ptr<Linear> output, bool causal,
                     std::span<const float> position_bias)
    : Op(heads.projection->machine),
      heads_(std::move(heads)),
      output_(std::move(output)),
      causal_(causal),
      bias_(position_bias.begin(), position_bias.end()) {
  const Index count = heads_.query_heads;
  require(output_->machine == machine && output_->depth() == count * heads_.head_dim,
          "the output projection does not fit the heads");
  bias_reach_ = std::ssize(bias_) / count / 2;
  require(bias_.empty() || std::ssize(bias_) == count * (2 * bias_reach_ + 1),
          "the position bias does not fit the heads");
}

// Neighbouring tasks read the same keys.
std::vector<Attention::Task> Attention::plan(const Pass& pass) const {
  const Index most = machine->kernels.query_rows;
  const Index group = heads_.query_heads / heads_.kv_heads;
  std::vector<Task> tasks;
  for (const Pass::Row& row : pass.rows) {
    const Index queries = row.tokens * group;
    const Index each = ceil_div(queries, ceil_div(queries, most));
    for (Index head = 0; head < heads_.kv_heads; ++head) {
      for (Index first = 0; first < queries; first += each) {
        const Index count = std::min(each, queries - first);
        const Index last_position = row.first_position + (first + count - 1) / group;
        const Index segment = first_key(row) / kSegment;
        const Index end =
            std::max(segment + 1, ceil_div(end_of_keys(row, last_position), kSegment));
        tasks.push_back({&row, head, first, count, {segment, end}});
      }
    }
  }
  return tasks;
}

QueryTile Attention::make_tile(const Pass& pass, const Task& task, Matrix queries,
                               Matrix out) const {
  const Pass::Row& row = *task.row;
  QueryTile tile;
  tile.cache = heads_.cache->head(heads_.layer, task.kv_head);
  tile.blocks = pass.blocks.data() + row.first_block;
  tile.begin = first_key(row);
  tile.bias_reach = bias_reach_;
  tile.rows = task.queries;
  tile.upcoming = {};
  const Index group = heads_.query_heads / heads_.kv_heads;
  for (Index r = 0; r < task.queries; ++r) {
    const Index offset = (task.first_query + r) / group;
    const Index head = task.kv_head * group + (task.first_query + r) % group;
    const Index token = row.first_token + offset, position = row.first_position + offset;
    tile.queries[r] = {
        .vector = queries[token] + head * heads_.head_dim,
        .out = out[token] + head * heads_.head_dim,
        .end = end_of_keys(row, position),
        .position = position,
        .bias = bias_.empty() ? nullptr : &bias_[head * (2 * bias_reach_ + 1) + bias_reach_],
    };
  }
  return tile;
}

void Attention::attend_by_tile(const Pass& pass, std::span<const Task> tasks, Matrix queries,
                               Matrix out) {
  const Kernels& kernels = machine->kernels;
  const Index summary_bytes = kernels.summary_bytes(heads_.head_dim);
  const Index each = summary_bytes + kernels.attention_scratch_bytes(heads_.head_dim);
  Byte* memory = machine->per_thread.get<Byte>(machine->pool.size() * each);
  machine->pool.run(tasks.size(), [&](Index i, int thread) {
    QueryTile tile = make_tile(pass, tasks[i], queries, out);
    if (i + 1 < std::ssize(tasks)) {
      const Pass::Row& row = *tasks[i + 1].row;
      tile.upcoming = {heads_.cache->head(heads_.layer, tasks[i + 1].kv_head).data,
                       pass.blocks.data() + row.first_block, end_of_keys(row, row.first_position)};
    }
    Byte* summary = memory + thread * each;
    heads_.cache->kernels.attend(tile, tasks[i].segments, summary + summary_bytes, summary);
    heads_.cache->kernels.conclude(tile, summary, 1);
  });
}

// For a few queries with a long context, which would otherwise leave threads idle.
void Attention::attend_by_segment(const Pass& pass, std::span<const Task> tasks, Matrix queries,
                                  Matrix out) {
  std::vector<Index> starts = {0};  // of each task's summaries
  for (const Task& task : tasks) {
    starts.push_back(starts.back() + task.segments.end - task.segments.first);
  }
  const Kernels& kernels = machine->kernels;
  const Index summary_bytes = kernels.summary_bytes(heads_.head_dim);
  const Index each = kernels.attention_scratch_bytes(heads_.head_dim);
  Byte* scratch = machine->per_thread.get<Byte>(machine->pool.size() * each);
  Byte* summaries = machine->tiles.get<Byte>(starts.back() * summary_bytes);
  machine->pool.run(starts.back(), [&](Index part, int thread) {
    const Index i = std::upper_bound(starts.begin(), starts.end(), part) - starts.begin() - 1;
    const Index segment = tasks[i].segments.first + part - starts[i];
    heads_.cache->kernels.attend(make_tile(pass, tasks[i], queries, out), {segment, segment + 1},
                   scratch + thread * each, summaries + part * summary_bytes);
  });
  machine->pool.run(tasks.size(), [&](Index i, int) {
    heads_.cache->kernels.conclude(make_tile(pass, tasks[i], queries, out), summaries + starts[i] * summary_bytes,
                     starts[i + 1] - starts[i]);
  });
}

void Attention::run(const Step& step, Operands in, Operands out) {
  const Pass& pass = require_pass(step);
  require_shapes(in, 1, heads_.projection->depth(), pass.tokens());
  require_shapes(out, 1, output_->width(), pass.tokens());

  const Matrix queries = heads_.project(pass, in[0]);
  const Matrix attended = machine->outer.matrix(pass.tokens(), output_->depth());
  if (std::ssize(pass.real_tokens) < pass.tokens()) {
    std::fill_n(attended.data, attended.rows * attended.width, 0.0f);
  }
  const std::vector<Task> tasks = plan(pass);
  const auto is_long = [](const Task& task) { return task.segments.end - task.segments.first > 1; };
  if (std::ssize(tasks) < kTasksPerThread * machine->pool.size() &&
      std::any_of(tasks.begin(), tasks.end(), is_long)) {
    attend_by_segment(pass, tasks, queries, attended);
  } else {
    attend_by_tile(pass, tasks, queries, attended);
  }
  output_->apply(attended, out[0]);
}

}  // namespace hpu_runner
