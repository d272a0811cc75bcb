import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

from hpu_runner import ConfigError, Engine, SamplingParams
from hpu_runner.ops import hpu
from hpu_runner.ops.sim import backend as sim_backend
from tests.support.driving import prompt_of
from tests.support.on_card import (
    SMALL,
    assert_greedy_as_reference,
    card_engine,
    reference_engine,
    write_variant,
)


def test_without_the_plugin_the_error_says_what_to_do(checkpoint):
    with pytest.raises(ConfigError, match=r"PaddleCustomDevice.*docs/gaudi.md.*--backend sim"):
        Engine.from_pretrained(checkpoint("llama"), backend="hpu")


def test_an_installed_plugin_is_checked_and_then_used(checkpoint, monkeypatch):
    def start(**settings):
        return Engine.from_pretrained(checkpoint("llama"), backend="hpu", **SMALL, **settings)

    for name in ("paddle_custom_device", "paddle_custom_device.intel_hpu"):
        package = module_from_spec(ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, package)
    with pytest.raises(ConfigError, match="Paddle found no Gaudi"):
        start()

    card = sim_backend.Card()
    vendor = sim_backend.Vendor(card)
    monkeypatch.setattr(hpu, "_DEVICE_TYPE", vendor.place.get_device_type())
    with pytest.raises(ConfigError, match="card 99 is needed"):
        start(device_id=99)
    with pytest.raises(ConfigError, match="lacks fused_qkv_rope_bf16"):
        start()

    package.__getattr__ = lambda name: getattr(vendor, name)
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    # Whole buckets: a card that was not told where the pad block is refuses duplicate writes.
    prompts, params = [prompt_of(24)], SamplingParams(max_tokens=1, logprobs=0)
    card.use()
    results = start().generate(prompts, params)
    assert_greedy_as_reference(reference_engine(checkpoint("llama")), prompts, results)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"dtype": "float32"}, "bfloat16 alone"), ({"quantization": "int8"}, "run quantization int8")],
)
def test_what_the_vendors_ops_cannot_serve_is_refused(checkpoint, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        card_engine(checkpoint("llama"), **settings)


SIZE_AND_RUN = """
import sys
from hpu_runner import SamplingParams
from tests.support.on_card import card_engine, runner_of

engine = card_engine(
    sys.argv[1], strict_shapes=False, max_model_len=1024, max_num_seqs=512, num_blocks=None
)
assert engine.generate([[7] * 50], SamplingParams(max_tokens=2))[0].error is None
print(engine.config.num_blocks * runner_of(engine).block_bytes)
"""


def test_the_cache_takes_most_of_the_cards_memory_and_leaves_room_to_run(checkpoint, pytestconfig):
    # In a process of its own: here, what other tests left in Paddle's pool would count as taken.
    settings = {"HPU_RUNNER_SIM_MEMORY_MB": "112", "HPU_WARMUP_BUCKET": "0"}
    command = [sys.executable, "-c", SIZE_AND_RUN, checkpoint("llama")]
    printed = subprocess.check_output(command, env=os.environ | settings, cwd=pytestconfig.rootpath)
    assert 56 << 20 < int(printed) < 112 << 20


@pytest.fixture
def one_process(monkeypatch):
    """From here on, back ends share their recipes, as they would on a real card."""
    card = sim_backend.Card()
    vendor = sim_backend.Vendor(card)
    monkeypatch.setattr(sim_backend, "Card", lambda: card)
    monkeypatch.setattr(sim_backend, "Vendor", lambda _: vendor)
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


@pytest.mark.parametrize(
    "models",
    [
        [("llama", {}), ("ernie4_5", {"head_dim": 12, "use_bias": False})],  # the rotary style
        [("qwen3", {"rms_norm_eps": 1e-6}), ("qwen3", {"rms_norm_eps": 0.5})],
        [("gpt2", {}), ("gpt2", {"scale_attn_by_inverse_layer_idx": True})],
    ],
)
def test_models_of_equal_sizes_share_a_process(one_process, tmp_path, models):
    prompts, params = [prompt_of(20)], SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)
    for at, (name, config) in enumerate(models):
        folder = write_variant(name, tmp_path / str(at), **config)
        results = card_engine(folder, strict_shapes=False).generate(prompts, params)
        assert_greedy_as_reference(reference_engine(folder), prompts, results)


def test_a_model_that_would_get_anothers_recipes_is_refused(one_process, checkpoint, tmp_path):
    card_engine(checkpoint("llama"))
    other = write_variant("llama", tmp_path, num_attention_heads=3, num_key_value_heads=1)
    with pytest.raises(ConfigError, match=r"3 heads of size 24.*6 heads of size 12"):
        card_engine(other)
