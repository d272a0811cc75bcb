"""Rotary position tables, with the scalings that stretch them over longer contexts."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.model_config import Fields, Positive, Size
from hpu_runner.ops.specs import Rotary
from hpu_runner.validation import Float

_REQUIRED = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "longrope": ["short_factor", "long_factor"],
}
Frequencies = NDArray[np.floating[Any]]  # radians per position, for each rotated pair


class RotaryConfig(Fields):
    """`rope_parameters`, or its older spelling: `rope_scaling` and top-level keys."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Annotated[Float, Field(gt=1, le=1e30)]
    partial_rotary_factor: Annotated[Float, Field(gt=0, le=1)] = 1.0
    max_position_embeddings: Size
    original_max_position_embeddings: Size
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Float | None = None
    mscale_all_dim: Float | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()  # longrope's stretch of each pair
    long_factor: tuple[Positive, ...] = ()

    @model_validator(mode="after")
    def _check_together(self) -> RotaryConfig:
        if self.rope_type == "longrope" and self.original_max_position_embeddings < 2:
            raise ValueError("original_max_position_embeddings should be at least 2")
        for key in _REQUIRED.get(self.rope_type, ()):
            if key not in self.model_fields_set:
                raise ValueError(f"{self.rope_type} scaling needs {key}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor should exceed low_freq_factor")
        return self

    @property
    def stretch(self) -> float:
        if self.rope_type == "default":
            return 1.0
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def max_positions(self) -> int:
        """Qwen's yarn settings leave `max_position_embeddings` at the unstretched length."""
        if self.rope_type != "yarn":
            return self.max_position_embeddings
        stretched = int(self.original_max_position_embeddings * self.stretch)
        return max(self.max_position_embeddings, stretched)

    def rotated_size(self, head_dim: int) -> int:
        """How many of a head's values are turned. Refuses a head that these settings do not fit."""
        size = int(head_dim * self.partial_rotary_factor)
        if head_dim % 2 or not head_dim:
            raise ValueError(f"rotary positions need an even head_dim, got {head_dim}")
        if size % 2 or not size:
            raise ValueError(f"partial_rotary_factor should give whole pairs, not {size} values")
        lengths = {len(self.short_factor), len(self.long_factor)}
        if self.rope_type == "longrope" and lengths != {size // 2}:
            raise ValueError(f"short_factor and long_factor should each have {size // 2} numbers")
        return size

    def yarn_gain(self, weight: float) -> float:
        """YaRN's gain on queries and on keys, at `mscale` or `mscale_all_dim`."""
        return 1 + 0.1 * weight * math.log(max(self.stretch, 1))


def rotary_table(config: RotaryConfig, head_dim: int, length: int, *, interleaved: bool) -> Rotary:
    """The tables for `length` positions, which is max_model_len."""
    size = config.rotated_size(head_dim)
    # Rounded to float32 wherever transformers rounds: at long range it shows in the angles.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if config.rope_type == "longrope":
        # transformers goes by a sequence's length so far, which would outdate its cached keys.
        is_long = length > config.original_max_position_embeddings
        factors = config.long_factor if is_long else config.short_factor
        frequencies = 1 / (np.array(factors, np.float32) * periods)
    else:
        plain = 1 / periods
        kept = _kept_share(config, plain)
        frequencies = (plain * kept + plain / config.stretch * (1 - kept)).astype(np.float32)
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies)
    gain = np.float32(_table_gain(config))
    return Rotary(np.cos(angles) * gain, np.sin(angles) * gain, interleaved, head_dim - size)


def _kept_share(config: RotaryConfig, frequencies: Frequencies) -> Frequencies:
    """1 for a frequency that stays as trained, 0 for one that is slowed by the whole stretch."""
    trained = config.original_max_position_embeddings
    if config.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        low, high = config.low_freq_factor, config.high_freq_factor
        return np.clip((turns - low) / (high - low), 0, 1)
    if config.rope_type == "yarn":
        pairs = len(frequencies)
        # The pairs that turn this often over the trained length.
        fast, slow = (
            pairs * math.log(trained / (turns * 2 * math.pi), config.rope_theta)
            for turns in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        ramp: Frequencies = (np.arange(pairs, dtype=np.float64) - fast) / (slow - fast or 0.001)
        return np.clip(1 - ramp, 0, 1)
    return np.zeros_like(frequencies)


def _table_gain(config: RotaryConfig) -> float:
    if config.rope_type not in ("yarn", "longrope"):
        return 1.0
    if config.attention_factor is not None:
        return config.attention_factor
    if config.rope_type == "longrope":
        trained = config.original_max_position_embeddings
        return math.sqrt(1 + math.log(max(config.stretch, 1), trained))
    if config.mscale and config.mscale_all_dim:
        return config.yarn_gain(config.mscale) / config.yarn_gain(config.mscale_all_dim)
    return config.yarn_gain(1)
