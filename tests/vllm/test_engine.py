"""vLLM's engine in this process, over tiny checkpoints. The standalone engine is the oracle."""

import asyncio
import contextlib
import itertools
import multiprocessing
import queue
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import vllm
from safetensors.numpy import load_file, save_file
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from hpu_runner import Engine, SamplingParams
from hpu_runner.integrations.vllm import watchdog
from hpu_runner.integrations.vllm.steps import split_bitmask
from tests.support.adapters import write_adapters
from tests.support.byte_tokenizer import END, STOP, VOCAB_SIZE
from tests.support.checkpoints_quantized import write_quantized
from tests.support.driving import prompt_of
from tests.support.windows import write_windowed

LIMITS = {"max_model_len": 64, "max_num_seqs": 8, "max_num_batched_tokens": 12, "block_size": 4}
KINDS = {"f": "full", "s": "sliding"}
POISON = 200  # its embedding is NaN
OPTIONS = [
    {},
    {"logprobs": 3, "prompt_logprobs": 2},
    {"temperature": 0.9, "seed": 7, "top_k": 20, "top_p": 0.9, "logprobs": 0},
    {"temperature": 1.3, "seed": -5, "min_p": 0.05, "prompt_logprobs": 0},
    {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    {"logit_bias": {END: 100.0, STOP: 90.0, 9: 80.0}, "min_tokens": 20, "stop_token_ids": [9]},
    {"allowed_token_ids": [10, 20, 30], "logprobs": 1},
    {"logprobs": 100, "ignore_eos": True},
    {"temperature": 2.0, "seed": 1, "logit_bias": {11: 4.5}, "ignore_eos": True},
]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("poisoned") / "llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    tensors["lm_head.weight"][POISON] = 0
    save_file(tensors, folder / "model.safetensors")
    return folder


def through_a_socket(message):
    """As a server's requests and outputs travel."""
    return MsgpackDecoder(type(message)).decode(MsgpackEncoder().encode(message))


@contextlib.contextmanager
def started(folder, **settings):
    llm = vllm.LLM(str(folder), disable_log_stats=False, **LIMITS | settings)
    core = llm.llm_engine.engine_core
    add_request, get_output = core.add_request, core.get_output

    def add(request):
        request.sampling_params = through_a_socket(request.sampling_params)
        add_request(request)

    core.add_request = add
    core.get_output = lambda: through_a_socket(get_output())
    yield llm
    core.shutdown()


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def llm(request, folder):
    with started(
        folder, max_logprobs=-1, num_gpu_blocks_override=24, async_scheduling=request.param
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(folder):
    with Engine.from_pretrained(folder, backend="cpu", enable_prefix_caching=False) as engine:
        yield lambda prompt, **options: engine.generate([prompt], SamplingParams(**options))[0]


def generate(llm, prompts, options):
    params = [vllm.SamplingParams(**{"temperature": 0, **each}) for each in options]
    return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)


def tokens_of(result):
    return list(result.outputs[0].token_ids)


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def assert_logprobs(reported, tokens, expected, expected_top):
    assert len(reported) == len(tokens) == len(expected)
    for i, token in enumerate(tokens):
        top = expected_top[i] if expected_top else {}
        assert {t: entry.logprob for t, entry in reported[i].items()} == {token: expected[i]} | top
        assert [reported[i][t].rank for t in top] == list(range(1, len(top) + 1))


def test_every_option_survives_chunks_prefix_hits_and_preemption(llm, alone):
    random = np.random.default_rng(0)
    shared = random.integers(4, POISON, 9).tolist()
    lengths = random.integers(0, 25, 4 * len(OPTIONS) - 1)
    prompts = [shared + random.integers(4, POISON, n).tolist() for n in lengths]
    prompts.insert(1, [5])  # no prompt token to score
    options = [{"max_tokens": 30, **each} for each in OPTIONS * 4]

    for prompt, each, result in zip(prompts, options, generate(llm, prompts, options), strict=True):
        expected, output = alone(prompt, **each), result.outputs[0]
        assert tokens_of(result) == expected.token_ids
        assert output.finish_reason == expected.finish_reason
        if "logprobs" in each:
            assert_logprobs(
                output.logprobs, expected.token_ids, expected.logprobs, expected.top_logprobs
            )
        if "prompt_logprobs" in each:
            assert_logprobs(
                result.prompt_logprobs[1:],
                prompt[1:],
                expected.prompt_logprobs,
                expected.prompt_top_logprobs,
            )
    assert counter(llm, "num_preemptions") > 0
    assert counter(llm, "prefix_cache_hits") > 0


def test_prompt_logprobs_survive_a_preemption_right_after_the_prompt(llm, alone):
    """With a penalty in the batch, the runner reads the first token before it drops the request."""
    random = np.random.default_rng(1)
    prompts = [random.integers(4, POISON, n).tolist() for n in random.integers(2, 25, 60)]
    each = {"max_tokens": 20, "prompt_logprobs": 0, "frequency_penalty": 0.5}
    for prompt, result in zip(prompts, generate(llm, prompts, [each] * 60), strict=True):
        expected = alone(prompt, **each | {"max_tokens": 1}).prompt_logprobs
        assert_logprobs(result.prompt_logprobs[1:], prompt[1:], expected, None)


@pytest.mark.parametrize("together", [False, True])
def test_log_probabilities_of_every_edge_size_reach_the_client(llm, alone, together):
    """No row, one, and enough that vLLM sends the table in a buffer of its own."""
    cases = list(itertools.product([1, 2, 13, 63], [0, 1, 64, -1]))
    prompts = [list(range(4, 4 + length)) for length, _ in cases]
    options = [{"max_tokens": 1, "logprobs": k, "prompt_logprobs": k} for _, k in cases]
    if together:
        results = generate(llm, prompts, options)
    else:
        results = [generate(llm, [p], [each])[0] for p, each in zip(prompts, options, strict=True)]
    for prompt, each, result in zip(prompts, options, results, strict=True):
        it = alone(prompt, **each)
        assert_logprobs(result.outputs[0].logprobs, it.token_ids, it.logprobs, it.top_logprobs)
        assert_logprobs(
            result.prompt_logprobs[1:], prompt[1:], it.prompt_logprobs, it.prompt_top_logprobs
        )


def test_a_request_may_fill_max_model_len(llm, alone):
    prompts = [list(range(4, 67)), list(range(5, 60))]
    results = generate(llm, prompts, [{"max_tokens": None, "ignore_eos": True}] * 2)
    for prompt, result in zip(prompts, results, strict=True):
        expected = alone(prompt, max_tokens=64 - len(prompt), ignore_eos=True)
        assert tokens_of(result) == expected.token_ids


@pytest.mark.parametrize(
    ("tail", "options"),
    [
        pytest.param([POISON], {}, id="NaN logits"),
        pytest.param([POISON, *range(4, 30)], {"prompt_logprobs": 1}, id="NaN mid-prompt"),
        pytest.param([], {"allowed_token_ids": [POISON], "logprobs": 1}, id="NaN while decoding"),
        pytest.param([], {"allowed_token_ids": [END], "min_tokens": 2}, id="no token left"),
        pytest.param([], {"bad_words": ["x" * 5000]}, id="refused by the runner alone"),
    ],
)
def test_a_request_fails_alone(llm, alone, tail, options):
    """The second neighbour starts alike, and counts on a block that the failing request fills."""
    assert llm.reset_prefix_cache()
    start = np.random.default_rng(len(str(options))).integers(4, POISON, 5).tolist()
    prompts = [[7], start + tail, [*start, 8]]
    first, failed, second = generate(llm, prompts, [{}, options, {}])
    assert failed.outputs[0].finish_reason == "error"
    assert tokens_of(first) == alone(prompts[0], max_tokens=16).token_ids
    assert tokens_of(second) == alone(prompts[2], max_tokens=16).token_ids
    joins_in_time = len(prompts[1]) < LIMITS["max_num_batched_tokens"]  # else the block is evicted
    assert second.num_cached_tokens == (4 if joins_in_time else 0)


@pytest.mark.parametrize(
    ("last", "options", "reason"),
    [
        (POISON, {}, "failed: .*not finite"),
        (9, {"allowed_token_ids": [END], "min_tokens": 2}, "refused: .*leave no token"),
        (9, {"bad_words": ["x" * 5000]}, "refused: bad_words_token_ids"),
    ],
)
def test_a_failure_keeps_the_prefix_that_it_only_read(llm, last, options, reason):
    assert llm.reset_prefix_cache()
    prefix, own = list(range(10, 30)), [5, 6, 7, last]
    generate(llm, [[*prefix, 8]], [{}])
    (failed,) = generate(llm, [[*prefix, *own, 8]], [options])
    before = counter(llm, "prefix_cache_hits")
    generate(llm, [[*prefix, *own, 8]], [{}])
    assert counter(llm, "prefix_cache_hits") - before == len(prefix)
    assert re.match(reason, failed.outputs[0].stop_reason)


def test_the_servers_engine_raises_a_failure_with_its_reason(folder):
    async def ask():
        engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(str(folder), **LIMITS))
        try:
            async for _ in engine.generate(
                {"prompt_token_ids": [POISON]}, vllm.SamplingParams(), "a"
            ):
                pass
        finally:
            engine.shutdown()

    with pytest.raises(GenerationError, match="not finite"):
        asyncio.run(ask())


def test_extreme_options_harm_nothing(llm, alone):
    options = [
        {"temperature": 1, "seed": 2**64 - 1, "top_k": 2**40},
        {"temperature": 1, "seed": -(2**63), "top_p": 1e-300},
        {"temperature": 1, "seed": 0, "min_p": 1},
        {"allowed_token_ids": [7] * 5000, "min_tokens": 16},
    ]
    for each, result in zip(options, generate(llm, [[5]] * 4, options), strict=True):
        assert tokens_of(result) == alone([5], max_tokens=16, **each).token_ids


def test_sleep_changes_no_answer(llm, alone):
    for level in (0, 1, 2):
        try:
            llm.sleep(level)
        finally:
            llm.wake_up()
        (result,) = generate(llm, [[5, 6]], [{}])
        assert tokens_of(result) == alone([5, 6], max_tokens=16).token_ids


def test_whatever_vllm_can_ask_of_a_worker_is_done_or_refused_by_name(llm):
    files = ["v1/executor/abstract.py", "v1/engine/*.py", "entrypoints/llm.py"]
    source = "".join(p.read_text() for f in files for p in Path(vllm.__file__).parent.glob(f))
    asked = set(re.findall(r'collective_rpc\(\s*(?:#.*\s*)?"(\w+)"', source))
    # Only data parallelism and KV transfer lead to these, and neither starts.
    asked -= {"execute_dummy_batch", "get_kv_connector_handshake_metadata"}
    asked -= {"handle_ft_command", "set_kv_cache_reclaimable"}  # nor fault tolerance, or growth
    (worker,) = llm.collective_rpc(lambda wrapper: wrapper.worker)
    assert len(asked) > 20 and [name for name in asked if not hasattr(worker, name)] == []

    assert "LlamaForCausalLM" in llm.collective_rpc("get_model_inspection")[0]
    assert llm.llm_engine.list_loras() == set()
    with pytest.raises(NotImplementedError, match="hpu-runner does not support"):
        llm.apply_model(id)


def test_an_adapter_is_loaded_on_sight_and_kept_while_pinned(checkpoint, tmp_path):
    folder, params = checkpoint("llama"), vllm.SamplingParams(temperature=0)
    adapters = write_adapters(folder, tmp_path)
    with Engine.from_pretrained(folder, backend="cpu", lora_modules=adapters) as engine:
        each = [SamplingParams(max_tokens=16, lora=name) for name in adapters]
        expected = [result.token_ids for result in engine.generate([[5, 6]] * 3, each)]
    paths = {"absent": tmp_path / "absent", **adapters}
    loras = [LoRARequest(name, n, str(path)) for n, (name, path) in enumerate(paths.items(), 1)]
    limits = {"max_cpu_loras": 2, "max_lora_rank": 32, "async_scheduling": False}
    with started(folder, enable_lora=True, **limits) as llm:
        engine = llm.llm_engine
        assert engine.add_lora(loras[1]) and engine.pin_lora(2) and not engine.pin_lora(3)
        prompts = [{"prompt_token_ids": [5, 6]}] * 4
        failed, *results = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        assert engine.list_loras() == {2, 4}
        assert engine.remove_lora(2) and engine.list_loras() == {4}
    assert list(map(tokens_of, results)) == expected
    assert re.match("refused: .*absent", failed.outputs[0].stop_reason)


def test_an_adapter_replaced_in_place_finds_no_stale_prefix(checkpoint, tmp_path):
    folder, path = checkpoint("llama"), tmp_path / "same"
    adapters, prompt = write_adapters(folder, tmp_path), {"prompt_token_ids": prompt_of(9)}
    with started(folder, enable_lora=True, max_lora_rank=32) as llm:

        def hits(**options):
            lora = LoRARequest("same", 1, str(path), **options)
            return llm.generate(prompt, lora_request=lora, use_tqdm=False)[0].num_cached_tokens

        shutil.copytree(adapters["plain"], path)
        assert [hits(), hits(), hits(load_inplace=True), hits()] == [0, 8, 0, 8]
        llm.llm_engine.add_lora(LoRARequest("same", 1, str(path), load_inplace=True))
        assert [hits(), hits()] == [0, 8]


def test_an_engine_that_waits_does_not_outlive_its_worker(monkeypatch):
    ended = queue.Queue()
    monkeypatch.setenv("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "0")
    monkeypatch.setattr(watchdog, "_ORDERLY_END_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_owns_process", lambda: True)
    monkeypatch.setattr(watchdog, "_end_process", ended.put)
    worker = multiprocessing.get_context("spawn").Process(
        target=time.sleep, args=[100], name="VllmWorker-0", daemon=True
    )
    worker.start()
    watchdog.end_with_the_workers()
    with pytest.raises(queue.Empty):
        ended.get(timeout=0.2)
    worker.kill()
    assert "a worker has ended" in str(ended.get(timeout=60))


@pytest.mark.parametrize("scheme", ["awq", "gptq", "fp8-block", "ct-int4"])
def test_a_quantized_checkpoint_needs_no_flag(tmp_path, scheme):
    folder, params = write_quantized("dense", scheme, tmp_path).quantized, {"logprobs": 0}
    with started(folder) as llm:
        (result,) = generate(llm, [[5, 6]], [params])
    with Engine.from_pretrained(folder, backend="cpu") as engine:
        (expected,) = engine.generate([[5, 6]], SamplingParams(max_tokens=16, **params))
    assert_logprobs(result.outputs[0].logprobs, expected.token_ids, expected.logprobs, None)


def test_failures_give_their_slots_back(llm, alone):
    prompts = [[5, POISON]] * 20 + [[5, 6]]
    *failed, last = generate(llm, prompts, [{}] * 21)
    assert {result.outputs[0].finish_reason for result in failed} == {"error"}
    assert tokens_of(last) == alone([5, 6], max_tokens=16).token_ids


@pytest.mark.parametrize(("vocab_size", "first"), [(32, [0]), (33, [0, 1]), (65, [0, 1, 0])])
def test_a_grammars_mask_is_fitted_to_the_models_vocabulary(vocab_size, first):
    grammars = GrammarOutput(["a", "b"], np.arange(8, dtype=np.int32).reshape(4, 2))
    masks = split_bitmask(grammars, {"a": [9, 9]}, vocab_size)
    assert masks["a"][0].tolist() == first
    assert [masks[name][:, 0].tolist() for name in "ab"] == [[0, 2, 4], [6]]


def test_streamed_input_is_refused(llm):
    engine, prompt = llm.llm_engine, {"type": "token", "prompt_token_ids": [5]}
    params = vllm.SamplingParams()
    first_part = engine.input_processor.process_inputs(
        "streamed", prompt, params, ("generate",), resumable=True
    )
    engine.add_request("streamed", first_part, params)
    outputs = [output for _ in range(4) for output in engine.step()]
    assert [output.outputs[0].finish_reason for output in outputs] == ["error"]
    engine.abort_request(["streamed"])


def test_a_token_outside_the_vocabulary_fails_alone(folder, alone):
    """With no tokenizer, vLLM 0.30.0 lets any token through. Later it refuses them itself."""
    with started(folder, skip_tokenizer_init=True) as llm:
        with contextlib.suppress(VLLMValidationError):
            bad, _ = generate(llm, [[5, VOCAB_SIZE], [5, 6]], [{}, {}])
            assert bad.outputs[0].finish_reason == "error"
        (good,) = generate(llm, [[5, 6]], [{}])
    assert tokens_of(good) == alone([5, 6], max_tokens=16).token_ids


def test_the_engines_seed_decides_unseeded_requests(folder):
    def sampled(seed):
        with started(folder, seed=seed) as llm:
            return list(map(tokens_of, generate(llm, [[5]] * 2, [{"temperature": 1.5}] * 2)))

    first, second = sampled(1)
    assert first != second
    assert sampled(1) == [first, second] != sampled(2)


def test_additional_config_reaches_the_runner(checkpoint):
    folder, params = checkpoint("llama"), {"max_tokens": 4, "logprobs": 0}
    with started(folder, additional_config={"quantization": "int8", "threads": 1}) as llm:
        (result,) = generate(llm, [[5, 6]], [params])
    with Engine.from_pretrained(folder, backend="cpu", quantization="int8") as engine:
        (expected,) = engine.generate([[5, 6]], SamplingParams(**params))
    assert_logprobs(result.outputs[0].logprobs, expected.token_ids, expected.logprobs, None)


@pytest.mark.parametrize(
    ("name", "layers", "settings", "tables", "blocks"),
    [
        ("mistral", "", {}, 1, 13),
        ("gemma2", "", {}, 3, 40),
        ("gemma3", "", {"hf_overrides": {"architectures": ["Gemma3ForCausalLM"]}}, 3, 46),
        ("gemma2", "ffssf", {}, 5, 70),  # vLLM would pair these groups up, if it could
        ("gemma2", "", {"disable_hybrid_kv_cache_manager": True}, 1, 24),
    ],
)
def test_sliding_windows_give_blocks_back(tmp_path, name, layers, settings, tables, blocks):
    """Without that, a request of full length would take 16 blocks for each table."""
    kinds = [f"{KINDS[letter]}_attention" for letter in layers]
    config = {"num_hidden_layers": len(kinds), "layer_types": kinds} if kinds else {}
    folder = write_windowed(name, tmp_path, window=7, **config)
    prompts = [prompt_of(40), prompt_of(22), prompt_of(5, 1), prompt_of(30, 2), prompt_of(41)]
    options = {"max_tokens": 22, "ignore_eos": True}
    with Engine.from_pretrained(folder, backend="cpu", dtype="float32", **LIMITS) as engine:
        wanted = [r.token_ids for r in engine.generate(prompts, SamplingParams(**options))]
    with started(folder, dtype="float32", num_gpu_blocks_override=blocks, **settings) as llm:
        assert llm.collective_rpc(lambda worker: len(worker.runner.cache_windows)) == [tables]
        assert list(map(tokens_of, generate(llm, prompts, [options] * 5))) == wanted
        generate(llm, prompts[:1], [{"max_tokens": 1}])
        (again,) = generate(llm, prompts[:1], [options])
    assert tokens_of(again) == wanted[0] and again.num_cached_tokens == 36


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_changes_no_answer(folder, alone, method):
    """Through chunks, prefix hits and preemption. The draft model is the model itself."""
    drafts = {"method": method, "num_speculative_tokens": 3}
    drafts |= {"model": str(folder)} if method == "draft_model" else {}
    taken = [each for each in OPTIONS if not each.keys() & {"min_p", "logit_bias"}]  # by 0.30.0
    options = [{"max_tokens": 48, **each} for each in taken * 3]
    prompts = [prompt_of(4, seed % 5) * (1 + seed % 4) for seed in range(len(options))]
    prompts.append([5, POISON])
    limits = {"num_gpu_blocks_override": 24, "max_num_batched_tokens": 48, "max_logprobs": -1}
    with started(folder, speculative_config=drafts, **limits) as llm:
        *results, failed = generate(llm, prompts, [*options, {}])
        assert counter(llm, "num_preemptions") and counter(llm, "spec_decode_num_accepted_tokens")
        digits = vllm.sampling_params.StructuredOutputsParams(regex="(12){9}")
        (structured,) = generate(llm, [[5]], [{"structured_outputs": digits, "max_tokens": 40}])
    assert failed.outputs[0].finish_reason == "error"
    assert structured.outputs[0].text == "12" * 9
    for prompt, each, result in zip(prompts, options, results, strict=False):
        expected = alone(prompt, **each)
        assert tokens_of(result) == expected.token_ids
        if "logprobs" in each:
            reported = result.outputs[0].logprobs
            assert_logprobs(reported, expected.token_ids, expected.logprobs, expected.top_logprobs)
