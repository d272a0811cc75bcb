"""Requests may share blocks as long as none puts another text where a neighbour's is."""

from dataclasses import replace

import numpy as np
import pytest

from hpu_runner import ModelForwardBatch, RequestError
from tests.support.driving import finish, make_runner, prompt_of, request, step, tokens_of


def test_a_shared_block_may_be_computed_again(runner):
    """FastDeploy does so with the last block of a prompt that is wholly in its prefix cache."""
    (expected,) = step(runner, request("a", prompt_of(16), [0, 1, 2]), a=16).sampled_token_ids
    again = [
        replace(request(name, prompt_of(16), [0, 1, own]), num_computed_tokens=8)
        for name, own in (("b", 3), ("c", 4))
    ]
    assert tokens_of(step(runner, *again, b=8, c=8)) == {"b": expected, "c": expected}


def test_only_the_first_to_go_on_in_a_shared_block_may(runner):
    step(runner, request("a", prompt_of(5), [0]), a=4)
    step(runner, replace(request("b", [*prompt_of(4), 3], [0]), num_computed_tokens=4), b=1)
    with pytest.raises(RequestError, match="what request 'b' has in block 0") as refusal:
        step(runner, a=1)
    assert refusal.value.request_id == "a"


def test_a_block_that_two_hold_is_refused_when_the_second_reaches_it(runner):
    runner.execute_model(
        [request("a", prompt_of(6), [0, 2]), request("b", prompt_of(3, 1), [1, 2])]
    )
    for _ in range(5):
        runner.execute_model()
    with pytest.raises(RequestError, match="has in block 2"):
        runner.execute_model()


def test_tokens_that_are_not_yet_read_are_compared_too(runner):
    def three_steps(*forced):
        joining = [
            request(name, prompt_of(7), [0, own], allowed_token_ids=[token], max_tokens=3)
            for own, (name, token) in enumerate(zip("ab", forced, strict=True), 1)
        ]
        steps = [runner.submit(batch) for batch in (joining, None, None)]
        return tokens_of(steps[-1].result())

    assert three_steps(20, 20) == {"a": [20], "b": [20]}
    with pytest.raises(RequestError, match="has in block 0"):
        three_steps(20, 21)


@pytest.mark.parametrize("model", ["bert", "t5"])
def test_source_texts_share_a_block_only_if_they_are_equal_to_the_end(checkpoint, model):
    runner = make_runner(checkpoint(model))
    start = runner.model_info.decoder_start_token_id
    first, second = ([*prompt_of(8), last, start or 0] for last in (20, 21))
    with pytest.raises(RequestError, match="has in block 0"):
        runner.execute_model([request("a", first, [0, 1]), request("b", second, [0, 2])])
    equal = runner.execute_model([request("a", first, [0, 1]), request("b", first, [0, 2])])
    assert equal.req_ids == ["a", "b"]


def test_a_leaving_request_hands_its_blocks_on_in_the_same_batch(runner):
    expected = finish(runner, request("b", prompt_of(5, 1), max_tokens=1)).tokens
    step(runner, request("a", prompt_of(5)), a=5)
    batch = ModelForwardBatch(
        finished_request_ids=np.array(["a"]),
        new_requests=np.array([request("b", np.array(prompt_of(5, 1)))]),
        num_scheduled_tokens={"b": 5},
    )
    assert tokens_of(runner.execute_model(batch)) == expected
