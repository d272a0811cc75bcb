"""A request in one of FastDeploy's slots: how far it may run, and when it ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hpu_runner import Request, RequestError, SamplingParams
from hpu_runner.integrations.fastdeploy.requests import sampling_params


@dataclass
class Slot:
    request_id: str  # FastDeploy's. Clients can choose it, so the runner goes by slot number
    params: SamplingParams
    eos_token_ids: list[int]
    prompt: list[int]
    output: list[int]
    blocks: list[int]
    computed: int  # positions in the cache
    chunk_end: int  # the scheduler counts positions up to here as computed
    prefill_end: int  # from here on the runner decodes unasked
    refusal: str | None = None

    @classmethod
    def from_task(cls, task: Any, vocab_size: int) -> Slot:
        prompt, refusal = list(task.prompt_token_ids), None
        try:
            params = sampling_params(task, vocab_size)
        except RequestError as error:
            # Its blocks are already in the prefix cache, so they are filled before it is ended.
            params, refusal = SamplingParams(), error.reason
            prompt = [int(token) % vocab_size for token in prompt]
        return cls(
            request_id=task.request_id,
            params=params,
            eos_token_ids=list(task.eos_token_ids),
            prompt=prompt,
            output=list(task.output_token_ids),
            blocks=list(task.block_tables),
            computed=task.prefill_start_index,
            chunk_end=task.prefill_end_index,
            prefill_end=len(prompt) + len(task.output_token_ids),
            refusal=refusal,
        )

    def as_request(self, name: str) -> Request:
        return Request(
            name,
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

    def accept(self, token: int, max_model_len: int) -> int:
        """The token to report for a sampled one.

        The engine ends a request only on an end token. As in FastDeploy's own runners, one takes
        the place of the last token allowed, or of the token after a stop sequence.
        """
        params, output = self.params, self.output
        stopped = len(output) >= params.min_tokens and any(
            tuple(output[-len(stop) :]) == stop for stop in params.stop_token_sequences
        )
        most = min(params.max_tokens, max_model_len - len(self.prompt))
        output.append(self.eos_token_ids[0] if stopped or len(output) + 1 >= most else token)
        return output[-1]
