"""A router's arithmetic in NumPy, for the reference back end and for `verify`.

T: tokens. H: hidden size. E: experts. G: groups. The other words are those of `RouteSpec`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.specs import ExpertGroups, RouteSpec

Ids = NDArray[np.intp]


def best_first(scores: Floats) -> Ids:
    """The order along the last axis. Of equal scores, the first is the better."""
    return np.argsort(-scores, kind="stable")


class Routing:
    """The steps from a token to its experts' weights."""

    def __init__(self, spec: RouteSpec) -> None:
        self.top_k, self.groups = spec.top_k, spec.groups or ExpertGroups(1, 1, 1)
        self.is_sigmoid = spec.scoring == "sigmoid"
        self._normalize, self._scale = spec.normalize, spec.weight_scale
        self._router = spec.router.astype(np.float32)
        self._logit_bias, self._routing_bias = (
            0.0 if bias is None else bias.astype(np.float32)
            for bias in (spec.logit_bias, spec.routing_bias)
        )

    @np.errstate(all="ignore")
    def logits(self, x: Floats) -> Floats:
        """[T, H] -> [T, E]"""
        return x @ self._router.T + self._logit_bias

    @np.errstate(all="ignore")
    def shares(self, logits: Floats) -> Floats:
        if self.is_sigmoid:
            shares: Floats = 1 / (1 + np.exp(-logits))
        else:
            powers = np.exp(logits - logits.max(axis=1, keepdims=True))
            shares = powers / powers.sum(axis=1, keepdims=True)
        return shares

    def scores(self, logits: Floats) -> Floats:
        return self.shares(logits) + self._routing_bias

    def by_group(self, values: Floats) -> Floats:
        """[T, E] -> [T, G, E / G]"""
        return values.reshape(len(values), self.groups.total, -1)

    def group_scores(self, logits: Floats) -> Floats:
        """[T, G]"""
        ascending = np.sort(self.by_group(self.scores(logits)))
        sums: Floats = ascending[:, :, -self.groups.judges :].sum(axis=2)
        return sums

    def ranking(self, logits: Floats, groups: Ids | None = None) -> Ids:
        """The experts of each token's `groups` [T, kept], best first. By default, of its best."""
        if groups is None:
            groups = best_first(self.group_scores(logits))[:, : self.groups.kept]
        size = logits.shape[1] // self.groups.total
        experts = (np.sort(groups)[:, :, None] * size + np.arange(size)).reshape(len(logits), -1)
        order = best_first(np.take_along_axis(self.scores(logits), experts, axis=1))
        return np.take_along_axis(experts, order, axis=1)

    def weights(self, logits: Floats, chosen: Ids) -> Floats:
        """[T, E], with zeros for all but the `chosen` [T, top_k]."""
        shares = np.take_along_axis(self.shares(logits), chosen, axis=1)
        if self._normalize:
            shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-20)
        weights = np.zeros_like(logits)
        np.put_along_axis(weights, chosen, shares * self._scale, axis=1)
        return weights
