"""Noise of the size of rounding errors, which the reference's ops can be made to add."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.ops.contract import AddNorm, AttendOp, Backend, Embedding, RowOp
from hpu_runner.verify.precision import Precision

if TYPE_CHECKING:
    from paddle import Tensor


def wrap_ops(backend: Backend, kind: str, wrapper: Callable[..., Any]) -> None:
    """From now on `backend.kind(spec)` is `wrapper(make, spec)`, where `make` is the old method."""
    setattr(backend, kind, partial(wrapper, getattr(backend, kind)))


def row_sizes(x: Floats) -> Floats:
    """[..., n] -> [..., 1]: the root mean square."""
    sizes: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True))
    return sizes


class Noise:
    """Wraps the small ops that `backend` makes from now on. They are exact except within `of`."""

    def __init__(self, backend: Backend) -> None:
        self._precision: Precision | None = None
        self._backend, self._random = backend, np.random.default_rng(0)
        wrap_ops(backend, "embedding", lambda make, spec: _NoisyEmbedding(make(spec), self))
        wrap_ops(backend, "add_norm", lambda make, spec: self._norm(make(spec)))
        wrap_ops(backend, "linear", lambda make, spec: self.product(make(spec)))
        wrap_ops(backend, "head", lambda make, spec: self.product(make(spec), at_end=True))
        for kind in ("head_norm", "rotate", "attend", "activation", "clamped_gate"):
            wrap_ops(backend, kind, lambda make, spec: self._after(make(spec)))
        wrap_ops(backend, "attend", lambda make, spec: self._attend(make(spec), spec.head_dim))
        wrap_ops(backend, "write_cache", lambda make, *place: self._write(make(*place)))

    @contextmanager
    def of(self, precision: Precision) -> Iterator[None]:
        self._precision = precision
        try:
            yield
        finally:
            self._precision = None

    def rounded(self, x: Tensor) -> Tensor:
        if self._precision is None:
            return x
        values = self._backend.to_host(x)
        return self._disturbed(values, self._precision.of_value * values)

    def quantized(self, x: Tensor, *, at_end: bool) -> Tensor:
        """Noise on a matrix's input stands for the error of its weights too."""
        if self._precision is None or not self._precision.of_row:
            return x
        if at_end and not self._precision.at_ends:
            return x
        values = self._backend.to_host(x)
        return self._disturbed(values, self._precision.of_row * row_sizes(values))

    def cached(self, x: Tensor | None, head_dim: int | None = None) -> Tensor | None:
        """Keys or values as a narrow cache holds them. Without `head_dim`, a row is one head."""
        if x is None or self._precision is None or not self._precision.of_cached:
            return x
        values = self._backend.to_host(x)
        size = head_dim or values.shape[1]
        sizes = row_sizes(values.reshape(len(values), -1, size))[..., 0].repeat(size, axis=1)
        return self._disturbed(values, self._precision.of_cached * sizes)

    def product(self, op: RowOp, *, at_end: bool = False) -> RowOp:
        return lambda x: self.rounded(op(self.quantized(x, at_end=at_end)))

    def _disturbed(self, values: Floats, spread: Floats) -> Tensor:
        noise = spread * self._random.standard_normal(values.shape, np.float32)
        return self._backend.from_host(values + noise)

    def _after(self, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *inputs: self.rounded(op(*inputs))

    def _attend(self, op: AttendOp, size: int) -> AttendOp:
        return lambda q, k, v, meta: op(q, self.cached(k, size), self.cached(v, size), meta)

    def _write(self, op: Callable[..., None]) -> Callable[..., None]:
        return lambda k, v, meta: op(self.cached(k), self.cached(v), meta)

    def _norm(self, op: AddNorm) -> AddNorm:
        def noisy(x: Tensor, residual: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
            normed, total = op(x, residual)
            return self.rounded(normed), self.rounded(total)

        return noisy


@dataclass(frozen=True)
class _NoisyEmbedding:
    """An embedding whose results get noise."""

    op: Embedding
    noise: Noise

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        return self.noise.quantized(self.op(ids, meta), at_end=True)

    def tied_head(self) -> RowOp:
        return self.noise.product(self.op.tied_head(), at_end=True)
