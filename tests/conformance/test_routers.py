"""The near ties that `verify` finds in a router, on logits that are made to have them."""

import numpy as np

from hpu_runner.ops import registry
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.specs import ExpertGroups, RouteSpec
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.routers import Router

# Three groups of three, of which a token takes one group and two experts.
CLEAR = [2, 1, -1, 0, -1, -2, -3, -3, -3]
EXPERTS_TIE = [2, 1, 0.999, 0, -1, -2, -3, -3, -3]
GROUPS_TIE = [2, 1, -1, -3, -3, -3, -2, 0.999, 2]
TIE_IN_A_CLOSED_GROUP = [2, 1, -1, 0.999, -3, -2, -3, -3, -3]


def test_a_tie_between_groups_counts_and_one_with_a_closed_group_does_not():
    backend = registry.create_backend("reference", BackendOptions(limits_for(16), "float32"))
    spec = RouteSpec(
        router=np.eye(9, dtype=np.float32),
        top_k=2,
        normalize=True,
        scoring="sigmoid",
        groups=ExpertGroups(total=3, kept=1, judges=2),
        weight_scale=2.5,
    )
    router = Router(backend.route(spec), spec, backend)
    exact = np.float32([CLEAR, EXPERTS_TIE, GROUPS_TIE, TIE_IN_A_CLOSED_GROUP] * 8)
    noisy = exact + 0.01 * np.random.default_rng(0).standard_normal(exact.shape, np.float32)
    ties = router.near_ties(exact, noisy, exact)
    assert ties.tolist() == [False, True, True, False] * 8

    router.reroute(ties, exact)
    weights = backend.to_host(router(backend.from_host(exact)))
    assert [np.flatnonzero(row).tolist() for row in weights[:4]] == [[0, 1], [0, 2], [7, 8], [0, 1]]
    np.testing.assert_allclose(weights.sum(axis=1), 2.5, rtol=1e-6)
