"""Submitting a step before the last one is read changes no token."""

import pytest

from hpu_runner import ModelForwardBatch
from tests.support.driving import Transcript, finish, make_runner, prompt_of, request, tokens_of


def overlapped(runner, *requests):
    told, unread = Transcript(), runner.submit(list(requests))
    while unread:
        following = runner.submit()
        told.add(unread.result())
        unread = following
    return told


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("penalty", [0, 1])
def test_tokens_and_stops_are_the_same(checkpoint, backend, penalty):
    runner = make_runner(checkpoint("llama"), backend=backend, max_num_batched_tokens=7)
    stop = finish(runner, request("a", prompt_of(4))).tokens["a"][3]
    requests = [
        request("a", prompt_of(4), range(4), stop_token_ids=[stop]),
        request("b", prompt_of(19, 1), range(4, 8), temperature=1, seed=1, min_tokens=2),
        request("c", prompt_of(2, 2), range(8, 12), max_tokens=1),
        request("d", prompt_of(3, 3), range(12, 16), max_tokens=14, frequency_penalty=penalty),
    ]
    expected, told = finish(runner, *requests), overlapped(runner, *requests)
    assert (told.tokens, told.reasons) == (expected.tokens, expected.reasons)
    assert told.reasons["a"] == "stop"
    assert not runner.not_need_stop()


def test_a_late_token_never_reaches_the_next_holder_of_its_slot(runner):
    newcomer = request("b", prompt_of(5, 1), [2, 3])
    expected = finish(runner, newcomer).tokens["b"]

    first = runner.submit([request("a", prompt_of(5), [0, 1])])
    newcomer.output_token_ids, newcomer.num_computed_tokens = expected[:1], 5
    second = runner.submit(
        ModelForwardBatch(
            finished_request_ids=["a"], new_requests=[newcomer], num_scheduled_tokens={"b": 1}
        )
    )
    assert tokens_of(first.result()) == {}
    assert tokens_of(second.result()) == {"b": expected[1:2]}
    assert finish(runner).tokens["b"] == expected[2:]


def test_results_can_be_asked_for_late_twice_and_out_of_order(runner):
    expected = finish(runner, request("a", prompt_of(5), max_tokens=4)).tokens["a"]
    decode = ModelForwardBatch(num_scheduled_tokens={"a": 1})
    steps = [runner.submit([request("a", prompt_of(5), max_tokens=4)])]
    steps += [runner.submit(decode) for _ in range(3)]
    assert runner.submit(decode) is None  # it has ended, though nobody has been told
    assert [tokens_of(step.result())["a"][0] for step in reversed(steps)] == expected[::-1]
    assert steps[-1].result().finish_reasons == {"a": "length"}
    assert not runner.not_need_stop()


def test_an_old_result_does_not_drop_the_next_holder_of_its_id(runner):
    old = runner.submit([request("a", prompt_of(5), max_tokens=1)])
    old.result()
    new = runner.submit([request("a", prompt_of(5), max_tokens=1), request("b", [5], [20])])
    both = ModelForwardBatch(num_scheduled_tokens={"a": 1, "b": 1})
    runner.submit(both)
    runner.submit(both)  # reads the step in which the new "a" ends
    old.result()
    assert list(tokens_of(runner.execute_model(both))) == ["b"]
    assert new.result().finish_reasons == {"a": "length"}


def test_a_result_that_is_never_asked_for_frees_its_slots_with_the_next(runner):
    for name in "abcdef":  # more than there are slots
        runner.submit([request(name, prompt_of(5), [0], max_tokens=1)])
        runner.execute_model([request("other", prompt_of(5), [1], max_tokens=1)])
        assert not runner.not_need_stop()
