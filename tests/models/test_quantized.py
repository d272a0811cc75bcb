"""Quantized checkpoints against their widened twins."""

import pytest

from hpu_runner import ModelRunner
from tests.support.against_oracle import config_for, generate
from tests.support.checkpoints_quantized import SCHEMES, base_for, write_quantized
from tests.support.driving import prompt_of

CASES = [{"prompt": prompt_of(19), "tokens": [0] * 4}]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_the_tokens_of_its_widened_weights(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    pair = write_quantized(base_for(scheme, "moe"), scheme, tmp_path)
    a, b = (generate(ModelRunner.from_config(config_for(m, "cpu")), CASES) for m in pair)
    assert a.tokens == b.tokens
