"""What an `Engine` returns. A request that was refused or failed has `error` set."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.model_runner.batch import FinishReason


@dataclass(frozen=True, kw_only=True)
class Result:
    """One prompt's completion. Log-probabilities come from the raw logits."""

    token_ids: list[int]  # the new ones, with the one that ended the request
    text: str | None  # without special tokens or the stop; None without a tokenizer
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # one per new token
    top_logprobs: list[dict[int, float]] | None = None  # by token id, likeliest first
    prompt_logprobs: list[float] | None = None  # one per prompt token after the first
    prompt_top_logprobs: list[dict[int, float]] | None = None
    error: str | None = None
    prompt_tokens: int = 0  # how many the prompt has
    top_tokens: list[list[str]] | None = None  # the text of each entry of `top_logprobs`
    prompt_top_tokens: list[list[str]] | None = None
    choices: list[Result] | None = None  # with `n`: every answer, of which this repeats the first


@dataclass(slots=True)
class Delta:
    """What a prompt gained since its last delta. Joined, they make its result."""

    index: int  # among the prompts
    token_ids: list[int]
    text: str | None
    result: Result | None = None  # set in a prompt's last delta


@dataclass(frozen=True)
class Embedding:
    """One text's vector."""

    embedding: list[float] | None
    error: str | None = None


@dataclass(frozen=True)
class Score:
    """How well one text answers a query."""

    score: float | None  # the raw logit, unless `generation_config` is auto
    error: str | None = None


@dataclass(frozen=True)
class Likelihood:
    """How likely a continuation is after its context."""

    logprob: float | None  # the sum over its tokens
    greedy: bool | None  # whether greedy decoding would give it
    error: str | None = None


@dataclass(frozen=True)
class Classification:
    """One text's labels."""

    label: str | None  # the likeliest
    probabilities: dict[str, float] | None  # by label; of a multi-label model, each on its own
    error: str | None = None


@dataclass(frozen=True)
class Perplexity:
    """How well the model predicts a text. Lower is better."""

    perplexity: float
    tokens: int  # those scored: all but the first
