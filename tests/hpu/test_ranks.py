"""The ops across ranks, as rank 1 of 2. The other rank's part is a fixed tensor."""

import numpy as np
import paddle
import pytest

from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.groups import Group
from hpu_runner.ops.registry import create_backend


class SecondOfTwo(Group):
    rank, size = 1, 2

    def __init__(self, other):
        self.other = other

    def all_reduce(self, x):
        x.add_(self.other)

    def all_gather(self, x):
        return paddle.concat([self.other, x])


@pytest.fixture
def backend():
    return create_backend("sim", BackendOptions(Limits(16, 4, 16, 8), "bfloat16"))


def numbered(rows, columns, first=0):
    return np.arange(first, first + rows * columns, dtype=np.float32).reshape(rows, columns)


@pytest.mark.parametrize("vocab_size", [10, 9])
def test_shards_of_logits_lie_side_by_side_without_their_padding(backend, vocab_size):
    first, second = numbered(3, 5), numbered(3, 5, 100)
    gather = backend.gather_vocab(SecondOfTwo(backend.from_host(first).cast("float32")), vocab_size)
    logits = backend.to_host(gather(backend.from_host(second).cast("float32")))
    assert logits.tolist() == np.hstack([first, second])[:, :vocab_size].tolist()
    assert backend.counters()["cpu_fallbacks"] == 0


def test_a_rank_keeps_its_own_rows_of_the_sum_over_all(backend):
    theirs, mine, other_experts = numbered(2, 4), numbered(2, 4, 8), numbered(4, 4, 50)
    data, world = (SecondOfTwo(backend.from_host(x)) for x in (theirs, other_experts))
    op = backend.across_ranks(lambda x: backend.add(x, x), data, world)
    result = backend.to_host(op(backend.from_host(mine)))
    assert result.tolist() == (2 * mine + other_experts[2:]).tolist()
