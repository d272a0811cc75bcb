import numpy as np
import pytest

from hpu_runner.models.architectures.llama import LlamaConfig
from hpu_runner.models.architectures.t5 import offset_buckets
from hpu_runner.models.rotary import rotary_table
from tests.oracle import expected

SIZES = dict.fromkeys(
    ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"],
    64,
)


@pytest.mark.parametrize("case", expected("positions")["rotary"])
def test_rotary_tables_match_far_into_the_context(case):
    config = LlamaConfig.parse(SIZES | case["config"], "config.json")
    table = rotary_table(config.rope, config.head_size, case["at"] + 1, interleaved=False)
    # A float32 angle near 8191 is itself a multiple of 5e-4.
    np.testing.assert_allclose(table.cos[-1], case["cos"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(table.sin[-1], case["sin"], rtol=0, atol=1e-3)
    assert table.cos.dtype == table.sin.dtype == np.float32


@pytest.mark.parametrize("case", expected("positions")["t5"])
def test_every_t5_offset_falls_in_the_same_bucket(case):
    assert offset_buckets(32, 128, both_ways=case["both_ways"]).tolist() == case["buckets"]
