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

_REQUIRED = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
Frequencies = NDArray[np.floating[Any]]  # [D / 2] radians per position


class RotaryConfig(Fields):
    """`rope_parameters`, or its older spelling: `rope_scaling` and top-level keys."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Annotated[Float, Field(gt=1, le=1e30)]
    partial_rotary_factor: Float = 1.0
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

    @model_validator(mode="after")
    def _check_together(self) -> RotaryConfig:
        if self.partial_rotary_factor != 1:
            raise ValueError("a partial_rotary_factor other than 1 is not implemented")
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


def rotary_table(config: RotaryConfig, head_dim: int, length: int, *, interleaved: bool) -> Rotary:
    # Rounded to float32 wherever transformers rounds: at long range it shows in the angles.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    kept = _kept_share(config, plain)
    frequencies = (plain * kept + plain / config.stretch * (1 - kept)).astype(np.float32)
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies)
    gain = np.float32(_yarn_gain(config) if config.rope_type == "yarn" else 1)
    return Rotary(np.cos(angles) * gain, np.sin(angles) * gain, interleaved)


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


def _yarn_gain(config: RotaryConfig) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(config.stretch, 1))

    if config.attention_factor is not None:
        return config.attention_factor
    if config.mscale and config.mscale_all_dim:
        return gain(config.mscale) / gain(config.mscale_all_dim)
    return gain(1)
