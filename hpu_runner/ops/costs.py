"""The bytes and flops that each op needs, for the profile's breakdown by op.

A cost is the least that the op could do at the shapes it ran, padding included: each weight and
each cached key and value read once, activations read and written once, two flops a multiply-add.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops import specs
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.formats import count_bytes
from hpu_runner.ops.groups import Group

if TYPE_CHECKING:
    from paddle import Tensor

Cost = tuple[int, int]  # bytes, flops
CostOf: TypeAlias = Callable[..., Cost]  # takes the arguments of the op


class Costs:
    """The cost of each op. Methods have the names and arguments of those in the contract.

    An op needs none here: without one it is timed all the same, and its cost is unknown.
    """

    def __init__(self, backend: Backend) -> None:
        options, self._narrow_bytes = backend.options, backend.narrow_bytes
        self._dtype, self._weight_dtype = options.dtype, options.weight_dtype
        self._cache_dtype = options.cache_dtype

    def embedding(self, spec: specs.EmbeddingSpec) -> CostOf:
        tables = 1 + (spec.positions is not None) + (spec.token_types is not None)
        row_bytes = count_bytes((tables + 1) * spec.tokens.shape[1], self._dtype)
        return lambda ids, _: (ids.shape[0] * row_bytes, 0)

    def add_norm(self, _: specs.NormSpec) -> CostOf:
        return self._streams(4, flops=5)

    def linear(self, spec: specs.Projection) -> CostOf:
        return self._matmuls(spec)

    head = linear

    def attend(self, spec: specs.AttendSpec) -> CostOf:
        cached = spec.num_kv_heads * spec.head_dim * (1 if spec.latent_dim else 2)
        key_bytes, span, window = count_bytes(cached, self._cache_dtype), spec.span, spec.window
        pair_flops = 2 * spec.num_heads * (spec.head_dim + spec.value_dim)

        def cost(*arguments: Any) -> Cost:
            keys, pairs = _attended(arguments[-1], span, window)
            return keys * key_bytes, pairs * pair_flops

        return cost

    def attention(self, spec: specs.AttentionSpec) -> CostOf:
        written = [spec.key_value.key, spec.key_value.value] if spec.key_value else []
        return _both(self._matmuls(spec.query, *written, spec.output), self.attend(spec))

    def latent_attention(self, spec: specs.LatentAttentionSpec) -> CostOf:
        weights = (spec.latent, spec.query_down, spec.query, spec.key_value, spec.output)
        return _both(self._matmuls(*weights), self.attend(spec.attend))

    def cache_writer(self, spec: specs.KeyValueSpec, *_: int, **__: int) -> CostOf:
        return self._matmuls(spec.key, spec.value)

    def mlp(self, spec: specs.MlpSpec) -> CostOf:
        return self._matmuls(spec.up, spec.gate, spec.down)

    def experts(self, spec: specs.ExpertsSpec) -> CostOf:
        first, held, chance = spec.experts[0], len(spec.experts), spec.top_k / len(spec.router)
        size = _count_weights(first.up, first.gate, first.down)
        expert_bytes = self._weight_bytes(first.up, first.gate, first.down)
        router = self._matmuls(specs.Projection(spec.router))

        def cost(x: Tensor) -> Cost:
            # The routing stays on the device, so take the expectation under an even one.
            (moved, flops), tokens = router(x), x.shape[0]
            touched = held * (1 - (1 - chance) ** tokens)
            moved += round(touched * expert_bytes)
            return moved, flops + round(2 * tokens * chance * held * size)

        return cost

    def add(self) -> CostOf:
        return self._streams(3, flops=1)

    multiply = add

    def all_reduce(self, _: Group) -> CostOf:
        return self._streams(1)

    def gather_vocab(self, _: Group, vocab_size: int) -> CostOf:
        return lambda x: (count_bytes(x.shape[0] * vocab_size, "float32"), 0)

    def sample(self) -> CostOf:
        return lambda x, _: (count_bytes(x.shape[0] * x.shape[1], "float32"), 0)

    def _matmuls(self, first: specs.Projection, *later: specs.Projection | None) -> CostOf:
        """Rows through these projections, from the first's input to the last's output."""
        weights, last = _count_weights(first, *later), [first, *filter(None, later)][-1]
        row_bytes = count_bytes(first.shape[1] + last.shape[0], self._dtype)
        weight_bytes = self._weight_bytes(first, *later)
        return lambda x, *_: (weight_bytes + x.shape[0] * row_bytes, 2 * x.shape[0] * weights)

    def _weight_bytes(self, *projections: specs.Projection | None) -> int:
        return sum(
            (p.scales and self._narrow_bytes(p))
            or count_bytes(_count_weights(p), "fp8" if p.fp8 else self._weight_dtype)
            for p in projections
            if p
        )

    def _streams(self, arrays: int, flops: int = 0) -> CostOf:
        """One sweep over this many arrays of the input's shape."""

        def cost(x: Tensor, *_: Any) -> Cost:
            values = x.shape[0] * x.shape[1]
            return count_bytes(arrays * values, self._dtype), flops * values

        return cost


def _both(one: CostOf, other: CostOf) -> CostOf:
    def cost(*arguments: Any) -> Cost:
        first, second = one(*arguments), other(*arguments)
        return first[0] + second[0], first[1] + second[1]

    return cost


def _count_weights(*projections: specs.Projection | None) -> int:
    return sum(p.shape[0] * p.shape[1] for p in projections if p)


def _attended(meta: ForwardMeta, span: specs.Span, window: int | None) -> tuple[int, int]:
    """The cached positions that the real rows read, and their (query, key) pairs."""
    keys = pairs = 0
    for part in (meta.prefill, meta.decode):
        if not len(part.token_counts):
            continue
        queries = part.token_counts.astype(np.int64)
        if span is specs.Span.SOURCE:
            seen, unseen = part.source_lens, 0
        else:
            seen = part.context_lens + queries - part.source_lens
            unseen = int(queries @ (queries - 1)) // 2
        if window:
            # The last query loses `beyond` keys, and each one before it a key fewer.
            beyond = np.maximum(seen - window, 0)
            never_read = np.maximum(beyond - queries + 1, 0)
            unseen += int(beyond @ (beyond + 1) - never_read @ (never_read - 1)) // 2
            keys -= int(never_read.sum())
        keys += int(seen.sum())
        pairs += int(queries @ seen) - unseen
    return keys, pairs
