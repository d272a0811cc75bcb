"""A stand-in for a back end that times each of its ops, whatever ops the contract has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, cast

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops import specs
from hpu_runner.ops.contract import Backend, Embedding, OpMaker, PassOp, RowOp
from hpu_runner.ops.costs import CostOf, Costs
from hpu_runner.profiling.record import OpTime, to_ms
from hpu_runner.profiling.step_profiler import StepProfiler

if TYPE_CHECKING:
    from paddle import Tensor

# These are no part of a step.
_UNTIMED = frozenset(
    {"block_bytes", "narrow_bytes", "free_memory", "allocate_cache", "fill_blocks"}
    | {"from_host", "synchronize", "counters", "warming_up", "beside", "feed", "seat_adapter"}
    | {"takes_fp8"}
)
# The ops that a layer has one of, and the place in the layer that each fills.
_PLACES = {
    "attention": "attention",
    "latent_attention": "attention",
    "attend": "attention",
    "cache_writer": "cache_writer",
    "mlp": "mlp",
    "experts": "mlp",
}


def time_ops(backend: Backend, profiler: StepProfiler) -> Backend:
    """`backend`, waiting for the device after every op and replaying nothing."""
    return cast("Backend", _TimedBackend(backend, profiler))


class _TimedBackend:
    """Times each op. Its layer is the count of like ops that the model made before it."""

    def __init__(self, inner: Backend, profiler: StepProfiler) -> None:
        self._inner, self._profiler, self._costs = inner, profiler, Costs(inner)
        self._made: Counter[str] = Counter()
        self._nested_ns = 0

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        if name in _UNTIMED or not callable(member):
            return member
        return partial(self._make, name) if hasattr(OpMaker, name) else self._timed(name, member)

    def embedding(self, spec: specs.EmbeddingSpec) -> Embedding:
        inner = self._inner.embedding(spec)
        head_cost = self._costs.head(specs.Projection(spec.tokens))
        return _Embedding(
            self._timed("embedding", inner, self._costs.embedding(spec)),
            lambda: self._timed("head", inner.tied_head(), head_cost),
        )

    def capture(self, forward: PassOp) -> PassOp:
        return forward

    def _make(self, name: str, /, *arguments: Any, **named: Any) -> Callable[..., Any]:
        op = getattr(self._inner, name)(*arguments, **named)
        return self._timed(name, op, self._cost(name, *arguments, **named))

    def _cost(self, name: str, /, *arguments: Any, **named: Any) -> CostOf:
        known = getattr(self._costs, name, None)
        return known(*arguments, **named) if known else lambda *_: (0, 0)

    def _timed(
        self, name: str, op: Callable[..., Any], cost: CostOf | None = None
    ) -> Callable[..., Any]:
        cost_of, layer = cost or self._cost(name), None
        if name in _PLACES:
            layer = self._made[_PLACES[name]]
            self._made[_PLACES[name]] += 1
        label = name if layer is None else f"{name} {layer}"

        def timed(*arguments: Any, **named: Any) -> Any:
            outer_ns, self._nested_ns = self._nested_ns, 0
            with self._profiler.op_range(label):
                began = perf_counter_ns()
                result = op(*arguments, **named)
                self._inner.synchronize()
                spent = perf_counter_ns() - began
            own_ms = to_ms(spent - self._nested_ns)
            self._profiler.add_op(OpTime(name, layer, own_ms, *cost_of(*arguments)))
            self._nested_ns = outer_ns + spent  # `across_ranks` runs another op within itself
            return result

        return timed


@dataclass(frozen=True)
class _Embedding:
    """A timed embedding, whose tied head is timed too."""

    embed: PassOp
    make_head: Callable[[], RowOp]

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        return self.embed(ids, meta)

    def tied_head(self) -> RowOp:
        return self.make_head()
