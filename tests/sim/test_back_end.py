"""The back end keeps within what a card would let pass in silence, and keeps the card busy."""

import json
from contextlib import closing

import pytest

from hpu_runner import (
    ConfigError,
    DeviceError,
    ModelForwardBatch,
    Request,
    RunnerConfig,
    SamplingParams,
)
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.dry import DryRunner
from hpu_runner.ops import hpu
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.hpu.backend import HpuBackend
from hpu_runner.ops.sim import plugin
from tests.support.on_card import card_engine

GREEDY = SamplingParams(max_tokens=99, ignore_eos=True)
LAYER_OF_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
    "max_position_embeddings": 131072,
}
SERVER = {"max_model_len": 32768, "max_num_seqs": 128, "max_num_batched_tokens": 2048}


@pytest.fixture
def loaded(tmp_path):
    """A dry runner without a cache. It compiles each shape when it comes."""

    def load(model=(), **settings):
        (tmp_path / "config.json").write_text(json.dumps(LAYER_OF_8B | dict(model)))
        runners.append(DryRunner(RunnerConfig(model=tmp_path, **SERVER | settings)))
        runners[-1].load_model()
        return closing(runners[-1])

    runners = []
    yield load
    for runner in runners:
        runner.close()


def chunk(tokens, cached):
    blocks = list(range(-(-(cached + tokens) // 128)))
    return Request("a", [7] * (cached + tokens), GREEDY, blocks, num_computed_tokens=cached)


def decoding(rows, context, shared=0):
    """Their first `shared` blocks are the same."""
    own = context // 128 + 2 - shared
    return [
        Request(
            str(row),
            [7] * context,
            GREEDY,
            [*range(shared), *range(shared + row * own, shared + (row + 1) * own)],
            output_token_ids=[7],
            num_computed_tokens=context,
        )
        for row in range(rows)
    ]


@pytest.mark.parametrize("limits", [(32768, 128, 2048), (131072, 256, 8192)])
def test_warmup_takes_under_five_minutes_on_paper(loaded, limits):
    with loaded(**dict(zip(SERVER, limits, strict=True))) as runner:
        runner.allocate_cache(1024)
        runner.warm_up()
        assert runner.card.counters()["recipes"] < 4000
        assert runner.card.times().elapsed[0] < 300


def test_no_mask_reaches_2_gib(loaded):
    one_head = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    with loaded(one_head, max_model_len=131072, max_num_batched_tokens=8192) as runner:
        runner.allocate_cache(1024)
        runner.execute_model([chunk(8192, 122880 - 128)])
        assert runner.stats()["device"]["failed_launches"] == 0


def test_the_largest_cache_that_is_accepted_leaves_room_for_the_scores(loaded):
    with loaded({"num_attention_heads": 64, "hidden_size": 8192}) as runner:
        runner.allocate_cache(runner.backend.free_memory() // runner.block_bytes - 1)
        runner.execute_model([chunk(2048, 30592)])
        runner.execute_model(ModelForwardBatch(finished_request_ids=["a"]))
        runner.execute_model(decoding(128, 4000, shared=1))
        assert runner.stats()["device"]["failed_launches"] == 0


def test_the_cards_size_is_asked_of_the_device(vendor):
    def free(gigabytes):
        plugin.load().shared.tally.contents.memory_total = gigabytes << 30
        options = BackendOptions(Limits(16, 4, 16, 8), "bfloat16")
        return HpuBackend(options, vendor.place, vendor).free_memory() / 2**30

    assert free(128) - free(28) == pytest.approx(100, rel=0.01)


def test_warmup_fails_if_the_card_skips_a_recipe(checkpoint, tmp_path, monkeypatch):
    # A card whose attention takes far more workspace than the back end sets aside.
    path = tmp_path / "figures.json"
    path.write_text(json.dumps({"version": 1, "figures": {"score_bytes": 1e9}}))
    monkeypatch.setenv("HPU_RUNNER_SIM_FIGURES", str(path))
    with pytest.raises(DeviceError, match=r"no memory left for the workspace.*lower num_blocks"):
        card_engine(checkpoint("llama"))


def test_with_overlap_the_card_never_waits_and_a_read_waits_for_its_own_step(loaded):
    with loaded({"num_hidden_layers": 8}) as runner:
        runner.allocate_cache(1300)
        unread, times = runner.submit(decoding(128, 1100)), []
        for _ in range(8):
            unread, before = runner.submit(), unread
            before.result()
            times.append(runner.card.times())
        steady = times[-1] - times[-5]
        assert (steady.card_idle < 0.03 * steady.elapsed).all()
        # The host has its tokens while most of the next step is still to run.
        assert (times[-1].elapsed - times[-1].host_clock > 0.8 * steady.card / 4).all()


def test_long_contexts_decode_in_one_launch_and_a_shared_one_is_read_once(loaded):
    def step(shared):
        with loaded() as runner:
            runner.allocate_cache(2200)
            runner.execute_model(decoding(16, 17000, shared))
            before, scores = runner.card.times(), runner.card.attention_scores
            runner.execute_model()
            return (runner.card.times() - before).card, runner.card.attention_scores - scores

    (apart, scores), (together, _) = step(0), step(128)
    assert scores < 1.06 * 16 * 17000
    assert (together < 0.75 * apart).all()


def test_more_experts_than_a_launch_holds_are_refused(loaded):
    experts = {"model_type": "qwen3_moe", "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    experts |= {"hidden_size": 256, "head_dim": 8}
    with loaded(experts | {"num_experts": 510}) as runner:
        runner.allocate_cache(1)
        assert runner.execute_model([chunk(4, 0)]).sampled_token_ids == [[0]]
    with pytest.raises(ConfigError, match=r"511 experts.*enable_expert_parallel"):
        loaded(experts | {"num_experts": 511})


def test_a_module_beyond_paddles_count_is_explained(vendor, monkeypatch):
    monkeypatch.setattr(hpu, "_DEVICE_TYPE", vendor.place.get_device_type())
    monkeypatch.setattr(hpu.importlib.util, "find_spec", lambda _: True)
    with pytest.raises(ConfigError, match=r"card 9 is needed.*module id.*visible"):
        hpu.create(BackendOptions(Limits(16, 4, 16, 8), "bfloat16", device_id=9))


def test_a_greedy_step_takes_no_minimum_of_integers(loaded):
    """The vendor never runs that kernel."""
    with loaded(tensor_parallel_size=2) as runner:
        runner.allocate_cache(1)
        runner.execute_model([chunk(4, 0)])
        assert runner.card.counters()["launches"]
        assert "minimum" not in runner.card.compiled
