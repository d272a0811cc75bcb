"""The rendezvous and the collectives, with a thread for each rank."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

from hpu_runner import ConfigError, DeviceError
from hpu_runner.engine.ranks.channels import channel_to_leader
from hpu_runner.ops import distributed
from hpu_runner.ops.groups import Ranks, free_port
from hpu_runner.ops.host_tensor import host_tensor
from hpu_runner.ops.rendezvous import Rendezvous


def on_ranks(work, tensor, data=1, backend="cpu", rendezvous=Rendezvous):
    address = f"127.0.0.1:{free_port()}"

    def run(rank):
        ranks = rendezvous(address).connect(Ranks.laid_out(rank, tensor, data, True), backend)
        try:
            return work(ranks)
        finally:
            ranks.world.close()

    with ThreadPoolExecutor(tensor * data) as threads:
        return list(threads.map(run, range(tensor * data)))


def test_each_group_reaches_its_own_members():
    def work(ranks):
        mine = np.full((1, 2), 10.0**ranks.world.rank, np.float32)
        summed = host_tensor(mine.copy())
        ranks.tensor.all_reduce(summed)
        gathered = ranks.data.all_gather(host_tensor(mine))
        largest = ranks.world.host_max(np.array([ranks.world.rank, -ranks.world.rank], np.int32))
        return summed.numpy()[0, 1], gathered.numpy()[:, 1].tolist(), largest.tolist()

    assert on_ranks(work, tensor=2, data=2) == [
        (11, [1, 100], [3, 0]),
        (11, [10, 1000], [3, 0]),
        (1100, [1, 100], [3, 0]),
        (1100, [10, 1000], [3, 0]),
    ]


def test_tensors_larger_than_the_sockets_buffers_cross():
    values = np.arange(2**22, dtype=np.float32)

    def work(ranks):
        x = host_tensor(values * ranks.world.rank)
        ranks.world.all_reduce(x)
        return np.array_equal(x.numpy(), 3 * values)

    assert on_ranks(work, tensor=3) == [True] * 3


def test_ranks_that_are_out_of_step_say_so():
    def work(ranks):
        with pytest.raises(DeviceError, match=r"out of step|has ended") as raised:
            ranks.world.host_max(np.zeros(1 + ranks.world.rank, np.int32))
        return "out of step" in str(raised.value)

    assert any(on_ranks(work, tensor=2))


def test_callers_that_are_no_ranks_are_ignored():
    strangers = []

    class Visited(Rendezvous):
        def announce(self, address):
            host, port = address.split(":")
            for words in (b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"):
                strangers.append(socket.create_connection((host, int(port))))
                strangers[-1].sendall(words)

    said = on_ranks(lambda r: r.world.broadcast(f"from {r.world.rank}"), 2, rendezvous=Visited)
    assert said == ["from 0", "from 0"]
    for stranger in strangers:
        stranger.close()


def test_a_rank_of_another_world_is_refused():
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(1) as threads:
        visitor = threads.submit(Rendezvous(address).meet, 1, 4)
        with pytest.raises(ConfigError, match="rank 1 of 4"):
            Rendezvous(address).meet(0, 2)
        with pytest.raises(DeviceError, match="rank 0 has ended"):
            visitor.result()


def test_a_rank_takes_no_calls_from_another_users_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has to be short
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    world = MagicMock(rank=1, broadcast=lambda _: "1 ranks")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("ranks")
        listener.listen()
        with pytest.raises(DeviceError, match="another user's"):
            channel_to_leader(world)


def test_the_cards_of_a_group_agree_on_a_store_and_a_new_number(monkeypatch):
    core = MagicMock()
    core.TCPStore = lambda host, port, *_: port
    monkeypatch.setattr(distributed, "core", core)
    monkeypatch.setenv("PADDLE_TRAINER_ID", "")
    on_ranks(lambda ranks: None, tensor=2, backend="hpu")
    first, second = (call.args for call in core.ProcessGroupCustom.create.call_args_list)
    assert {first[2], second[2]} == {0, 1}
    assert (first[:2], first[3:]) == (second[:2], second[3:])
