"""vLLM's schedulers, deciding as they always do, with a way for one request to fail alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_runner.integrations.vllm import metrics, watchdog
from hpu_runner.integrations.vllm.failures import FAILED, REFUSED, failure
from hpu_runner.integrations.vllm.settings import leaves_no_token

_logger = init_logger("vllm.hpu_runner")
_NO_TOKEN = "allowed_token_ids, bad_words and min_tokens together leave no token to pick"


@dataclass
class StepOutput(ModelRunnerOutput):
    """A step's output, and the requests that it ended. In vLLM's own, no request can fail."""

    # Why, by request id.
    refusals: dict[str, str] = field(default_factory=dict)  # could never run
    errors: dict[str, str] = field(default_factory=dict)  # ran, and got no token
    counts: metrics.Counts = field(default_factory=dict)  # the runner's totals


class RunnerScheduler(Scheduler):
    """vLLM's scheduler, which also ends the requests that the runner refused or dropped."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A preempted request then comes back as a new one with all its tokens, as the runner
        # wants it. Left alone, the form would depend on whether Triton is installed.
        self.use_v2_model_runner = True
        self._failed: list[Request] = []  # ended, and their clients have yet to hear
        self._cached_len: dict[str, int] = {}  # tokens that each request found in the prefix cache
        self._counts_sent: metrics.Counts = {}
        watchdog.end_with_the_socket_threads()
        watchdog.end_with_the_workers()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.resumable:  # which the platform's check of a request is not told
            self._fail(request, f"{REFUSED}hpu-runner does not support streamed input")

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: StepOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._note_prefix_hits(scheduler_output)
        refusals, errors = model_runner_output.refusals, model_runner_output.errors
        for request_id in errors | refusals:
            if not (request := self.requests.get(request_id)):
                continue  # it ended while the step ran
            if request_id in refusals:
                self._fail(request, REFUSED + refusals[request_id])
            elif request.sampling_params and self._has_no_token_left(request):
                self._fail(request, REFUSED + _NO_TOKEN)
            else:
                self._fail(request, FAILED + errors[request_id])
        by_client: dict[int, EngineCoreOutputs] = super().update_from_output(
            scheduler_output, model_runner_output
        )
        for request in self._failed:
            to_client = by_client.setdefault(request.client_index, EngineCoreOutputs())
            to_client.outputs.append(failure(request))
        self._failed.clear()
        to_client = next((each for each in by_client.values() if each.outputs), None)
        if to_client and model_runner_output.counts:
            to_client.outputs.append(metrics.carrier(model_runner_output.counts, self._counts_sent))
            self._counts_sent = model_runner_output.counts
        return by_client

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """A draft model's tokens are placeholders until their step, which no grammar can judge."""
        drafts = {
            name: tokens
            for name, tokens in zip(
                draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True
            )
            if name in self.requests
            and not (self.requests[name].use_structured_output and min(tokens) < 0)
        }
        super().update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))

    def _note_prefix_hits(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._cached_len.pop(request_id, None)
        for new in step.scheduled_new_reqs:  # after a preemption, it may find its own blocks
            earlier = self._cached_len.get(new.req_id, new.num_computed_tokens)
            self._cached_len[new.req_id] = min(earlier, new.num_computed_tokens)

    def _has_no_token_left(self, request: Request) -> bool:
        vocab_size = self.vllm_config.model_config.get_vocab_size()
        return leaves_no_token(request.sampling_params, request.output_token_ids, vocab_size)

    def _fail(self, request: Request, reason: str) -> None:
        """End a request. What it wrote is no prefix to build on, while what it only read stays."""
        request_id, cache = request.request_id, self.kv_cache_manager
        _logger.error("Request %r %s", request_id, reason)
        only_read = self._cached_len.get(request_id, 0) // self.block_size
        tables = cache.get_block_ids(request_id)
        cache.evict_blocks({block for table in tables for block in table[only_read:]})
        request.stop_reason = reason
        self._failed += self.finish_requests(request_id, RequestStatus.FINISHED_ERROR)

    def shutdown(self) -> None:
        super().shutdown()
        # vLLM's next move is to empty torch's device caches, which raises if there is no device.
        if not torch.accelerator.is_available():
            torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


class AsyncRunnerScheduler(RunnerScheduler, AsyncScheduler):
    """The scheduler that decides each step before the last one's tokens are read."""
