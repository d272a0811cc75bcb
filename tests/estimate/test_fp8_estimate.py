"""`estimate` needs no calibration to price FP8."""

import pytest

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
ONE_REQUEST = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 64}


def test_llama_70b_fits_one_card_in_fp8(llama, estimate):
    folder = llama(**LLAMA_70B, num_attention_heads=64)
    found = estimate(folder, quantization="fp8", kv_cache_dtype="fp8", new_tokens=2, **ONE_REQUEST)
    matrices = 80 * 8192 * (3 * 28672 + 2 * 8192 + 2 * 1024)
    floats = 8192 * (2 * 128256 + 2 * 80 + 1)
    assert found["fits"]
    assert found["weights_gib"] == pytest.approx((matrices + 2 * floats) / 2**30, abs=0.01)
