"""Valid and invalid batches in any order, against a model of the runner that keeps plain lists."""

from dataclasses import dataclass, field, replace
from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from hpu_runner import ModelForwardBatch, Request, RequestError
from tests.support.driving import finish, make_runner, prompt_of, request, tokens_of

BLOCK, SLOTS, BUDGET, NEW = 4, 3, 12, 6
LIMITS = {"block_size": BLOCK, "num_blocks": 20, "max_num_seqs": SLOTS, "max_model_len": 32}
NAMES = "abcd"


def blocks_of(name):
    return list(range(5 * NAMES.index(name), 5 * NAMES.index(name) + 5))


def original(name):
    i = NAMES.index(name)
    options = {"temperature": 0.7 * (i % 2), "seed": i, "presence_penalty": i // 2}
    return request(name, prompt_of(1 + 4 * i, i), blocks_of(name), max_tokens=NEW, **options)


@dataclass(frozen=True)
class Known:
    output: tuple = ()
    computed: int = 0
    blocks: int = 0


@dataclass
class Model:
    running: dict = field(default_factory=dict)
    saved: dict = field(default_factory=dict)  # the output of those that were preempted

    def after(self, leave, join, grow, run):
        """The model once a batch's changes are made, or None if the batch is invalid."""
        running, saved = dict(self.running), dict(self.saved)
        for name in leave & running.keys():
            saved[name] = running.pop(name).output
        if join & running.keys() or len(join) + len(running) > SLOTS:
            return None
        running |= {name: Known(saved.pop(name, ()), blocks=1) for name in join}
        if not (grow | run.keys()) <= running.keys() or sum(run.values()) > BUDGET:
            return None
        if any(running[name].blocks > 1 for name in grow):  # it has these blocks already
            return None
        running |= {name: replace(running[name], blocks=5) for name in grow}
        model = Model(running, saved)
        return model if all(1 <= n <= model.ready(name) for name, n in run.items()) else None

    def length(self, name):
        return len(original(name).prompt_token_ids) + len(self.running[name].output)

    def ready(self, name):
        known = self.running[name]
        return min(self.length(name), known.blocks * BLOCK) - known.computed


def test_the_runner_follows_its_model(checkpoint):
    oracle = make_runner(checkpoint("llama"), **LIMITS)
    alone = cache(lambda name: finish(oracle, original(name)).tokens[name])
    runner = make_runner(checkpoint("llama"), max_num_batched_tokens=BUDGET, **LIMITS)
    some = st.sets(st.sampled_from(NAMES), max_size=1)
    outcomes = {"refused": 0, "ended": 0, "accepted": 0}

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            runner.execute_model(ModelForwardBatch(finished_request_ids=list(NAMES)))
            self.model = Model()

        # Hypothesis switches rules off at random, so from an empty runner few requests would end.
        @initialize(names=st.sets(st.sampled_from(NAMES), max_size=SLOTS), times=st.integers(0, 8))
        def under_way(self, names, times):
            for name in sorted(names):
                self.join(name)
            self.advance(4, times)

        @rule(
            leave=some,
            join=some,
            grow=some,
            run=st.dictionaries(st.sampled_from(NAMES), st.integers(0, 9), max_size=2),
        )
        def anything(self, leave, join, grow, run):
            self.send(leave, join, grow, run)

        @rule(name=st.sampled_from(NAMES))
        def join(self, name):
            self.send(set(), {name}, set(), {})

        @rule(chunk=st.integers(1, 4), times=st.integers(1, 5))
        def advance(self, chunk, times):
            for _ in range(times):
                model = self.model
                stuck = {name for name in model.running if not model.ready(name)}
                run = {name: min(chunk, model.ready(name)) for name in model.running.keys() - stuck}
                self.send(set(), set(), stuck, dict(sorted(run.items())))

        @rule(name=st.sampled_from(NAMES), count=st.integers(1, 4), wrong=st.integers(0, 4))
        def draft(self, name, count, wrong):
            """The drafts before the one at `wrong` are right."""
            known = self.model.running.get(name)
            if not (known and known.output and known.computed + 1 == self.model.length(name)):
                return
            if not (room := known.blocks * BLOCK - known.computed):
                return
            rest = alone(name)[len(known.output) :]
            drafts = [token ^ (at == wrong) for at, token in enumerate(rest[:count])]
            batch = ModelForwardBatch(
                num_scheduled_tokens={name: 1 + len(drafts)}, draft_token_ids={name: drafts}
            )
            new = rest[: min(1 + count, 1 + wrong, room)]
            assert tokens_of(runner.execute_model(batch)) == {name: new}
            outcomes["accepted"] += len(new) - 1
            self.model.running[name] = Known(
                (*known.output, *new), known.computed + len(new), known.blocks
            )
            if new == rest:
                del self.model.running[name]

        def send(self, leave, join, grow, run):
            before = self.model
            outputs = before.saved | {name: known.output for name, known in before.running.items()}
            batch = ModelForwardBatch(
                finished_request_ids=sorted(leave),
                new_requests=[self.joining(name, outputs.get(name, ())) for name in join],
                new_block_ids={name: blocks_of(name)[1:] for name in grow},
                num_scheduled_tokens=run,
            )
            if (model := before.after(leave, join, grow, run)) is None:
                outcomes["refused"] += 1
                with pytest.raises(RequestError):
                    runner.execute_model(batch)
                return
            self.model, output = model, runner.execute_model(batch)
            tokens, ended = {name: self.run(name, count) for name, count in run.items()}, {}
            for name in run:
                if len(model.running[name].output) == NEW:
                    del model.running[name]
                    ended[name] = "length"
                    outcomes["ended"] += 1
            assert (output and (tokens_of(output), output.finish_reasons)) == (
                (tokens, ended) if run else None
            )

        def joining(self, name, output):
            first = original(name)
            return Request(
                name,
                first.prompt_token_ids,
                first.sampling_params,
                blocks_of(name)[:1],
                output_token_ids=output,
            )

        def run(self, name, count):
            known = self.model.running[name]
            through = known.computed + count == self.model.length(name)
            new = [alone(name)[len(known.output)]] if through else []
            self.model.running[name] = Known(
                (*known.output, *new), known.computed + count, known.blocks
            )
            return new

        @invariant()
        def knows_whether_anything_runs(self):
            assert runner.not_need_stop() == bool(self.model.running)

    quick = settings(
        max_examples=100, stateful_step_count=30, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(Machine, settings=quick)
    assert min(outcomes.values()) > 10
