"""What speculation would gain one sequence on a Gaudi 2, calculated on a dry simulated card."""

import json
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.card.ours import Runner
from benchmarks.card.setting import LLAMA_3_1_8B, OUR_HOST
from hpu_runner import ModelForwardBatch, Request, RunnerConfig, SamplingParams
from hpu_runner.model_runner.drafts import FROM_DRAFT_MODEL

LLAMA_3_2_1B = LLAMA_3_1_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
CONTEXT, LENGTHS = 1000, (0, 1, 3, 7, 15)


@cache
def _step_seconds():
    """By method, [LENGTHS, 3] the time of a step with so many drafts. Then a plain step's [3].

    The plain step is taken to overlap with the next, so it alone is spared the host's time.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"model": Path(scratch, "model"), "speculative_model": Path(scratch, "draft")}
        for folder, config in zip(folders.values(), (LLAMA_3_1_8B, LLAMA_3_2_1B), strict=True):
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
        runner = Runner(RunnerConfig(**folders, dtype="bfloat16", max_model_len=2048))
        runner.load_model()
    with closing(runner):
        runner.allocate_cache(16)
        runner.warm_up()
        params = SamplingParams(max_tokens=1000, ignore_eos=True)
        joining = Request("a", [7] * CONTEXT, params, range(16), num_computed_tokens=CONTEXT - 1)
        runner.execute_model(
            ModelForwardBatch(new_requests=[joining], num_scheduled_tokens={"a": 1})
        )

        def price(drafts):
            counts, by_id = {"a": 1 + len(drafts)}, {"a": drafts}
            for _ in range(2):  # in the first, the draft model catches up
                before = runner.card.times()
                runner.card.spend_host_time(drafts.count(FROM_DRAFT_MODEL) * OUR_HOST.seconds(1))
                runner.execute_model(
                    ModelForwardBatch(num_scheduled_tokens=counts, draft_token_ids=by_id)
                )
            return runner.card.times() - before

        tokens = {"ngram": 0, "draft_model": FROM_DRAFT_MODEL}
        seconds = {
            method: np.array([price([token] * length).elapsed for length in LENGTHS])
            for method, token in tokens.items()
        }
        return seconds, price([]).card


def calculated_gain(method, drafts, tokens):
    """[3] for a run whose mean step has so many drafts, and gives so many tokens."""
    seconds, plain = _step_seconds()
    return tokens * plain / [np.interp(drafts, LENGTHS, case) for case in seconds[method].T]
