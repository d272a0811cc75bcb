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
  for (const TokenTable& table : {s.allowed, s.bias, s.history}) require_table(table, logits);
  require_tokens(s.forced, logits.width);
  require(out.logprobs.empty() || (out.logprobs.size() == rows && out.ranks.size() == rows &&
                                   out.top_tokens.size() == out.top_logprobs.size() &&
                                   out.top_tokens.size() <= rows * logits.width),
          "the log-probabilities asked for do not fit the logits");
}

bool has_entries(const TokenTable& table, Index row) {
  return !table.starts.empty() && table.starts[row] < table.starts[row + 1];
}

template <class Visit>
void for_entries(const TokenTable& table, Index row, const Visit& visit) {
  if (table.starts.empty()) return;
  for (Index i = table.starts[row]; i < table.starts[row + 1]; ++i)
    visit(table.tokens[i], table.values[i]);
}

void copy_with_rules(const Sampling& s, Index row, const float* raw, Index vocab, float* out) {
  if (has_entries(s.allowed, row)) {
    std::fill_n(out, vocab, -INFINITY);
    for_entries(s.allowed, row, [&](int32_t token, float) { out[token] = raw[token]; });
  } else {
    std::copy_n(raw, vocab, out);
  }
  for_entries(s.bias, row, [&](int32_t token, float bias) { out[token] += bias; });
  for_entries(s.history, row, [&](int32_t token, float count) {
    float& logit = out[token];
    logit = logit > 0 ? logit / s.repetition_penalty[row] : logit * s.repetition_penalty[row];
    if (count > 0) logit -= count * s.frequency_penalty[row] + s.presence_penalty[row];
  });
}

int32_t pick(LogitRow& logits, const Sampling& s, Index row) {
  if (!logits.sound()) return kFailed;
  if (!(s.temperature[row] > 0)) return logits.argmax();
  return logits.draw({s.temperature[row], s.min_p[row], s.top_p[row], s.top_k[row]}, s.noise[row]);
}

void report(LogitRow& logits, const float* raw, Index row, const Samples& out) {
  const Index top = out.top_tokens.size() / out.tokens.size(), token = out.tokens[row];
  const float log_total = logits.log_total();
  const auto logprob = [&](Index id) { return raw[id] - logits.largest() - log_total; };
  out.logprobs[row] = logprob(token);
  out.ranks[row] = 1 + logits.count_above(raw[token]);
  logits.find_top(out.top_tokens.subspan(row * top, top));
  for (Index i = row * top; i < (row + 1) * top; ++i)
    out.top_logprobs[i] = logprob(out.top_tokens[i]);
}

}  // namespace

void sample(Machine& machine, Matrix logits, const Sampling& s, const Samples& out) {
  require_fits(logits, s, out);
  const Index vocab = logits.width, each = LogitRow::scratch_floats(vocab);
  const Matrix scratch =
      machine.per_thread.matrix(machine.pool.size(), 2 * each + ceil_div(vocab, kStrip) * kStrip);
  machine.pool.run(logits.rows, [&](Index row, int thread) {
    LogitRow raw(machine.kernels, logits[row], vocab, scratch[thread]);
    int32_t& token = out.tokens[row];
    if (!raw.sound()) {
      token = kFailed;
    } else if (!s.forced.empty()) {
      token = s.forced[row];
    } else if (has_entries(s.allowed, row) || has_entries(s.bias, row) ||
               has_entries(s.history, row)) {
      float* copy = scratch[thread] + 2 * each;
      copy_with_rules(s, row, logits[row], vocab, copy);
      LogitRow ruled(machine.kernels, copy, vocab, scratch[thread] + each);
      token = pick(ruled, s, row);
    } else {
      token = pick(raw, s, row);
    }
    if (token != kFailed && !out.logprobs.empty()) report(raw, logits[row], row, out);
  });
}

}  // namespace hpu_runner
