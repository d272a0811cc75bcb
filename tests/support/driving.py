"""Drive a ModelRunner by hand, as an engine with no scheduler would."""

from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams

SMALL = {
    "backend": "cpu",
    "dtype": "float32",
    "block_size": 8,
    "num_blocks": 64,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
}


def make_runner(folder, apply_stop_rules=True, **settings):
    config = RunnerConfig(model=folder, **(SMALL | settings))
    return ModelRunner.from_config(config, apply_stop_rules=apply_stop_rules)


def prompt_of(length, seed=0):
    return [(37 * seed + 11 * i * i + 7 * i) % 200 + 10 for i in range(length)]


def request(name, prompt, blocks=range(16), **params):
    params = {"max_tokens": 8, "ignore_eos": True} | params
    return Request(name, prompt, SamplingParams(**params), list(blocks))


def step(runner, *joining, **scheduled):
    batch = ModelForwardBatch(new_requests=joining, num_scheduled_tokens=scheduled)
    return runner.execute_model(batch)


def tokens_of(output):
    return dict(zip(output.req_ids, output.sampled_token_ids, strict=True))


class Transcript:
    """Everything that a series of outputs said, by request id."""

    def __init__(self):
        self.tokens, self.logprobs, self.prompt_logprobs, self.reasons = {}, {}, {}, {}

    def add(self, output):
        for name, tokens in tokens_of(output).items():
            self.tokens.setdefault(name, []).extend(tokens)
        for name, entry in output.logprobs.items():
            self.logprobs.setdefault(name, []).append(entry)
        for name, entries in output.prompt_logprobs.items():
            self.prompt_logprobs.setdefault(name, []).extend(entries)
        self.reasons |= output.finish_reasons


def finish(runner, *requests, transcript=None):
    """Let these join, and run until nothing can advance."""
    transcript = transcript or Transcript()
    output = runner.execute_model(list(requests))
    while output:
        transcript.add(output)
        output = runner.execute_model()
    return transcript
