// A checked copy of a ForwardMeta: where each token sits, and which blocks it reads and writes.
#pragma once

#include <span>
#include <vector>

#include "runtime/support.h"

namespace hpu_runner {

using IntSpan = std::span<const int32_t>;

// The fields of a `forward_meta.meta.Part`, and of one of its block views.
struct Part {
  IntSpan token_starts, token_counts, context_lens, source_lens;
  IntSpan block_starts, block_counts, block_list, first_columns;  // the last may be empty
  Index num_tokens;
};

class Pass {
 public:
  // The tokens of one request.
  struct Row {
    Index first_token, tokens, first_position, source_len;
    Index first_block, first_column;  // where its table starts in `blocks`, and at which column
  };

  Pass(const Part& prefill, const Part& decode, IntSpan positions, IntSpan cache_slots,
       IntSpan token_types, Index block_size);

  Index tokens() const { return positions.size(); }
  Blocks blocks_of(const Row& row) const {
    return {blocks.data() + row.first_block, row.first_column};
  }

  const Index block_size;
  const std::vector<int32_t> positions, cache_slots, token_types;  // the last may be empty
  std::vector<Row> rows;
  std::vector<int32_t> real_tokens;  // all but the padding
  std::vector<int32_t> blocks;       // the rows' tables, end to end

  // Each is one more than the largest in use, for ops to hold against the size of their tables.
  Index position_limit, type_limit, block_limit;

 private:
  void add_rows(const Part& part, Index first_token);
};

}  // namespace hpu_runner
