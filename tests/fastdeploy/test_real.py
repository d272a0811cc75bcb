"""The real FastDeploy, where it is installed. Each server takes about a minute to start."""

import json
import re
import time
from contextlib import contextmanager

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from hpu_runner import Engine, SamplingParams
from tests.fastdeploy.ernie import ERNIE, write_ernie_tokenizer
from tests.fastdeploy.isolation import needs_fastdeploy, start
from tests.support.byte_tokenizer import END, STOP
from tests.support.checkpoints_quantized import write_quantized
from tests.support.driving import prompt_of
from tests.support.fp8 import calibrate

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
    flags = "--max-model-len 250 --block-size 16 --max-num-batched-tokens 50 --enable-logprob"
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


def test_smollm_seeded_choices_differ_and_repeat(server):
    body = {"prompt": STORY, "max_tokens": 12, "temperature": 1, "top_p": 1, "seed": 1, "n": 3}
    first, again = (
        [choice["text"] for choice in answer["choices"]] for _, answer in server.post(body, body)
    )
    assert first == again and len(set(first)) == 3


def test_smollm_a_prompt_may_end_in_a_partial_last_block(server):
    [choice] = server.choices({"prompt": [5] * 245, "min_tokens": 4, "ignore_eos": True})
    assert len(choice["completion_token_ids"]) == 5


def test_smollm_takes_the_fields_that_fastdeploy_drops(server):
    chat = {"messages": QUESTION, "max_tokens": 40}
    idle = {"tool_choice": "none", "parallel_tool_calls": False, "service_tier": "auto"}
    idle |= {"prompt_cache_key": "a", "skip_special_tokens": True, "do_sample": True}
    plain, same, greedy, biased, endless = (
        choice["message"]["completion_token_ids"]
        for choice in server.choices(
            chat,
            chat | idle,
            chat | {"do_sample": False, "temperature": 5},
            chat | {"logit_bias": {"500": 100}},
            chat | {"ignore_eos": True},
        )
    )
    assert plain == same == greedy
    assert biased[:-1] == [500] * 39
    assert len(plain) < len(endless) == 40


def test_smollm_structured_output_is_the_standalone_engines(model, server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    schema["additionalProperties"] = False
    formatted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    pairs = [
        ({"response_format": formatted}, {"json_schema": schema}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"guided_choice": ["Lyon", "Paris"]}, {"choice": ["Lyon", "Paris"]}),
        ({"guided_grammar": 'root ::= "It is " [A-Z][a-z]+'}, {"regex": "It is [A-Z][a-z]+"}),
    ]
    choices = server.choices(*({"messages": QUESTION, "max_tokens": 30} | x for x, _ in pairs))
    params = [SamplingParams(max_tokens=29, **options) for _, options in pairs]
    alone = Engine.from_pretrained(model, backend="cpu").generate([QUESTION] * 4, params)
    texts = [choice["message"]["content"] for choice in choices]
    assert texts == [result.text for result in alone]
    assert json.loads(texts[0]) == {"city": "Paris"}


def test_smollm_logprobs_are_the_standalone_engines(model, server):
    chat = {"messages": QUESTION, "max_tokens": 5, "logprobs": True}
    bare, with_top, completion = server.choices(
        chat, chat | {"top_logprobs": 2}, {"prompt": STORY, "max_tokens": 5, "logprobs": 1}
    )
    engine = Engine.from_pretrained(model, backend="cpu")
    answer, story = engine.generate([QUESTION, STORY], SamplingParams(max_tokens=4, logprobs=2))
    assert [token["logprob"] for token in bare["logprobs"]["content"]] == answer.logprobs
    tops = [
        [x["logprob"] for x in each["top_logprobs"]] for each in with_top["logprobs"]["content"]
    ]
    assert tops == [list(top.values()) for top in answer.top_logprobs]
    assert completion["logprobs"]["token_logprobs"] == story.logprobs


def test_smollm_refusals_say_why_and_spare_their_neighbours(model, server):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    impossible = {"allowed_token_ids": [5], "bad_words_token_ids": [5]}
    bad = {
        "ignore 'tool_choice'": {"messages": QUESTION, "tool_choice": "required"},
        "reads only text": {"messages": image},
        "ignore 'lora_path'": {"prompt": STORY, "lora_path": "mine"},
        "outside the vocabulary": {"prompt": [5, 10**6]},
        "cannot be compiled": {"prompt": STORY, "guided_regex": "("},
        "no token to pick": {"messages": QUESTION, **impossible},
        "the request failed": {"prompt": STORY, **impossible},
    }
    good = {"prompt": STORY, "max_tokens": 20, "min_tokens": 20}
    (_, answer), *refusals = server.post(good, *bad.values())
    assert [status for status, _ in refusals] == [400] * 3 + [500] * 4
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


def test_an_awq_checkpoint_with_drafts_and_prompt_logprobs(tmp_path):
    model = write_quantized("dense", "awq", tmp_path, torch_dtype="float32").quantized
    flags = f"{TINY} --enable-logprob --no-enable-prefix-caching --guided-decoding-backend auto"
    flags += ' --speculative-config {"method":"ngram","num_speculative_tokens":5}'
    with serving(model, tmp_path, flags, FD_USE_GET_SAVE_OUTPUT_V1="1") as server:
        assert served(server, PROMPTS, 55) == standalone(model, PROMPTS, 55)
        server.choices({"prompt": [5], "max_tokens": 60, "allowed_token_ids": [8]})
        assert server.stats()["accepted_tokens"] > 30
        long, short = server.choices(
            *({"prompt": x, "max_tokens": 2, "prompt_logprobs": 0} for x in (PROMPTS[0], [5]))
        )
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [alone] = Engine.from_pretrained(model, backend="cpu").generate([PROMPTS[0]], params)
    rows = zip(PROMPTS[0][1:], long["prompt_logprobs"][1:], strict=True)
    assert [row[str(token)]["logprob"] for token, row in rows] == alone.prompt_logprobs
    assert short["prompt_logprobs"] == [None]


@pytest.mark.parametrize("converted", [False, True], ids=["measured", "converted"])
def test_fp8_on_the_simulated_card_is_the_standalone_engines(tmp_path, converted):
    pair = write_quantized("ernie4_5_moe", "fastdeploy", tmp_path, dtype="bfloat16", **ERNIE)
    model, flags, settings = pair.quantized, TINY, {"kv_cache_dtype": "fp8"}
    if not converted:
        model, scales = pair.widened, tmp_path / "model_measurement.txt"
        assert calibrate(model, scales).exit_code == 0
        settings |= {"quantization": "fp8", "calibration": scales}
        flags += (
            ' --quantization {"quantization":"tensor_wise_fp8","kv_cache_quant_type":"float8_e4m3"}'
        )
    write_ernie_tokenizer(model)
    with serving(model, tmp_path, flags, HPU_RUNNER_BACKEND="sim", HPU_WARMUP_BUCKET="0") as server:
        [choice] = server.choices({"prompt": PROMPTS[1], "max_tokens": 21, "ignore_eos": True})
    limits = {"max_model_len": 128, "block_size": 16, "max_num_batched_tokens": 40}
    with Engine.from_pretrained(model, backend="sim", max_num_seqs=4, **limits, **settings) as sim:
        [alone] = sim.generate([PROMPTS[1]], SamplingParams(max_tokens=20, min_tokens=20))
    assert choice["completion_token_ids"][:-1] == alone.token_ids


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_moe", "--tensor-parallel-size 2 --enable-expert-parallel"),
        ("llama", "--tensor-parallel-size 2"),
        ("qwen3_moe", "--data-parallel-size 2 --enable-expert-parallel"),
    ],
    ids=["tensor and expert", "tensor", "data and expert"],
)
def test_two_ranks_give_one_ranks_tokens(checkpoint, tmp_path, name, flags):
    model = checkpoint(name)
    with serving(model, tmp_path, f"{TINY} {flags}") as server:
        assert served(server, PROMPTS, 30) == standalone(model, PROMPTS, 30)
        [choice] = server.choices({"prompt": PROMPTS[0], "guided_regex": "[a-f]{6}"})
        assert re.fullmatch("[a-f]{6}", choice["text"])
        assert server.log("hpu_model_runner_profile.rank1.log")
