"""A bad batch names its cause and changes nothing. So does a configuration that cannot work."""

import numpy as np
import paddle
import pytest

from hpu_runner import (
    ConfigError,
    ModelForwardBatch,
    ModelRunner,
    Request,
    RequestError,
    RunnerConfig,
    SamplingParams,
)
from tests.support.driving import Transcript, finish, make_runner, prompt_of, request, step


def joining(*requests, **scheduled):
    return {"new_requests": requests, "num_scheduled_tokens": {"a": 1} | scheduled}


FLOATS = paddle.to_tensor([1.5], place=paddle.CPUPlace())
BAD_BATCHES = {
    "prompt is empty": joining(request("x", [])),
    "129 tokens is too long": joining(request("x", prompt_of(129))),
    "no room for a new token": joining(request("x", prompt_of(128))),
    "token 9999 in prompt_token_ids is outside": joining(request("x", [1, 9999])),
    "token -1 in prompt_token_ids is outside": joining(request("x", [-1])),
    "prompt_token_ids must be whole numbers": joining(request("x", [1.5])),
    "output_token_ids must be whole": joining(Request("x", [1], output_token_ids=FLOATS)),
    "token_type_ids must be whole": joining(Request("x", [1], token_type_ids=FLOATS)),
    "'x': block ids must be whole": joining(Request("x", [1], block_tables=FLOATS)),
    "block 30 is in its table twice": joining(request("x", [1], [30, 31, 30])),
    "block 2 is in its table twice": {
        "new_requests": [request("x", [1], [2])],
        "new_block_ids": {"x": [2]},
    },
    "what request 'a' has in block 0": {
        "new_requests": [request("x", [1, 2], [0])],
        "num_scheduled_tokens": {"x": 2},
    },
    "has in block 30": joining(request("x", [1], [30]), request("y", [2], [30]), x=1, y=1),
    "has in block 0": joining(request("x", prompt_of(9), [30, 0]), x=9),
    "new_requests must be a list, not ndarray": {"new_requests": np.array(request("x", [1]))},
    "expected a Request, got int64": {"new_requests": np.array([1, 2])},
    "must be whole numbers below": joining(request("x", [2**40])),
    "token 9999 in logit_bias": joining(request("x", [1], logit_bias={9999: 1})),
    "token 9999 in stop_token_ids": joining(request("x", [1], stop_token_ids=[9999])),
    "no tokenizer": joining(request("x", [1], bad_words=["no"])),
    "needs an Engine": joining(request("x", [1], num_beams=2)),
    "expected a Request": joining("x"),
    "expected SamplingParams": joining(Request("x", [1], {"seed": 1})),
    "at least one of its 2 tokens": joining(Request("x", [1, 2], num_computed_tokens=2)),
    "block 64 does not exist": joining(request("x", [1], [64])),
    "block -1 does not exist": {"new_block_ids": {"a": [-1]}},
    "block ids must be whole": {"new_block_ids": {"a": [1.0]}},
    "already running": joining(request("a", [1])),
    "no slot is free": joining(*(request(name, [1]) for name in "wxyz")),
    "given blocks, but is not running": {"new_block_ids": {"x": [1]}},
    "scheduled, but is not running": joining(x=1),
    "'a': it is scheduled, but": {"finished_request_ids": ["a"], "num_scheduled_tokens": {"a": 1}},
    "finished_request_ids must be a list, not str": {"finished_request_ids": "a"},
    "must hold ids": {"finished_request_ids": [request("a", [1])]},
    "new_requests must be a list, not Request": {"new_requests": request("x", [1])},
    "new_requests must be a list, not list_iterator": {"new_requests": iter([])},
    "new_block_ids must be a dict by request id, not NoneType": {"new_block_ids": None},
    "num_scheduled_tokens must be a dict": {"num_scheduled_tokens": ["a"]},
    "request_id must be a string": joining(request(["x"], [1])),
    "in a list": {"new_block_ids": {"a": 3}},
    "pairs": {"block_copies": [1, 2]},
    "scheduled for 0 tokens": joining(a=0),
    "scheduled for 2 tokens, and has 1": joining(a=2),
    "has 3 to run": joining(request("x", [1, 2, 3]), x=2**31 - 1),
    "9 positions need 2 blocks": joining(request("x", prompt_of(9), [30]), x=9),
    "max_num_batched_tokens is 16": joining(request("x", prompt_of(16), [30, 31]), x=16),
    "target twice": {"block_copies": [(1, 2), (3, 2)]},
    "as a source too": {"block_copies": [(1, 2), (2, 3)]},
    "block 70 does not exist": {"block_copies": [(1, 70)]},
}


@pytest.mark.parametrize("cause", BAD_BATCHES)
def test_a_bad_batch_leaves_the_running_request_as_it_was(checkpoint, cause):
    runner = make_runner(checkpoint("llama"), max_num_batched_tokens=16)
    running = request("a", prompt_of(5), logprobs=0)
    expected, told = finish(runner, running), Transcript()
    told.add(step(runner, running, a=5))

    with pytest.raises(RequestError, match=cause):
        runner.execute_model(ModelForwardBatch(**BAD_BATCHES[cause]))
    assert finish(runner, transcript=told).logprobs == expected.logprobs
    assert told.reasons == {"a": "length"}
    assert not runner.not_need_stop()


def test_the_list_form_refuses_a_table_that_changed(runner):
    runner.execute_model([request("a", prompt_of(5), [1])])
    with pytest.raises(RequestError, match="may only grow") as refusal:
        runner.execute_model([request("a", prompt_of(5), [2, 3])])
    assert refusal.value.request_id == "a"


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (request("a", [1]), "a list of Request or None, not Request"),
        (["a"], "expected a Request, got str"),
        ([Request("a", [1], block_tables=None)], "block ids must be"),
    ],
)
def test_the_list_form_refuses_what_is_no_list_of_requests(runner, batch, cause):
    runner.execute_model([request("a", prompt_of(5), [1])])
    with pytest.raises(RequestError, match=cause):
        runner.execute_model(batch)


def test_start_up_names_an_argument_of_the_wrong_kind(runner):
    with pytest.raises(ConfigError, match="expected a RunnerConfig, got str"):
        ModelRunner.from_config("a/name")
    for count in (0, 2.5):
        with pytest.raises(ConfigError, match="num_blocks"):
            runner.allocate_cache(count)
    assert runner.execute_model() is None  # the cache is still there


def test_a_prompt_that_can_never_fit_is_told_the_numbers(checkpoint):
    runner = make_runner(checkpoint("llama"), num_blocks=4)
    with pytest.raises(RequestError, match="needs 5 KV blocks of 8, and only 4 exist"):
        runner.check_request(request("a", prompt_of(40)))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": -1}, "temperature: should be greater than or equal to 0, got -1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": True}, "max_tokens: should be a number"),
        ({"max_tokens": 2, "min_tokens": 3}, r"min_tokens \(3\) exceeds max_tokens \(2\)"),
        ({"stop": [""]}, "stop"),
        ({"temprature": 1}, r"unknown key 'temprature' \(did you mean 'temperature'\?\)"),
    ],
)
def test_bad_sampling_parameters(values, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**values)


def test_none_is_the_default():
    assert SamplingParams(top_p=None, stop=None) == SamplingParams()
    assert RunnerConfig(model="m", max_num_seqs=None).max_num_seqs == 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 2}, "did you mean 'max_num_seqs'"),
        ({"block_size": 0}, "block_size"),
        ({"max_model_len": 10**6}, "has only 1024 positions"),
        ({"num_blocks": 10**10}, r"need \d+\.\d GiB, and .* is free"),
        ({"enable_expert_parallel": True}, "has no experts"),
        ({"data_parallel_size": 2}, "needs enable_expert_parallel"),
    ],
)
def test_bad_configurations(checkpoint, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_runner(checkpoint("llama"), **settings)
