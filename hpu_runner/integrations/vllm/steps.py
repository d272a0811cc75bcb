"""vLLM's `SchedulerOutput` as the runner's batch, and the runner's output as vLLM's."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors

from hpu_runner import (
    ModelForwardBatch,
    ModelRunner,
    ModelRunnerOutput,
    PendingStep,
    Request,
    RequestError,
    TokenLogprobs,
)
from hpu_runner.integrations.vllm.scheduler import StepOutput
from hpu_runner.integrations.vllm.settings import sampling_params

_NO_LOGPROBS = TokenLogprobs(token_id=0, logprob=0.0, rank=0, top={})


@dataclass
class UnreadOutput(AsyncModelRunnerOutput):
    """The output of a step that the device may still be running."""

    read: Callable[[], StepOutput]

    def get_output(self) -> StepOutput:
        return self.read()


class Steps:
    """The translator of vLLM's steps, with the little that it must remember between them."""

    def __init__(self, runner: ModelRunner, seed: int) -> None:
        self._runner = runner
        self._seeds = random.Random(seed)  # vLLM's --seed, for requests with none of their own
        self._dropped: set[str] = set()  # failed in the runner; vLLM may schedule them once more
        self._prompt_logprobs: dict[str, list[TokenLogprobs]] = {}  # so far, until the first token
        self._last: PendingStep | None = None

    def submit(self, step: SchedulerOutput) -> UnreadOutput:
        self._dropped -= step.finished_req_ids
        for request_id in step.finished_req_ids:  # a preempted one's first token may yet arrive
            self._prompt_logprobs.pop(request_id, None)

        refused: dict[str, str] = {}
        running, dropped = step.scheduled_cached_reqs, self._dropped
        batch = ModelForwardBatch(
            finished_request_ids=[*step.finished_req_ids, *(step.preempted_req_ids or ())],
            new_requests=[self._join(new, refused) for new in step.scheduled_new_reqs],
            new_block_ids={
                request_id: blocks[0]
                for request_id, blocks in zip(running.req_ids, running.new_block_ids, strict=True)
                if blocks and request_id not in dropped
            },
            num_scheduled_tokens={
                request_id: count
                for request_id, count in step.num_scheduled_tokens.items()
                if request_id not in dropped
            },
        )
        pending, scores = self._runner.submit(batch), dict(self._prompt_logprobs)
        self._last = pending or self._last
        request_ids = list(step.num_scheduled_tokens)
        return UnreadOutput(partial(self._read, pending, request_ids, refused, scores))

    def wait(self) -> None:
        """Wait for every submitted step. Their outputs can still be read."""
        if self._last:
            self._last.result()

    def _join(self, new: NewRequestData, refused: dict[str, str]) -> Request:
        prompt, blocks = new.prompt_token_ids, new.block_ids[0]
        request = Request(
            new.req_id,
            prompt,
            block_tables=blocks,
            output_token_ids=new.prefill_token_ids[len(prompt) :],
            num_computed_tokens=new.num_computed_tokens,
        )
        try:
            params = sampling_params(new.sampling_params)
            if params.temperature and params.seed is None:
                params = params.replace(seed=self._seeds.getrandbits(64))
            if params.prompt_logprobs is not None and request.output_token_ids:
                params = params.replace(prompt_logprobs=None)  # they went out with its first token
            self._runner.check_request(checked := replace(request, sampling_params=params))
        except RequestError as error:
            # It fails, but runs first: others in this step may count on the blocks that it fills.
            refused[new.req_id] = error.reason
            size = self._runner.model_info.vocab_size
            return replace(request, prompt_token_ids=[token % size for token in prompt])
        if params.prompt_logprobs is not None:
            self._prompt_logprobs[new.req_id] = []
        return checked

    def _read(
        self,
        pending: PendingStep | None,
        request_ids: list[str],
        refused: dict[str, str],
        scores: dict[str, list[TokenLogprobs]],
    ) -> StepOutput:
        """A step's output. A request that was preempted or failed meanwhile gets no token."""
        out = pending.result() if pending else ModelRunnerOutput([], [])
        self._dropped.update(out.errors)
        tokens = dict(zip(out.req_ids, out.sampled_token_ids, strict=True))
        result = StepOutput(
            req_ids=request_ids,
            req_id_to_index={request_id: i for i, request_id in enumerate(request_ids)},
            sampled_token_ids=[tokens.get(request_id, []) for request_id in request_ids],
            refusals=refused,
            errors=out.errors,
        )
        if out.logprobs:
            result.logprobs = _table([out.logprobs.get(name, _NO_LOGPROBS) for name in request_ids])
        for request_id, so_far in scores.items():
            so_far += out.prompt_logprobs.get(request_id, ())
            # Unless they have gone out, or the request has since started over.
            if tokens.get(request_id) and self._prompt_logprobs.get(request_id) is so_far:
                result.prompt_logprobs_dict[request_id] = _tensors(so_far)
                del self._prompt_logprobs[request_id]
        return result


def _tensors(rows: Sequence[TokenLogprobs]) -> LogprobsTensors:
    """`_table` in torch's types, as vLLM wants a prompt's log-probabilities."""
    if not rows:  # NumPy's empty arrays have a stride of 0, which kills vLLM's output thread
        return LogprobsTensors.empty_cpu(0, 1)
    return LogprobsTensors(*map(torch.from_numpy, _table(rows)[:3]))


def _table(rows: Sequence[TokenLogprobs]) -> LogprobsLists:
    """[rows, 1 + alternatives]: the token, then the likeliest. Short rows repeat the token."""
    width = 1 + max((len(row.top) for row in rows), default=0)
    tokens, values = (
        np.empty((len(rows), width), np.int32),
        np.empty((len(rows), width), np.float32),
    )
    for i, row in enumerate(rows):
        tokens[i], values[i] = row.token_id, row.logprob
        tokens[i, 1 : 1 + len(row.top)] = list(row.top)
        values[i, 1 : 1 + len(row.top)] = list(row.top.values())
    return LogprobsLists(tokens, values, np.array([row.rank for row in rows], np.int32))
