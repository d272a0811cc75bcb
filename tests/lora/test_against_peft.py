"""One batch of three adapters and the base model gives what PEFT gives for each alone."""

import numpy as np
import pytest

from hpu_runner import Engine, SamplingParams
from tests.oracle import expected
from tests.support.adapters import write_adapters
from tests.support.checkpoints_quantized import write_quantized

LIMITS = {"dtype": "float32", "max_model_len": 48, "max_num_batched_tokens": 24, "threads": 2}


def generate(model, adapters, cases, **settings):
    with Engine.from_pretrained(model, lora_modules=adapters, **LIMITS | settings) as engine:
        params = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=0)
        each = [params.replace(lora=case["lora"]) for case in cases]
        return engine.generate([case["prompt"] for case in cases], each)


def assert_as_peft(results, cases):
    assert [result.token_ids for result in results] == [case["tokens"] for case in cases]
    wanted = [case["logprobs"] for case in cases]
    np.testing.assert_allclose([result.logprobs for result in results], wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", expected("lora"))
def test_tokens_and_log_probabilities(adapted, name, backend):
    cases = expected("lora")[name]
    assert_as_peft(generate(*adapted(name), cases, backend=backend), cases)


def test_each_adapter_changes_the_tokens(adapted):
    cases = expected("lora")["llama"][1:]
    results = generate(*adapted("llama"), [case | {"lora": None} for case in cases], backend="cpu")
    assert all(x.token_ids != case["tokens"] for x, case in zip(results, cases, strict=True))


def test_two_ranks_split_fused_projections_and_load_while_serving(adapted):
    (model, adapters), cases = adapted("phi3"), expected("lora")["phi3"]
    settings = LIMITS | {"threads": 1, "tensor_parallel_size": 2, "max_lora_rank": 17}
    with Engine.from_pretrained(model, backend="cpu", max_loras=2, **settings) as engine:
        with pytest.raises(ValueError, match="another model"):
            engine.load_lora("plain", adapted("llama")[1]["plain"])
        for name, folder in [("plain", adapters["few"]), *adapters.items()]:
            engine.load_lora(name, folder)
        params = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=0)
        each = [params.replace(lora=case["lora"]) for case in cases]
        assert_as_peft(engine.generate([case["prompt"] for case in cases], each), cases)


def test_over_a_quantized_checkpoint(tmp_path):
    """It gives what its widened twin gives, whose path PEFT's values hold."""
    model, twin = write_quantized("dense", "awq", tmp_path)
    adapters, cases = write_adapters(twin, tmp_path), expected("lora")["llama"]
    wanted = generate(twin, adapters, cases, backend="reference")
    cases = [
        c | {"tokens": x.token_ids, "logprobs": x.logprobs}
        for c, x in zip(cases, wanted, strict=True)
    ]
    assert_as_peft(generate(model, adapters, cases, backend="reference"), cases)
