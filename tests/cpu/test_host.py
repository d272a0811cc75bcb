import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from hpu_runner.errors import ConfigError
from hpu_runner.ops import host_limits
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.specs import Projection
from tests.support.cpu import assert_same_bits, normal, projection, run

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")


def test_the_path_is_the_fastest_unless_forced(make, monkeypatch):
    monkeypatch.delenv("HPU_RUNNER_CPU_ISA", raising=False)
    assert make().path == _native.supported_paths()[0]
    monkeypatch.setenv("HPU_RUNNER_CPU_ISA", "portable")
    assert make().path == "portable"
    monkeypatch.setenv("HPU_RUNNER_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        make()


VERSION_1 = {
    "cpu,cpuacct/pod/cpu.cfs_quota_us": "350000",
    "cpu,cpuacct/pod/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/pod/job/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/pod/job/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "5000",
    "memory/memory.stat": "rss 1\ntotal_cache 3000\ntotal_rss 1000",
}
VERSION_2 = {
    "pod/cpu.max": "350000 100000",
    "pod/job/cpu.max": "max 100000",
    "pod/memory.max": "max",
    "pod/job/memory.max": "5000",
    "pod/job/memory.stat": "anon 1000\nfile 3000",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("4:memory:/not/mounted\n1:cpu,cpuacct:/pod/job", VERSION_1), ("0::/pod/job", VERSION_2)],
)
def test_limits_of_control_groups(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert host_limits.usable_cores(tmp_path) == 8
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_limits.usable_cores(tmp_path) == 3
    assert host_limits.available_memory(tmp_path) == 4000


@linux_only
def test_workers_fall_asleep_when_idle(make, rng):
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    backend = make(threads=3)
    workers = [psutil.Process(int(t)) for t in set(os.listdir("/proc/self/task")) - before]  # noqa: PTH208
    run(backend, backend.head(projection(rng, 512, 64)), normal(rng, 4, 64))
    deadline = time.monotonic() + 30
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(workers) == 2


def test_the_cache_is_resident_only_where_it_is_used(make):
    backend, shape, resident = (
        make(),
        CacheLayout.uniform(8, 8, 64),
        psutil.Process().memory_info().rss,
    )
    backend.allocate_cache(shape, 2**30 // backend.block_bytes(shape))
    backend.fill_blocks(range(8), 1.0)
    assert psutil.Process().memory_info().rss - resident < 2**26


@pytest.mark.usefixtures("every_path")
def test_bfloat16_weights_are_resident_in_12_bits(make, rng):
    backend, spec = make("bfloat16"), Projection(np.tile(normal(rng, 64, 1024), (512, 1)))
    gc.collect()
    resident = psutil.Process().memory_info().rss
    head = backend.head(spec)
    bits = 8 * (psutil.Process().memory_info().rss - resident) / spec.weight.size
    assert bits == pytest.approx(16 if backend.path == "portable" else 12, abs=2), head


def test_padding_does_not_keep_weights_in_16_bits(make, rng):
    backend, weights = make("bfloat16"), np.broadcast_to(normal(rng, 88, 712), (400, 88, 712))
    gc.collect()
    resident = psutil.Process().memory_info().rss
    op = backend.head_linear(weights)
    bits = 8 * (psutil.Process().memory_info().rss - resident) / (400 * 96 * 736)
    assert bits == pytest.approx(15 if backend.path == "portable" else 12, abs=2), op


def test_python_threads_may_share_a_back_end(make, rng):
    backend, x = make(), normal(rng, 60, 64)
    heads = [backend.head(projection(rng, 300, 64)) for _ in range(4)]
    expected = [run(backend, head, x) for head in heads]

    def check(head, whole):
        for rows in range(1, len(x)):
            assert_same_bits(run(backend, head, x[:rows]), whole[:rows])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, heads, expected))
