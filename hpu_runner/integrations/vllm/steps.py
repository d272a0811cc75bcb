"""vLLM's `SchedulerOutput` as the runner's batch, and the runner's output as vLLM's."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from vllm import PoolingParams
from vllm import SamplingParams as VllmSamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput

from hpu_runner import (
    ConfigError,
    LaunchedStep,
    ModelError,
    ModelForwardBatch,
    ModelRunner,
    ModelRunnerOutput,
    PendingStep,
    Request,
    RequestError,
    SamplingParams,
    TokenLogprobs,
)
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import bitmask_words
from hpu_runner.integrations.vllm import logprobs, metrics, versions
from hpu_runner.integrations.vllm.adapters import Adapters
from hpu_runner.integrations.vllm.pooling import Pooler
from hpu_runner.integrations.vllm.scheduler import StepOutput
from hpu_runner.integrations.vllm.settings import sampling_params


@dataclass
class Step:
    """One of vLLM's steps, from its launch until it is read."""

    scheduled: SchedulerOutput
    refused: dict[str, str] = field(default_factory=dict)  # why, by request id
    prompt_logprobs: dict[str, list[TokenLogprobs]] = field(default_factory=dict)
    unsampled: LaunchedStep | None = None  # waits for its grammars' bitmasks
    pending: PendingStep | None = None


class Steps:
    """The translator of vLLM's steps, with the little that it must remember between them."""

    def __init__(self, runner: ModelRunner, config: VllmConfig, pooler: Pooler | None) -> None:
        self._runner, self._pooler = runner, pooler
        self.adapters = Adapters(runner, config.lora_config)
        self._seeds = random.Random(config.model_config.seed)  # for requests that have none
        self._dropped: set[str] = set()  # failed in the runner; vLLM may schedule them once more
        self._prompt_logprobs: dict[str, list[TokenLogprobs]] = {}  # so far, until the first token
        self._pooling: dict[str, PoolingParams] = {}
        self._last: PendingStep | None = None
        self.drafts: dict[str, list[int]] = {}  # proposed by the step that was read last

    def launch(self, scheduled: SchedulerOutput) -> Step:
        """Start the model. Without a grammar to wait for, the sampler is started too."""
        step = Step(scheduled)
        batch = self._batch(step)
        if scheduled.has_structured_output_requests and scheduled.total_num_scheduled_tokens:
            step.unsampled = self._runner.forward(batch)
        else:
            step.pending = self._runner.submit(batch)
            self._last = step.pending or self._last
        step.prompt_logprobs = dict(self._prompt_logprobs)
        return step

    def sample(self, step: Step, grammars: GrammarOutput | None) -> None:
        if step.unsampled:
            drafts, info = step.scheduled.scheduled_spec_decode_tokens, self._runner.model_info
            bitmasks = split_bitmask(grammars, drafts, info.vocab_size) if grammars else None
            step.pending = self._last = step.unsampled.sample(bitmasks)

    def wait(self) -> None:
        """Wait for every submitted step. Their outputs can still be read."""
        if self._last:
            self._last.result()

    def read(self, step: Step) -> StepOutput:
        """A step's output. A request that was preempted or failed meanwhile gets no token."""
        out = step.pending.result() if step.pending else ModelRunnerOutput([], [])
        self._dropped.update(out.errors)
        self.drafts = out.draft_token_ids
        names = list(step.scheduled.num_scheduled_tokens)
        tokens = dict(zip(out.req_ids, out.sampled_token_ids, strict=True))
        result = StepOutput(
            **versions.request_order(names),
            sampled_token_ids=[tokens.get(name, []) for name in names],
            refusals=step.refused,
            errors=out.errors,
            # An empty step is read at once, and its totals would overtake the unread one's.
            counts=metrics.counts_of(self._runner) if names else {},
        )
        if out.logprobs:
            result.logprobs = logprobs.sampled_table(out, names)
        if self._pooler:
            finish, wanted = self._pooler.finish, out.pooled.keys() & self._pooling.keys()
            result.pooler_output = [
                finish(out.pooled[name], self._pooling[name]) if name in wanted else None
                for name in names
            ]
        for name, so_far in step.prompt_logprobs.items():
            so_far += out.prompt_logprobs.get(name, ())
            # Unless they have gone out, or the request has since started over.
            if tokens.get(name) and self._prompt_logprobs.get(name) is so_far:
                result.prompt_logprobs_dict[name] = logprobs.prompt_table(so_far)
                del self._prompt_logprobs[name]
        return result

    def _batch(self, step: Step) -> ModelForwardBatch:
        scheduled, dropped = step.scheduled, self._dropped
        for name in scheduled.finished_req_ids:  # a preempted one's first token may yet arrive
            dropped.discard(name)
            self._prompt_logprobs.pop(name, None)
            self._pooling.pop(name, None)
        leaving = [*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())]
        for name in leaving:
            self.adapters.leave(name)
        running = scheduled.scheduled_cached_reqs
        return ModelForwardBatch(
            finished_request_ids=leaving,
            new_requests=[self._join(new, step.refused) for new in scheduled.scheduled_new_reqs],
            new_block_ids={
                name: blocks
                for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True)
                if blocks and name not in dropped
            },
            num_scheduled_tokens={
                name: count
                for name, count in scheduled.num_scheduled_tokens.items()
                if name not in dropped
            },
            draft_token_ids=scheduled.scheduled_spec_decode_tokens,
        )

    def _join(self, new: NewRequestData, refused: dict[str, str]) -> Request:
        prompt, info = new.prompt_token_ids, self._runner.model_info
        plain = Request(
            new.req_id,
            prompt,
            block_tables=new.block_ids,
            output_token_ids=new.prefill_token_ids[len(prompt) :],
            num_computed_tokens=new.num_computed_tokens,
        )
        lora = None
        try:
            lora = new.lora_request and self.adapters.join(new.req_id, new.lora_request)
            if self._pooler:
                request = self._pooler.ask(plain, new.pooling_params)
            else:
                request = self._as_generation(plain, new.sampling_params)
            if lora:
                request.sampling_params = request.sampling_params.replace(lora=lora)
            self._runner.check_request(request)
        except (RequestError, ModelError, ConfigError, LoRAAdapterNotFoundError) as error:
            # It fails, but runs first: others in this step may count on the blocks that it fills.
            refused[new.req_id] = error.reason if isinstance(error, RequestError) else str(error)
            known = [token % info.vocab_size for token in prompt]
            params = self._pooler.params if self._pooler else SamplingParams()
            return replace(plain, prompt_token_ids=known, sampling_params=params.replace(lora=lora))
        if new.pooling_params:
            self._pooling[new.req_id] = new.pooling_params
        if request.sampling_params.prompt_logprobs is not None:
            self._prompt_logprobs[new.req_id] = []
        return request

    def _as_generation(self, request: Request, options: VllmSamplingParams) -> Request:
        params = sampling_params(options)
        if params.temperature and params.seed is None:
            params = params.replace(seed=self._seeds.getrandbits(64))
        if params.prompt_logprobs is not None and request.output_token_ids:
            params = params.replace(prompt_logprobs=None)  # they went out with its first token
        return replace(request, sampling_params=params)


def split_bitmask(
    grammars: GrammarOutput, drafts: Mapping[str, list[int]], vocab_size: int
) -> dict[str, Ints]:
    """Each request's rows of vLLM's one array: a row for each draft token, and one more."""
    # Some of vLLM's grammars go by the tokenizer's size, which need not be the model's.
    whole, words = grammars.grammar_bitmask, bitmask_words(vocab_size)
    if whole.shape[1] != words:
        whole = np.pad(whole, [(0, 0), (0, words)])[:, :words]
    bitmasks, first = {}, 0
    for name in grammars.structured_output_request_ids:
        rows = 1 + len(drafts.get(name, ()))
        bitmasks[name] = whole[first : first + rows]
        first += rows
    return bitmasks
