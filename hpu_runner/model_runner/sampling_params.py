"""One request's sampling and stopping options. They mean what they do in vLLM."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from hpu_runner.errors import RequestError
from hpu_runner.validation import Float, Int, Settings

MAX_BEAMS = 16
MAX_CHOICES = 1024
_MAX_PHRASES = 4096
_MAX_TOKENS_LISTED = 2**20
# With a step of 1, the second answer under one seed would be the first under the next.
_SEED_STEP = 0xD1B54A32D192ED03
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

TokenId = Annotated[Int, Field(ge=0, lt=2**31)]
TokenSequence = Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=4096)]
Phrases = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=4096)], ...],
    Field(max_length=_MAX_PHRASES),
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]


class SamplingParams(Settings):
    """`stop`, `bad_words`, `num_beams` and structured output need an `Engine`.

    The runner leaves `stop` to whoever has the text, refuses the other three, and applies all the
    rest. The chat template's options have done their work before there are tokens.
    """

    _error = RequestError

    max_tokens: Int = Field(default=256, ge=1, description="Most new tokens.")
    min_tokens: Int = Field(default=0, ge=0, description="New tokens before any stop counts.")
    temperature: Float = Field(default=0.0, ge=0, le=1e6, description="0 is greedy.")
    top_p: Float = Field(
        default=1.0, gt=0, le=1, description="Keep the likeliest tokens up to this mass."
    )
    top_k: Int = Field(default=0, ge=-1, description="Keep this many tokens; 0 and -1 keep all.")
    min_p: Float = Field(
        default=0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest."
    )
    seed: Int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes sampling repeatable."
    )
    repetition_penalty: Float = Field(
        default=1.0,
        ge=1e-6,
        le=1e6,
        description="Above 1, discourages tokens of the prompt and the output.",
    )
    presence_penalty: Float = Field(
        default=0.0, ge=-2, le=2, description="Taken from tokens that the output has."
    )
    frequency_penalty: Float = Field(
        default=0.0, ge=-2, le=2, description="Taken from a token for each time the output has it."
    )
    stop: Phrases = Field(default=(), description="End before this text.")
    stop_token_ids: tuple[TokenId, ...] = Field(
        default=(), max_length=_MAX_PHRASES, description="End on this token."
    )
    stop_token_sequences: tuple[TokenSequence, ...] = Field(
        default=(), max_length=_MAX_PHRASES, description="End on this run of tokens."
    )
    bad_words: Phrases = Field(default=(), description="Never produce this text.")
    bad_words_token_ids: tuple[TokenSequence, ...] = Field(
        default=(), max_length=4 * _MAX_PHRASES, description="Never complete this run of tokens."
    )
    logit_bias: dict[TokenId, Annotated[Float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict,
        max_length=_MAX_TOKENS_LISTED,
        description="Added to these tokens' logits.",
    )
    allowed_token_ids: tuple[TokenId, ...] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_TOKENS_LISTED,
        description="Produce only these tokens.",
    )
    ignore_eos: bool = Field(default=False, description="Carry on past the model's end tokens.")
    logprobs: Int | None = Field(
        default=None,
        ge=-1,
        lt=2**31,
        description="Report each new token's log-probability, and this many others; -1 is all.",
    )
    prompt_logprobs: Int | None = Field(
        default=None,
        ge=-1,
        lt=2**31,
        description="The same for each prompt token after the first.",
    )
    logprob_token_ids: tuple[TokenId, ...] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_TOKENS_LISTED,
        description="Report these tokens as each new token's alternatives, not the likeliest.",
    )
    num_beams: Int = Field(default=1, ge=1, le=MAX_BEAMS, description="Above 1, beam search.")
    length_penalty: Float = Field(
        default=1.0,
        ge=-10,
        le=10,
        description="A beam's score is divided by its length to this power.",
    )
    tools: tuple[dict[str, Any], ...] | None = Field(
        default=None, description="A tool that the chat template offers the model."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="Further variables of the chat template."
    )
    continue_final_message: bool = Field(
        default=False, description="Go on with a chat's last message, instead of answering it."
    )
    json_schema: dict[str, Any] | None = Field(
        default=None, description="The output is JSON that obeys this schema."
    )
    regex: str | None = Field(default=None, description="The whole output matches this pattern.")
    choice: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="The output is one of these texts."
    )
    grammar: str | None = Field(
        default=None, description="The output obeys this grammar, in Lark or GBNF."
    )
    n: Int | None = Field(
        default=None, ge=1, le=MAX_CHOICES, description="Give this many answers, in choices."
    )

    lora: str | None = Field(
        default=None, min_length=1, description="The name of the LoRA adapter to run with."
    )

    @property
    def num_logprobs(self) -> int | None:
        """The alternatives to report with each new token. -1 is all, and None is no report."""
        return len(self.logprob_token_ids) if self.logprob_token_ids else self.logprobs

    @model_validator(mode="after")
    def _check_together(self) -> SamplingParams:
        if self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        if len(given := [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be combined: give one of them")
        return self


def constraint_kind(params: SamplingParams) -> str | None:
    """The option that the output must obey, if there is one."""
    return next((kind for kind in CONSTRAINTS if getattr(params, kind) is not None), None)


def seed_of_choice(seed: int, number: int) -> int:
    """The seed of one of a request's `n` answers, counted from 0."""
    return (seed + number * _SEED_STEP) % 2**64


class ScoringParams(SamplingParams):
    """Asks for the log-probabilities of a prompt's end, and of one token after it."""

    max_tokens: Int = 1
    prompt_logprobs: Int | None = 1
    first_scored: Int  # the position of the first token that gets one
    last_token: TokenId


class PoolingParams(SamplingParams):
    """Asks a model that generates for a pooled vector instead. Other models give one anyway."""

    answer_tokens: tuple[TokenId, ...] = ()  # the vector is their logits after the prompt
    normalize: bool = True  # False leaves out the model's own scaling to unit length
