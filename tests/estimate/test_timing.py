"""The timing of ops finds figures that were planted in a simulated card, whose clock it reads."""

import json

import pytest

from hpu_runner import ConfigError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.sim.backend import SimBackend
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.figures import GAUDI2, load_figures
from hpu_runner.ops.sim.vendor import Vendor
from hpu_runner.verify import run, timing

PLANTED = {
    "flops_share": 0.61,
    "memory_share": 0.53,
    "score_seconds": 7e-12,
    "causal_share": 0.83,
    "block_moves": 3.4,
    "launch_seconds": 17e-6,
    "queue_seconds": 47e-6,
    "call_seconds": 33e-6,
    "wake_seconds": 90e-6,
    "copy_seconds": 23e-6,
    "copy_bandwidth": 5e9,
    "compile_seconds": 0.37,
}
VERSION_1 = '{"version": 1, "measured_with": {"numpy": "2"}, "figures": {"memory_share": 0.4}}'


@pytest.fixture
def device_with():
    def make(planted):
        changed = {name: GAUDI2[name]._replace(central=x) for name, x in planted.items()}
        card = Card(dry=True, figures=GAUDI2 | changed)
        vendor = Vendor(card)
        return Device(vendor.place, vendor), lambda: float(card.times().host_clock[0])

    yield make
    Card()


def test_planted_figures_are_recovered(device_with):
    # The output projection that follows the scores is 1% of causal attention.
    assert timing.measure(*device_with(PLANTED)) == pytest.approx(PLANTED, rel=0.015)


def test_an_impossible_figure_is_left_out(device_with):
    measured = timing.measure(*device_with(PLANTED | {"flops_share": 1.5}))
    assert measured.keys() == PLANTED.keys() - {"flops_share"}


def test_the_file_holds_what_was_measured(device_with, tmp_path, monkeypatch):
    device_with(PLANTED)
    card = Card.in_use
    backend = SimBackend(BackendOptions(Limits(8, 1, 8, 8), "bfloat16"), card)
    monkeypatch.setattr(timing, "SIMULATED", "another device")
    monkeypatch.setattr(timing, "perf_counter", lambda: float(card.times().host_clock[0]))
    check = run._time_ops(backend, tmp_path / "figures.json")
    assert (check.status, check.figures.keys()) == ("passed", PLANTED.keys())
    figures = load_figures(tmp_path / "figures.json")
    measured = {name: f.central for name, f in figures.items() if f.source == "measured"}
    assert measured == pytest.approx(PLANTED, rel=0.015)


def test_a_simulated_card_writes_no_file(command, device_with, tmp_path):
    path = tmp_path / "figures.json"
    result = command("verify", backend="sim", save_figures=path)
    assert result.exit_code == 2 and "needs a real card" in result.stderr
    with pytest.raises(ConfigError, match="no measurement"):
        timing.save_figures(device_with({})[0], path, {})
    assert not path.exists()


def test_estimate_takes_a_file_of_version_1(command, estimate, llama, tmp_path):
    (path := tmp_path / "figures.json").write_text(VERSION_1)
    model = llama(num_hidden_layers=1, vocab_size=2**20)  # its head is nearly all of a step
    small = {"max_model_len": 8, "max_num_seqs": 1, "max_num_batched_tokens": 4}
    assumed, measured = estimate(model, **small), estimate(model, figures=path, **small)

    assert 1.5 < measured["tpot_ms"] / assumed["tpot_ms"] < 2
    assert measured["assumptions"]["memory_share"]["source"] == "measured"
    text = command("estimate", model=model, figures=path, **small).stdout
    assert "measured on a card: memory_share." in text and "Calculated, not measured" in text

    path.write_text(json.dumps(json.loads(VERSION_1) | {"version": 2}))
    assert "version" in command("estimate", model=model, figures=path).stderr
    path.write_text(VERSION_1.replace("0.4", "40"))
    assert "from 0 to 1, not 40" in command("estimate", model=model, figures=path).stderr
