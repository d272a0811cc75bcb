"""Run the oracle's cases through a ModelRunner, together, and compare."""

import numpy as np

from hpu_runner import ModelForwardBatch, Request, RunnerConfig, SamplingParams
from tests.support.driving import finish

BLOCKS_EACH = 11
LIMITS = {
    "block_size": 16,
    "num_blocks": 3 * BLOCKS_EACH,
    "max_model_len": 176,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 192,
}


def config_for(model, backend, dtype="float32", **settings):
    return RunnerConfig(model=model, backend=backend, dtype=dtype, **(LIMITS | settings))


def blocks_of(index):
    return list(range(index * BLOCKS_EACH, (index + 1) * BLOCKS_EACH))


def generate(runner, cases):
    start = runner.model_info.decoder_start_token_id
    requests = []
    for index, case in enumerate(cases):
        params = SamplingParams(
            max_tokens=len(case["tokens"]),
            ignore_eos=True,
            logprobs=0,
            prompt_logprobs=0 if "prompt_logprobs" in case else None,
        )
        prompt = case["prompt"] if start is None else [*case["prompt"], start]
        requests.append(Request(str(index), prompt, params, blocks_of(index)))
    return finish(runner, *requests)


def follow(runner, cases):
    """For each case, the log-probabilities of its tokens, each fed to the next decode step."""
    start = runner.model_info.decoder_start_token_id
    entries = [[] for _ in cases]
    for done in range(max(len(case["tokens"]) for case in cases)):
        requests = []
        for index, case in enumerate(cases):
            if done < len(case["tokens"]):
                prompt = case["prompt"] if start is None else [*case["prompt"], start]
                only = (case["tokens"][done],)
                params = SamplingParams(allowed_token_ids=only, ignore_eos=True, logprobs=0)
                request = Request(str(index), prompt, params, blocks_of(index))
                request.output_token_ids = case["tokens"][:done]
                request.num_computed_tokens = done and len(prompt) + done - 1
                requests.append(request)
        leaving = [str(index) for index in range(len(cases))]
        runner.execute_model(ModelForwardBatch(finished_request_ids=leaving))
        for name, entry in runner.execute_model(requests).logprobs.items():
            entries[int(name)].append(entry)
    return entries


def assert_same_output(transcript, cases):
    """Equal tokens, and log-probabilities within 1e-3. Returns the largest difference."""
    got, want = [], []
    for index, case in enumerate(cases):
        name = str(index)
        assert transcript.tokens[name] == case["tokens"]
        entries = transcript.logprobs[name] + transcript.prompt_logprobs.get(name, [])
        got += [entry.logprob for entry in entries]
        want += case["logprobs"] + case.get("prompt_logprobs", [])
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
    return np.abs(np.subtract(got, want)).max()


def pool(runner, cases):
    requests = [
        Request(
            str(i), case["prompt"], block_tables=blocks_of(i), token_type_ids=case["token_types"]
        )
        for i, case in enumerate(cases)
    ]
    pooled = runner.execute_model(requests).pooled
    return np.array([pooled[str(index)] for index in range(len(cases))])
