"""The `hpu` back end on two simulated cards, with the process group that it uses on Gaudis."""

import pytest

from hpu_runner import SamplingParams
from tests.oracle import expected
from tests.support.on_card import card_engine

LIMITS = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}


def test_two_ranks_wait_once_a_step(checkpoint, monkeypatch):
    case = min(expected("greedy")["llama"], key=lambda case: len(case["prompt"]))

    def run(process_group):
        monkeypatch.setenv("HPU_RUNNER_SIM_PROCESS_GROUP", process_group)
        with card_engine(checkpoint("llama"), tensor_parallel_size=2, **LIMITS) as engine:
            params = SamplingParams(max_tokens=4, ignore_eos=True)
            (result,) = engine.generate([case["prompt"]], params)
            assert result.token_ids == case["tokens"][:4]
            return engine.stats()

    stats = run("1")
    assert stats["device"]["host_syncs"] == stats["steps"]
    assert run("0")["device"] == pytest.approx(stats["device"])  # the default costs the same
