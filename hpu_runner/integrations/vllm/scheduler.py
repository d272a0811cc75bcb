"""vLLM's schedulers, deciding as they always do, with a way for one request to fail alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

_logger = init_logger("vllm.hpu_runner")


@dataclass
class StepOutput(ModelRunnerOutput):
    """vLLM's own output cannot say that a request failed: a worker can only stop the engine."""

    errors: dict[str, str] = field(default_factory=dict)  # why, by request id


class RunnerScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A preempted request then comes back as a new one with all its tokens, as the runner
        # wants it. Left alone, the form would depend on whether Triton is installed.
        self.use_v2_model_runner = True
        self._failed: list[Request] = []  # ended, and their clients have yet to hear

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.resumable:  # which the platform's check of a request is not told
            self._fail(request.request_id, "hpu-runner does not support streamed input")

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: StepOutput
    ) -> dict[int, EngineCoreOutputs]:
        for request_id, why in model_runner_output.errors.items():
            self._fail(request_id, why)
        by_client: dict[int, EngineCoreOutputs] = super().update_from_output(
            scheduler_output, model_runner_output
        )
        for request in self._failed:
            to_client = by_client.setdefault(request.client_index, EngineCoreOutputs())
            to_client.outputs.append(_failure(request))
        self._failed.clear()
        return by_client

    def _fail(self, request_id: str, why: str) -> None:
        _logger.error("Request %r failed: %s", request_id, why)
        cache = self.kv_cache_manager
        cache.evict_blocks(set(cache.get_block_ids(request_id)[0]))  # no prefix to build on
        self._failed += self.finish_requests(request_id, RequestStatus.FINISHED_ERROR)

    def shutdown(self) -> None:
        super().shutdown()
        # vLLM's next move is to empty torch's device caches, which raises if there is no device.
        if not torch.accelerator.is_available():
            torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


class AsyncRunnerScheduler(RunnerScheduler, AsyncScheduler):
    """Decides each step before the last one's tokens are read."""


def _failure(request: Request) -> EngineCoreOutput:
    params = request.sampling_params
    output = EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=FinishReason.ERROR,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
    # The server skips a stream's outputs until one has a token, so this would pass for an empty
    # answer. Given a token, it sends the client the error in its place.
    if params.output_kind == RequestOutputKind.DELTA and not request.num_output_tokens:
        output.new_token_ids = [params.eos_token_id or 0]
        if params.logprobs is not None:
            tokens = np.array([output.new_token_ids])
            output.new_logprobs = LogprobsLists(tokens, np.zeros((1, 1)), np.ones(1, np.int32))
    return output
