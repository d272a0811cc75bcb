"""`vllm serve` on the simulated card and on two ranks, over a tiny checkpoint."""

import json
import os
import subprocess
import sys

import numpy as np
import openai
import pytest

from hpu_runner import Engine, Result, SamplingParams
from tests.support.checkpoints_quantized import write_quantized
from tests.support.fp8 import calibrate
from tests.support.on_card import NEAR_TIE, disagreements, reference_engine
from tests.vllm import faults
from tests.vllm.servers import environment, serve

FLAGS = ["--max-model-len=64", "--max-num-seqs=4", "--max-num-batched-tokens=16"]
FLAGS += ["--block-size=16", "--num-gpu-blocks-override=6"]  # a request grows to two or three
PROMPTS = [np.random.default_rng(n).integers(4, 251, n).tolist() for n in (3, 9, 17, 20, 5, 12)]
NEW_TOKENS = 28
ONLY_LOOPBACK = 'unshare --map-root-user --net sh -c \'ip link set lo up && exec "$@"\' sh "$@"'


def served_through_preemption(server):
    choices = server.complete(PROMPTS, NEW_TOKENS, ignore_eos=True, logprobs=0).choices
    assert server.metric("num_preemptions_total") > 0
    assert [len(choice.token_ids) for choice in choices] == [NEW_TOKENS] * len(PROMPTS)
    return [
        Result(
            token_ids=choice.token_ids,
            logprobs=choice.logprobs.token_logprobs,
            text=choice.text,
            finish_reason=choice.finish_reason,
        )
        for choice in choices
    ]


def test_the_simulated_card_meets_no_new_shape(checkpoint, tmp_path):
    """The card rounds to bfloat16 in an order that depends on the batch, so ties may differ."""
    folder, strict = checkpoint("llama"), '--additional-config={"strict_shapes": true}'
    with serve(folder, tmp_path / "log", *FLAGS, strict, backend="sim") as server:
        results = served_through_preemption(server)
        (choice,) = server.complete([5], structured_outputs={"choice": ["yes", "no"]}).choices
        assert choice.text in ("yes", "no")
        assert server.metric("padded_tokens_total", "hpu_runner") > 0
        assert server.metric("missed_shapes_total", "hpu_runner") == 0
    with reference_engine(folder) as reference:
        errors, gaps = disagreements(reference, PROMPTS, results)
    assert errors.max() < NEAR_TIE and errors.mean() < NEAR_TIE / 8 and gaps.max() < NEAR_TIE


def test_fp8_on_the_simulated_card_with_a_draft_model(tmp_path):
    """One request at a time, so that both engines run the same shapes. The drafter is GPTQ."""
    model = write_quantized("dense", "ct-fp8-tensor", tmp_path / "model").quantized
    draft = write_quantized("dense", "gptq", tmp_path / "draft", hidden_size=192).quantized
    limits = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    limits |= {"block_size": 16, "kv_cache_dtype": "fp8"}
    drafts = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 3}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in limits.items()]
    flags += [f"--speculative-config={json.dumps(drafts)}"]
    scales = str(tmp_path / "scales.json")
    assert calibrate(model, scales).exit_code == 0
    flags += [f"--additional-config={json.dumps({'calibration': scales})}"]
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
    with serve(model, tmp_path / "log", *flags, backend="sim") as server:
        choices = [server.complete(prompt, **options).choices[0] for prompt in PROMPTS[:2]]
        assert server.metric("draft_tokens_total", "hpu_runner") > 0
    limits |= {"speculative_model": str(draft), "num_speculative_tokens": 3}
    with Engine.from_pretrained(model, backend="sim", calibration=scales, **limits) as engine:
        expected = engine.generate(PROMPTS[:2], SamplingParams(**options))
    assert [(each.token_ids, each.logprobs.token_logprobs) for each in choices] == [
        (result.token_ids, result.logprobs) for result in expected
    ]


def passed_with_only_loopback(request):
    """Paddle's rendezvous store listens on all interfaces, so hide it where the system lets us."""
    hidden = ["sh", "-c", ONLY_LOOPBACK, "sh"]
    if "ONLY_LOOPBACK" in os.environ or subprocess.run([*hidden, "true"]).returncode:
        return False
    command = [*hidden, sys.executable, "-m", "pytest", "-q", request.node.nodeid]
    variables = environment("cpu") | {"ONLY_LOOPBACK": "1"}
    subprocess.run(command, env=variables, cwd=request.config.rootpath, check=True)
    return True


def test_two_tensor_parallel_ranks_of_an_awq_checkpoint(tmp_path, request):
    if passed_with_only_loopback(request):
        return
    folder = write_quantized("dense", "awq", tmp_path).quantized
    flags = [*FLAGS, "--tensor-parallel-size=2", "--dtype=float32", faults.FLAG]
    with serve(folder, tmp_path / "log", *flags, **faults.VARIABLES) as server:
        with pytest.raises(openai.BadRequestError):  # both ranks must drop it in the same step
            server.complete([5], allowed_token_ids=[5], stop_token_ids=[5], min_tokens=2)
        results = served_through_preemption(server)

        faults.assert_ends_the_server(
            server, "fail_on_the_last_rank", lambda: server.complete([5]), "ZeroDivisionError"
        )

    with Engine.from_pretrained(folder, backend="cpu", dtype="float32") as engine:
        expected = engine.generate(PROMPTS, SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
