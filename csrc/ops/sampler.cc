#include "ops/sampler.h"

#include <cmath>

#include "ops/logit_row.h"

namespace hpu_runner {
namespace {

constexpr int32_t kFailed = -1;

void require_tokens(IntSpan tokens, Index vocab) {
  const auto known = [&](int32_t token) { return token >= 0 && token < vocab; };
  require(std::all_of(tokens.begin(), tokens.end(), known), "a token lies outside the vocabulary");
}

void require_table(const TokenTable& table, Matrix logits) {
  const IntSpan starts = table.starts;
  if (starts.empty()) return;
  require(std::ssize(starts) == logits.rows + 1 && std::is_sorted(starts.begin(), starts.end()) &&
              starts[0] >= 0 && starts.back() <= std::ssize(table.tokens) &&
              table.values.size() == table.tokens.size(),
          "a token table does not fit the rows");
  require_tokens(table.tokens, logits.width);
}

void require_fits(Matrix logits, const Sampling& s, const Samples& out) {
  const size_t rows = logits.rows;
  require(logits.width > 0, "the vocabulary is empty");
  for (size_t size :
       {s.temperature.size(), s.top_p.size(), s.min_p.size(), s.noise.size(),
        s.repetition_penalty.size(), s.presence_penalty.size(), s.frequency_penalty.size(),
        s.top_k.size(), s.forced.empty() ? rows : s.forced.size(), out.tokens.size()}) {
    require(size == rows, "a sampling option does not have a value for each row");
  }
  for (const TokenTable& table : {s.bias, s.history}) require_table(table, logits);
  for (IntSpan bitmask : {s.bitmask, s.allowed}) {
    require(bitmask.empty() || bitmask.size() == rows * ceil_div(logits.width, 32),
            "a bitmask does not fit the logits");
  }
  require_tokens(s.forced, logits.width);
  require(out.logprobs.empty() || (out.logprobs.size() == rows && out.ranks.size() == rows &&
                                   out.top_tokens.size() == out.top_logprobs.size() &&
                                   out.top_tokens.size() <= rows * logits.width),
          "the log-probabilities asked for do not fit the logits");
}

// A row's words, or none if they allow every token.
IntSpan bitmask_of(IntSpan all, Index rows, Index row) {
  const IntSpan words = all.subspan(all.size() / rows * row, all.size() / rows);
  return std::ranges::all_of(words, [](int32_t word) { return word == -1; }) ? IntSpan() : words;
}

bool has_entries(const TokenTable& table, Index row) {
  return !table.starts.empty() && table.starts[row] < table.starts[row + 1];
}

template <class Visit>
void for_entries(const TokenTable& table, Index row, const Visit& visit) {
  if (table.starts.empty()) return;
  for (Index i = table.starts[row]; i < table.starts[row + 1]; ++i) {
    visit(table.tokens[i], table.values[i]);
  }
}

// Steps 1 to 3 of `SamplingMeta`.
void apply_rules(LogitRow& logits, IntSpan allowed, const Sampling& s, Index row) {
  if (!allowed.empty()) logits.keep_only(allowed);
  for_entries(s.bias, row, [&](int32_t token, float bias) { logits.edit(token) += bias; });
  for_entries(s.history, row, [&](int32_t token, float count) {
    float& logit = logits.edit(token);
    logit = logit > 0 ? logit / s.repetition_penalty[row] : logit * s.repetition_penalty[row];
    if (count > 0) logit -= count * s.frequency_penalty[row] + s.presence_penalty[row];
  });
  logits.settle_edits();
}

int32_t pick(LogitRow& logits, const Sampling& s, Index row) {
  if (!logits.finite()) return kFailed;
  if (!s.forced.empty()) return s.forced[row];
  const IntSpan allowed = bitmask_of(s.allowed, s.noise.size(), row);
  if (!allowed.empty() || has_entries(s.bias, row) || has_entries(s.history, row)) {
    apply_rules(logits, allowed, s, row);
    if (!logits.finite()) return kFailed;
  }
  if (!(s.temperature[row] > 0)) return logits.argmax();
  return logits.draw({s.temperature[row], s.min_p[row], s.top_p[row], s.top_k[row]}, s.noise[row]);
}

}  // namespace

void sample(Machine& machine, Matrix all_logits, const Sampling& s, const Samples& out) {
  require_fits(all_logits, s, out);
  const Index vocab = all_logits.width;
  const Index masked_at = LogitRow::scratch_floats(vocab);
  const Matrix scratch =
      machine.per_thread.matrix(machine.pool.size(), masked_at + ceil_div(vocab, kSlice) * kSlice);
  machine.pool.run(all_logits.rows, [&](Index row, int thread) {
    const float* raw = all_logits[row];
    if (const IntSpan bitmask = bitmask_of(s.bitmask, all_logits.rows, row); !bitmask.empty()) {
      apply_bitmask(raw, vocab, bitmask, scratch[thread] + masked_at);
      raw = scratch[thread] + masked_at;
    }
    LogitRow logits(machine.kernels, raw, vocab, scratch[thread]);
    if (out.logprobs.empty() || !logits.finite()) {
      out.tokens[row] = pick(logits, s, row);
      return;
    }
    const float largest = logits.largest(), log_total = logits.log_total();
    const auto logprob = [&](int32_t token) { return raw[token] - largest - log_total; };
    const Index count = out.top_tokens.size() / all_logits.rows;
    const std::span top = out.top_tokens.subspan(row * count, count);
    logits.find_top(top);
    std::transform(top.begin(), top.end(), out.top_logprobs.begin() + row * count, logprob);

    const int32_t token = out.tokens[row] = pick(logits, s, row);
    if (token == kFailed) return;
    out.logprobs[row] = logprob(token);
    out.ranks[row] = 1 + machine.kernels.tally_above(raw, vocab, raw[token]).count;
  });
}

}  // namespace hpu_runner
