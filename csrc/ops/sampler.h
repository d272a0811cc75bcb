// Picks a token from each row of logits. `forward_meta.sampling.SamplingMeta` says how.
#pragma once

#include "ops/pass.h"
#include "runtime/machine.h"

namespace hpu_runner {

using FloatSpan = std::span<const float>;

// An absent table has no starts.
struct TokenTable {
  IntSpan starts, tokens;
  FloatSpan values;
};

struct Sampling {
  FloatSpan temperature, top_p, min_p, noise;
  FloatSpan repetition_penalty, presence_penalty, frequency_penalty;
  IntSpan top_k, forced;     // the last may be empty
  IntSpan bitmask, allowed;  // [rows, words] each, or empty
  TokenTable bias, history;
};

// All but `tokens` are empty where no log-probabilities are wanted.
struct Samples {
  std::span<int32_t> tokens, ranks, top_tokens;
  std::span<float> logprobs, top_logprobs;
};

void sample(Machine& machine, Matrix logits, const Sampling& sampling, const Samples& samples);

}  // namespace hpu_runner
