"""A back end on the test bench: seeded weights and inputs, and steps built as the runner would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.build import Rows, Tables, build_forward_meta, needed_shape
from hpu_runner.forward_meta.meta import Floats, ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import SamplingMeta
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.forward_meta.step import FORWARD, Output, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.lora import LoraLimits
from hpu_runner.ops.specs import NormSpec, Projection

if TYPE_CHECKING:
    from paddle import Tensor

SLOTS = 12
VOCAB = 1000
_LEFTOVER = 3e4  # large, and finite, since that is all that a card's cache promises

Run = tuple[int, int, int]  # a request's slot, its first position, and how many tokens it runs
Results = Iterator[tuple[str, NDArray[Any]]]


@dataclass(frozen=True)
class Case:
    """`run` makes the same calls on any back end, and yields each result under a name."""

    name: str
    run: Callable[[Bench], Results]
    roundings: int  # along the longest path from an input to a result
    in_float32: bool = False  # its results owe nothing to the dtype or the quantization
    has_matrices: bool = True  # that quantization changes; without any it gets no wider tolerance
    lora: LoraLimits | None = None  # the seats that it needs
    has_keys_and_values: bool = False  # that a narrow cache changes; latents are neither


def limits_for(block_size: int) -> Limits:
    return Limits(3 * block_size + 48, SLOTS, 8 * block_size + 128, block_size)


def ints(values: Sequence[int] | Sequence[Sequence[int]]) -> Ints:
    return np.array(values, np.int32)


class Bench:
    """With `padded`, each part and list gets padding, and block lists are read in strips."""

    def __init__(self, backend: Backend, *, padded: bool) -> None:
        self.backend, self.padded = backend, padded
        self.limits = limits = backend.options.limits
        self.random = np.random.default_rng(0)
        self._blocks = SLOTS * limits.max_blocks_per_seq
        self.tables = Tables(
            token_ids=self.random.integers(0, VOCAB, (SLOTS, limits.max_model_len), np.int32),
            block_tables=self.random.permutation(self._blocks)
            .astype(np.int32)
            .reshape(1, SLOTS, -1),
            block_size=limits.block_size,
            pad_block=self._blocks,
        )
        self.source_lens = np.zeros(SLOTS, np.int32)

    # Weights and inputs.

    def values(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Floats:
        """Normal values that the dtype holds exactly, so that all back ends start from the same."""
        values = mean + scale * self.random.standard_normal(shape, np.float32)
        if self.backend.options.dtype == "bfloat16":
            values = values.astype(ml_dtypes.bfloat16)
        return values.astype(np.float32)

    def projection(
        self, outputs: int, inputs: int, *, bias: bool = False, gain: float = 1.0
    ) -> Projection:
        weight = self.values(outputs, inputs, scale=gain * inputs**-0.5)
        return Projection(weight, self.values(outputs, scale=0.5) if bias else None)

    def norm(self, size: int, *, centered: bool = False, bias: bool = False) -> NormSpec:
        """Its epsilon is large enough to show in the result."""
        weight = self.values(size, scale=0.3, mean=1.0)
        return NormSpec(weight, 0.125, centered, self.values(size) if bias else None)

    def activations(self, rows: int, width: int, *, mean: float = 0.0) -> Tensor:
        return self.backend.from_host(self.values(rows, width, mean=mean))

    def read(self, x: Tensor, meta: ForwardMeta | None = None) -> Floats:
        """With `meta`, the real tokens alone: padding may hold anything."""
        values = np.array(self.backend.to_host(x))
        if meta is None:
            return values
        prefill = np.arange(meta.prefill.token_counts.sum())
        decode = meta.prefill.num_tokens + np.arange(meta.decode.token_counts.sum())
        real: Floats = values[np.concatenate([prefill, decode])]
        return real

    # Steps.

    def allocate_cache(self, layout: CacheLayout) -> None:
        """Every block, the pad block too, starts full of leftovers that must count for nothing."""
        self.backend.allocate_cache(layout, self._blocks)
        self.backend.fill_blocks(range(self._blocks + 1), _LEFTOVER)

    def meta(
        self, prefill: Sequence[Run] = (), decode: Sequence[Run] = (), *, source: bool = False
    ) -> ForwardMeta:
        size = self.limits.block_size
        parts = [Rows(*ints(runs).reshape(-1, 3).T.copy()) for runs in (prefill, decode)]
        shape = needed_shape(parts[0], parts[1], size)
        if self.padded:
            # A strip takes the longest request and little more. An absent part is all padding.
            strips = [int(part.block_counts(size).max(initial=0)) + 1 for part in parts]
            decoding = (0, 0) if source else (shape.decode_rows + 2, strips[1])
            shape = StepShape(shape.prefill_tokens + 3, strips[0], *decoding)
        meta = build_forward_meta(self.tables, parts[0], parts[1], shape)
        for part in (meta.prefill, meta.decode):
            part.source_lens = self.source_lens[part.slots]
        return meta

    def upload(self, prefill: Sequence[Run] = (), decode: Sequence[Run] = ()) -> ForwardMeta:
        meta = self.meta(prefill, decode)
        self.backend.upload(Step({FORWARD: meta}))
        return meta

    def pad(self, values: Sequence[int], padding: int) -> Ints:
        return ints([*values, *[padding] * (2 * self.padded)])

    def output(self, rows: Sequence[int], *, feeds: bool = False) -> Output:
        """Plain greedy, until a case turns options on."""
        padded = self.pad(rows, 0)
        return Output(padded, SamplingMeta.greedy(len(padded)), feeds=feeds)
