"""Adapters come and go while requests run, and never reach another's request."""

import shutil

import pytest

from hpu_runner import ConfigError, Engine, ModelForwardBatch, RequestError, SamplingParams
from tests.support.adapters import write_adapter
from tests.support.driving import SMALL, finish, make_runner, prompt_of, request, step

PROMPT = prompt_of(30)
GREEDY = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture
def start(adapted):
    model, adapters = adapted("llama")
    return lambda **own: Engine.from_pretrained(model, **SMALL | {"lora_modules": adapters} | own)


def answer(engine, lora):
    return engine.generate([PROMPT], GREEDY.replace(lora=lora))[0]


def test_the_prefix_cache_serves_one_adapter_and_one_load_of_it(start, adapted):
    uncached, engine, hits = start(enable_prefix_caching=False), start(), []
    for lora in (None, "plain", "few", "plain", None):
        assert answer(engine, lora) == answer(uncached, lora)
        hits.append(engine.stats()["prefix_cache_hit_tokens"])
    assert hits == [0, 0, 0, 24, 48]
    engine.load_lora("plain", adapted("llama")[1]["patterns"])
    assert answer(engine, "plain") == answer(uncached, "patterns")


def test_accepted_requests_end_on_the_weights_that_they_started_with(start, adapted, tmp_path):
    engine = start(num_blocks=9, max_loras=2, enable_overlap=True, enable_prefix_caching=False)
    before, after = answer(engine, "plain"), answer(engine, "few")
    deltas = engine.stream([PROMPT] * 3, GREEDY.replace(lora="plain"))
    next(deltas)
    engine.load_lora("plain", shutil.copytree(adapted("llama")[1]["few"], tmp_path / "new"))
    write_adapter("patterns", adapted("llama")[0], tmp_path / "new")  # too late to count
    assert answer(engine, "plain") == after
    assert engine.unload_lora("plain") and not engine.unload_lora("plain")
    assert [delta.result for delta in deltas if delta.result] == [before] * 3
    assert engine.stats()["preemptions"]

    refused, served = engine.generate(
        [PROMPT] * 2, [GREEDY.replace(lora=x) for x in ("plain", "few")]
    )
    assert "no adapter named 'plain'" in refused.error and served == after
    engine.unload_lora("few")
    assert engine.list_loras() == engine._loop.runner.list_loras() == ["patterns"]


def test_a_request_that_waits_for_a_seat_is_passed_but_not_for_ever(start):
    engine = start(max_loras=1)
    loras = ["plain", "few", *["plain"] * 30]
    params = [GREEDY.replace(lora=x, max_tokens=3 + at % 5) for at, x in enumerate(loras)]
    order = [delta.index for delta in engine.stream([PROMPT[:4]] * 32, params, partial=False)]
    assert order.index(1) == 1 + SMALL["max_num_seqs"]


def test_the_runner_limits_a_steps_adapters_and_not_the_running_ones(adapted):
    model, adapters = adapted("llama")
    runner = make_runner(model, lora_modules=adapters, max_loras=1)
    a, b = (
        request("a", PROMPT, range(8), lora="plain"),
        request("b", PROMPT, range(8, 16), lora="few"),
    )
    alone = {x.request_id: finish(runner, x).tokens[x.request_id][:2] for x in (a, b)}
    with pytest.raises(RequestError, match=r"'b'.*max_loras is 1"):
        step(runner, a, b, a=30, b=30)
    outputs = [step(runner, a, b, a=30), step(runner, b=30)]
    assert runner.unload_lora("plain")
    with pytest.raises(RequestError, match="max_loras is 1"):
        runner.execute_model()
    outputs += [step(runner, a=1), step(runner, b=1)]
    tokens = [output.sampled_token_ids[0][0] for output in outputs]
    assert {"a": tokens[::2], "b": tokens[1::2]} == alone
    with pytest.raises(RequestError, match="no adapter named 'plain'"):
        runner.execute_model(ModelForwardBatch(finished_request_ids=["a"], new_requests=[a]))

    runner.execute_model(ModelForwardBatch(finished_request_ids=["a", "b"]))
    runner.load_lora("few", adapters["plain"])
    assert finish(runner, b).tokens["b"][:2] == alone["a"]


def test_requests_of_two_adapters_cannot_write_to_one_block(adapted):
    model, adapters = adapted("llama")
    runner, a = make_runner(model, lora_modules=adapters), request("a", PROMPT, lora="few")
    with pytest.raises(RequestError, match="would overwrite"):
        step(runner, a, request("b", PROMPT), a=8, b=8)
    assert step(runner, a, request("b", PROMPT, lora="few"), a=8, b=8)


def test_without_seats_nothing_loads(start, adapted):
    engine = start(lora_modules={})
    assert "give lora_modules" in answer(engine, "plain").error
    with pytest.raises(ConfigError, match="start with max_loras"):
        engine.load_lora("plain", adapted("llama")[1]["plain"])
