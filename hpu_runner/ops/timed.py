"""A back end that times each op of another, and knows the bytes and flops that the op needs.

Costs are the least that the op could do at the shapes it ran, padding included: each weight and
each cached key and value read once, activations read and written once, two flops a multiply-add.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.ops import specs
from hpu_runner.ops.contract import AddNorm, Backend, Embedding, PassOp, RowOp
from hpu_runner.ops.groups import Group
from hpu_runner.profiling.record import OpTime, to_ms
from hpu_runner.profiling.step_profiler import StepProfiler

if TYPE_CHECKING:
    from paddle import Tensor

_T = TypeVar("_T")
Cost = tuple[int, int]  # bytes, flops


class TimedBackend(Backend):
    """Waits for the device after every op, and replays nothing: for finding where time goes.

    An op's layer is its place among the ops of its name, in the order the model made them.
    """

    def __init__(self, inner: Backend, profiler: StepProfiler) -> None:
        super().__init__(inner.options)
        self.compiles_shapes = inner.compiles_shapes  # type: ignore[misc]
        self.threads = inner.threads
        self._inner = inner
        self._profiler = profiler
        self._value_bytes = 2 if inner.options.dtype == "bfloat16" else 4
        self._weight_bytes = 1 if inner.options.quantization == "int8" else self._value_bytes
        self._made: Counter[str] = Counter()
        self._nested_ns = 0

    def embedding(self, spec: specs.EmbeddingSpec) -> Embedding:
        inner, (vocab, hidden) = self._inner.embedding(spec), spec.tokens.shape
        tables = 1 + (spec.positions is not None) + (spec.token_types is not None)
        row_bytes = (tables + 1) * hidden * self._value_bytes
        return _Embedding(
            self._timed("embedding", inner, lambda ids, _: (ids.shape[0] * row_bytes, 0)),
            lambda: self._timed("head", inner.tied_head(), self._matmuls([(vocab, hidden)])),
        )

    def add_norm(self, spec: specs.NormSpec) -> AddNorm:
        return self._timed("add_norm", self._inner.add_norm(spec), self._streams(4, flops=5))

    def attention(self, spec: specs.AttentionSpec) -> PassOp:
        written = [spec.key_value.key, spec.key_value.value] if spec.key_value else []
        projections = self._matmuls(_shapes(spec.query, *written, spec.output))
        key_bytes = 2 * spec.num_kv_heads * spec.head_dim * self._value_bytes
        pair_flops, span = 4 * spec.num_heads * spec.head_dim, spec.span

        def cost(x: Tensor, meta: ForwardMeta) -> Cost:
            (moved, flops), (keys, pairs) = projections(x), _attended(meta, span)
            return moved + keys * key_bytes, flops + pairs * pair_flops

        return self._timed("attention", self._inner.attention(spec), cost, layered=True)

    def cache_writer(self, spec: specs.KeyValueSpec, cache_layer: int) -> PassOp:
        op, cost = self._inner.cache_writer(spec, cache_layer), _shapes(spec.key, spec.value)
        return self._timed("cache_writer", op, self._matmuls(cost), layered=True)

    def mlp(self, spec: specs.MlpSpec) -> RowOp:
        cost = self._matmuls(_shapes(spec.up, spec.gate, spec.down))
        return self._timed("mlp", self._inner.mlp(spec), cost, layered=True)

    def experts(self, spec: specs.ExpertsSpec) -> RowOp:
        first, held, (total, hidden) = spec.experts[0], len(spec.experts), spec.router.shape
        size = sum(rows * columns for rows, columns in _shapes(first.up, first.gate, first.down))
        router, chance = self._matmuls([(total, hidden)]), spec.top_k / total

        def cost(x: Tensor) -> Cost:
            # The routing stays on the device, so take the expectation under an even one.
            (moved, flops), tokens = router(x), x.shape[0]
            touched = held * (1 - (1 - chance) ** tokens)
            moved += round(touched * size * self._weight_bytes)
            return moved, flops + round(2 * tokens * chance * held * size)

        return self._timed("experts", self._inner.experts(spec), cost, layered=True)

    def head(self, spec: specs.Projection) -> RowOp:
        return self._timed("head", self._inner.head(spec), self._matmuls(_shapes(spec)))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._timed("add", self._inner.add, self._streams(3, flops=1))(x, y)

    def all_reduce(self, group: Group) -> RowOp:
        return self._timed("all_reduce", self._inner.all_reduce(group), self._streams(1))

    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        return self._timed("across_ranks", self._inner.across_ranks(op, data, world), _unknown)

    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        op = self._inner.gather_vocab(group, vocab_size)
        return self._timed("gather_vocab", op, lambda x: (4 * x.shape[0] * vocab_size, 0))

    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        self._timed("upload", lambda: self._inner.upload(step, overlapped=overlapped), _unknown)()

    def gather_rows(self, hidden: Tensor, output: Output) -> Tensor:
        return self._timed("gather_rows", self._inner.gather_rows, _unknown)(hidden, output)

    def sample(self, logits: Tensor, output: Output) -> Any:
        cost = 4 * logits.shape[0] * logits.shape[1], 0
        return self._timed("sample", self._inner.sample, lambda *_: cost)(logits, output)

    def read_samples(self, handle: Any) -> Samples:
        return self._timed("read_samples", self._inner.read_samples, _unknown)(handle)

    def to_host(self, x: Tensor) -> Floats:
        return self._timed("to_host", self._inner.to_host, _unknown)(x)

    def from_host(self, x: Floats) -> Tensor:
        return self._inner.from_host(x)

    def block_bytes(self, shape: specs.CacheShape) -> int:
        return self._inner.block_bytes(shape)

    def free_memory(self) -> int:
        return self._inner.free_memory()

    def allocate_cache(self, shape: specs.CacheShape, num_blocks: int) -> None:
        self._inner.allocate_cache(shape, num_blocks)

    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        self._inner.fill_blocks(blocks, value)

    def synchronize(self) -> None:
        self._inner.synchronize()

    def counters(self) -> dict[str, int] | None:
        return self._inner.counters()

    def _timed(
        self, name: str, op: Callable[..., _T], cost: Callable[..., Cost], *, layered: bool = False
    ) -> Callable[..., _T]:
        layer = None
        if layered:
            kind = "mlp" if name == "experts" else name  # either fills the same place in a layer
            layer = self._made[kind]
            self._made[kind] += 1
        label = name if layer is None else f"{name} {layer}"

        def timed(*args: Any) -> _T:
            outer_ns, self._nested_ns = self._nested_ns, 0
            with self._profiler.op_range(label):
                began = perf_counter_ns()
                result = op(*args)
                self._inner.synchronize()
                spent = perf_counter_ns() - began
            self._profiler.add_op(OpTime(name, layer, to_ms(spent - self._nested_ns), *cost(*args)))
            self._nested_ns = outer_ns + spent  # `across_ranks` runs another op within itself
            return result

        return timed

    def _matmuls(self, shapes: Sequence[tuple[int, int]]) -> Callable[..., Cost]:
        """Rows through weights of these [out, in] shapes, from the first's in to the last's out."""
        weights = sum(rows * columns for rows, columns in shapes)
        row_bytes = (shapes[0][1] + shapes[-1][0]) * self._value_bytes
        weight_bytes = weights * self._weight_bytes
        return lambda x, *_: (weight_bytes + x.shape[0] * row_bytes, 2 * x.shape[0] * weights)

    def _streams(self, arrays: int, flops: int = 0) -> Callable[..., Cost]:
        """One pass over this many arrays of the input's shape."""

        def cost(x: Tensor, *_: Any) -> Cost:
            values = x.shape[0] * x.shape[1]
            return arrays * values * self._value_bytes, flops * values

        return cost


@dataclass(frozen=True)
class _Embedding:
    embed: PassOp
    make_head: Callable[[], RowOp]

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        return self.embed(ids, meta)

    def tied_head(self) -> RowOp:
        return self.make_head()


def _shapes(*projections: specs.Projection | None) -> list[tuple[int, int]]:
    return [(p.weight.shape[0], p.weight.shape[1]) for p in projections if p]


def _unknown(*_: Any) -> Cost:
    return 0, 0


def _attended(meta: ForwardMeta, span: specs.Span) -> tuple[int, int]:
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
        keys += int(seen.sum())
        pairs += int(queries @ seen) - unseen
    return keys, pairs
