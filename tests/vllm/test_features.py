"""One server with every feature that needs a flag, through the `openai` client.

Its tiny checkpoint is quantized and has sliding windows. The standalone engine is the oracle.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from hpu_runner import Engine, SamplingParams
from tests.support.adapters import write_adapters
from tests.support.checkpoints_quantized import write_quantized
from tests.support.driving import prompt_of
from tests.vllm import faults
from tests.vllm.servers import MODEL_NAME, serve

FLAGS = ["--max-model-len=96", "--max-num-seqs=8", "--max-num-batched-tokens=32"]
FLAGS += ["--num-gpu-blocks-override=24", "--kv-cache-dtype=int8_per_token_head"]
FLAGS += ['--speculative-config={"method": "ngram", "num_speculative_tokens": 3}']
FLAGS += ["--enable-lora", "--max-loras=2", "--max-lora-rank=32", faults.FLAG]
PROMPTS = [prompt_of(4, seed % 3) * (2 + seed) for seed in range(8)]
OPTIONS = {"max_tokens": 48, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_quantized("gemma2", "ct-fp8-channel", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return write_adapters(model.widened, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def server(model, adapters, tmp_path_factory):
    log, first = tmp_path_factory.mktemp("server") / "log", f"plain={adapters['plain']}"
    variables = faults.VARIABLES | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(model.quantized, log, *FLAGS, "--lora-modules", first, **variables) as server:
        yield server


@pytest.fixture(scope="module")
def alone(model, adapters):
    settings = {"backend": "cpu", "kv_cache_dtype": "int8", "lora_modules": adapters}
    with Engine.from_pretrained(model.quantized, **settings) as engine:

        def run(prompt, lora=None):
            (result,) = engine.generate([prompt], SamplingParams(lora=lora, **OPTIONS))
            return result.token_ids, result.logprobs

        yield run


def served(server, prompt, lora=None):
    (choice,) = server.complete(prompt, model=lora or MODEL_NAME, **OPTIONS).choices
    return choice.token_ids, choice.logprobs.token_logprobs


def test_drafts_narrow_weights_and_a_narrow_windowed_cache(server, alone):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(lambda p: served(server, p), PROMPTS)) == list(map(alone, PROMPTS))
    assert server.metric("num_preemptions_total") > 0
    accepted = server.metric("accepted_tokens_total", "hpu_runner")
    assert 0 < accepted == server.metric("spec_decode_num_accepted_tokens_total")
    assert accepted < server.metric("draft_tokens_total", "hpu_runner")


def test_adapters_come_and_go_while_serving(server, adapters, alone):
    """Three adapters take turns in two seats, and only two are kept in memory."""
    for name in ("patterns", "few"):
        server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(adapters[name]))
    cases = [(prompt, lora) for prompt in PROMPTS[::3] for lora in (None, *adapters)]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda case: served(server, *case), cases))
    assert answers == [alone(*case) for case in cases]
    assert len({tuple(logprobs) for _, logprobs in answers}) == len(cases)

    server.post("/v1/unload_lora_adapter", lora_name="few")
    with pytest.raises(openai.NotFoundError):
        served(server, PROMPTS[0], "few")


def test_new_weights_under_an_old_name_find_no_stale_prefix(server, adapters, alone, tmp_path):
    def load_and_ask(weights, **options):
        shutil.copytree(adapters[weights], tmp_path, dirs_exist_ok=True)
        server.post("/v1/load_lora_adapter", lora_name="same", lora_path=str(tmp_path), **options)
        assert served(server, prompt, "same") == alone(prompt, weights)

    prompt = prompt_of(20, 7)
    load_and_ask("plain")
    load_and_ask("patterns", load_inplace=True)
    hits = server.metric("prefix_cache_hits_total")
    served(server, prompt, "same")
    assert server.metric("prefix_cache_hits_total") > hits
    server.post("/v1/unload_lora_adapter", lora_name="same")
    load_and_ask("few")


def test_a_bad_adapter_is_refused_with_its_reason(server, model, alone, tmp_path):
    with pytest.raises(openai.NotFoundError):
        server.ask("/v1/load_lora_adapter", lora_name="a", lora_path=str(tmp_path / "absent"))
    with pytest.raises(openai.InternalServerError, match=r"cannot read .*No such file"):
        server.ask("/v1/load_lora_adapter", lora_name="a", lora_path=str(model.widened))
    assert served(server, PROMPTS[0], "plain") == alone(PROMPTS[0], "plain")


def test_a_grammar_judges_drafts(server):
    before = server.metric("accepted_tokens_total", "hpu_runner")
    (choice,) = server.complete("ab" * 8, 60, structured_outputs={"regex": "(ab){9}c"}).choices
    assert choice.text == "ab" * 9 + "c"
    assert server.metric("accepted_tokens_total", "hpu_runner") > before


def test_a_step_that_hangs_ends_the_server(server):
    """The last test, since it leaves no server."""
    faults.assert_ends_the_server(server, "hang", lambda: server.complete([5]), "faults.py")
