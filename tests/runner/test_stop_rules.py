import pytest

from hpu_runner import ModelForwardBatch, RequestError
from tests.support.driving import finish, make_runner, prompt_of, request, step

PROMPT = prompt_of(6)


def run(runner, **params):
    told = finish(runner, request("a", PROMPT, **params))
    return told.tokens["a"], told.reasons["a"]


def test_each_end_token_ends_a_request_unless_ignored(runner):
    assert len(runner.model_info.eos_token_ids) > 1
    for eos in runner.model_info.eos_token_ids:
        assert run(runner, logit_bias={eos: 100}, ignore_eos=False) == ([eos], "stop")
        assert run(runner, logit_bias={eos: 100}) == ([eos] * 8, "length")


def test_min_tokens_holds_back_end_and_stop_tokens(runner):
    eos = runner.model_info.eos_token_ids[0]
    for token, params in ((eos, {"ignore_eos": False}), (77, {"stop_token_ids": [77]})):
        tokens, reason = run(runner, logit_bias={token: 100}, min_tokens=3, **params)
        assert (tokens.index(token), len(tokens), reason) == (3, 4, "stop")


def test_a_stop_sequence_must_lie_in_the_output(runner):
    plain, _ = run(runner)
    assert run(runner, stop_token_sequences=[plain[2:5]]) == (plain[:5], "stop")
    assert run(runner, stop_token_sequences=[[PROMPT[-1], plain[0]]]) == (plain, "length")
    assert run(runner, stop_token_sequences=[plain[6:]]) == (plain, "stop")


def test_the_last_position_yields_one_token(checkpoint):
    runner = make_runner(checkpoint("llama"), max_model_len=32)
    told = finish(runner, request("a", prompt_of(31)))
    assert (len(told.tokens["a"]), told.reasons["a"]) == (1, "length")


def test_a_request_ends_when_it_fills_the_whole_cache(checkpoint):
    runner = make_runner(checkpoint("llama"), num_blocks=2)
    tokens, reason = run(runner, blocks=[0, 1], max_tokens=99)
    assert (len(PROMPT) + len(tokens), reason) == (17, "length")


def test_an_ended_request_runs_no_more(runner):
    assert step(runner, request("a", PROMPT, max_tokens=1), a=6).finish_reasons == {"a": "length"}
    with pytest.raises(RequestError, match="not running"):
        step(runner, a=1)
    assert runner.execute_model(ModelForwardBatch(finished_request_ids=["a"])) is None


def test_an_engine_can_keep_the_rules_for_itself(checkpoint):
    runner = make_runner(checkpoint("llama"), apply_stop_rules=False, max_model_len=16)
    eos = runner.model_info.eos_token_ids[0]
    told = finish(
        runner, request("a", PROMPT, max_tokens=2, logit_bias={eos: 100}, ignore_eos=False)
    )
    assert (told.tokens["a"], told.reasons) == ([eos] * 11, {})
    with pytest.raises(RequestError, match="reached max_model_len"):
        step(runner, a=1)
