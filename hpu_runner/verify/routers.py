"""Near ties in the reference's routers, where a right back end may pick another expert.

T: tokens of all requests, end to end. E: experts. H: hidden size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.specs import RouteSpec
from hpu_runner.verify.noise import wrap_ops

if TYPE_CHECKING:
    from paddle import Tensor

Mask = NDArray[np.bool_]
Experts = NDArray[np.intp]  # [T, n] ids
# A lead is a near tie below this many times the median by which rounding moves it.
_NEAR_TIE = 7.0


class Router:
    """One layer's router. It records each token's shares, and can settle a tie the other way."""

    def __init__(self, op: RowOp, spec: RouteSpec, backend: Backend) -> None:
        self._op, self._backend = op, backend
        self._top_k, self._normalize = spec.top_k, spec.normalize
        self._weight = spec.router.astype(np.float32)
        self._bias = 0.0 if spec.routing_bias is None else spec.routing_bias.astype(np.float32)
        self.shares: Floats = np.empty((0, len(self._weight)), np.float32)  # [T, E] of the last run
        self._forced: tuple[Mask, Experts] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] -> weights [T, E]. All requests run in one step."""
        logits = self._backend.to_host(x) @ self._weight.T
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.shares = shares = shares / shares.sum(axis=1, keepdims=True)
        if self._forced is None:
            return self._op(x)
        tokens, experts = self._forced
        forced = np.zeros_like(shares)
        np.put_along_axis(forced, experts, np.take_along_axis(shares, experts, axis=1), axis=1)
        if self._normalize:
            forced /= forced.sum(axis=1, keepdims=True)
        own = self._backend.to_host(self._op(x))
        return self._backend.from_host(np.where(tokens[:, None], forced, own))

    def hold(self, exact: Floats) -> None:
        """From now on every token gets the experts that the shares `exact` give it."""
        self._forced = np.ones(len(exact), np.bool_), self._ranking(exact)[:, : self._top_k]

    def reroute(self, tokens: Mask, exact: Floats) -> None:
        """From now on these tokens [T] get, for their last expert, the first that was left out."""
        if tokens.any():
            ranking = self._ranking(exact)[:, : self._top_k + 1]
            self._forced = tokens, np.delete(ranking, self._top_k - 1, axis=1)

    def near_ties(self, exact: Floats, noisy: Floats, rerouted: Floats) -> Mask:
        """[T]: whether rounding could swap the last expert chosen and the first left out.

        The arguments are `shares` of three runs. Other tokens' ties move a lead too.
        """
        if self._top_k == exact.shape[1]:
            return np.zeros(len(exact), np.bool_)
        ranking = self._ranking(exact)
        size = np.take_along_axis(exact, ranking, axis=1)[:, self._top_k - 1 :][:, :2].mean(axis=1)

        def lead(shares: Floats) -> Floats:
            """That of `exact`'s choice, relative to the rivals' shares."""
            scores = np.take_along_axis(shares + self._bias, ranking, axis=1)
            gap = scores[:, : self._top_k].min(axis=1) - scores[:, self._top_k :].max(axis=1)
            relative: Floats = gap / size
            return relative

        reach = _NEAR_TIE * np.median(abs(lead(noisy) - lead(exact)))
        # Some tokens' logits move much more than the median token's.
        tiny = np.finfo(np.float32).tiny
        moved = (np.log(noisy + tiny) - np.log(exact + tiny)).std(axis=1)
        reach *= np.maximum(1, moved / max(np.median(moved), tiny))
        ties: Mask = np.minimum(lead(exact), lead(rerouted)) <= reach
        return ties

    def _ranking(self, shares: Floats) -> Experts:
        return np.argsort(-(shares + self._bias), axis=1, kind="stable")


def watch_routers(backend: Backend) -> list[Router]:
    """A list that gains a `Router` for each layer of experts that `backend` makes from now on."""
    routers: list[Router] = []

    def watched(make: Callable[[RouteSpec], RowOp], spec: RouteSpec) -> Router:
        routers.append(Router(make(spec), spec, backend))
        return routers[-1]

    wrap_ops(backend, "route", watched)
    return routers
