"""Steps in which a runner takes whole prompts, with no scheduler."""

from __future__ import annotations

import numpy as np

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput, Request
from hpu_runner.model_runner.runner import ModelRunner


def pool(runner: ModelRunner, prompts: list[list[int]]) -> Floats:
    """[prompts, n]: embeddings or scores, from steps that are as full as the limits allow."""
    config, rows = runner.config, []
    assert config.block_size and config.num_blocks
    requests: list[Request] = []
    tokens = blocks = 0
    for index, prompt in enumerate(prompts):
        needed = -(-len(prompt) // config.block_size)
        if (
            len(requests) == config.max_num_seqs
            or tokens + len(prompt) > config.max_num_batched_tokens
            or blocks + needed > config.num_blocks
        ):
            rows += _pooled(runner, requests)
            requests, tokens, blocks = [], 0, 0
        # The second half stands for the second text of a pair.
        pair = runner.model_info.job == "rerank" and runner.model_info.num_token_types > 1
        types = [int(pair and 2 * at >= len(prompt)) for at in range(len(prompt))]
        table = range(blocks, blocks + needed)
        requests.append(Request(str(index), prompt, block_tables=table, token_type_ids=types))
        tokens, blocks = tokens + len(prompt), blocks + needed
    return np.array(rows + _pooled(runner, requests))


def _pooled(runner: ModelRunner, requests: list[Request]) -> list[Floats]:
    pooled = run_whole(runner, requests).pooled
    return [pooled[request.request_id] for request in requests]


def run_whole(runner: ModelRunner, requests: list[Request]) -> ModelRunnerOutput:
    """Run all that these requests have left, in place of any running ones of the same names."""
    counts = {
        each.request_id: len(each.prompt_token_ids)
        + len(each.output_token_ids)
        - each.num_computed_tokens
        for each in requests
    }
    batch = ModelForwardBatch(
        finished_request_ids=list(counts), new_requests=requests, num_scheduled_tokens=counts
    )
    output = runner.execute_model(batch)
    assert output
    if output.errors:
        raise DeviceError(f"a request failed: {next(iter(output.errors.values()))}")
    return output
