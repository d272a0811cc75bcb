"""`forward`, then `sample` with the engine's bitmasks."""

import math

import numpy as np
import pytest

from hpu_runner import ModelForwardBatch, RequestError, RunnerError
from tests.support.byte_tokenizer import VOCAB_SIZE
from tests.support.driving import finish, make_runner, prompt_of, request, tokens_of


def only(*tokens):
    words = [sum(1 << t % 32 for t in tokens if t // 32 == w) for w in range(8)]
    return np.array([words], np.uint32).view(np.int32)


def joining(*requests, **counts):
    counts = {r.request_id: len(r.prompt_token_ids) for r in requests} | counts
    return ModelForwardBatch(new_requests=requests, num_scheduled_tokens=counts)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_mask_is_applied_to_the_raw_logits_of_its_request_alone(checkpoint, backend):
    runner, prompt = make_runner(checkpoint("llama"), backend=backend), prompt_of(5)
    raw = finish(runner, request("raw", prompt, max_tokens=1, logprobs=9)).logprobs["raw"][0].top
    first, *_, eighth, ninth = raw
    names = ["empty", "free", "masked", "unfinished"]
    requests = [request(name, prompt, [at], logprobs=5) for at, name in enumerate(names)]
    launched = runner.forward(joining(*requests, unfinished=2))
    masks = {"masked": only(eighth, ninth), "empty": only(VOCAB_SIZE), "unfinished": only()}
    output = launched.sample(masks | {"gone": only()}).result()

    assert tokens_of(output) == {"empty": [], "free": [first], "masked": [eighth], "unfinished": []}
    assert output.finish_reasons == {"empty": "error"}
    total = math.log(math.exp(raw[eighth]) + math.exp(raw[ninth]))
    expected = {token: raw[token] - total for token in (eighth, ninth)}
    assert output.logprobs["masked"].top == pytest.approx(expected, abs=1e-5)
    assert output.logprobs["masked"].rank == 1


def test_the_last_step_can_be_read_between_forward_and_sample(runner):
    earlier = runner.submit(joining(request("a", prompt_of(3), [0], max_tokens=2)))
    launched = runner.forward(joining(request("b", [7], [1]), a=1))
    (token,) = tokens_of(earlier.result())["a"]
    masks = {"a": only((token + 1) % VOCAB_SIZE), "b": only(31)}
    pending = launched.sample(masks)
    masks["b"][:] = 0  # the engine's buffer is its own again
    assert tokens_of(pending.result()) == {"b": [31], "a": [(token + 1) % VOCAB_SIZE]}


def test_a_bad_mask_or_order_of_calls_is_refused_and_loses_nothing(runner):
    launched = runner.forward(joining(request("a", prompt_of(3))))
    for bad in (only(5)[0], only(5)[:, :7], only(5)[:0], only(5).astype(np.int64), [[-1] * 8]):
        with pytest.raises(RequestError, match="bitmask"):
            launched.sample({"a": bad})
    with pytest.raises(RequestError, match="by request id"):
        launched.sample(only(5))
    with pytest.raises(RunnerError, match="before the next batch"):
        runner.submit()
    assert tokens_of(launched.sample({"a": only(250)}).result()) == {"a": [250]}
    with pytest.raises(RunnerError, match="already"):
        launched.sample()


def test_the_runner_compiles_no_grammar(runner):
    with pytest.raises(RequestError, match="regex needs an Engine"):
        runner.check_request(request("a", [5], regex="a"))
