"""Near ties in the reference's routers, where a right back end may pick another expert.

T: tokens of all requests, end to end. E: experts. H: hidden size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.routing import Ids, Routing, best_first
from hpu_runner.ops.specs import RouteSpec
from hpu_runner.verify.noise import wrap_ops

if TYPE_CHECKING:
    from paddle import Tensor

Mask = NDArray[np.bool_]
# A lead is a near tie below this many times the median by which rounding moves it.
_NEAR_TIE = 7.0
_TINY = np.finfo(np.float32).tiny


class Router:
    """One layer's router. It records each token's logits, and can settle a tie the other way."""

    def __init__(self, op: RowOp, spec: RouteSpec, backend: Backend) -> None:
        self._op, self._backend, self._routing = op, backend, Routing(spec)
        self.logits: Floats = np.empty((0, len(spec.router)), np.float32)  # [T, E] of the last run
        self._forced: tuple[Mask, Ids] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] -> weights [T, E]. All requests run in one step."""
        self.logits = self._routing.logits(self._backend.to_host(x))
        if self._forced is None:
            return self._op(x)
        tokens, experts = self._forced
        forced = self._routing.weights(self.logits, experts)
        own = self._backend.to_host(self._op(x))
        return self._backend.from_host(np.where(tokens[:, None], forced, own))

    def hold(self, exact: Floats) -> None:
        """From now on every token gets the experts that the logits `exact` give it."""
        chosen = self._routing.ranking(exact)[:, : self._routing.top_k]
        self._forced = np.ones(len(exact), np.bool_), chosen

    def reroute(self, tokens: Mask, exact: Floats) -> None:
        """From now on the closest contest of each of these tokens [T] goes the other way."""
        if tokens.any():
            contests = _contests(self._routing, exact)
            closest = np.argmin([contest.lead(exact) for contest in contests], axis=0)
            upsets = np.stack([contest.upset for contest in contests])
            self._forced = tokens, upsets[closest, np.arange(len(exact))]

    def near_ties(self, exact: Floats, noisy: Floats, rerouted: Floats) -> Mask:
        """[T]: whether rounding could change the experts that are chosen.

        The arguments are `logits` of three runs. Other tokens' ties move a lead too.
        """
        # Some tokens' logits move much more than the median token's.
        moved = (noisy - exact).std(axis=1)
        spread = np.maximum(1, moved / max(np.median(moved), _TINY))
        ties = np.zeros(len(exact), np.bool_)
        for lead, _ in _contests(self._routing, exact):
            reach = _NEAR_TIE * np.median(abs(lead(noisy) - lead(exact))) * spread
            ties |= np.minimum(lead(exact), lead(rerouted)) <= reach
        return ties


class _Contest(NamedTuple):
    """The last that is taken against the first that is left out, of experts or of groups."""

    lead: Callable[[Floats], Floats]  # from a run's logits: [T], in units of a logit
    upset: Ids  # [T, top_k] the experts that are chosen if it goes the other way


def _contests(routing: Routing, exact: Floats) -> list[_Contest]:
    """Those in the run whose logits are `exact`. There is none where all are taken."""
    top_k, (total, kept, judges) = routing.top_k, routing.groups
    shares = routing.shares(exact)
    slopes = shares * (1 - shares) if routing.is_sigmoid else shares  # of a score, by its logit
    contests = []

    experts = routing.ranking(exact)
    if top_k < experts.shape[1]:
        lead = _lead(routing.scores, slopes, experts, top_k)
        contests.append(_Contest(lead, _upset(experts, top_k)))
    if kept < total:
        groups = best_first(routing.group_scores(exact))
        best = best_first(routing.by_group(routing.scores(exact)))[:, :, :judges]
        group_slopes = np.linalg.norm(np.take_along_axis(routing.by_group(slopes), best, 2), axis=2)
        lead = _lead(routing.group_scores, group_slopes, groups, kept)
        contests.append(_Contest(lead, routing.ranking(exact, _upset(groups, kept))[:, :top_k]))
    return contests


def _lead(
    scores_of: Callable[[Floats], Floats], slopes: Floats, ranking: Ids, taken: int
) -> Callable[[Floats], Floats]:
    rivals = np.take_along_axis(slopes, ranking[:, taken - 1 : taken + 1], axis=1)
    slope = np.maximum(rivals.mean(axis=1), _TINY)

    def lead(logits: Floats) -> Floats:
        scores = np.take_along_axis(scores_of(logits), ranking, axis=1)
        relative: Floats = (scores[:, :taken].min(axis=1) - scores[:, taken:].max(axis=1)) / slope
        return relative

    return lead


def _upset(ranking: Ids, taken: int) -> Ids:
    """The first `taken`, but with the next in place of the last."""
    return np.delete(ranking[:, : taken + 1], taken - 1, axis=1)


def watch_routers(backend: Backend) -> list[Router]:
    """A list that gains a `Router` for each layer of experts that `backend` makes from now on."""
    routers: list[Router] = []

    def watched(make: Callable[[RouteSpec], RowOp], spec: RouteSpec) -> Router:
        routers.append(Router(make(spec), spec, backend))
        return routers[-1]

    wrap_ops(backend, "route", watched)
    return routers
