"""Models split over ranks, each rank a thread of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import paddle
import pytest

from hpu_runner import ModelRunner
from hpu_runner.errors import ConfigError
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.groups import Group, Ranks
from hpu_runner.ops.host_tensor import host_tensor
from hpu_runner.ops.rendezvous import Rendezvous
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, generate, pool


class Table:
    """Where the ranks of one group meet. Each gets what all of them brought."""

    def __init__(self, size):
        self.barrier = threading.Barrier(size, timeout=60)
        self.brought = [None] * size

    def exchange(self, rank, value):
        self.brought[rank] = value
        self.barrier.wait()
        everything = list(self.brought)
        self.barrier.wait()
        return everything


class ThreadGroup(Group):
    def __init__(self, place, table):
        super().__init__(place.rank, place.size)
        self.table = table
        self.reductions = 0

    def all_reduce(self, x):
        self.reductions += 1
        x.copy_(host_tensor(sum(self.table.exchange(self.rank, x.numpy()))), True)

    def all_gather(self, x):
        joined = np.concatenate(self.table.exchange(self.rank, x.numpy()))
        return paddle.to_tensor(joined, place=paddle.CPUPlace())

    def host_max(self, values):
        return np.max(self.table.exchange(self.rank, values), axis=0)


def on_threads(folder, backend, work, tensor, data=1, experts=False):
    """`work(runner, ranks)` on every rank."""
    by_data_rank = [Table(tensor) for _ in range(data)]
    by_tensor_rank = [Table(data) for _ in range(tensor)]
    everyone = Table(tensor * data)

    class AtTables(Rendezvous):
        def connect(self, layout, backend, terms):
            return replace(
                layout,
                tensor=ThreadGroup(layout.tensor, by_data_rank[layout.data.rank]),
                data=ThreadGroup(layout.data, by_tensor_rank[layout.tensor.rank]),
                world=ThreadGroup(layout.world, everyone),
            )

    def run(rank):
        sizes = {"tensor_parallel_size": tensor, "data_parallel_size": data}
        config = config_for(folder, backend, **sizes, enable_expert_parallel=experts, threads=1)
        try:
            runner = ModelRunner.from_config(config, rank=rank, rendezvous=AtTables(None))
            return work(runner, runner.ranks)
        except Exception:
            for table in (*by_data_rank, *by_tensor_rank, everyone):
                table.barrier.abort()
            raise

    with ThreadPoolExecutor(tensor * data) as threads:
        futures = [threads.submit(run, rank) for rank in range(tensor * data)]
    causes_first = sorted(
        futures, key=lambda f: type(f.exception()) is threading.BrokenBarrierError
    )
    return [future.result() for future in causes_first]


@pytest.mark.parametrize(
    ("name", "backend", "tensor", "data", "experts"),
    [
        ("llama", "reference", 2, 1, False),
        ("llama", "cpu", 6, 1, False),  # three copies of each KV head
        ("llama3", "cpu", 4, 1, False),  # a tied head, and a padded vocabulary
        ("llama-biased", "cpu", 2, 1, False),
        ("qwen2", "cpu", 2, 1, False),
        ("qwen3", "cpu", 2, 1, False),
        ("ernie4_5", "cpu", 2, 1, False),
        ("gpt2", "cpu", 3, 1, False),
        ("gpt2-untied", "reference", 2, 1, False),
        ("qwen3_moe", "cpu", 2, 1, False),
        ("qwen3_moe", "cpu", 2, 1, True),
        ("qwen3_moe", "reference", 1, 2, True),
        ("qwen3_moe-fused", "cpu", 2, 1, False),
        ("qwen3_moe-fused", "cpu", 1, 3, True),  # five experts over three ranks
        ("ernie4_5_moe", "cpu", 2, 1, False),
        ("ernie4_5_moe", "reference", 2, 1, True),
        ("ernie4_5_moe", "cpu", 2, 2, True),
    ],
)
def test_every_rank_gives_transformers_output(checkpoint, name, backend, tensor, data, experts):
    def work(runner, ranks):
        cases = expected("greedy")[name][ranks.data.rank :]  # data ranks get unequal loads
        transcript = generate(runner, cases)
        runner.close()
        return transcript, cases

    for transcript, cases in on_threads(checkpoint(name), backend, work, tensor, data, experts):
        assert_same_output(transcript, cases)


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("ernie4_5_moe", 3)])
def test_a_step_has_two_reductions_a_layer_and_one_for_the_embedding(checkpoint, name, layers):
    def work(runner, ranks):
        generate(runner, [{"prompt": [5, 6, 7], "tokens": [0]}])
        return ranks.tensor.reductions

    assert on_threads(checkpoint(name), "cpu", work, tensor=2) == [2 * layers + 1] * 2


@pytest.mark.parametrize(
    ("name", "experts"), [("llama", False), ("qwen3_moe", False), ("ernie4_5_moe", True)]
)
def test_each_of_two_ranks_holds_about_half_the_weights(checkpoint, name, experts):
    opened = Checkpoint.open(checkpoint(name))
    for rank in range(2):
        share = opened.weight_count(Ranks.laid_out(rank, 2, 1, experts))
        assert 0.49 < share / opened.weight_count(Ranks()) < 0.52


@pytest.mark.parametrize(
    ("name", "tensor", "data", "experts", "message"),
    [
        ("llama", 4, 1, False, "6 attention heads with 2 KV heads .* can be 1, 2, 6"),
        ("llama", 3, 1, False, "cannot be split over 3 ranks"),
        ("gpt2", 4, 1, False, "can be 1, 2, 3, 6"),
        ("qwen3_moe-fused", 2, 3, True, "5 experts cannot be split over 6 ranks"),
        ("bert", 2, 1, False, "runs on one rank"),
        ("t5", 2, 1, False, "runs on one rank"),
    ],
)
def test_what_cannot_be_split_is_refused_before_loading(
    checkpoint, name, tensor, data, experts, message
):
    for rank in range(tensor * data):
        with pytest.raises(ConfigError, match=message):
            Checkpoint.open(checkpoint(name)).cache_layout(
                Ranks.laid_out(rank, tensor, data, experts)
            )


@pytest.mark.parametrize("name", ["qwen3-embed", "gpt2-classify"])
def test_every_rank_pools_as_one_rank_does(checkpoint, name):
    def work(runner, ranks=None):
        return pool(runner, [{"prompt": list(range(5, 40)), "token_types": None}])

    alone = work(ModelRunner.from_config(config_for(checkpoint(name), "cpu")))
    for pooled in on_threads(checkpoint(name), "cpu", work, 2):
        np.testing.assert_allclose(pooled, alone, rtol=0, atol=1e-4)
