"""The runner's log-probabilities, as vLLM's tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from hpu_runner import ModelRunnerOutput, TokenLogprobs


def sampled_table(out: ModelRunnerOutput, request_ids: Sequence[str]) -> LogprobsLists:
    """A row for each new token of the requests that asked, and where each request's rows start."""
    rows: list[TokenLogprobs] = []
    starts = []
    for name in request_ids:
        starts.append(len(rows))
        if name in out.logprobs:
            rows += [*out.accepted_logprobs.get(name, ()), out.logprobs[name]]
    return _table(rows)._replace(cu_num_generated_tokens=starts)


def prompt_table(rows: Sequence[TokenLogprobs]) -> LogprobsTensors:
    """`_table` in torch's types, as vLLM wants a prompt's log-probabilities."""
    if not rows:  # NumPy's empty arrays have a stride of 0, which kills vLLM's output thread
        return LogprobsTensors.empty_cpu(0, 1)
    return LogprobsTensors(*map(torch.from_numpy, _table(rows)[:3]))


def _table(rows: Sequence[TokenLogprobs]) -> LogprobsLists:
    """[rows, 1 + alternatives]: the token, then its alternatives. Short rows repeat the token."""
    shape = len(rows), 1 + max((len(row.top) for row in rows), default=0)
    tokens, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for i, row in enumerate(rows):
        tokens[i], values[i] = row.token_id, row.logprob
        tokens[i, 1 : 1 + len(row.top)] = list(row.top)
        values[i, 1 : 1 + len(row.top)] = list(row.top.values())
    return LogprobsLists(tokens, values, np.array([row.rank for row in rows], np.int32))
