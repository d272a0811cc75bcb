"""The real FastDeploy, where it is installed. Each server takes about a minute to start."""

import json
import re
import time
from contextlib import contextmanager

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from hpu_runner import Engine, SamplingParams
from tests.fastdeploy.isolation import needs_fastdeploy, start
from tests.support.byte_tokenizer import END, STOP
from tests.support.driving import prompt_of

pytestmark = [needs_fastdeploy, pytest.mark.timeout(900)]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The lighthouse keeper climbed the stairs each night to trim the lamp and watch the sea. "
TOPICS = ["Rivers", "Bread", "Chess", "The moon", "Trains", "Bees", "Glass", "Winter"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Server:
    def __init__(self, relay, folder):
        self._relay, self._folder = relay, folder

    def post(self, *bodies):
        """Each body's status and answer. They are sent at once, and are greedy by default."""
        usual = {"temperature": 0, "return_token_ids": True}
        print(json.dumps([usual | body for body in bodies]), file=self._relay.stdin, flush=True)
        return json.loads(self._relay.stdout.readline())

    def choices(self, *bodies):
        answers = self.post(*bodies)
        assert [status for status, _ in answers] == [200] * len(bodies), answers
        return [answer["choices"][0] for _, answer in answers]

    def log(self, name):
        time.sleep(0.5)  # they are written by threads
        return (self._folder / "log" / name).read_text()

    def stats(self):
        return json.loads(
            re.findall(r"Since warmup: (\{.*\})", self.log("hpu_model_runner.log"))[-1]
        )


@contextmanager
def serving(model, folder, flags, **variables):
    relay = start("relay", ["--model", model, *flags.split()], folder, **variables)
    try:
        yield Server(relay, folder)
    finally:
        relay.kill()  # and with it every process in the namespace
        relay.communicate()


def standalone(model, prompts, max_tokens):
    """One token fewer: FastDeploy counts the end token that closes a request."""
    params = SamplingParams(max_tokens=max_tokens - 1, min_tokens=max_tokens - 1)
    engine = Engine.from_pretrained(model, backend="cpu")
    return [result.token_ids for result in engine.generate(prompts, params)]


def served(server, prompts, max_tokens):
    lengths = {"max_tokens": max_tokens, "min_tokens": max_tokens}
    choices = server.choices(*({"prompt": prompt, **lengths} for prompt in prompts))
    assert {choice["finish_reason"] for choice in choices} == {"length"}
    return [choice["completion_token_ids"][:-1] for choice in choices]


def test_config_scheduler_and_token_reader_in_one_process(tmp_path):
    tests = start("real_parts", [], tmp_path)
    output, _ = tests.communicate()
    assert tests.returncode == 0, output


@pytest.fixture(scope="module")
def model():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = "--max-model-len 256 --block-size 16 --max-num-batched-tokens 50"
    folder = tmp_path_factory.mktemp("server")
    with serving(model, folder, f"{flags} --num-gpu-blocks-override 36") as server:
        yield server


def test_smollm_tokens_survive_chunks_prefix_hits_and_preemption(model, server):
    prompts = [STORY * (2 + i % 4) + topic for i, topic in enumerate(TOPICS * 2)]
    assert served(server, prompts, 80) == standalone(model, prompts, 80)
    assert "Preemption is triggered" in server.log("fastdeploy.log")
    assert server.stats()["mixed_steps"]
    assert "Model execution time(ms)" in server.log("hpu_model_runner_profile.log")


def test_smollm_a_long_prompt_runs_in_chunks_and_then_from_the_cache(server):
    def cost(prompt):
        server.choices({"prompt": prompt, "max_tokens": 1})
        stats = server.stats()
        return np.array([stats["steps"], stats["scheduled_tokens"]])

    before, prompt = cost("Hello"), list(range(1000, 1120))
    first, second = cost(prompt), cost(prompt)
    assert (first - before).tolist() == [3, 120]
    assert (second - first).tolist() == [1, 120 % 16]


def test_smollm_a_chat_streams_the_same_text_and_ends_by_itself(server):
    (_, whole), (_, events) = server.post(
        {"messages": QUESTION}, {"messages": QUESTION, "stream": True}
    )
    text = whole["choices"][0]["message"]["content"]
    assert "Paris" in text and len(events) > 3
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == text
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


def test_smollm_stops(server):
    count = {"prompt": "one, two, three, four,", "max_tokens": 30}
    plain, *stopped = server.choices(
        count, count | {"stop": " six, seven"}, count | {"stop": ["never said this", " six"]}
    )
    assert plain["text"].startswith(" five, six, seven, eight")
    assert [choice["text"] for choice in stopped] == [" five, six, seven", " five, six"]
    assert {choice["finish_reason"] for choice in stopped} == {"stop"}


def test_smollm_a_seed_repeats(server):
    body = {"prompt": STORY, "max_tokens": 20, "temperature": 1, "top_p": 1}
    first, again, other = server.choices(*(body | {"seed": seed} for seed in (1, 1, 2)))
    assert first["text"] == again["text"] != other["text"]


def test_smollm_takes_openais_logit_bias(server):
    [choice] = server.choices({"messages": QUESTION, "max_tokens": 4, "logit_bias": {"500": 100}})
    assert choice["message"]["completion_token_ids"][:-1] == [500] * 3


def test_smollm_refusals_say_why_and_spare_their_neighbours(model, server):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    bad = {
        "structured output": {"messages": QUESTION, "response_format": {"type": "json_object"}},
        "reads only text": {"messages": image},
        "the field 'lora_path'": {"prompt": STORY, "lora_path": "mine"},
        "outside the vocabulary": {"prompt": [5, 10**6]},
    }
    good = {"prompt": STORY, "max_tokens": 20, "min_tokens": 20}
    (_, answer), *refusals = server.post(good, *bad.values())
    assert [status for status, _ in refusals] == [400, 400, 400, 500]
    for why, (_, refusal) in zip(bad, refusals, strict=True):
        assert why in refusal["error"]["message"]
    assert [answer["choices"][0]["completion_token_ids"][:-1]] == standalone(model, [STORY], 20)


NEAR_TIE = 0.25  # as in the tests against transformers
TINY = "--max-model-len 128 --block-size 16 --max-num-batched-tokens 40 --max-num-seqs 4"
PROMPTS = [prompt_of(length, length % 2) for length in (70, 9, 50, 33, 61, 18)]


def test_the_simulated_card_compiles_nothing_after_warmup(checkpoint, tmp_path):
    model, flags = checkpoint("llama"), f"{TINY} --num-gpu-blocks-override 14"
    with serving(model, tmp_path, flags, HPU_RUNNER_BACKEND="sim") as server:
        tokens, device = served(server, PROMPTS, 40), server.stats()["device"]
        assert "Preemption is triggered" in server.log("fastdeploy.log")
    assert device["recipes_in_warmup"] and not device["recipes_after_warmup"]

    # In bfloat16 a near tie can go either way, so each token is scored in float32.
    texts = [prompt + output for prompt, output in zip(PROMPTS, tokens, strict=True)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=3)
    for scored in Engine.from_pretrained(model, backend="cpu").generate(texts, params):
        steps = zip(scored.prompt_logprobs[-39:], scored.prompt_top_logprobs[-39:], strict=True)
        for logprob, top in steps:
            best = max(value for token, value in top.items() if token not in (END, STOP))
            assert best - logprob < NEAR_TIE


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--tensor-parallel-size 2"),
        ("qwen3_moe", "--tensor-parallel-size 2 --enable-expert-parallel"),
        ("qwen3_moe", "--data-parallel-size 2 --enable-expert-parallel"),
    ],
    ids=["tensor", "tensor and expert", "data and expert"],
)
def test_two_ranks_give_one_ranks_tokens(checkpoint, tmp_path, name, flags):
    model, by_zmq = checkpoint(name), str(int("data" in flags))
    with serving(model, tmp_path, f"{TINY} {flags}", FD_USE_GET_SAVE_OUTPUT_V1=by_zmq) as server:
        assert served(server, PROMPTS, 30) == standalone(model, PROMPTS, 30)
        assert server.log("hpu_model_runner_profile.rank1.log")
