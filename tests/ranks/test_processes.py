"""Real processes, against transformers' greedy tokens."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hpu_runner import ConfigError, DeviceError, Engine, ModelRunner, RunnerError, SamplingParams
from hpu_runner.ops.groups import free_port
from tests.oracle import expected
from tests.support.checkpoints_dense import write_dense
from tests.support.constraints import CONSTRAINTS, assert_obeys
from tests.support.driving import make_runner

TENSOR = {"tensor_parallel_size": 2}
TENSOR_EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
DATA_EXPERTS = {"data_parallel_size": 2, "enable_expert_parallel": True}
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 32, "max_num_seqs": 4}
ON_CPU = SMALL | {"backend": "cpu", "dtype": "float32"}
NEW = 8
GREEDY = SamplingParams(max_tokens=NEW, ignore_eos=True)
ROOT = Path(__file__).parents[2]


def cases_of(name):
    cases = expected("greedy")[name]
    return [case["prompt"] for case in cases], [case["tokens"][:NEW] for case in cases]


def followers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if "hpu_runner.engine.ranks.follower" in child.cmdline()]


def launch(tmp_path, *arguments):
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    command += ["--host", "127.0.0.1", "--log_dir", tmp_path, *arguments]
    # This process's plugin would make the launcher look for cards.
    environment = os.environ | {"CUSTOM_DEVICE_ROOT": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, [log.read_text() for log in tmp_path.glob("workerlog*")]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", TENSOR | {"enable_overlap": True, "speculative_method": "draft_model"}),
        ("qwen3_moe", TENSOR_EXPERTS),
        ("ernie4_5_moe", DATA_EXPERTS | {"speculative_method": "draft_model"}),
        ("ernie4_5_moe", TENSOR | DATA_EXPERTS | {"enable_overlap": True}),
    ],
    ids=["tensor", "tensor-experts", "data-experts", "four-ranks"],
)
def test_the_engine_starts_its_ranks_and_ends_them(checkpoint, name, layout):
    prompts, tokens = cases_of(name)
    drafter = checkpoint(name) if "speculative_method" in layout else None
    with Engine.from_pretrained(
        checkpoint(name), **ON_CPU, **layout, speculative_model=drafter
    ) as engine:
        ranks = followers()
        assert len(ranks) + 1 == layout.get("tensor_parallel_size", 1) * layout.get(
            "data_parallel_size", 1
        )
        assert [result.token_ids for result in engine.generate(prompts, GREEDY)] == tokens
        # A draft model pays off only for a longer answer in a small batch.
        longer = expected("greedy")[name][0]["tokens"]
        (alone,) = engine.generate(prompts[:1], GREEDY.replace(max_tokens=len(longer)))
        assert alone.token_ids == longer
        assert bool(engine.stats()["accepted_tokens"]) == bool(drafter)
        # Ranks that drew different unseeded tokens would spoil each other's sums.
        (drawn,) = engine.generate(prompts[:1], GREEDY.replace(temperature=1, logprobs=0))
        (scored,) = engine.generate(
            [prompts[0] + drawn.token_ids], GREEDY.replace(prompt_logprobs=0)
        )
        assert scored.prompt_logprobs[-NEW:] == pytest.approx(drawn.logprobs, abs=1e-4)
        masked = SamplingParams(**CONSTRAINTS[1], temperature=1)
        obeying, free = engine.generate([prompts[0]] * 2, [masked, GREEDY])
        assert_obeys(masked, obeying.text)
        assert free.token_ids == tokens[0]
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.parametrize("layout", [TENSOR, DATA_EXPERTS], ids=["tensor", "data-experts"])
def test_ranks_of_simulated_cards_compile_nothing_after_warmup(checkpoint, layout):
    prompts, _ = cases_of("qwen3_moe")
    settings = SMALL | {"backend": "sim", "strict_shapes": True, "max_num_batched_tokens": 16}
    with Engine.from_pretrained(checkpoint("qwen3_moe"), **settings, **layout) as engine:
        results = engine.generate(prompts, GREEDY.replace(logprobs=0))
        device = engine.stats()["device"]
    assert (device["recipes_after_warmup"], device["cpu_fallbacks"]) == (0, 0)
    for result, case in zip(results, expected("greedy")["qwen3_moe"], strict=True):
        assert result.logprobs[0] == pytest.approx(case["logprobs"][0], abs=0.15)


def test_replicas_go_idle_come_back_and_shut_down(checkpoint):
    prompts, tokens = cases_of("qwen3_moe")
    folder, rendezvous = str(checkpoint("qwen3_moe")), f"127.0.0.1:{free_port()}"

    def replica(rank):
        settings = json.dumps([folder, prompts, rank, rendezvous])
        command = [sys.executable, "-m", "tests.ranks.replica", settings]
        return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=120).splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(replica, (0, 1))
    assert first == {"idle": True, "tokens": [tokens[0], tokens[0][:2], [], tokens[0]]}
    assert second == {"idle": True, "tokens": [[], tokens[1], tokens[1][:3]]}


def generate_command(folder, requests):
    flags = ["--backend=cpu", "--dtype=float32", "--tensor-parallel-size=2", "--ignore-eos"]
    return ["generate", "--json", "--model", folder, "--input", requests, *flags]


def test_the_command_runs_under_paddles_launcher(checkpoint, tmp_path):
    prompts, tokens = cases_of("qwen2")
    requests = tmp_path / "requests.jsonl"
    requests.write_text(json.dumps({"prompt_token_ids": prompts[0], "max_tokens": NEW}))
    command = generate_command(checkpoint("qwen2"), requests)
    out = tmp_path / "answers.jsonl"  # every rank is given it, and only the first may take it
    launch(
        tmp_path,
        ROOT / "hpu_runner/__main__.py",
        *command,
        "--output",
        out,
        "--stats",
        "/dev/stdout",
    )
    printed = [
        [json.loads(line)["steps"] for line in log.read_text().splitlines() if line[:1] == "{"]
        for log in sorted(tmp_path.glob("workerlog.*"))
    ]
    assert printed == [[NEW], []]
    assert json.loads(out.read_text())["token_ids"] == tokens[0]


def test_a_killed_rank_is_named_and_the_others_end(checkpoint):
    engine = Engine.from_pretrained(checkpoint("llama"), **ON_CPU, **TENSOR)
    (rank,) = followers()
    stream = engine.stream([[5, 6]], SamplingParams(max_tokens=200, ignore_eos=True))
    next(stream)
    rank.kill()
    with pytest.raises(DeviceError, match=rf"rank 1 \(process {rank.pid}\) has ended"):
        list(stream)
    assert not rank.is_running()
    with pytest.raises(RunnerError):
        engine.generate([[5]])
    engine.close()


def test_killing_rank_0_leaves_no_process_behind(checkpoint, tmp_path):
    requests = tmp_path / "requests.jsonl"
    requests.write_text('{"prompt_token_ids": [5], "max_tokens": 20}\n' * 5000)
    command = [sys.executable, "-m", "hpu_runner", *generate_command(checkpoint("llama"), requests)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as leader:
        leader.stdout.readline()
        (rank,) = followers(leader.pid)
        leader.send_signal(signal.SIGKILL)
        _, errors = leader.communicate(timeout=30)  # the follower holds the pipe until it ends
    assert "rank 0" in errors and "has ended" in errors and "Traceback" not in errors
    while rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)


def test_what_cannot_run_is_refused_before_any_rank_starts(checkpoint):
    with pytest.raises(RunnerError, match="heads"):
        Engine.from_pretrained(checkpoint("llama"), **ON_CPU, tensor_parallel_size=4)
    with pytest.raises(ConfigError, match="2 ranks need a process each"):
        make_runner(checkpoint("llama"), **TENSOR)
    assert not followers()


def test_ranks_ignore_the_current_folder_and_leave_nothing_behind(
    checkpoint, tmp_path, monkeypatch
):
    def listening(process):
        return {each.laddr for each in process.net_connections() if each.status == "LISTEN"}

    def held():
        process = psutil.Process()
        return process.num_fds(), process.num_threads(), process.children(), dict(os.environ)

    settings = ON_CPU | {"threads": 2}
    Engine.from_pretrained(checkpoint("llama"), **settings).close()  # libraries start up
    for name in ("secrets.py", "json.py", "hpu_runner.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the current folder')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    gc.collect()
    before, listened = held(), listening(psutil.Process())  # an earlier card's store may remain
    with Engine.from_pretrained(checkpoint("llama"), **settings, **TENSOR) as engine:
        for process in (psutil.Process(), *followers()):
            assert listening(process) <= listened
    assert held() == before
    with pytest.raises(RunnerError, match="closed"):
        engine.generate([[5]])


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
def test_a_rank_waits_out_a_long_pause_of_rank_0(checkpoint, tmp_path, monkeypatch):
    library = tmp_path / "impatient.so"
    source = Path(__file__).with_name("impatient.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    prompts, tokens = cases_of("llama")
    with Engine.from_pretrained(checkpoint("llama"), **ON_CPU, **TENSOR) as engine:
        (rank,), submit = followers(), ModelRunner.submit

        def pause_then_submit(runner, batch):
            """Rank 1 has the batch by now, and runs into its first collective."""
            monkeypatch.setattr(ModelRunner, "submit", submit)
            asleep = 0
            while asleep < 10 and rank.status() != psutil.STATUS_ZOMBIE:
                asleep = asleep + 1 if rank.status() == psutil.STATUS_SLEEPING else 0
                time.sleep(0.05)
            return submit(runner, batch)

        monkeypatch.setattr(ModelRunner, "submit", pause_then_submit)
        assert [result.token_ids for result in engine.generate(prompts, GREEDY)] == tokens


def test_a_rank_that_dies_before_it_calls_is_named(checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(DeviceError, match=r"rank 1 \(process \d+\) has ended"):
        Engine.from_pretrained(checkpoint("llama"), **ON_CPU, **TENSOR)


def test_ranks_reuse_the_blocks_that_leave_a_window(tmp_path):
    cases = expected("dense")["mistral"]
    settings = ON_CPU | TENSOR | {"enable_overlap": True, "block_size": 4, "num_blocks": 8}
    assert max(len(case["prompt"]) for case in cases) > 2 * 4 * 8
    with Engine.from_pretrained(write_dense("mistral", tmp_path), **settings) as engine:
        results = engine.generate([case["prompt"] for case in cases], GREEDY)
    assert [result.token_ids for result in results] == [case["tokens"][:NEW] for case in cases]
