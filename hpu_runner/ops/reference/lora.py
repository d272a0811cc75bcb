"""LoRA, token by token."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.ops.contract import Dtype, RowOp
from hpu_runner.ops.lora import Adapter, Target
from hpu_runner.ops.reference.layers import Linear, floats, take
from hpu_runner.ops.specs import Projection


class Seats:
    """The adapters in the seats, and the seat of each token of the step."""

    def __init__(self, dtype: Dtype) -> None:
        self.of_tokens: Ints | None = None
        self._dtype = dtype
        self._factors: dict[int, dict[Target, tuple[Linear, Linear]]] = {}

    def put(self, seat: int, adapter: Adapter) -> None:
        self._factors[seat] = {
            target: (
                Linear(Projection(factors.a), self._dtype),
                Linear(Projection(factors.scaled_b()), self._dtype),
            )
            for target, factors in adapter.items()
        }

    def adapted(self, base: RowOp, target: Target) -> RowOp:
        def project(x: Tensor) -> Tensor:
            if self.of_tokens is None:
                return base(x)
            y = base(x).numpy()
            for seat, factors in self._factors.items():
                rows = np.flatnonzero(self.of_tokens == seat)
                if len(rows) and target in factors:
                    a, b = factors[target]
                    y[rows] += b(a(take(x, rows))).numpy()
            return floats(y)

        return project
