"""Quantized checkpoints, against their own libraries and against their widened twins."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from hpu_runner import ModelRunner
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.config_only import ConfigOnlyCheckpoint
from hpu_runner.models.tensor_source import TensorSource
from hpu_runner.ops.cpu.codes import CodeLayout
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import Projection
from tests import oracle
from tests.models.test_sharding import on_threads
from tests.support.against_oracle import assert_same_output, config_for, generate
from tests.support.checkpoints_quantized import (
    INPUT_MAX,
    OUTPUT_MAX,
    PROJECTIONS,
    SCHEMES,
    base_for,
    digest,
    write_quantized,
)
from tests.support.driving import prompt_of

ANY_CASES = [{"prompt": prompt_of(13), "tokens": [0] * 4}]
IN_LIBRARIES = [scheme for scheme in SCHEMES if not scheme.startswith("fastdeploy")]
MADE_BY_LIBRARY = Path(oracle.__file__).with_name("quantized")


@pytest.fixture(autouse=True)
def no_warmup(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def write(scheme, base=None, modules=PROJECTIONS):
        folder = tmp_path_factory.mktemp(scheme)
        return write_quantized(base or base_for(scheme, "moe"), scheme, folder, modules=modules)

    return write


def run(model, backend, cases=ANY_CASES, dtype="float32"):
    return generate(ModelRunner.from_config(config_for(model, backend, dtype)), cases)


def as_cases(transcript):
    logprobs = [entry.logprob for entry in transcript.logprobs["0"]]
    return [ANY_CASES[0] | {"tokens": transcript.tokens["0"], "logprobs": logprobs}]


def cases_of(pair, scheme):
    """transformers' results. It cannot read FastDeploy's files, so those are the twin's."""
    if scheme in IN_LIBRARIES:
        return oracle.expected("quantized")[scheme]
    return as_cases(run(pair(scheme).widened, "reference"))


def projections_in(spec):
    if isinstance(spec, Projection):
        yield spec
    elif dataclasses.is_dataclass(spec) or isinstance(spec, list):
        for part in spec if isinstance(spec, list) else vars(spec).values():
            yield from projections_in(part)


def projections(folder, ranks):
    model = Checkpoint(folder).specs(ranks, 16)
    return list(projections_in([model.block(index) for index in range(model.num_layers)]))


@pytest.mark.parametrize("scheme", IN_LIBRARIES)
def test_a_twin_holds_what_the_formats_own_library_unpacks(pair, scheme):
    [case] = oracle.expected("quantized")[scheme]
    assert digest(load_file(pair(scheme).widened / "model.safetensors")) == case["digest"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_ranks_codes_widen_exactly_to_its_part_of_the_twin(pair, scheme):
    for ranks in (Ranks(), Ranks.laid_out(1, 2, 1, False), Ranks.laid_out(2, 2, 2, True)):
        narrow, wide = (projections(folder, ranks) for folder in pair(scheme))
        assert sum(spec.format != "float" for spec in narrow) >= 6
        for got, want in zip(narrow, wide, strict=True):
            assert np.array_equal(got.widened(), want.weight)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_float32_gives_the_results_of_the_widened_weights(pair, scheme, backend):
    cases = cases_of(pair, scheme)
    assert_same_output(run(pair(scheme).quantized, backend, cases), cases)


def scores(model, backend, dtype, **settings):
    """The log-probabilities of a long prompt's tokens."""
    runner = ModelRunner.from_config(config_for(model, backend, dtype, **settings))
    case = {"prompt": prompt_of(100), "tokens": [0], "prompt_logprobs": True}
    return np.array([entry.logprob for entry in generate(runner, [case]).prompt_logprobs["0"]])


def share_of_allowed_error(quantized, widened):
    """In bfloat16 on `cpu`. It takes the median, since a router's near tie moves a token far."""
    errors = abs(scores(quantized, "cpu", "bfloat16") - scores(widened, "reference", "float32"))
    in_int8 = Checkpoint(quantized).info.stored_dtype in ("int4", "fp4")  # the activations
    return np.median(errors) / (0.07 if in_int8 else 0.035)  # right results reach 0.05 and 0.025


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bfloat16_on_cpu_departs_from_them_by_rounding_alone(pair, scheme):
    assert share_of_allowed_error(*pair(scheme)) < 1


@pytest.mark.parametrize("scheme", ["fp8-block", "gptq-int8", "awq", "mxfp4"])
def test_one_group_whose_scales_are_a_tenth_off_departs_further(pair, scheme, monkeypatch):
    def planted(layout, spec, arrange=CodeLayout.arrange):
        codes = arrange(layout, spec)
        codes.scales[:, -1] *= 1.1
        return codes

    monkeypatch.setattr(CodeLayout, "arrange", planted)
    assert share_of_allowed_error(*pair(scheme)) > 1


@pytest.mark.parametrize(
    ("scheme", "quantization"),
    [("fp8-block", "int4"), ("gptq-actorder", "int8"), ("mxfp4", "int8")],
)
def test_quantization_rounds_a_checkpoints_weights_as_it_does_its_twins(pair, scheme, quantization):
    narrow, wide = (scores(x, "cpu", "float32", quantization=quantization) for x in pair(scheme))
    assert np.array_equal(narrow, wide)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_card_gives_the_results_of_the_widened_weights(pair, scheme, monkeypatch):
    """Where it widens them. tests/hpu/test_fp8.py has those that it keeps."""
    monkeypatch.setattr("hpu_runner.ops.hpu.backend.HpuBackend.has_fp8", False)
    narrow, wide = (run(folder, "sim", dtype="bfloat16") for folder in pair(scheme))
    assert_same_output(narrow, as_cases(wide))


@pytest.mark.parametrize(("scheme", "dtype"), [("awq", "bfloat16"), ("gptq-int8", "float32")])
def test_4_bit_codes_choose_the_fast_kernels_on_cpu(pair, scheme, dtype, caplog):
    runner = ModelRunner.from_config(config_for(pair(scheme).quantized, "cpu", "auto"))
    assert runner.config.dtype == dtype
    assert "converts the checkpoint" not in caplog.text


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM"])
def test_what_compressed_tensors_saved_gives_transformers_results(name):
    cases = oracle.expected("quantized")[name]
    assert_same_output(run(MADE_BY_LIBRARY / name, "cpu", cases), cases)


@pytest.mark.parametrize(
    ("scheme", "whole_experts"), [("fp8-block", True), ("gptq-actorder", False), ("mxfp4", False)]
)
def test_two_ranks_give_them_too(pair, scheme, whole_experts):
    cases = cases_of(pair, scheme)

    def work(runner, _):
        return generate(runner, cases)

    for transcript in on_threads(pair(scheme).quantized, "cpu", work, 2, 1, whole_experts):
        assert_same_output(transcript, cases)


@pytest.mark.parametrize(
    ("scheme", "base", "modules"),
    [
        ("fp8-block", "deepseek_v3", PROJECTIONS),  # latent attention
        ("ct-int4-zeros", "deepseek_v2", PROJECTIONS),
        ("ct-fp8-channel", "phi3", PROJECTIONS),  # fused matrices
        ("ct-int8", "mixtral", PROJECTIONS),
        ("ct-int4", "gpt2", PROJECTIONS),  # stored as [in, out]
        ("awq", "dense", r".*\.(k_proj|up_proj)\.weight"),  # floats beside codes
        ("ct-int8", "moe", r".*(_proj|\.gate|lm_head)\.weight"),
    ],
)
def test_other_architectures_and_other_modules(pair, scheme, base, modules):
    quantized, widened = pair(scheme, base, modules)
    assert_same_output(run(quantized, "cpu"), as_cases(run(widened, "cpu")))


def test_a_quantized_table_that_is_also_the_head(tmp_path):
    def target_tables(_, settings):
        group = settings["config_groups"]["group_0"] | {"targets": ["Embedding"]}
        settings["config_groups"] = {"group_0": group}

    table = r".*embed_tokens\.weight"
    quantized, widened = write_quantized(
        "llama3", "ct-int8", tmp_path, modules=table, edit=target_tables
    )
    assert_same_output(run(quantized, "cpu"), as_cases(run(widened, "cpu")))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_of_two_ranks_reads_half_of_the_codes(pair, scheme, monkeypatch):
    view, counts = TensorSource.view, []

    class Counted:
        def __init__(self, values):
            self.values = values

        def __getitem__(self, index):
            counts.append(self.values[index].nbytes)
            return self.values[index]

    def counted(source, stored):
        is_codes = stored.dtype in ("F8_E4M3", "I8", "U8", "I32") and len(stored.shape) > 1
        return Counted(view(source, stored)) if is_codes else view(source, stored)

    def bytes_read(ranks):
        counts.clear()
        projections(pair(scheme).quantized, ranks)
        return sum(counts)

    monkeypatch.setattr(TensorSource, "view", counted)
    whole = bytes_read(Ranks())
    for rank in range(2):  # an odd size does not halve, and two ranks may share a group
        assert 0.49 < bytes_read(Ranks.laid_out(rank, 2, 1, False)) / whole < 0.52


@pytest.mark.parametrize("scheme", ["fp8-tensor", "ct-fp8-tensor", "fastdeploy"])
def test_calibrated_scales_are_read_as_the_magnitudes_that_they_stand_for(pair, scheme):
    block = Checkpoint(pair(scheme).quantized).specs(Ranks(), 16).block(1)
    attention, expert = block.attention, block.experts.experts[1]
    specs = {"q": attention.query, "k": attention.key_value.key, "v": attention.key_value.value}
    specs |= {"o": attention.output, "gate": expert.gate, "up": expert.up, "down": expert.down}
    assert {x: spec.scales.input_max for x, spec in specs.items()} == pytest.approx(INPUT_MAX)
    for role in "kv":
        assert specs[role].scales.output_max == pytest.approx(OUTPUT_MAX[role])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_config_json_alone_says_which_matrices_are_quantized_and_how(pair, scheme):
    def outline(checkpoint):
        ranks = Ranks.laid_out(1, 2, 1, False)
        kinds = [
            (x.format, x.shape, x.scales.factors.shape, n) for x, n in checkpoint.quantized(ranks)
        ]
        return checkpoint.weight_count(ranks), kinds

    quantized, widened = pair(scheme)
    assert outline(ConfigOnlyCheckpoint(quantized)) == outline(Checkpoint(quantized))
    assert Checkpoint(quantized).weight_count(Ranks()) == Checkpoint(widened).weight_count(Ranks())
