"""The rendezvous and the collectives, with a thread for each rank."""

import os
import pickle
import socket
import threading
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


def on_ranks(work, tensor, data=1, backend="cpu", nodes=1):
    address = f"127.0.0.1:{free_port()}"

    def run(rank):
        ranks = Rendezvous(address).connect(
            Ranks.laid_out(rank, tensor, data, True, nodes), backend
        )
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


def meet_after(visits, key=""):
    """Rank 0 of two is visited first, and must then still meet the real rank 1."""
    address, terms = f"127.0.0.1:{free_port()}", {"dtype": "float32"}
    listening = threading.Event()
    host = Rendezvous(address, key)
    host.announce = lambda address: listening.set()
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(host.meet, 0, 2, terms)
        listening.wait()
        try:
            visits(address, terms)
        finally:
            meshes = [Rendezvous(address, key).meet(1, 2, terms), first.result()]
        heard = threads.submit(meshes[1].all_gather, [0, 1], b"zero")
        assert meshes[0].all_gather([0, 1], b"one") == heard.result() == [b"zero", b"one"]
    for mesh in meshes:
        mesh.close()


def test_callers_that_are_no_ranks_are_told_so():
    def call(address, words):
        link = socket.create_connection(("127.0.0.1", int(address.split(":")[1])))
        link.sendall(words)
        return link

    def visits(address, terms):
        for words, answer in [
            (b"GET /health HTTP/1.1\r\n\r\n", b"it is no rank"),
            (pickle.dumps(terms), b"it is no rank"),
            (b"hpurank2\2\0{}", b"cannot be read"),
        ]:
            with call(address, words) as link:
                assert answer in link.recv(200)
        call(address, b"").close()
        silent.extend(call(address, b"hpu"[: n % 4]) for n in range(70))
        assert b"it said nothing" in silent[0].recv(200)

    silent = []
    meet_after(visits)
    for link in silent:
        link.close()


@pytest.mark.parametrize(
    ("key", "rank", "size", "changes", "message"),
    [
        ("k", 1, 4, {}, "it came as one of 4 ranks, and there are 2"),
        ("k", 2, 2, {}, "no rank 2 is missing"),
        ("k", 1, 2, {"dtype": "bfloat16"}, "its dtype is 'bfloat16', and rank 0's is 'float32'"),
        ("guess", 1, 2, {"dtype": "bfloat16"}, "only the ranks that it started$"),
    ],
)
def test_a_wrong_rank_is_turned_away_and_harms_nobody(key, rank, size, changes, message, caplog):
    def visits(address, terms):
        with pytest.raises(ConfigError, match=message):
            Rendezvous(address, key).meet(rank, size, terms | changes)

    meet_after(visits, key="k")
    assert "turned away a caller from 127.0.0.1" in caplog.text


def test_a_rank_that_ended_before_the_meeting_may_come_again():
    address = f"127.0.0.1:{free_port()}"
    impatient = Rendezvous(address)
    with ThreadPoolExecutor(3) as threads:
        first = threads.submit(Rendezvous(address).meet, 0, 3, {})
        impatient.check_others = MagicMock(side_effect=[None] * 10 + [KeyboardInterrupt])
        with pytest.raises(KeyboardInterrupt):
            impatient.meet(1, 3, {})
        again = [threads.submit(Rendezvous(address).meet, rank, 3, {}) for rank in (1, 2)]
        meshes = [each.result() for each in (first, *again)]
    meshes[0].check([1, 2])
    meshes[2].close()
    with pytest.raises(DeviceError, match=r"rank 2 \(process \d+\) has ended"):
        meshes[0].check([1, 2])
    for mesh in meshes:
        mesh.close()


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


def test_cards_of_two_nodes_whose_sums_do_nothing_are_found_out(monkeypatch):
    """As in the vendor's plugin, which reports success for a collective that failed."""
    monkeypatch.setattr(distributed, "core", MagicMock())
    monkeypatch.setenv("PADDLE_TRAINER_ID", "")

    def work(ranks):
        with pytest.raises(DeviceError, match="a trial sum over the cards of 2 nodes"):
            ranks.tensor.check_links(host_tensor)

    on_ranks(work, tensor=2, backend="hpu", nodes=2)
