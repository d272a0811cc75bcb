#include "ops/pass.h"

#include <algorithm>

namespace hpu_runner {
namespace {

Index limit_of(IntSpan values, const char* if_negative) {
  int32_t most = -1, any_bits = 0;
  for (int32_t value : values) most = std::max(most, value), any_bits |= value;
  require(any_bits >= 0, if_negative);
  return Index{most} + 1;
}

}  // namespace

Pass::Pass(const Part& prefill, const Part& decode, IntSpan token_positions, IntSpan slots,
           IntSpan types, Index tokens_per_block)
    : block_size(tokens_per_block),
      positions(token_positions.begin(), token_positions.end()),
      cache_slots(slots.begin(), slots.end()),
      token_types(types.begin(), types.end()) {
  require(block_size > 0 && block_size <= INT32_MAX, "the block size is out of range");
  require(prefill.num_tokens >= 0 && prefill.num_tokens <= tokens() &&
              decode.num_tokens == tokens() - prefill.num_tokens && std::ssize(slots) == tokens() &&
              (types.empty() || std::ssize(types) == tokens()),
          "a pass's arrays differ in their number of tokens");
  rows.reserve(prefill.token_starts.size() + decode.token_starts.size());
  real_tokens.reserve(tokens());
  blocks.reserve(prefill.block_list.size() + decode.block_list.size());
  add_rows(prefill, 0);
  add_rows(decode, prefill.num_tokens);
  position_limit = limit_of(positions, "a position is negative");
  type_limit = limit_of(token_types, "a token type is negative");
  block_limit = std::max(limit_of(blocks, "a block id is negative"),
                         ceil_div(limit_of(cache_slots, "a cache slot is negative"), block_size));
}

void Pass::add_rows(const Part& part, Index first_token) {
  const size_t count = part.token_starts.size();
  for (IntSpan field : {part.token_counts, part.context_lens, part.source_lens, part.block_starts,
                        part.block_counts}) {
    require(field.size() == count, "a part's arrays differ in their number of rows");
  }
  require(part.first_columns.empty() || part.first_columns.size() == count,
          "a part's arrays differ in their number of rows");
  Index next_free = 0;
  for (size_t r = 0; r < count; ++r) {
    const Index start = part.token_starts[r], first_block = part.block_starts[r];
    const Index block_count = part.block_counts[r];
    const Index first_column = part.first_columns.empty() ? 0 : part.first_columns[r];
    const Row row = {first_token + start, part.token_counts[r], part.context_lens[r],
                     part.source_lens[r], std::ssize(blocks),   first_column};
    require(start >= next_free && row.tokens > 0 && start + row.tokens <= part.num_tokens,
            "a row's tokens overlap another's, or lie outside its part");
    require(first_block >= 0 && block_count >= 0 &&
                first_block + block_count <= std::ssize(part.block_list),
            "a row's blocks lie outside the block list");
    require(row.first_position >= 0 && row.source_len >= 0 && first_column >= 0 &&
                std::max(row.first_position + row.tokens, row.source_len) <=
                    (first_column + block_count) * block_size,
            "a row's positions lie outside its blocks");
    const IntSpan table = part.block_list.subspan(first_block, block_count);
    blocks.insert(blocks.end(), table.begin(), table.end());
    for (Index t = 0; t < row.tokens; ++t) real_tokens.push_back(row.first_token + t);
    rows.push_back(row);
    next_free = start + row.tokens;
  }
}

}  // namespace hpu_runner
