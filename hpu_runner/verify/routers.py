"""Near ties in the reference's routers, where a right back end may pick another expert.

T: tokens of all requests, end to end. E: experts. L: layers with experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.specs import ExpertsSpec
from hpu_runner.verify.noise import row_sizes, wrap_ops

if TYPE_CHECKING:
    from paddle import Tensor

Mask = NDArray[np.bool_]
# A lead is a near tie below this many times the median by which rounding moves it.
_NEAR_TIE = 6.0


class Router:
    """One layer's experts, recording each token's shares. It can mimic another choice of expert."""

    def __init__(self, op: RowOp, spec: ExpertsSpec, backend: Backend) -> None:
        self._op, self._backend, self._top_k = op, backend, spec.top_k
        self._weight = spec.router.astype(np.float32)
        self._bias = 0.0 if spec.routing_bias is None else spec.routing_bias.astype(np.float32)
        self._random = np.random.default_rng(0)
        self._recorded: list[Floats] = []
        self.rerouted: Mask | None = None  # [T] the tokens that seem to get another expert

    def __call__(self, x: Tensor) -> Tensor:
        logits = self._backend.to_host(x) @ self._weight.T
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        start = sum(map(len, self._recorded))
        self._recorded.append(shares)
        if self.rerouted is None:
            return self._op(x)
        # Experts' results are about as large as one another, and unrelated.
        result = self._backend.to_host(self._op(x))
        chosen = np.take_along_axis(shares, self._ranking(shares)[:, : self._top_k], axis=1)
        swapped = np.sqrt(2) * chosen[:, -1:] / np.linalg.norm(chosen, axis=1, keepdims=True)
        change = swapped * row_sizes(result) * self._random.standard_normal(result.shape)
        return self._backend.from_host(result + change * self.rerouted[start:][: len(result), None])

    def take_shares(self) -> Floats:
        """[T, E]: all that were recorded since the last call."""
        recorded, self._recorded = self._recorded, []
        return np.concatenate(recorded)

    def near_ties(self, exact: Floats, noisy: Floats) -> Mask:
        """[T]: whether rounding could swap the last expert chosen and the first left out."""
        if self._top_k == exact.shape[1]:
            return np.zeros(len(exact), np.bool_)
        rivals = self._ranking(exact)[:, self._top_k - 1 : self._top_k + 1]
        size = np.take_along_axis(exact, rivals, axis=1).mean(axis=1)

        def lead(shares: Floats) -> Floats:
            last_in, first_out = np.take_along_axis(shares + self._bias, rivals, axis=1).T
            relative: Floats = (last_in - first_out) / size
            return relative

        ties: Mask = lead(exact) <= _NEAR_TIE * np.median(abs(lead(noisy) - lead(exact)))
        return ties

    def _ranking(self, shares: Floats) -> NDArray[np.intp]:
        return np.argsort(-(shares + self._bias), axis=1, kind="stable")


def watch_routers(backend: Backend) -> list[Router]:
    """A list that gains a `Router` for each layer of experts that `backend` makes from now on."""
    routers: list[Router] = []

    def watched(make: Callable[[ExpertsSpec], RowOp], spec: ExpertsSpec) -> Router:
        routers.append(Router(make(spec), spec, backend))
        return routers[-1]

    wrap_ops(backend, "experts", watched)
    return routers
