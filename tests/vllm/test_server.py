"""`vllm serve` on SmolLM2, through the `openai` client. The standalone engine is the oracle."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from hpu_runner import Engine, SamplingParams, profiling
from tests.support.profiles import STAGES
from tests.vllm.servers import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Once upon a time, in a village by the sea,"
QUESTION = "What is the capital of France?"
SMALL_CACHE = ["--max-model-len", 512, "--num-gpu-blocks-override", 48]
SMALL_STEPS = ["--max-num-seqs", 32, "--max-num-batched-tokens", 100]
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lyon", "Paris"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}
ECHO = {"echo": True, "logprobs": 1, "return_token_ids": False}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    profiler = {"profiler": "torch", "torch_profiler_dir": str(folder), "ignore_frontend": True}
    flags = [*SMALL_CACHE, *SMALL_STEPS, *TOOLS, "--max-logprobs=-1"]
    flags += ["--profiler-config", json.dumps(profiler)]
    with serve(MODEL, folder / "log", *flags, VLLM_SERVER_DEV_MODE="1") as server:
        yield server


@pytest.fixture(scope="module")
def engine():
    with Engine.from_pretrained(MODEL, backend="cpu", max_model_len=512) as engine:
        yield engine


@pytest.fixture
def alone(engine):
    def run(prompt, max_tokens=8, **options):
        return engine.generate([prompt], SamplingParams(max_tokens=max_tokens, **options))[0]

    return run


def test_a_completion(server, alone):
    (choice,), expected = server.complete(STORY, 24).choices, alone(STORY, 24)
    assert (choice.token_ids, choice.text) == (expected.token_ids, expected.text)
    assert choice.finish_reason == "length"
    assert "no effect under hpu-runner" not in server.log.read_text()


def test_a_chat_ends_on_its_own(server, alone):
    (choice,) = server.chat(QUESTION, 100).choices
    assert choice.token_ids == alone([{"role": "user", "content": QUESTION}], 100).token_ids
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


def test_streams_join_to_the_whole(server, alone):
    pieces = [chunk.choices[0].text for chunk in server.complete(STORY, 24, stream=True)]
    assert len(pieces) > 1 and "".join(pieces) == alone(STORY, 24).text
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.chat(STORY, stream=True)]
    assert "".join(pieces) == alone([{"role": "user", "content": STORY}]).text


def test_stops(server, alone):
    whole = alone(STORY, 16)
    stop = whole.text[17:29]  # starts and ends wherever it falls, and spans tokens
    (choice,) = server.complete(STORY, 16, stop=[stop]).choices
    assert (choice.text, choice.finish_reason) == (whole.text.partition(stop)[0], "stop")

    token = whole.token_ids[5]
    (choice,) = server.complete(STORY, 16, stop_token_ids=[token]).choices
    assert choice.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]


def test_seeds_and_n(server, alone):
    """vLLM gives choice i the seed plus i."""
    choices = server.complete(STORY, 12, temperature=1.0, seed=42, n=3).choices
    expected = [alone(STORY, 12, temperature=1.0, seed=42 + i).token_ids for i in range(3)]
    assert [choice.token_ids for choice in choices] == expected
    unseeded = server.complete(STORY, 12, temperature=1.5, n=3).choices
    assert len({choice.text for choice in choices + unseeded}) == 6


def test_log_probabilities(server, alone):
    messages = [{"role": "user", "content": QUESTION}]
    expected = alone(messages, 6, logprobs=3)
    content = server.chat(QUESTION, 6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in content] == expected.logprobs
    assert [[top.logprob for top in entry.top_logprobs] for entry in content] == [
        list(top.values()) for top in expected.top_logprobs
    ]

    long = STORY * 12  # more than a step's budget
    expected = alone(long, 2, logprobs=0, prompt_logprobs=0)
    echoed = server.complete(long, 2, **ECHO).choices[0].logprobs.token_logprobs
    assert echoed == [None, *expected.prompt_logprobs, *expected.logprobs]


def test_log_probabilities_of_given_tokens_and_of_all(server, alone):
    shown = {"logprobs": True, "return_tokens_as_token_ids": True}
    for options, own in [
        ({"logprob_token_ids": [504, 7, 49000]}, {"logprob_token_ids": [504, 7, 49000]}),
        ({"top_logprobs": -1}, {"logprobs": -1}),
    ]:
        (entry,) = server.chat(QUESTION, 1, **shown, **options).choices[0].logprobs.content
        (top,) = alone([{"role": "user", "content": QUESTION}], 1, **own).top_logprobs
        reported = {each.token: each.logprob for each in entry.top_logprobs}
        assert reported == {f"token_id:{token}": value for token, value in top.items()}


@pytest.mark.parametrize(
    "grammar", [{"choice": ["Lyon", "Paris", "Nice"]}, {"regex": "It is [A-Z][a-z]{4}[.]"}], ids=str
)
def test_structured_output_beside_a_free_request(server, alone, grammar):
    with server.complete(STORY, 24, stream=True) as neighbour:
        text = next(neighbour).choices[0].text
        (choice,) = server.chat(QUESTION, 24, structured_outputs=grammar).choices
        text += "".join(chunk.choices[0].text for chunk in neighbour)
    expected = alone([{"role": "user", "content": QUESTION}], 24, **grammar)
    assert (choice.message.content, text) == (expected.text, alone(STORY, 24).text)


def test_a_schema_and_a_forced_tool_call(server, engine, alone):
    """Each engine has its own rules for white space, so the oracle is held to vLLM's choice of it.

    It picks the values and the tokens itself.
    """

    def chosen_alike(**options):
        answer = server.chat(QUESTION, 100, **options)
        (choice,) = answer.choices
        *tokens, _end = choice.token_ids
        pattern = re.escape(engine.tokenizer.decode(tokens))
        for values in ("Lyon|Paris", "true|false"):
            pattern, found = re.subn(values, f"({values})", pattern)
            assert found
        assert alone(answer.prompt_token_ids, 100, regex=pattern).token_ids == tokens
        return choice.message

    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    jsonschema.validate(json.loads(chosen_alike(response_format=schema).content), CITY)

    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    for forced in ({"type": "function", "function": {"name": "visit"}}, "required"):
        call = chosen_alike(tools=[tool], tool_choice=forced).tool_calls[0].function
        assert call.name == "visit"
        jsonschema.validate(json.loads(call.arguments), CITY)


def test_the_runners_counters_and_profile(server):
    def counted():
        return [server.metric(f"{name}_total", "hpu_runner") for name in names]

    names, prompt = ("steps", "scheduled_tokens", "stage_seconds"), list(range(900, 910))
    server.complete(prompt[::-1], 1)
    steps, tokens, seconds = counted()
    server.post("/start_profile")
    server.complete(prompt, 5, ignore_eos=True)
    server.post("/stop_profile")
    assert counted()[:2] == [steps + 5, tokens + 10 + 4] and counted()[2] > seconds
    assert all(f'{{stage="{stage}"}}' in server.get("/metrics") for stage in STAGES)

    (trace,) = server.log.parent.glob("*.paddle_trace.json")
    assert [e["name"] for e in json.loads(trace.read_text())["traceEvents"]].count("Model") == 5
    assert profiling.report(server.log.with_name("hpu_model_runner_profile.log"))["steps"] == 5


def test_token_rules(server, alone):
    assert server.complete(STORY, 3, logit_bias={"1234": 100}).choices[0].token_ids == [1234] * 3
    assert set(server.complete(STORY, allowed_token_ids=[500, 600]).choices[0].token_ids) <= {
        500,
        600,
    }

    assert "Paris" not in server.chat(QUESTION, 12, bad_words=["Paris"]).choices[0].message.content
    short = len(server.chat(QUESTION, 100).choices[0].token_ids)
    longer = server.chat(QUESTION, short + 4, min_tokens=short + 4).choices[0]
    assert len(longer.token_ids) == short + 4


def test_32_requests_through_preemption(server, engine):
    prompts = [f"{STORY} {STORY} there lived {n} fishermen who" for n in range(32)]
    expected = engine.generate(prompts, SamplingParams(max_tokens=48, ignore_eos=True))
    counters = ("num_preemptions_total", "prefix_cache_hits_total")
    before = [server.metric(name) for name in counters]
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda p: server.complete(p, 48, ignore_eos=True), prompts))
    assert [a.choices[0].token_ids for a in answers] == [e.token_ids for e in expected]
    assert all(server.metric(name) > was for name, was in zip(counters, before, strict=True))


def test_a_client_that_hangs_up_frees_its_request(server, alone):
    before = server.metric("generation_tokens_total")
    with server.complete(STORY, 490, stream=True, ignore_eos=True) as stream:
        next(stream)
    # The gauges move with the next step that has an output.
    deadline, expected = time.monotonic() + 60, alone(STORY, 1).token_ids
    while server.metric("num_requests_running") and time.monotonic() < deadline:
        assert server.complete(STORY, 1).choices[0].token_ids == expected
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0
    assert server.metric("generation_tokens_total") - before < 490


@pytest.mark.parametrize(
    ("content", "options", "named"),
    [
        (QUESTION, {"vllm_xargs": {"processor": 1}}, "support vllm_xargs"),
        (QUESTION, {"repetition_penalty": 1e30}, "repetition_penalty: should be less"),
        (QUESTION, {"temperature": 1, "top_k": 2**70}, "cannot be sent to the engine|top_k"),
        ([{"type": "image_url", "image_url": {"url": PIXEL}}], {}, "not a multimodal model"),
    ],
)
def test_the_unsupported_gets_a_400(server, content, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.chat(content, **options)


NOTHING_LEFT = {"allowed_token_ids": [2], "min_tokens": 2}  # 2 is the end token


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([5, 49152], {}, "49152 .* vocabulary"),
        (STORY, NOTHING_LEFT, "leave no token to pick"),
        (STORY, {"allowed_token_ids": [33], "bad_words": ["111"]}, "leave no token to pick"),
        (STORY, {"bad_words": ["1" * 5000]}, "bad_words_token_ids.*at most 4096"),
    ],
    ids=["a token that the model lacks", "no first token", "no third token", "a long bad word"],
)
def test_what_only_the_engine_can_refuse_gets_a_400(server, alone, prompt, options, named):
    with server.complete(STORY, 24, stream=True) as neighbour:
        text = next(neighbour).choices[0].text
        with pytest.raises(openai.BadRequestError, match=named):
            server.complete(prompt, **options)
        for shown in ({}, {"logprobs": 1}, {"echo": True, "logprobs": 1}, {"n": 2}):
            with pytest.raises(openai.APIError, match=named) as caught:
                list(server.complete(prompt, temperature=1, stream=True, **shown, **options))
            assert caught.value.body["code"] == 400
        text += "".join(chunk.choices[0].text for chunk in neighbour)
    assert text == alone(STORY, 24).text


def test_a_chat_is_refused_with_its_reason(server):
    with pytest.raises(openai.BadRequestError, match="leave no token to pick"):
        server.chat(QUESTION, **NOTHING_LEFT)
    with pytest.raises(openai.APIError, match="leave no token to pick"):
        list(server.chat(QUESTION, stream=True, logprobs=True, **NOTHING_LEFT))


def test_an_idle_engine_can_prove_that_it_runs(server, alone):
    assert server.post("/collective_rpc", method="probe_forward")
    assert server.complete(STORY).choices[0].token_ids == alone(STORY).token_ids


def test_it_sleeps_and_wakes(server, alone):
    with server.complete(STORY, 40, stream=True) as running:
        text = next(running).choices[0].text
        try:
            server.post("/sleep?mode=keep")
            assert "true" in server.get("/is_sleeping")
        finally:
            server.post("/wake_up")
        text += "".join(chunk.choices[0].text for chunk in running)
    assert text == alone(STORY, 40).text


def test_a_prompt_of_one_token_has_no_log_probabilities_to_echo(server, alone):
    (choice,) = server.complete("Hello", 1, **ECHO).choices
    assert choice.logprobs.token_logprobs == [None, *alone("Hello", 1, logprobs=0).logprobs]
