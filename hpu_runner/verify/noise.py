"""Noise of the size of rounding errors, which the reference's ops can be made to add."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.ops.contract import AddNorm, Backend, Embedding, RowOp
from hpu_runner.verify.precision import Precision

if TYPE_CHECKING:
    from paddle import Tensor


def wrap_ops(backend: Backend, kind: str, wrapper: Callable[[Any, Any], Any]) -> None:
    """From now on `backend.kind(spec)` is `wrapper(make, spec)`, where `make` is the old method."""
    setattr(backend, kind, partial(wrapper, getattr(backend, kind)))


def row_sizes(x: Floats) -> Floats:
    """[..., n] -> [..., 1]: the root mean square."""
    sizes: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True))
    return sizes


class Noise:
    """Wraps the ops that `backend` makes from now on. They are exact except within `of`."""

    def __init__(self, backend: Backend) -> None:
        self._precision: Precision | None = None
        self._backend, self._random = backend, np.random.default_rng(0)
        wrap_ops(backend, "embedding", lambda make, spec: _NoisyEmbedding(make(spec), self))
        wrap_ops(backend, "add_norm", lambda make, spec: self._norm(make(spec)))
        wrap_ops(backend, "head", lambda make, spec: self.head(make(spec)))
        for kind in ("attention", "mlp", "experts"):
            wrap_ops(backend, kind, lambda make, spec: self._layer(make(spec)))

    @contextmanager
    def of(self, precision: Precision) -> Iterator[None]:
        self._precision = precision
        try:
            yield
        finally:
            self._precision = None

    def add_to(self, x: Tensor, *, quantized: bool = False) -> Tensor:
        if self._precision is None:
            return x
        values = self._backend.to_host(x)
        spread = self._precision.of_value * values
        if quantized:
            spread = np.hypot(spread, self._precision.of_row * row_sizes(values))
        noise = spread * self._random.standard_normal(values.shape, np.float32)
        return self._backend.from_host(values + noise)

    def head(self, op: RowOp) -> RowOp:
        return lambda x: self.add_to(op(self.add_to(x, quantized=True)))

    def _layer(self, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An op with a matrix at each end."""
        return lambda x, *meta: self.add_to(
            op(self.add_to(x, quantized=True), *meta), quantized=True
        )

    def _norm(self, op: AddNorm) -> AddNorm:
        def noisy(x: Tensor, residual: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
            normed, total = op(x, residual)
            return self.add_to(normed), self.add_to(total)

        return noisy


@dataclass(frozen=True)
class _NoisyEmbedding:
    op: Embedding
    noise: Noise

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        return self.noise.add_to(self.op(ids, meta), quantized=True)

    def tied_head(self) -> RowOp:
        return self.noise.head(self.op.tied_head())
