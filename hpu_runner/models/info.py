"""What the runner and engines know of a model before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hpu_runner.errors import ModelError

Job = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class Pooling:
    """How an encoder's states become one row per request."""

    mode: Literal["first", "last", "mean"]
    normalize: bool = False  # scale to unit length


@dataclass(frozen=True)
class ModelInfo:
    """A model's job, sizes and special tokens."""

    architecture: str  # as config.json names it
    job: Job
    vocab_size: int
    max_positions: int  # most tokens that one request can have
    stored_dtype: str  # "bfloat16", "float16" or "float32"
    eos_token_ids: tuple[int, ...] = ()
    num_experts: int = 0
    pooling: Pooling | None = None  # set for the jobs "embed" and "rerank"
    num_token_types: int = 0
    text_prefix: str = ""  # goes before each text to embed, and each query
    lower_case: bool = False  # whether texts to embed or rerank are put in lower case
    decoder_start_token_id: int | None = None  # set for an encoder-decoder model

    @property
    def has_source(self) -> bool:
        """Whether a prompt is read in both directions, so it can be neither split nor shared."""
        return self.pooling is not None or self.decoder_start_token_id is not None

    def require(self, job: str, model: str) -> None:
        """Refuses a `Job`, or "perplexity", that this model cannot do."""
        if job == "perplexity":
            if self.has_source:
                raise ModelError(
                    f"perplexity needs a causal language model, not {self.architecture}"
                )
        elif job != self.job:
            raise ModelError(
                f"{model} cannot {job}: it is a {self.architecture}, made to {self.job}"
            )
