"""The ops that treat each head on its own. T: rows."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from hpu_runner.ops.contract import Dtype, RowOp
from hpu_runner.ops.reference.layers import Linear, floats
from hpu_runner.ops.specs import Projection, Weights


def head_linear(weights: Weights, dtype: Dtype) -> RowOp:
    linears = [Linear(Projection(weight), dtype) for weight in weights]

    def project(x: Tensor) -> Tensor:
        heads = zip(linears, np.hsplit(x.numpy(), len(linears)), strict=True)
        return floats(np.hstack([linear(floats(head)).numpy() for linear, head in heads]))

    return project


def join_heads(heads: int, first: Tensor, second: Tensor) -> Tensor:
    rows = first.shape[0]
    parts = [x.numpy().reshape(rows, heads, -1) for x in (first, second)]
    return floats(np.concatenate(parts, axis=2).reshape(rows, -1))
