"""Serving in FP8 on the simulated card."""

import functools
import logging
import random

import ml_dtypes
import numpy as np
import pytest

from hpu_runner import ConfigError, ModelRunner, RunnerConfig, SamplingParams
from hpu_runner.model_runner import sizing
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.formats import Scales
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.hpu import fp8, fp8_experts
from hpu_runner.ops.registry import create_backend
from hpu_runner.ops.sim.fused import fp8 as simulated
from hpu_runner.ops.specs import Projection
from hpu_runner.verify import run
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.fp8 import check_saturation
from hpu_runner.verify.ops import check_op
from tests.hpu.test_traffic import random_request, tokens
from tests.support.checkpoints_dense import write_dense
from tests.support.checkpoints_moe import write_moe
from tests.support.checkpoints_quantized import write_quantized
from tests.support.driving import prompt_of
from tests.support.fp8 import calibrate, edited
from tests.support.on_card import (
    SMALL,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    runner_of,
    write_variant,
)

WEIGHTS, CACHE = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
BOTH = WEIGHTS | CACHE
OPTIONS = BackendOptions(limits_for(8), "bfloat16", **BOTH)
TINY = {"block_size": 8, "max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8}
# The median error of a tiny model's log-probabilities. The mean would count routers' near ties.
TYPICAL_ERROR = 0.3
create = functools.partial(create_backend, "sim")


@pytest.fixture(scope="module")
def scales(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("scales") / "llama.json"
    assert calibrate(checkpoint("llama"), path).exit_code == 0
    return path


@pytest.fixture
def no_warmup(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


def loaded(model, **settings):
    runner = ModelRunner(RunnerConfig(model=model, backend="sim", **SMALL | settings))
    runner.load_model()
    return runner


def typical_error(folder, **settings):
    prompts = [prompt_of(n, seed=n) for n in (33, 5)]
    engine = card_engine(folder, strict_shapes=False, **settings)
    results = engine.generate(prompts, SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True))
    return np.median(disagreements(reference_engine(folder), prompts, results)[0]), engine


def case_named(name):
    return next(case for case in CASES if case.name == name)


@pytest.mark.parametrize("settings", [BOTH, CACHE])
def test_random_traffic_is_near_the_reference_and_compiles_nothing(checkpoint, scales, settings):
    rng, folder = random.Random(0), checkpoint("llama")
    engine = card_engine(folder, num_blocks=20, calibration=scales, **settings)
    stems = [tokens(rng, 60) for _ in range(3)]
    prompts, params = zip(*(random_request(rng, stems) for _ in range(20)), strict=True)
    results = engine.generate(prompts, params)
    scored = [pair for pair in zip(prompts, results, strict=True) if pair[1].logprobs]
    errors, _ = disagreements(reference_engine(folder), *zip(*scored, strict=True))
    assert np.median(errors) < TYPICAL_ERROR
    assert_compiled_nothing(engine)
    stats = engine.stats()
    assert stats["mixed_steps"] and stats["device"]["h2d_copies"] == stats["steps"]
    assert 2 * runner_of(engine).block_bytes == loaded(folder).block_bytes


@pytest.mark.parametrize(
    "name",
    [
        "attention: q and k norms, own scale",
        "attention: on filled blocks",
        "attention: sinks, a short window",
        "experts: routing bias, one rank's share",
        "experts: sigmoid, groups, one rank's share",
    ],
)
def test_ops_agree_with_the_reference(name, monkeypatch):
    monkeypatch.setattr(fp8_experts, "_IN_A_LAUNCH", 2)
    check = check_op(case_named(name), create, OPTIONS)
    assert check.status == "passed" and check.figures["mean_error"] > 0.015, check.detail


def test_the_op_checks_catch_a_descale_that_is_5_percent_off(monkeypatch):
    def planted(*given, **named):
        codes, descales = quantize(*given, **named)
        return codes, descales * 1.05

    quantize, case = fp8.quantize, case_named("MLP: gated silu")
    assert check_op(case, create, OPTIONS).status == "passed"
    monkeypatch.setattr(fp8, "quantize", planted)
    assert check_op(case, create, OPTIONS).status == "failed"


def test_values_saturate_and_verify_would_notice_a_card_on_which_they_do_not(monkeypatch):
    cache_alone = BackendOptions(limits_for(8), "bfloat16", **CACHE)
    assert check_saturation(create(OPTIONS)).status == "passed"
    assert check_saturation(create(cache_alone)).status == "passed"
    monkeypatch.setattr(simulated, "FP8_MAX", np.inf)
    assert check_saturation(create(OPTIONS)).status == "failed"


@pytest.mark.parametrize("wrong", [None, "keys"])
def test_verify_catches_a_wrong_scale(checkpoint, scales, tmp_path, monkeypatch, wrong):
    def plant(content):
        content["layers"][0][wrong] /= 32

    monkeypatch.setattr(run, "CASES", ())
    path = edited(scales, tmp_path / "wrong.json", plant) if wrong else scales
    settings = {"model": checkpoint("llama"), "backend": "sim", "calibration": path}
    checks = {check.name: check for check in run.verify(settings | TINY | BOTH).model}
    statuses = {checks[name].status for name in ("log-probabilities", "calibration")}
    assert statuses == {"failed" if wrong else "passed"}
    assert not wrong or "keys in layer 0" in checks["calibration"].detail


@pytest.mark.parametrize("by_output", [False, True])
def test_a_checkpoints_codes_are_halved_and_not_rounded_again(by_output):
    codes = np.array([[448, -288, 1.125, 0], [-448, 240, 0.25, 13]], ml_dtypes.float8_e4m3fn)
    factors = np.array([[0.0123], [0.0456 if by_output else 0.0123]], np.float32)
    spec = Projection(codes, scales=Scales(factors, np.zeros(4, np.int32)))
    kept, descales = fp8.quantize(create(OPTIONS)._device, spec, by_output=by_output)
    assert (
        kept.T.view(ml_dtypes.float8_e4m3).astype(float).tolist()
        == (codes.astype(float) / 2).tolist()
    )
    assert descales.tolist() == (2 * factors[: 1 + by_output, 0]).tolist()


@pytest.mark.parametrize(
    ("base", "scheme", "calibrated", "kept", "said"),
    [
        ("dense", "fp8-tensor", False, 1, None),
        ("dense", "fp8-block", False, 0, "With --calibration, more would stay FP8"),
        ("dense", "fp8-block", True, 1, None),
        ("moe", "fp8-block", False, None, "converts some of the checkpoint's fp8 weights"),
        ("ernie4_5_moe", "fastdeploy", False, 1, None),
    ],
)
def test_fp8_checkpoints_stay_fp8_where_there_are_scales(
    tmp_path, no_warmup, caplog, base, scheme, calibrated, kept, said
):
    pair, settings = write_quantized(base, scheme, tmp_path), {}
    if calibrated:  # the twin has the same fingerprint
        settings["calibration"] = tmp_path / "scales.json"
        calibrate(pair.widened, settings["calibration"])
    with caplog.at_level(logging.WARNING):
        error, engine = typical_error(pair.quantized, **settings)
    assert error < TYPICAL_ERROR
    warnings = [line for line in caplog.messages if "converts" in line and "bfloat16" in line]
    assert said in warnings[0] if said else not warnings
    stored, backend = Checkpoint(pair.quantized), runner_of(engine).backend
    saved = 2 * stored.weight_count(Ranks()) - sizing.weight_bytes(stored, Ranks(), backend)
    codes = sum(n * spec.weight.size for spec, n in stored.quantized(Ranks()))
    assert 0 < saved < codes if kept is None else saved == kept * codes


def test_an_infinite_weight_fails_requests_as_it_does_in_bfloat16(tmp_path, no_warmup):
    def edit(tensors, _):
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = tensors[name].copy()  # or the twin would have it too
        tensors[name][3, 5] = np.inf

    pair = write_quantized("dense", "fp8-tensor", tmp_path, modules="", edit=edit)
    calibrate(pair.widened, path := tmp_path / "scales.json")
    engine = card_engine(pair.quantized, strict_shapes=False, calibration=path, **WEIGHTS)
    assert engine.generate([prompt_of(3)], SamplingParams(max_tokens=1))[0].error


def test_a_checkpoints_codes_without_their_doubled_scales_are_beyond_that_error(
    tmp_path, no_warmup, monkeypatch
):
    def planted(*given, **named):
        codes, descales = quantize(*given, **named)
        return codes, descales / 2

    quantize = fp8.quantize
    monkeypatch.setattr(fp8, "quantize", planted)
    assert typical_error(write_quantized("moe", "fp8-block", tmp_path).quantized)[0] > TYPICAL_ERROR


def test_a_token_of_zeros_harms_no_later_request_where_experts_find_their_scales(
    tmp_path, no_warmup
):
    def edit(tensors, _):
        tensors["model.embed_tokens.weight"][0] = 0

    folder = write_quantized("moe", "fp8-block", tmp_path, edit=edit).quantized
    engine = card_engine(folder, strict_shapes=False, num_blocks=1, max_model_len=8)
    params = SamplingParams(max_tokens=3)
    engine.generate([[0] * 7], params)
    assert engine.generate([prompt_of(3)], params)[0].error is None


def test_an_attention_layer_in_floats_widens_the_others_since_they_share_recipes(
    tmp_path, no_warmup
):
    pair = write_quantized(
        "dense", "fp8-tensor", tmp_path, modules=r"(?!.*0.self_attn).*_proj.weight"
    )
    assert typical_error(pair.quantized)[0] < TYPICAL_ERROR


def test_mlps_with_outliers_stay_bfloat16_in_a_tenth_of_the_layers_at_most(tmp_path, caplog):
    def plant(content):
        for at, maximum in ((2, 3000), (5, 2000), (19, 4000)):
            content["layers"][at]["down"] = maximum

    folder, scales = write_variant("llama", tmp_path, num_hidden_layers=20), tmp_path / "all.json"
    calibrate(folder, scales, lines=[{"prompt_token_ids": [5, 6], "max_tokens": 1}])
    plain, spared = (
        sizing.weight_bytes(
            Checkpoint(folder), Ranks(), loaded(folder, calibration=path, **WEIGHTS).backend
        )
        for path in (scales, edited(scales, tmp_path / "outliers.json", plant))
    )
    assert spared - plain == 2 * 3 * 72 * 139
    assert "stay bfloat16: 2, 19" in caplog.text
    edited(scales, scales, lambda content: content["layers"][2].update(down=1e30))
    with pytest.raises(ConfigError, match="down in layer 2 is 1e"):
        loaded(folder, calibration=scales, **WEIGHTS)


def test_what_has_no_fp8_op_is_refused_or_named(checkpoint, tmp_path, caplog):
    def calibrated(name, write):
        write(name, folder := tmp_path / name)
        calibrate(folder, tmp_path / "scales.json")
        return functools.partial(loaded, folder, calibration=tmp_path / "scales.json")

    with pytest.raises(ConfigError, match="no FP8 op for any layer of Gemma2"):
        calibrated("gemma2", write_dense)(**WEIGHTS)
    load = calibrated("deepseek_v3", write_moe)
    with pytest.raises(ConfigError, match="cannot keep latents in FP8"):
        load(**CACHE)
    load(**WEIGHTS)
    assert "cannot run this model's attention, which stays bfloat16" in caplog.text
    with pytest.raises(ConfigError, match="decoder-only models, not T5"):
        loaded(checkpoint("t5"), **WEIGHTS)
