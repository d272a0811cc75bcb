"""The three forms of a batch, and what the runner shows of its last step."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, RunnerError
from tests.support.driving import (
    SMALL,
    Transcript,
    finish,
    make_runner,
    prompt_of,
    request,
    step,
    tokens_of,
)


def test_a_chunk_yields_a_token_only_at_the_end_of_its_prompt(runner):
    a, b = request("a", [5, 6, 7], [0]), request("b", prompt_of(20), [1, 2])
    step(runner, a, a=3)
    mixed = step(runner, b, b=9, a=1)
    assert mixed.req_ids == ["b", "a"]
    assert [len(tokens) for tokens in mixed.sampled_token_ids] == [0, 1]

    last = runner.execute_model(
        ModelForwardBatch(
            finished_request_ids=["a"], new_block_ids={"b": [3]}, num_scheduled_tokens={"b": 11}
        )
    )
    alone = step(runner, request("c", prompt_of(20), [4, 5, 6]), c=20)
    assert tokens_of(last) == {"b": tokens_of(alone)["c"]}


def test_share_inputs_and_forward_meta_hold_the_last_step(runner):
    first = step(runner, request("a", prompt_of(8), [7, 3]), a=8)
    step(runner, request("b", prompt_of(20), [9, 4, 5]), b=6)
    step(runner, a=1, b=11)

    assert {name: values.tolist() for name, values in runner.share_inputs.items()} == {
        "ids_remove_padding": prompt_of(20)[6:17] + tokens_of(first)["a"],
        "block_list_encoder": [9, 4, 5],
        "block_indices_encoder": [9, 4, 5],
        "block_list_decoder": [7, 3],
        "block_indices_decoder": [3],
    }
    meta = runner.forward_meta
    assert (meta.total_batch_encoder, meta.total_batch_decoder) == (1, 1)
    assert (meta.batch_ids_encoder.tolist(), meta.batch_ids_decoder.tolist()) == ([1], [0])
    assert meta.seq_lens_encoder.tolist() == [0, 11, 0, 0]
    assert runner.stats() == {
        "steps": 3,
        "mixed_steps": 1,
        "scheduled_tokens": 26,
        "padded_tokens": 0,
        "draft_tokens": 0,
        "accepted_tokens": 0,
    }


def test_a_request_keeps_its_slot_while_others_come_and_go(runner):
    step(runner, *(request(name, [5, 6], [i]) for i, name in enumerate("abc")), a=2, b=2, c=2)
    runner.execute_model(
        ModelForwardBatch(
            finished_request_ids=["a", "never seen"],
            new_requests=[request("d", [8, 9], [0])],
            num_scheduled_tokens={"c": 1, "d": 2},
        )
    )
    assert runner.forward_meta.batch_ids_decoder.tolist() == [2]
    assert runner.forward_meta.batch_ids_encoder.tolist() == [0]


def test_nothing_to_do_is_none(runner):
    assert runner.execute_model() is None
    assert runner.execute_model([]) is None
    assert runner.execute_model(ModelForwardBatch()) is None
    assert not runner.not_need_stop()


def test_a_request_waits_for_a_block_and_then_carries_on(runner):
    expected = finish(runner, request("alone", prompt_of(5), max_tokens=12)).tokens["alone"]

    told = finish(runner, request("a", prompt_of(5), [20], max_tokens=12))
    assert told.tokens["a"] == expected[:4]
    assert runner.not_need_stop()

    finish(runner, request("a", prompt_of(5), [20, 21], max_tokens=12), transcript=told)
    assert told.tokens["a"] == expected
    assert told.reasons == {"a": "length"}
    assert not runner.not_need_stop()


@pytest.mark.parametrize("budget", [1, 2, 8])
def test_advancing_everything_keeps_to_the_budget(checkpoint, runner, budget):
    """With chunks of 8, both long prompts end in a chunk of one token."""
    requests = [
        request(name, prompt_of(length, length), range(8 * i, 8 * i + 8), logprobs=0)
        for i, (name, length) in enumerate({"a": 2, "b": 9, "c": 17}.items())
    ]
    chunked = make_runner(checkpoint("llama"), max_num_batched_tokens=budget)
    together = finish(chunked, *requests)
    for each in requests:
        assert together.logprobs[each.request_id] == finish(runner, each).logprobs[each.request_id]
    assert chunked.stats()["steps"] >= chunked.stats()["scheduled_tokens"] / budget


@pytest.mark.parametrize("cached", [0, 3, 8])
def test_a_preempted_request_joins_again_with_its_output(runner, cached):
    first = request("a", prompt_of(3), temperature=0.9, seed=3, frequency_penalty=1, max_tokens=20)
    expected = finish(runner, first).tokens["a"]
    again = Request(
        "a",
        first.prompt_token_ids,
        first.sampling_params,
        first.block_tables,
        output_token_ids=expected[:6],
        num_computed_tokens=cached,
    )
    assert finish(runner, again).tokens["a"] == expected[6:]


def test_a_prefix_can_be_read_in_the_step_that_writes_it(runner):
    shared = prompt_of(16)
    expected = finish(runner, request("b", [*shared, 9], range(40, 44), logprobs=0)).logprobs["b"]

    reader = request("b", [*shared, 9], [0, 1, 5, 6], logprobs=0)
    reader.num_computed_tokens = 16
    output = step(runner, reader, request("a", [*shared, 3, 4], [0, 1, 2]), b=1, a=18)
    assert output.logprobs["b"] == expected[0]


def test_a_copied_block_serves_as_its_original(runner):
    expected = finish(runner, request("a", prompt_of(5), [0, 1], logprobs=0)).logprobs["a"]
    fork = request("b", prompt_of(5), [7], logprobs=0)
    fork.num_computed_tokens = 4
    batch = ModelForwardBatch(
        new_requests=[fork], block_copies=[(0, 7)], num_scheduled_tokens={"b": 1}
    )
    assert runner.execute_model(batch).logprobs["b"] == expected[0]


def test_a_copy_is_made_even_when_its_batch_runs_no_token(runner):
    expected = finish(runner, request("a", prompt_of(5), [0, 1], logprobs=0)).logprobs["a"]
    assert runner.execute_model(ModelForwardBatch(block_copies=[(0, 7)])).req_ids == []
    fork = request("b", prompt_of(5), [7], logprobs=0)
    fork.num_computed_tokens = 4
    assert step(runner, fork, b=1).logprobs["b"] == expected[0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("leftover", [np.nan, 3e38])
def test_leftovers_in_free_blocks_and_the_pad_block_change_nothing(checkpoint, backend, leftover):
    runner = make_runner(checkpoint("llama"), backend=backend)
    clean = finish(runner, request("a", prompt_of(5), logprobs=3))
    runner.backend.fill_blocks(range(SMALL["num_blocks"] + 1), leftover)
    assert finish(runner, request("a", prompt_of(5), logprobs=3)).logprobs == clean.logprobs


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_request_whose_logits_go_nan_fails_alone(checkpoint, backend):
    runner = make_runner(checkpoint("llama"), backend=backend)
    good, bad = request("good", prompt_of(5), [0, 1]), request("bad", prompt_of(6, 1), [2, 3])
    expected = finish(runner, good).tokens["good"]

    told = Transcript()
    told.add(step(runner, good, bad, good=5, bad=6))
    runner.backend.fill_blocks([2], np.nan)
    output = runner.execute_model()
    assert tokens_of(output)["bad"] == []
    assert "not finite" in output.errors["bad"]
    told.add(output)
    finish(runner, transcript=told)
    assert told.tokens["good"] == expected
    assert told.reasons == {"bad": "error", "good": "length"}


def test_an_engine_can_size_the_cache_itself(checkpoint):
    runner = ModelRunner(RunnerConfig(model=checkpoint("llama"), **SMALL | {"num_blocks": None}))
    with pytest.raises(RunnerError, match="load_model"):
        runner.execute_model()
    runner.load_model()
    assert runner.cache_budget() > 100 * runner.block_bytes
    runner.allocate_cache(5)
    runner.warm_up()
    assert runner.config.num_blocks == 5
    assert len(finish(runner, request("a", [5, 6], [4, 3])).tokens["a"]) == 8


def test_a_closed_runner_maps_no_weights(checkpoint):
    def regions():  # the kilobytes of large unreserved mappings, as the weights' arena makes them
        gc.collect()
        found = re.findall(
            r"(?sm)^Size: +(\d+).*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text()
        )
        return sum(
            int(kb) for kb, flags in found if int(kb) >= 2**16 and {"wr", "nr"} <= {*flags.split()}
        )

    before = regions()
    runner = ModelRunner.from_config(RunnerConfig(model=checkpoint("llama"), backend="cpu"))
    assert regions() > before
    runner.close()
    assert regions() == before


def test_a_cache_that_is_replaced_or_closed_gives_its_memory_back(checkpoint):
    runner = ModelRunner(RunnerConfig(model=checkpoint("llama"), backend="sim"))
    runner.load_model()
    gc.collect()  # earlier tests' tensors would count as taken
    free, size = runner.backend.free_memory(), 50 * runner.block_bytes
    runner.allocate_cache(50)
    assert runner.backend.free_memory() < free - size

    # A card with room for one such cache, but not for two.
    others, free_memory = free - 3 * size // 2, runner.backend.free_memory
    runner.backend.free_memory = lambda: free_memory() - others
    runner.allocate_cache(50)
    runner.close()
    assert free_memory() > free - 2 * runner.block_bytes
