"""A request in one of FastDeploy's slots: how far it may run, and when it ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hpu_runner import Request, RequestError, SamplingParams
from hpu_runner.integrations.fastdeploy import requests
from hpu_runner.integrations.fastdeploy.guides import Grammars, Guide
from hpu_runner.integrations.fastdeploy.reports import Entry, Row, as_row
from hpu_runner.model_runner.batch import TokenLogprobs


@dataclass
class Slot:
    """One of FastDeploy's running requests, at its index in the batch."""

    index: int
    request_id: str  # FastDeploy's. Clients can choose it, so the runner goes by the index
    eos_token_ids: list[int]
    prompt: list[int]
    output: list[int]
    blocks: list[int]
    computed: int  # positions in the cache
    chunk_end: int  # the scheduler counts positions up to here as computed
    prefill_end: int  # from here on the runner decodes unasked
    params: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int = 1
    guide: Guide | None = None
    drafts: list[int] = field(default_factory=list)
    prompt_logprobs: list[Row] = field(default_factory=list)
    error: str | None = None

    @classmethod
    def from_task(cls, task: Any, fd_config: Any, vocab_size: int, grammars: Grammars) -> Slot:
        prompt, output = list(task.prompt_token_ids), list(task.output_token_ids)
        slot = cls(
            index=task.idx,
            request_id=task.request_id,
            eos_token_ids=list(task.eos_token_ids),
            prompt=prompt,
            output=output,
            blocks=list(task.block_tables),
            computed=task.prefill_start_index,
            chunk_end=task.prefill_end_index,
            prefill_end=len(prompt) + len(output),
        )
        try:
            requests.refuse_unknown(task.sampling_params)
            params = requests.sampling_params(task, vocab_size)
            slot.guide = _guide(task, fd_config, grammars)
        except RequestError as error:
            # Its blocks are already in the prefix cache, so they are filled before it is ended.
            slot.error, slot.prompt = error.reason, [int(token) % vocab_size for token in prompt]
            return slot
        slot.params = params.replace(prompt_logprobs=None) if output else params  # they were sent
        slot.max_tokens = min(params.max_tokens, fd_config.model_config.max_model_len - len(prompt))
        return slot

    def as_request(self) -> Request:
        return Request(
            str(self.index),
            self.prompt,
            self.params,
            self.blocks,
            output_token_ids=self.output,
            num_computed_tokens=self.computed,
        )

    @property
    def chunk(self) -> int:
        return max(self.chunk_end - self.computed, 0)

    def can_decode(self, block_size: int) -> bool:
        return self.prefill_end <= self.computed < len(self.blocks) * block_size

    def fail(self, why: str) -> Entry:
        """FastDeploy has a code for this, but its chat server trips over a result with no token."""
        return Entry(self.index, self.eos_token_ids[0], why)

    def accept(self, token: int, logprobs: TokenLogprobs | None) -> Entry:
        """What to report for a sampled token.

        The engine ends a request only on an end token. As in FastDeploy's own runners, one takes
        the place of the last token allowed, or of the token after a stop sequence or a grammar.
        """
        params, output, guide = self.params, self.output, self.guide
        stopped = len(output) >= params.min_tokens and any(
            tuple(output[-len(stop) :]) == stop for stop in params.stop_token_sequences
        )
        goes_on = not stopped and len(output) + 1 < self.max_tokens
        goes_on = goes_on and (not guide or guide.follow(token))
        if guide and guide.constraint and guide.constraint.error:
            return self.fail(f"the constraint failed: {guide.constraint.error}")
        is_first = not output and params.prompt_logprobs is not None
        output.append(token if goes_on else self.eos_token_ids[0])
        return Entry(
            self.index,
            output[-1],
            logprobs=as_row(logprobs) if logprobs and output[-1] == token else None,
            prompt_logprobs=self.prompt_logprobs if is_first else None,
        )


def _guide(task: Any, fd_config: Any, grammars: Grammars) -> Guide | None:
    """As it stands after the task's output so far."""
    grammar = requests.processor_arguments(task).get(requests.GRAMMAR)
    limit, end = task.get("reasoning_max_tokens"), fd_config.model_config.think_end_id
    # Without a parser a chat counts as thinking whatever the model does, so no grammar waits.
    expected = fd_config.structured_outputs_config.reasoning_parser or not grammar
    reasons = task.get("enable_thinking") and end >= 0 and expected
    if not (grammar or (reasons and limit is not None)):
        return None
    constraint = grammars.start(grammar, list(task.eos_token_ids)) if grammar else None
    guide = Guide(constraint, end if reasons else None, limit)
    for token in task.output_token_ids:
        guide.follow(token)
    return guide
