"""`estimate` against formulas, and against an engine that computes on the simulated card."""

import json
import shutil

import numpy as np
import pytest

from hpu_runner import ConfigError, Engine, Request, RunnerConfig, SamplingParams
from hpu_runner.estimate import report, serving
from hpu_runner.model_runner import dry

TINY = {"block_size": 8, "max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16}
SMALL = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 32}
PARAMETERS_8B = 8_030_261_248
BLOCK_BYTES_8B = 2 * 32 * 128 * 8 * 128 * 2


@pytest.fixture
def no_warmup(monkeypatch):
    """For what needs no times: they would count the compilations."""
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


def test_an_8b_model_agrees_with_the_formulas(estimate, llama):
    result = estimate(llama(), prompt_len=8, new_tokens=2, **SMALL)

    assert result["fits"] and result["times"] == "calculated"
    assert result["weights_gib"] == PARAMETERS_8B * 2 / 2**30
    assert (result["num_blocks"], result["full_length_requests"]) == (4 * 8, 4)
    spare = 94.62 * 2**30 - 2 * PARAMETERS_8B
    assert 0.85 * spare < result["room_by_cards"]["1"] * BLOCK_BYTES_8B < 0.9 * spare
    assert list(result["room_by_cards"]) == ["1", "2", "4", "8"]
    # One row reads every weight but the embedding's, and some 300 launches add to that.
    reading = 1000 * 2 * (PARAMETERS_8B - 128256 * 4096) / (0.8 * 2.45e12)
    assert reading < result["tpot_ms"] < reading + 5
    assert result["decode_tokens_per_s"] == pytest.approx(1000 / result["tpot_ms"])
    assert result["warmup_s"] > 0.14 * result["recipes"] > 0
    for name, (low, high) in result["ranges"].items():
        assert low < result[name] < high


def test_adapters_count_in_memory_and_time(estimate, llama):
    model, limits = llama(num_hidden_layers=2), SMALL | {"max_model_len": 128, "max_num_seqs": 1}
    base, adapted = (
        estimate(model, prompt_len=8, new_tokens=2, **limits, **lora)
        for lora in ({}, {"max_loras": 4, "max_lora_rank": 64})
    )
    widths = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert (adapted["weights_gib"] - base["weights_gib"]) * 2**30 == 2 * 4 * 64 * widths * 2
    assert adapted["room_by_cards"]["1"] < base["room_by_cards"]["1"]
    assert adapted["tpot_ms"] > base["tpot_ms"]


@pytest.mark.parametrize("overlap", [None, True])
def test_it_says_what_an_engine_on_the_card_then_does(estimate, checkpoint, tmp_path, overlap):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    result = estimate(tmp_path, batch=2, prompt_len=8, new_tokens=5, enable_overlap=overlap, **TINY)

    settings = {"backend": "sim", "enable_overlap": bool(overlap), **TINY}
    with Engine.from_pretrained(checkpoint("llama"), **settings) as engine:
        engine.generate([[1] * 8, [2] * 8], SamplingParams(max_tokens=6, ignore_eos=True))
        device, blocks = engine.stats()["device"], engine.config.num_blocks
    assert (result["recipes"], result["num_blocks"]) == (device["recipes_in_warmup"], blocks)
    # The engine's first decode step overlaps its prefill, and the estimate's does not.
    slack = 0.1 if overlap else 1e-6
    assert result["total_s"] == pytest.approx(device["estimated_seconds"], rel=slack)


@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "ernie4_5_moe"])
def test_folded_blocks_cost_what_they_do_when_each_runs(checkpoint, tmp_path, monkeypatch, model):
    config = json.loads((checkpoint(model) / "config.json").read_text())
    deeper = {"num_hidden_layers": 7, "layer_types": None, "mlp_only_layers": [3]}
    (tmp_path / "config.json").write_text(json.dumps(config | deeper))

    def run():
        runner = dry.dry_runner(RunnerConfig(model=tmp_path, tensor_parallel_size=2, **TINY))
        runner.execute_model([Request("a", [1] * 9, SamplingParams(), [0, 1])])
        runner.execute_model([Request("b", [1] * 9, SamplingParams(), [2, 3])])
        card = runner.card
        runner.close()
        counts = card.counters(), card.collectives, card.attention_scores, card.workspace
        return counts, card.seconds_by_op, card.times().elapsed.tolist()

    folded = run()
    monkeypatch.setattr(dry, "fold", lambda blocks, *_: blocks)
    assert folded == run()


def test_long_phases_are_run_in_part_to_nearly_the_same_times(estimate, llama, monkeypatch):
    model = llama(num_hidden_layers=3)
    work = {"batch": 4, "prompt_len": 200, "new_tokens": 100, "cached_len": 60, **SMALL}
    whole = estimate(model, **work)
    monkeypatch.setattr(serving, "_PREFILL_STEPS", 13)
    monkeypatch.setattr(serving, "_DECODE_STEPS", 48)
    part = estimate(model, **work)
    for name in ("ttft_ms", "tpot_ms", "total_s"):
        assert part[name] == pytest.approx(whole[name], rel=0.05)  # a last chunk is not full


def test_requests_beyond_the_cache_wait_their_turn(estimate, llama):
    model = llama(num_hidden_layers=3)
    work = {"prompt_len": 100, "new_tokens": 50, "num_blocks": 5, **SMALL}
    two, many = estimate(model, batch=2, **work), estimate(model, batch=10**6, **work)
    assert many["requests_at_once"] == 2
    assert many["total_s"] == pytest.approx(two["total_s"] * 10**6 / 2)
    waits = np.arange(10**6 // 2) * two["total_s"] * 1000 + two["ttft_ms"]
    assert many["ttft_ms"] == pytest.approx(waits.mean())


def test_cached_tokens_are_read_but_not_run(estimate, llama):
    model, limits = llama(num_hidden_layers=3), SMALL | {"max_model_len": 2048}
    fresh, cached, whole = (
        estimate(model, prompt_len=prompt, cached_len=known, new_tokens=1, **limits)
        for prompt, known in ((32, 0), (32, 1900), (1932, 0))
    )
    assert fresh["ttft_ms"] < cached["ttft_ms"] < whole["ttft_ms"] / 30
    assert cached["tpot_ms"] == pytest.approx(whole["tpot_ms"])


def test_a_sliding_window_bounds_the_cache_and_the_time(estimate, llama):
    model = llama(model_type="mistral", num_hidden_layers=3, sliding_window=256)
    work = SMALL | {"max_model_len": 4096, "batch": 4, "prompt_len": 32, "new_tokens": 4}
    short, long = (estimate(model, cached_len=known, **work) for known in (512, 3584))
    assert long["num_blocks"] <= 4 * 4 and long["requests_at_once"] == 4
    assert long["total_s"] == pytest.approx(short["total_s"])


def test_what_the_back_end_refuses_is_not_called_a_lack_of_memory(command, llama, monkeypatch):
    def refuse(*_):
        raise ConfigError("no such cache")

    monkeypatch.setattr("hpu_runner.ops.sim.backend.SimBackend.block_bytes", refuse)
    result = command("estimate", model=llama(num_hidden_layers=1))
    assert result.exit_code == 2 and "no such cache" in result.stderr


@pytest.mark.parametrize(("model", "decodes"), [("bert", False), ("t5", True), ("gpt2", True)])
def test_other_architectures(command, checkpoint, tmp_path, no_warmup, model, decodes):
    shutil.copy(checkpoint(model) / "config.json", tmp_path)
    result = command("estimate", model=tmp_path, batch=3, max_model_len=16)
    assert "fits on 1 Gaudi 2 card" in result.stdout
    assert "Calculated, not measured" in result.stdout
    assert ("Each next token" in result.stdout) == decodes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"new_tokens": 10**9}, "the model's limit is 131,072"),
        ({"prompt_len": 60, "new_tokens": 5, "max_model_len": 64}, "65 tokens, and max_model_len"),
        ({"tensor_parallel_size": 3}, "cannot be split over 3 ranks"),
        ({"quantization": "int8"}, "cannot run quantization int8"),
        ({"backend": "cpu"}, "estimate is for a Gaudi"),
        ({"figures": "absent.json"}, "cannot read the figures"),
    ],
)
def test_what_no_memory_would_mend_is_an_error(command, llama, settings, message):
    result = command("estimate", model=llama(), **settings)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("name", ["estimate", "buckets"])
def test_only_the_config_is_fetched(command, llama, monkeypatch, no_warmup, name):
    folder, fetched = llama(num_hidden_layers=1), []

    def download(model, file, **_):
        fetched.append(file)
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert command(name, model="some/model", max_model_len=8).exit_code == 0
    assert set(fetched) == {"config.json"}


def test_it_says_when_the_plugin_cannot_keep_all_recipes(command, checkpoint, monkeypatch):
    def text():
        return command("estimate", model=checkpoint("llama"), **TINY).stdout

    assert "recipe_cache_num" not in text()
    monkeypatch.setattr(report, "RECIPE_CACHE_SIZE", 20)
    assert "keeps 20, and compiles others again" in text()


def test_a_mistyped_count_of_layers_is_refused_at_once(command, llama):
    result = command("estimate", model=llama(num_hidden_layers=320_000))
    assert result.exit_code == 2 and "320,000 layers, and at most 1,024" in result.stderr
