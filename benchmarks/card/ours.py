"""Our side: the engine's scheduler and loop, and a runner on a dry simulated card."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.card.setting import (
    CACHE_TOKENS,
    LAYERS,
    LLAMA_3_1_8B,
    MAX_MODEL_LEN,
    MAX_NUM_SEQS,
    OUR_HOST,
)
from benchmarks.card.traffic import Users
from hpu_runner import Engine, ModelForwardBatch, Request, RunnerConfig, SamplingParams
from hpu_runner.engine.engine import _make_scheduler
from hpu_runner.engine.loop import StepLoop
from hpu_runner.engine.ranks.replicas import Replicas
from hpu_runner.engine.ranks.solo import Solo
from hpu_runner.engine.task import Task
from hpu_runner.model_runner.dry import DryRunner
from hpu_runner.ops.sim.card import Times
from tests.support.on_card import write_variant

BLOCK_SIZE, MAX_NUM_BATCHED_TOKENS = 128, 2048


class Runner(DryRunner):
    """Charges the host for each step, and refuses to price a step that the card got wrong."""

    def submit(self, batch=None):
        joining = sum(len(request.prompt_token_ids) for request in batch.new_requests)
        self.card.spend_host_time(OUR_HOST.seconds(len(batch.num_scheduled_tokens), joining))
        pending = super().submit(batch)
        if failed := self.card.skipped + self.card.gave_nan:
            raise RuntimeError(f"launches failed on the card: {dict(failed)}")
        return pending


class _Lent(Solo):
    """A single rank whose runner is already warm."""

    def __init__(self, runner):
        self.runner = runner


def start(block_size=BLOCK_SIZE):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_1_8B))
        config = RunnerConfig(
            model=folder,
            dtype="bfloat16",
            max_model_len=MAX_MODEL_LEN,
            max_num_seqs=MAX_NUM_SEQS,
            max_num_batched_tokens=MAX_NUM_BATCHED_TOKENS,
            block_size=block_size,
            num_blocks=CACHE_TOKENS // block_size,
            enable_prefix_caching=True,
            enable_overlap=True,
        )
        runner = Runner(config)
        runner.load_model()
    runner.allocate_cache()
    runner.warm_up()
    return runner


class Step(NamedTuple):
    launches: int
    times: Times
    pairs: float  # of a query and a key, scored in one layer


def one_step(runner, rows):
    """`rows` alone on an idle card. Decode rows are priced in the step after they join."""
    card, blocks, params = runner.card, itertools.count(), SamplingParams(ignore_eos=True)
    decoding = all(row.tokens == 1 for row in rows)
    requests = [
        Request(
            f"row {index}",
            [7] * (row.cached - 1 if decoding else row.cached + row.tokens),
            params,
            list(itertools.islice(blocks, -(-(row.cached + row.tokens) // BLOCK_SIZE))),
            output_token_ids=[7] * decoding,
            num_computed_tokens=row.cached - decoding,
        )
        for index, row in enumerate(rows)
    ]
    counts = {each.request_id: row.tokens for each, row in zip(requests, rows, strict=True)}
    batch = ModelForwardBatch(new_requests=requests, num_scheduled_tokens=counts)
    if decoding:
        runner.execute_model(batch)
        batch = ModelForwardBatch(num_scheduled_tokens=counts)
    before, launches, pairs = card.times(), card.counters()["launches"], card.attention_scores
    runner.execute_model(batch)
    times, launches = card.times() - before, card.counters()["launches"] - launches
    step = Step(launches, times, (card.attention_scores - pairs) / LAYERS)
    runner.execute_model(ModelForwardBatch(finished_request_ids=list(counts)))
    return step


class Served(NamedTuple):
    """Times are [3], from the start."""

    seconds: np.ndarray
    token_times: list[np.ndarray]  # each user's [tokens, 3]
    steps: list[tuple[int, Times]]  # as each step was read: the tokens that it gave, and the times


def serve(runner, turns, *, overlap=True, sampled=False):
    """With an empty prefix cache."""
    drawing = {"temperature": 0.7, "top_p": 0.9, "seed": 0} if sampled else {"temperature": 0}
    card, users, began = runner.card, Users(turns), runner.card.times()
    token_times, steps, last_output = [[] for _ in turns], [], None

    class Answer(Task):
        def __init__(self, turn):
            params = SamplingParams(max_tokens=turn.answer, ignore_eos=True, **drawing)
            super().__init__(Request("", turn.prompt, params), len(turn.prompt) + turn.answer)
            self.turn = turn

        def advance(self, run, sampled, output, runner_id):
            nonlocal last_output
            if output is not last_output:
                last_output = output
                steps.append((sum(map(len, output.sampled_token_ids)), card.times() - began))
            if runner_id in output.errors:
                raise RuntimeError(output.errors[runner_id])
            run.tokens += sampled
            token_times[self.turn.user] += [steps[-1][1].host_clock] * len(sampled)
            return [] if runner_id in output.finish_reasons else None

    def tasks():
        while users.unsent:
            yield from map(Answer, users.ready())
            yield None

    runner.config = runner.config.replace(enable_overlap=overlap)
    loop = StepLoop(_Lent(runner), Replicas([_make_scheduler(runner, sized_by_user=True)]))
    for _, answer in loop.run(tasks()):
        users.answered(answer.turn)
    asked = [sum(turn.answer for turn in each) for each in turns]
    assert [len(times) for times in token_times] == asked
    return Served((card.times() - began).elapsed, [*map(np.array, token_times)], steps)


def waits_a_step(ranks):
    """Rank 0's, in decode. Call it in a fresh process.

    A dry card's collectives never wait, so this runs real ranks with a tiny model. The count does
    not depend on the model's width. tests/sim/test_ranks.py holds it equal to that under Paddle's
    own process group, whose store would listen on every interface.
    """
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    limits = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 128}
    with tempfile.TemporaryDirectory() as folder:
        model = write_variant("llama", Path(folder) / "model", **sizes)
        with Engine.from_pretrained(
            model, backend="sim", tensor_parallel_size=ranks, enable_overlap=True, **limits
        ) as engine:

            def waits(tokens):
                before = engine.stats()["device"]["host_syncs"]
                engine.generate([[5, 6, 7]], SamplingParams(max_tokens=tokens, ignore_eos=True))
                return engine.stats()["device"]["host_syncs"] - before

            _, short, long = waits(4), waits(4), waits(12)
    return (long - short) / 8
