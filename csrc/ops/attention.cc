#include "ops/attention.h"

namespace hpu_runner {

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
  const Index most = machine->kernels.tile_rows(Format::kFloat32);
  std::vector<Task> tasks;
  for (const Pass::Row& row : pass.rows) {
    const Index queries = row.tokens * (heads_.query_heads / heads_.kv_heads);
    const Index each = ceil_div(queries, ceil_div(queries, most));
    for (Index head = 0; head < heads_.kv_heads; ++head) {
      for (Index first = 0; first < queries; first += each) {
        tasks.push_back({&row, head, first, std::min(each, queries - first)});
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
  tile.begin = causal_ ? row.source_len : 0;
  tile.bias_reach = bias_reach_;
  tile.rows = task.queries;
  const Index group = heads_.query_heads / heads_.kv_heads;
  for (Index r = 0; r < task.queries; ++r) {
    const Index offset = (task.first_query + r) / group;
    const Index head = task.kv_head * group + (task.first_query + r) % group;
    const Index token = row.first_token + offset, position = row.first_position + offset;
    tile.queries[r] = {
        .vector = queries[token] + head * heads_.head_dim,
        .out = out[token] + head * heads_.head_dim,
        .end = causal_ ? position + 1 : row.source_len,
        .position = position,
        .bias = bias_.empty() ? nullptr : &bias_[head * (2 * bias_reach_ + 1) + bias_reach_],
    };
  }
  return tile;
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
  const Index bytes = machine->kernels.attention_scratch_bytes(heads_.head_dim);
  Byte* scratch = machine->per_thread.get<Byte>(machine->pool.size() * bytes);
  const std::vector<Task> tasks = plan(pass);
  machine->pool.run(tasks.size(), [&](Index task, int thread) {
    machine->kernels.attend(make_tile(pass, tasks[task], queries, attended),
                            scratch + thread * bytes);
  });
  output_->apply(attended, out[0]);
}

}  // namespace hpu_runner
