"""Several cards, each held by a process, and Paddle's own process group between them."""

import json
import subprocess
import sys

import pytest

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops import sim
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.groups import free_port

RANK = """
import json, os, sys
from hpu_runner.ops import install_simulator
install_simulator()
import paddle
from paddle.base import core
from hpu_runner.ops.sim.card import Card

rank, size, port = map(int, sys.argv[1:])
os.environ["PADDLE_TRAINER_ID"] = str(rank)
paddle.set_device(f"sim_hpu:{rank}")
store = core.TCPStore("127.0.0.1", port, rank == 0, size, 100)
group = core.ProcessGroupCustom.create(store, "sim_hpu", rank, size, 1)
x, gathered = paddle.full([2], rank + 1, "bfloat16"), paddle.empty([2 * size], "bfloat16")
group.all_gather_into_tensor_on_calc_stream(gathered, x)

def waits(reduce):
    card = Card()
    for _ in range(3):
        reduce(x.exp())
    return card.counters()["host_syncs"]

plain = waits(lambda y: group.all_reduce(y, core.ReduceOp.SUM, False).wait())
on_stream = waits(lambda y: group.all_reduce_on_calc_stream(y, core.ReduceOp.SUM))
group.all_reduce_on_calc_stream(x, core.ReduceOp.SUM)
print(json.dumps([x.cast("float32").tolist(), gathered.cast("float32").tolist(), plain, on_stream]))
if rank == 0:
    try:
        group.all_reduce_on_calc_stream(x, core.ReduceOp.SUM)
    except RuntimeError as error:
        print(error)
"""


def start(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_only_collectives_on_the_compute_stream_let_the_host_go_on():
    port = free_port()
    ranks = [start(RANK, rank, 2, port) for rank in range(2)]
    try:
        printed = [rank.communicate(timeout=120)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for lines in printed:
        assert json.loads(lines[0]) == [[3, 3], [1, 1, 2, 2], 3, 0]
    assert printed[0][1] == "a collective failed, because another rank has ended"


@pytest.mark.parametrize(
    ("modules", "device_id", "message"),
    [
        ("3", 0, r"card 0 is needed, but the simulated cards are \[3\]"),
        ("3", 3, "Paddle cannot name card 3 when it sees only 1"),
        ("all", 0, "must list ids from 0 to 7"),
    ],
)
def test_a_card_is_known_by_its_module_id(monkeypatch, modules, device_id, message):
    monkeypatch.setenv("HPU_RUNNER_SIM_MODULES", modules)
    with pytest.raises(ConfigError, match=message):
        sim.create(BackendOptions(Limits(32, 2, 8, 4), "bfloat16", device_id=device_id))
