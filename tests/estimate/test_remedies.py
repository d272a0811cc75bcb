"""Every remedy that `estimate` or start-up names is followed, and has to work."""

import re
from contextlib import closing

import pytest

from hpu_runner import ConfigError, Engine, ModelRunner, RunnerConfig
from hpu_runner.model_runner import sizing
from hpu_runner.model_runner.dry import dry_runner
from hpu_runner.ops.cpu import backend as cpu
from tests.support.checkpoints_quantized import write_quantized
from tests.support.on_card import write_variant

LIMITS = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 32}
# 11.7 GiB a layer, and heads that 1, 2, 3 and 6 ranks can share.
WIDE = {"hidden_size": 6144, "num_attention_heads": 48, "num_key_value_heads": 6}
WIDE |= {"intermediate_size": 336_000, "vocab_size": 1200}


def remedies_in(error):
    """The settings that a message names."""
    assert "It fits with " in str(error)
    return [
        {
            key: None if value == "unset" else int(value) if value.isdigit() else value
            for key, value in re.findall(r"(\w+) (\w+)(?: and |$)", remedy)
        }
        for remedy in str(error).split("It fits with ")[1].split("; or with ")
    ]


def start_dry(model, settings):
    with closing(dry_runner(RunnerConfig(model=model, **settings))) as runner:
        assert runner.stats()["steps"] == 0 and not runner.card.skipped
        assert runner.config.num_blocks * 128 >= runner.config.max_model_len


@pytest.mark.parametrize(
    ("layers", "changes", "expected"),
    [
        (20, {}, [{"tensor_parallel_size"}]),
        (20, {"num_blocks": 10**6}, [{"tensor_parallel_size", "num_blocks"}]),
        (
            7,
            {"max_num_batched_tokens": 16384},
            [{"tensor_parallel_size"}, {"max_num_batched_tokens"}],
        ),
        (2, {"num_blocks": 10**6}, [{"num_blocks"}, {"num_blocks"}]),
    ],
)
def test_on_a_card(estimate, llama, layers, changes, expected):
    model, settings = llama(**WIDE, num_hidden_layers=layers), LIMITS | changes
    result = estimate(model, new_tokens=1, **settings)
    with pytest.raises(ConfigError) as refusal:
        start_dry(model, settings)
    remedies = remedies_in(refusal.value)
    del refusal  # its traceback holds the weights

    assert not result["fits"] and result["tpot_ms"] is None
    assert result["remedies"] == remedies
    assert [set(remedy) for remedy in remedies] == expected
    for remedy in remedies:
        start_dry(model, settings | remedy)


def test_the_fewest_ranks_that_the_heads_allow(command, llama):
    result = command("estimate", model=llama(**WIDE, num_hidden_layers=30), **LIMITS)
    assert result.exit_code == 0
    assert "It fits with --tensor-parallel-size 6\n" in result.stdout  # 4 would have the room


def test_a_request_larger_than_the_cache(estimate, llama):
    model, settings = llama(num_hidden_layers=2), LIMITS | {"prompt_len": 200, "num_blocks": 1}
    result = estimate(model, **settings)
    assert "needs 2 KV blocks" in result["problem"]
    [remedy] = result["remedies"]
    assert estimate(model, **settings | remedy)["fits"]


def test_a_warmup_that_finds_no_workspace(estimate, llama, tmp_path):
    (figures := tmp_path / "figures.json").write_text(
        '{"version": 1, "figures": {"score_bytes": 5e5}}'
    )
    model, settings = llama(num_hidden_layers=2), LIMITS | {"figures": figures, "new_tokens": 1}
    result = estimate(model, **settings)
    assert not result["fits"] and "workspace" in result["problem"]
    assert result["remedies"]
    for remedy in result["remedies"]:
        assert estimate(model, **settings | remedy)["fits"]


def test_nothing_is_offered_when_nothing_works(estimate, llama):
    model = llama(**WIDE | {"num_attention_heads": 6, "head_dim": 128}, num_hidden_layers=60)
    result = estimate(model)
    assert (result["fits"], result["remedies"]) == (False, [])
    with pytest.raises(ConfigError, match="No setting makes it fit on up to 4 machines of 8 cards"):
        start_dry(model, {})


def test_more_machines_are_the_last_resort(estimate, llama):
    model = llama(intermediate_size=2**24, num_hidden_layers=2)  # 768 GiB
    settings = LIMITS | {"tensor_parallel_size": 8, "new_tokens": 1}
    result = estimate(model, **settings)
    assert result["remedies"] == [{"tensor_parallel_size": 16, "nnodes": 2}]
    assert [cards for cards, room in result["room_by_cards"].items() if room] == ["16", "32"]

    settings["tensor_parallel_size"] = 16
    on_two, on_four = estimate(model, **settings), estimate(model, **settings, nnodes=4)
    assert on_two["fits"] and on_two["settings"]["nnodes"] == 2
    assert on_two["tpot_ms"] < on_four["tpot_ms"]


@pytest.mark.parametrize("tied", [False, True])
def test_int4_is_sized_with_its_scales_and_its_head_in_int8(tmp_path, tied):
    model = write_variant("llama", tmp_path, tie_word_embeddings=tied)
    runner = ModelRunner(RunnerConfig(model=model, backend="cpu", quantization="int4"))
    stored, head = runner._checkpoint, 251 * 72
    expected = head + (stored.weight_count(runner.ranks) - head) * (4 + 8 / 32 + 32 / 256) / 8
    assert sizing.weight_bytes(stored, runner.ranks, runner.backend) == pytest.approx(
        expected, abs=1
    )


@pytest.mark.parametrize(
    ("scheme", "given", "remedy"),
    [("fp8-block", "bfloat16", "quantization int4"), ("awq", "float32", "dtype bfloat16")],
)
def test_a_checkpoints_codes_are_sized_as_a_remedy_would_keep_them(
    tmp_path, monkeypatch, scheme, given, remedy
):
    model = write_quantized("dense", scheme, tmp_path, intermediate_size=2048).quantized
    settings = {"backend": "cpu", "dtype": given, "threads": 1}
    settings |= {"max_model_len": 8, "max_num_seqs": 1, "max_num_batched_tokens": 1}
    codes = 2 * 3 * 96 * 2048  # of the MLPs, which take a byte each under the given settings
    monkeypatch.setattr(cpu, "memory_for_rank", lambda ranks: codes)
    with pytest.raises(ConfigError, match=f"fits with {remedy}"):
        Engine.from_pretrained(model, **settings)


def test_on_the_cpu(checkpoint, monkeypatch):
    settings = {"backend": "cpu", "dtype": "float32", "threads": 1, "block_size": 8}
    settings |= {"max_model_len": 8, "max_num_seqs": 1, "max_num_batched_tokens": 1}
    model = checkpoint("llama")
    monkeypatch.setattr(cpu, "memory_for_rank", lambda ranks: 2**30)
    runner = ModelRunner(RunnerConfig(model=model, **settings))
    weights = 4 * runner._checkpoint.weight_count(runner.ranks)
    monkeypatch.setattr(cpu, "memory_for_rank", lambda ranks: weights - 1)

    with pytest.raises(ConfigError) as refusal:
        Engine.from_pretrained(model, **settings)

    remedies = remedies_in(refusal.value)
    assert remedies == [{"dtype": "bfloat16"}, {"quantization": "int8"}]
    for remedy in remedies:
        with Engine.from_pretrained(model, **settings | remedy) as engine:
            assert engine.generate([[1, 2]])[0].token_ids
    for share, message in [(5, "fits with quantization int4"), (9, "No setting makes it fit")]:
        monkeypatch.setattr(cpu, "memory_for_rank", lambda ranks, share=share: weights // share)
        with pytest.raises(ConfigError, match=message):
            Engine.from_pretrained(model, **settings)
