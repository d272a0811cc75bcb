"""Cache groups on every back end: they share pages and block ids, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest

from hpu_runner import ModelRunner, RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.models.architectures.llama import Llama
from hpu_runner.ops import registry
from hpu_runner.ops.cache_layout import CacheGroup, CacheLayout
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.specs import AttendSpec
from hpu_runner.verify.bench import SLOTS, Bench, limits_for

BACKENDS = ["reference", "cpu", "sim"]
FIRST, SECOND = CacheGroup(1, 2, 24, 24), CacheGroup(3, 2, 24, 24)
NARROW = CacheGroup(2, 1, 10, 10)


def create(name):
    return registry.create_backend(name, BackendOptions(limits_for(8), "bfloat16", threads=2))


def attended(name, groups, seeds):
    """Layer 0 of each group over three steps, each on the inputs that its seed gives."""
    bench = Bench(create(name), padded=True)
    backend = bench.backend
    bench.tables.block_tables = bench.tables.block_tables.reshape(2, SLOTS // 2, -1)[: len(groups)]
    ops = [
        backend.attend(
            AttendSpec(
                num_heads=group.num_kv_heads, num_kv_heads=group.num_kv_heads,
                head_dim=group.key_dim, scale=0.2, cache_group=index, cache_layer=0,
            )
        )
        for index, group in enumerate(groups)
    ]  # fmt: skip
    bench.allocate_cache(CacheLayout(groups))
    randoms, results = [np.random.default_rng(seed) for seed in seeds], [[] for _ in groups]
    for runs in (([(0, 0, 11), (1, 0, 2)], []), ([(0, 11, 9)], [(1, 2, 1)]), ([], [(0, 20, 1)])):
        meta = bench.upload(*runs)
        for group, op, random, rows in zip(groups, ops, randoms, results, strict=True):
            shape = (3, meta.shape.tokens, group.num_kv_heads * group.key_dim)
            qkv = map(backend.from_host, random.standard_normal(shape, np.float32))
            rows.append(bench.read(op(*qkv, meta), meta))
    return [np.concatenate(rows) for rows in results]


@pytest.mark.parametrize(
    ("name", "second"),
    [*((name, SECOND) for name in BACKENDS), ("reference", NARROW), ("cpu", NARROW)],
)
def test_a_group_gives_what_it_gives_alone(name, second):
    together = attended(name, (FIRST, second), [1, 2])
    np.testing.assert_array_equal(together[0], attended(name, (FIRST,), [1])[0])
    np.testing.assert_array_equal(together[1], attended(name, (second,), [2])[0])


@pytest.mark.parametrize(("name", "value_bytes"), [("reference", 4), ("cpu", 2), ("sim", 2)])
def test_a_block_is_as_large_as_the_deepest_group_needs(name, value_bytes):
    layout = CacheLayout((FIRST, SECOND))
    assert create(name).block_bytes(layout) == 3 * 8 * 2 * (24 + 24) * value_bytes


REFUSED = {
    "keys and values of different widths": replace(SECOND, value_dim=8),
    "a dtype other than the model's": replace(SECOND, dtype="int8"),
}


@pytest.mark.parametrize(
    ("name", "group", "reason"),
    [
        *((name, group, reason) for name in BACKENDS for reason, group in REFUSED.items()),
        ("sim", NARROW, "groups that differ"),
    ],
)
def test_what_a_back_end_cannot_serve_is_refused_by_name(name, group, reason):
    backend, layout = create(name), CacheLayout((FIRST, group))
    with pytest.raises(ConfigError, match=reason):
        backend.block_bytes(layout)
    with pytest.raises(ConfigError, match=reason):
        backend.allocate_cache(layout, 4)


def test_the_runner_refuses_a_layout_before_it_loads(checkpoint, monkeypatch):
    layout = CacheLayout((replace(FIRST, dtype="float16"),))
    monkeypatch.setattr(Llama, "cache_layout", lambda _: layout)
    monkeypatch.setattr(Llama, "build", None)
    with pytest.raises(ConfigError, match="a dtype other than"):
        ModelRunner.from_config(RunnerConfig(model=str(checkpoint("llama")), backend="cpu"))


@pytest.mark.parametrize(
    ("windows", "size", "expected"),
    [
        ([512, 512, 512, 512, 512, None] * 8, 8, [None] + [512] * 5),  # Gemma 3 12B
        (([1024] * 5 + [None]) * 10 + [1024] * 2, 10, [None] + [1024] * 6),  # and 27B
        ([128, None] * 12, 12, [None, 128]),
        ([4096] * 32, 32, [4096]),
        ([8192, 9000, None], 3, [None]),
        ([None] * 27 + [64], 9, [None] * 3 + [64]),
    ],
)
def test_layers_are_grouped_by_their_windows(windows, size, expected):
    whole = CacheLayout.uniform(len(windows), 2, 8)
    layout = whole.with_windows(windows, 8192, table_per_group=True)
    assert (layout.num_pages, list(layout.windows)) == (size, expected)
    assert len(set(layout.places)) == len(layout.places)
    for (group, page), window in zip(layout.places, windows, strict=False):
        assert layout.windows[group] == window
        assert page < size

    in_one_block = whole.with_windows(windows, 8192, table_per_group=False)
    assert in_one_block.block_bytes(16, "float32") == whole.block_bytes(16, "float32")
    assert all(page == layer for layer, (_, page) in enumerate(in_one_block.places))
