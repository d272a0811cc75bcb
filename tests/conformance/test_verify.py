"""`hpu-runner verify` passes a right back end, and fails one that has been broken."""

import json
from dataclasses import replace

import numpy as np
import paddle
import pytest
from click.testing import CliRunner

from hpu_runner import DeviceError, Engine
from hpu_runner.cli.main import main
from hpu_runner.model_runner import drafts, results
from hpu_runner.model_runner.features.bitmasks import Bitmasks
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu.backend import CpuBackend
from hpu_runner.ops.reference.backend import ReferenceBackend
from hpu_runner.ops.sim.backend import SimBackend
from hpu_runner.ops.specs import Span
from hpu_runner.verify import device, run
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.ops import check_op
from hpu_runner.verify.unproven import unproven
from hpu_runner.verify.workload import Text, Workload
from tests.support.adapters import write_adapter
from tests.support.checkpoints_quantized import gptq, write_quantized
from tests.support.on_card import write_variant

SMALL = "--block-size 8 --max-model-len 64 --max-num-seqs 4 --max-num-batched-tokens 16"
BY_NAME = {case.name: case for case in CASES}


@pytest.fixture(autouse=True)
def two_cases(monkeypatch):
    """test_ops.py runs them all."""
    monkeypatch.setattr(run, "CASES", [BY_NAME["add"], BY_NAME["MLP: gated silu"]])


def verify(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


def outcome(folder, backend="sim"):
    """The exit status, and the checks' names by their status."""
    result = verify("--json", "--backend", backend, "--model", folder, *SMALL.split())
    report = json.loads(result.stdout)
    assert report["passed"] == (result.exit_code == 0)
    names = {"passed": set(), "failed": set(), "not checked": set()}
    for check in report["ops"] + report["model"] + report["device"]:
        names[check["status"]].add(check["name"])
    return result.exit_code, names


def test_it_allows_for_the_int8_activations_that_4_bit_codes_meet_on_cpu(tmp_path):
    def add_outlier(tensors, _):  # as trained models have
        for name, values in tensors.items():
            if name.endswith("layernorm.weight"):
                values[3] *= 4

    folder = write_quantized("dense", gptq(group=-1), tmp_path, edit=add_outlier).quantized
    assert not outcome(folder, "cpu")[1]["failed"]


@pytest.mark.parametrize("strength", [1, 0.8])
def test_it_serves_the_adapters_and_catches_a_weak_one(monkeypatch, checkpoint, tmp_path, strength):
    def seat(self, seat, adapter, right=CpuBackend.seat_adapter):
        weaker = {key: x._replace(scale=strength * x.scale) for key, x in adapter.items()}
        right(self, seat, weaker)

    monkeypatch.setattr(CpuBackend, "seat_adapter", seat)
    monkeypatch.setattr(run, "CASES", [BY_NAME["lora: gated mlp"]])
    adapters = {"a": write_adapter("plain", checkpoint("llama"), tmp_path)}
    settings = {"backend": "cpu", "max_model_len": 32, "lora_modules": adapters}
    report = run.verify({"model": checkpoint("llama"), **settings})
    status = {check.name: check.status for check in report.ops + report.model}
    wanted = "passed" if strength == 1 else "failed"
    assert status["lora: gated mlp"] == status["log-probabilities"] == wanted


def change(monkeypatch, method, wrapper):
    original = getattr(SimBackend, method)
    monkeypatch.setattr(SimBackend, method, lambda *a, **k: wrapper(original, *a, **k))


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("llama", "greedy tokens"),
        ("t5", "greedy tokens"),
        ("bert", "embeddings"),
        ("bert-rerank", "scores"),
    ],
)
@pytest.mark.parametrize("backend", ["sim", "cpu"])
def test_a_right_back_end_passes(checkpoint, backend, name, result):
    status, names = outcome(checkpoint(name), backend)
    assert (status, names["failed"]) == (0, set())
    assert {"add", result} <= names["passed"]
    assert names["not checked"] == (set() if backend == "sim" else set(device.NAMES))


@pytest.mark.parametrize(
    ("name", "result"), [("qwen3-embed", "embeddings"), ("distilbert-classify", "scores")]
)
def test_a_decoder_that_embeds_and_a_classifier_pass(checkpoint, name, result):
    status, names = outcome(checkpoint(name), "cpu")
    assert status == 0 and result in names["passed"]


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_without_a_tokenizer_the_texts_bytes_are_its_tokens(tmp_path, name):
    result = verify("--backend", "cpu", "--model", write_variant(name, tmp_path), *SMALL.split())
    assert result.exit_code == 0
    assert "there is no tokenizer" in result.stdout


@pytest.mark.parametrize("name", ["qwen3_moe", "t5", "bert-rerank"])
def test_the_requests_fit_the_smallest_limits(checkpoint, name):
    limits = "--max-model-len 4 --max-num-seqs 1 --max-num-batched-tokens 3 --num-blocks 1"
    result = verify("--backend", "cpu", "--model", checkpoint(name), *limits.split())
    assert result.exit_code == 0, result.output


def test_ranks_that_a_model_cannot_use_are_refused_for_that_reason(checkpoint):
    result = verify("--backend", "cpu", "--model", checkpoint("bert"), "--tensor-parallel-size", 2)
    assert result.exit_code == 2
    assert "BertModel" in result.stderr


def test_the_report_says_what_was_not_checked_and_what_is_unproven():
    result = verify("--backend", "sim", "--block-size", 8)
    assert result.exit_code == 0
    for text in ("paddlepaddle: 3.", "needs --model", "block size 8", "pad block"):
        assert text in result.stdout
    assert result.stdout.endswith("2 passed, 0 failed, 4 not checked\n")


def test_only_sizes_that_the_vendor_never_tested_are_unproven():
    assert not any("size" in line for line in unproven(64, [128]) + unproven(128, []))
    assert "head size 80" in unproven(128, [80])[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend reference", "choose cpu, hpu or sim"),
        ("--backend sim --dtype float32", "cannot run float32"),
        ("--backend hpu", "intel_hpu plugin"),
    ],
)
def test_bad_usage_is_not_a_failed_check(arguments, message):
    result = verify(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_wrong_op_fails_its_case_and_the_model(checkpoint, monkeypatch):
    def swapped(mlp, backend, spec):
        return mlp(backend, replace(spec, gate=spec.up, up=spec.gate))

    change(monkeypatch, "mlp", swapped)
    status, names = outcome(checkpoint("llama"))
    assert status == 1
    assert {"MLP: gated silu", "greedy tokens"} <= names["failed"]
    assert "add" in names["passed"]


def test_a_mask_that_is_lost_on_its_way_fails_the_run(checkpoint, monkeypatch):
    monkeypatch.setattr(Bitmasks, "add_sampling", lambda self, prepared: None)
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        opened = Checkpoint.open(checkpoint("llama"))
        with pytest.raises(DeviceError, match="regex"):
            Workload(engine, opened.info, Text.for_model(opened)).exercise()


def test_an_op_that_throws_is_reported(checkpoint, monkeypatch):
    change(monkeypatch, "mlp", lambda *_: lambda x: paddle.multiply(x, x))
    status, names = outcome(checkpoint("llama"))
    assert (status, names["failed"]) == (1, {"MLP: gated silu", "serving"})


@pytest.mark.parametrize(
    ("stray", "failed"),
    [
        (lambda x, calls: x * float(calls), {"recipes"}),
        (lambda x, calls: x.numpy(), {"host syncs"}),
        (lambda x, calls: x.flip(0), {"CPU fallbacks", "host syncs"}),
    ],
)
def test_a_stray_op_fails_its_counter(checkpoint, monkeypatch, stray, failed):
    def wasteful(sample, backend, logits, output):
        stray(logits, backend.counters()["launches"])
        return sample(backend, logits, output)

    change(monkeypatch, "sample", wasteful)
    status, names = outcome(checkpoint("llama"))
    assert (status, names["failed"]) == (1, failed)


def spec_with(**changes):
    return lambda method, spec: method(replace(spec, **changes))


def ignoring(option, value):
    def sample(method, logits, output):
        setattr(output.sampling, option, np.full_like(getattr(output.sampling, option), value))
        return method(logits, output)

    return sample


def padding_into_block_0(upload, step):
    padding = step.meta.cache_slots == step.meta.cache_slots.max()
    if step.meta.decode.total_batch > len(step.meta.decode.slots):
        step.meta.cache_slots[padding] = step.meta.cache_slots[0, 0]
    upload(step)


@pytest.mark.parametrize(
    ("name", "method", "fault"),
    [
        ("RMS norm", "add_norm", spec_with(eps=1e-6)),
        ("LayerNorm", "add_norm", spec_with(centered=False)),
        ("experts", "experts", spec_with(normalize=False)),
        ("experts: routing bias, one rank's share", "experts", spec_with(routing_bias=None)),
        ("attention: grouped heads, rotary", "attention", spec_with(rotary=None)),
        ("attention: grouped heads, rotary", "attention", spec_with(cache_layer=0)),
        ("attention: grouped heads, rotary", "attention", spec_with(scale=0.1)),
        ("attention: position bias", "attention", spec_with(position_bias=None)),
        ("attention: after a source", "attention", spec_with(span=Span.SOURCE)),
        ("attention: no rotary, biases", "upload", padding_into_block_0),
        (
            "attention: no rotary, biases",
            "upload",
            lambda upload, step: upload(replace(step, block_copies=step.block_copies[:0])),
        ),
        ("sampler: top-k", "sample", ignoring("top_k", 0)),
        ("sampler: top-p", "sample", ignoring("top_p", 1)),
        ("sampler: min-p", "sample", ignoring("min_p", 0)),
        ("sampler: penalties", "sample", ignoring("repetition_penalty", 1)),
        ("sampler: penalties", "sample", ignoring("presence_penalty", 0)),
        ("sampler: penalties", "sample", ignoring("frequency_penalty", 0)),
    ],
)
def test_a_small_fault_shows_even_at_the_tolerance_of_bfloat16(name, method, fault):
    def create(options):
        backend = ReferenceBackend(options)
        right = getattr(backend, method)
        setattr(backend, method, lambda *arguments: fault(right, *arguments))
        return backend

    check = check_op(BY_NAME[name], create, BackendOptions(limits_for(16), "bfloat16"))
    assert check.status == "failed"
    assert "where the reference has" in check.detail


@pytest.mark.parametrize(
    ("in_warmup", "in_all", "status"), [(9, 9, "passed"), (9, 10, "failed"), (0, 0, "not checked")]
)
def test_recipes_on_a_gaudi_are_judged_by_the_plugins_files(in_warmup, in_all, status):
    assert device.from_recipe_files(in_warmup, in_all, steps=5)[0].status == status


def test_a_draft_that_is_accepted_wrongly_fails(checkpoint, monkeypatch):
    def verified():
        flags = [*SMALL.split(), "--speculative-model", checkpoint("llama3")]
        report = json.loads(verify("--json", "--model", checkpoint("llama"), *flags).stdout)
        return {check["name"]: check["status"] for check in report["model"]}

    statuses = verified()
    assert statuses["drafts"] == statuses["greedy tokens"] == "passed"

    def accept_all(table, slots, positions, sampled):
        return drafts.verify(table, slots, positions, table.tables.token_ids[slots, positions])

    monkeypatch.setattr(results, "verify", accept_all)
    monkeypatch.setattr(run.Workload, "exercise", lambda self: None)  # its regex would tell first
    assert verified()["greedy tokens"] == "failed"
