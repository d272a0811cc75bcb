"""What an engine hands the runner, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.model_runner.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error"]
# Block ids. A runner with `table_per_group` takes a list of them for each cache group.
BlockIds = Sequence[int] | Sequence[Sequence[int]]


@dataclass
class Request:
    """A request as it joins. After a preemption it joins again, with its output so far.

    Position p of the prompt followed by the output lives in block `block_tables[p // block_size]`.
    An encoder-decoder model's prompt is the source text followed by the decoder's start token.
    """

    request_id: str
    prompt_token_ids: Sequence[int]
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    block_tables: BlockIds = ()
    _: KW_ONLY
    output_token_ids: Sequence[int] = ()
    num_computed_tokens: int = 0  # leading positions that are in the cache, or will be this step
    token_type_ids: Sequence[int] | None = None  # the segment of each prompt token (BERT pairs)


@dataclass(kw_only=True)
class ModelForwardBatch:
    """One step, exactly. The fields take effect in this order."""

    # Requests that leave: ended, aborted or preempted. An id that is not running is ignored.
    finished_request_ids: Sequence[str] = ()
    new_requests: Sequence[Request] = ()
    new_block_ids: Mapping[str, BlockIds] = field(default_factory=dict)  # appended to tables
    block_copies: Sequence[tuple[int, int]] = ()  # (from, to)
    # How many tokens each request runs, from its first position that is not yet computed.
    num_scheduled_tokens: Mapping[str, int] = field(default_factory=dict)
    # Guesses at the tokens after a request's last, to verify. `num_scheduled_tokens` counts them.
    draft_token_ids: Mapping[str, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class TokenLogprobs:
    """One position's log-probabilities, from the raw logits."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest token
    top: dict[int, float]  # the alternatives asked for, likeliest first


@dataclass
class ModelRunnerOutput:
    """What one step gave each request."""

    req_ids: list[str]  # the requests that ran, in the order of `num_scheduled_tokens`
    # The accepted drafts and one token more, or none while the prompt is not through.
    sampled_token_ids: list[list[int]]
    # Requests that ended in this step. The runner has dropped them.
    finish_reasons: dict[str, FinishReason] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # why, for each "error"
    logprobs: dict[str, TokenLogprobs] = field(default_factory=dict)  # of the last new token
    # Of the prompt token after each position that ran: none for positions served from the cache.
    prompt_logprobs: dict[str, list[TokenLogprobs]] = field(default_factory=dict)
    pooled: dict[str, Floats] = field(default_factory=dict)  # an embedding, or [score]
    # Of the new tokens before the last, which are the accepted drafts.
    accepted_logprobs: dict[str, list[TokenLogprobs]] = field(default_factory=dict)
    # With a `speculative_method`, the drafts that are worth putting in the next batch.
    draft_token_ids: dict[str, list[int]] = field(default_factory=dict)
