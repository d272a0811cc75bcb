"""The ops that treat each row on its own. T: rows. H: hidden size."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import ArrayLike
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.contract import Dtype, RowOp
from hpu_runner.ops.host_tensor import host_tensor
from hpu_runner.ops.routing import Routing
from hpu_runner.ops.specs import (
    ClampedGate,
    EmbeddingSpec,
    NormSpec,
    Projection,
    RouteSpec,
    Weights,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate=True),
    "relu": F.relu,
    "tanh": paddle.tanh,
}


def floats(values: ArrayLike) -> Tensor:
    return host_tensor(np.array(values, np.float32, order="C", ndmin=1))


def ints(values: ArrayLike) -> Tensor:
    return host_tensor(np.array(values, np.int32, order="C", ndmin=1))


def take(x: Tensor, rows: ArrayLike) -> Tensor:
    return paddle.index_select(x, ints(rows), axis=0)


def _matrix(weights: Weights, dtype: Dtype) -> Tensor:
    """Rounded to `dtype`, so that it holds the values that the other back ends compute with."""
    return floats(weights.astype(ml_dtypes.bfloat16) if dtype == "bfloat16" else weights)


class Linear:
    """A projection."""

    def __init__(self, spec: Projection, dtype: Dtype) -> None:
        self.weight = _matrix(spec.widened(), "float32" if spec.scales else dtype)  # codes exactly
        self.bias = None if spec.bias is None else floats(spec.bias)

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = paddle.matmul(x, self.weight, transpose_y=True)
        return y if self.bias is None else y + self.bias


class Embedding:
    """The token table, and any tables of positions and token types."""

    def __init__(self, spec: EmbeddingSpec, dtype: Dtype) -> None:
        self.tokens = Linear(Projection(spec.tokens), dtype)
        self.first_token = spec.first_token
        self.positions = None if spec.positions is None else _matrix(spec.positions, dtype)
        self.token_types = None if spec.token_types is None else _matrix(spec.token_types, dtype)

    def __call__(self, ids: Tensor, meta: ForwardMeta) -> Tensor:
        rows = ids.numpy() - self.first_token
        here = (rows >= 0) & (rows < self.tokens.weight.shape[0])
        x = take(self.tokens.weight, rows * here) * floats(here[:, None])
        if self.positions is not None:
            x = x + take(self.positions, meta.positions)
        if self.token_types is not None:
            types = np.zeros_like(rows) if meta.token_types is None else meta.token_types
            x = x + take(self.token_types, types)
        return x

    def tied_head(self) -> RowOp:
        return self.tokens


class Norm:
    """An RMS norm or a LayerNorm, which first adds the residual if there is one."""

    def __init__(self, spec: NormSpec) -> None:
        self.weight = floats(spec.weight)
        self.bias = None if spec.bias is None else floats(spec.bias)
        self.eps, self.centered = spec.eps, spec.centered

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        y = total - total.mean(axis=-1, keepdim=True) if self.centered else total
        y = y * paddle.rsqrt((y * y).mean(axis=-1, keepdim=True) + floats(self.eps)) * self.weight
        return (y if self.bias is None else y + self.bias), total


def head_norm(spec: NormSpec) -> RowOp:
    norm, size = Norm(spec), len(spec.weight)
    return lambda x: norm(x.reshape([-1, size]))[0].reshape(x.shape)


def clamped_gate(spec: ClampedGate, gate: Tensor, up: Tensor) -> Tensor:
    gate, up = paddle.clip(gate, max=spec.limit), paddle.clip(up, -spec.limit, spec.limit)
    return gate * F.sigmoid(gate * floats(spec.slope)) * (up + floats(1))


def route(spec: RouteSpec) -> RowOp:
    routing = Routing(spec)

    def weights(x: Tensor) -> Tensor:
        logits = routing.logits(x.numpy())
        return floats(routing.weights(logits, routing.ranking(logits)[:, : routing.top_k]))

    return weights
