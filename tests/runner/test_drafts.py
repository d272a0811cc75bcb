"""Drafts that an engine brings: what is accepted is what steps of one token would have given."""

import numpy as np
import pytest

from hpu_runner import ModelForwardBatch, Request, RequestError, SamplingParams
from hpu_runner.forward_meta.sampling import bitmask_of
from tests.support.checkpoints import MODELS, Tensors, write_json, write_weights
from tests.support.driving import finish, make_runner, prompt_of, request, step, tokens_of

PROMPT = prompt_of(6)
OPTIONS = {
    "greedy": {},
    "seeded": {"temperature": 1.5, "seed": 3, "top_k": 20},
    "penalized": {"frequency_penalty": -2, "repetition_penalty": 0.9, "temperature": 1, "seed": 1},
}


@pytest.fixture(scope="module")
def shared(checkpoint):
    return make_runner(checkpoint("llama"))


@pytest.fixture
def runner(shared):
    shared.execute_model(ModelForwardBatch(finished_request_ids=["a", "b"]))
    return shared


def drafting(drafts, **others):
    counts = {name: 1 + len(tokens) for name, tokens in drafts.items()}
    return ModelForwardBatch(num_scheduled_tokens=counts | others, draft_token_ids=drafts)


def started(runner, blocks=range(16), **options):
    """Request a, with its first token, and all that it gives without drafts."""
    alone = finish(runner, request("a", PROMPT, **options))
    step(runner, request("a", PROMPT, blocks, **options), a=len(PROMPT))
    return alone.tokens["a"], alone.logprobs.get("a")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("right", [0, 2, 4])
def test_drafts_are_accepted_up_to_the_first_wrong_one(runner, options, right):
    tokens, logprobs = started(runner, logprobs=2, **OPTIONS[options])
    drafts, before = tokens[1:5], runner.stats()
    if right < 4:
        drafts[right] ^= 1
    output = runner.execute_model(drafting({"a": drafts}))
    assert tokens_of(output) == {"a": tokens[1 : 2 + right]}
    assert [*output.accepted_logprobs.get("a", ()), output.logprobs["a"]] == logprobs[1 : 2 + right]
    counted = [runner.stats()[key] - before[key] for key in ("draft_tokens", "accepted_tokens")]
    assert counted == [4, right]
    rest = finish(runner)
    assert (rest.tokens["a"], rest.logprobs["a"]) == (tokens[2 + right :], logprobs[2 + right :])


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_request_ends_in_the_middle_of_its_drafts(runner, reason):
    whole = finish(runner, request("a", PROMPT, **OPTIONS["seeded"])).tokens["a"]
    end = {"stop_token_sequences": [whole[1:3]]} if reason == "stop" else {"max_tokens": 3}
    _, logprobs = started(runner, logprobs=0, **OPTIONS["seeded"], **end)
    output = runner.execute_model(drafting({"a": whole[1:6]}))
    assert (tokens_of(output), output.finish_reasons) == ({"a": whole[1:3]}, {"a": reason})
    assert [*output.accepted_logprobs["a"], output.logprobs["a"]] == logprobs[1:]


def test_drafts_stop_at_padding_and_at_the_last_block(runner):
    tokens, _ = started(runner, blocks=[0, 1], max_tokens=14)
    assert tokens_of(runner.execute_model(drafting({"a": [tokens[1], -1, tokens[3]]}))) == {
        "a": tokens[1:3]
    }
    assert tokens_of(runner.execute_model(drafting({"a": tokens[3:]}))) == {"a": tokens[3:11]}


def test_no_draft_is_written_to_a_block_that_another_request_holds(runner):
    tokens, _ = started(runner)
    twin = request("b", PROMPT, [0, 20])
    step(runner, twin, b=len(PROMPT))
    for _ in range(2):
        step(runner, b=1)
    output = runner.execute_model(drafting({"a": [tokens[1] ^ 1]}))
    assert tokens_of(output) == {"a": tokens[1:2]}
    assert finish(runner).tokens["b"] == tokens[3:]


def test_drafts_may_follow_a_step_that_is_unread(runner):
    tokens, _ = started(runner)
    steps = [runner.submit(), runner.submit(drafting({"a": tokens[2:4]})), runner.submit()]
    assert [tokens_of(each.result())["a"] for each in steps] == [
        tokens[1:2], tokens[2:5], tokens[5:6]
    ]  # fmt: skip


def test_each_drafted_position_has_its_own_bitmask(runner):
    started(runner, logprobs=3)
    launched = runner.forward(drafting({"a": [7, 8, 9]}))
    assert launched.draft_token_ids == {"a": [7, 8, 9]}
    masks = [bitmask_of([token], runner.model_info.vocab_size) for token in (7, 8, 50, 60)]
    output = launched.sample({"a": np.stack(masks)}).result()
    assert tokens_of(output) == {"a": [7, 8, 50]}
    assert [entry.top for entry in output.accepted_logprobs["a"]] == [{7: 0}, {8: 0}]


def test_a_position_that_fails_does_so_in_a_step_of_its_own(runner):
    rules = {"allowed_token_ids": [7], "bad_words_token_ids": [[7, 7, 7, 7]]}
    step(runner, request("a", PROMPT, **rules), a=len(PROMPT))
    output = runner.execute_model(drafting({"a": [7] * 4}))
    assert (tokens_of(output), output.errors) == ({"a": [7, 7]}, {})
    assert runner.execute_model(drafting({"a": [7]})).finish_reasons == {"a": "error"}


@pytest.mark.parametrize("backend", ["cpu", "reference", "sim"])
def test_a_rejected_draft_that_is_not_finite_does_no_harm(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    tensors = Tensors(seed="llama")
    write_json(tmp_path / "config.json", MODELS["llama"](tensors))
    tensors["model.embed_tokens.weight"][9] = np.nan
    write_weights(tensors, tmp_path, "float32", shards=1)
    runner = make_runner(tmp_path, backend=backend, dtype="bfloat16")
    tokens, _ = started(runner)
    assert tokens_of(runner.execute_model(drafting({"a": [tokens[1], 9, 9]}))) == {"a": tokens[1:3]}
    assert finish(runner).tokens["a"] == tokens[3:]


def test_an_encoder_decoder_model_verifies_drafts(checkpoint):
    runner = make_runner(checkpoint("t5"))
    prompt = [*PROMPT, runner.model_info.decoder_start_token_id]
    joining = Request("a", prompt, SamplingParams(max_tokens=5, ignore_eos=True), range(4))
    tokens = finish(runner, joining).tokens["a"]
    step(runner, joining, a=len(prompt))
    assert tokens_of(runner.execute_model(drafting({"a": tokens[1:4]}))) == {"a": tokens[1:]}


@pytest.mark.parametrize(
    ("drafts", "count", "reason"),
    [
        ({"a": [5, 6]}, 2, "it has 2 drafts, so num_scheduled_tokens must be more"),
        ({"b": [5]}, 1, "it has 1 drafts"),
        ({"a": [10**6]}, 2, "outside the vocabulary"),
        ({"a": [-2]}, 2, "outside the vocabulary"),
        ({"a": [0.5]}, 2, "whole numbers"),
        ([5], 2, "must be a dict"),
    ],
)
def test_bad_drafts_are_refused_and_change_nothing(runner, drafts, count, reason):
    tokens, _ = started(runner)
    batch = ModelForwardBatch(num_scheduled_tokens={"a": count}, draft_token_ids=drafts)
    with pytest.raises(RequestError, match=reason):
        runner.execute_model(batch)
    assert finish(runner).tokens["a"] == tokens[1:]
