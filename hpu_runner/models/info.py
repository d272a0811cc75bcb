"""What the runner and engines know of a model before any weight is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hpu_runner.errors import ModelError

Job = Literal["generate", "embed", "rerank", "classify"]


@dataclass(frozen=True)
class Pooling:
    """How a prompt's states become one row per request."""

    mode: Literal["first", "last", "mean"]
    normalize: bool = False  # scale to unit length


@dataclass(frozen=True)
class ModelInfo:
    """A model's job, sizes and special tokens."""

    architecture: str  # as config.json names it
    job: Job  # the one that it is made for; see `require` for others
    vocab_size: int
    max_positions: int  # most tokens in a request, or those that a pooling model was tuned on
    stored_dtype: str  # "bfloat16", "float16" or "float32"; or "int4" or "fp4", if it has them
    eos_token_ids: tuple[int, ...] = ()
    num_experts: int = 0
    decoder_start_token_id: int | None = None  # set for an encoder-decoder model

    # For the pooling jobs, which are all but "generate".
    is_encoder: bool = False
    pooling: Pooling | None = None  # also set for a language model that can embed
    why_no_pooling: str = ""  # what is wrong with a language model's files for that
    uncut_positions: int = 0  # what `max_positions` was cut down from
    num_token_types: int = 0
    text_prefix: str = ""  # goes before each text, and each query
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)  # other prefixes, by name
    lower_case: bool = False  # whether texts are put in lower case
    labels: tuple[str, ...] = ()  # of a classifier's logits
    problem_type: str | None = None  # as transformers names it
    pad_token_id: int | None = None  # a causal classifier reads the last token that is not this

    @property
    def has_source(self) -> bool:
        """Whether a prompt is read in both directions, so it can be neither split nor shared."""
        return self.is_encoder or self.decoder_start_token_id is not None

    @property
    def is_language_model(self) -> bool:
        """Whether it predicts each token from those before it."""
        return self.job == "generate" and not self.has_source

    @property
    def position_limit(self) -> int:
        """The most that `max_model_len` can be."""
        return max(self.max_positions, self.uncut_positions)

    def require(self, job: str, model: str) -> None:
        """Refuses a `Job`, "perplexity" or "score" that this model cannot do."""
        if job in ("perplexity", "score"):
            if not self.is_language_model:
                raise ModelError(f"{job} needs a causal language model, not {self.architecture}")
        elif job == "classify" and self.problem_type == "regression":
            raise ModelError(f"{model} cannot classify: its problem_type is regression")
        elif job not in (self.job, *self._other_jobs()):
            why = f"it is a {self.architecture}, made to {self.job}"
            why = self.why_no_pooling if job == "embed" and self.why_no_pooling else why
            raise ModelError(f"{model} cannot {job}: {why}")

    def _other_jobs(self) -> tuple[Job, ...]:
        if self.is_language_model:  # it reranks by its answer, if the engine finds a prompt for it
            return ("embed", "rerank") if self.pooling else ("rerank",)
        return ("classify",) if self.labels else ()
