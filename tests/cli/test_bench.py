import json

import pytest

from hpu_runner import ModelRunner, RunnerConfig


@pytest.fixture
def steps(monkeypatch):
    """Each step's token counts. The benchmarks' clock advances by a second a step."""
    counts, submit = [], ModelRunner.submit

    def recording(runner, batch):
        if batch.num_scheduled_tokens:
            counts.append(list(batch.num_scheduled_tokens.values()))
        return submit(runner, batch)

    class Clock:
        slept = 0.0

        def perf_counter(self):
            return len(counts) + self.slept

        def sleep(self, seconds):
            self.slept += seconds

    monkeypatch.setattr(ModelRunner, "submit", recording)
    for module in ("bench_batch", "bench_workload"):
        monkeypatch.setattr(f"hpu_runner.cli.{module}.time", Clock())
    return counts


def test_prefill_is_the_first_tokens_and_decode_the_steps_after(run, steps):
    sizes = "--batch 20 --prompt-len 40 --new-tokens 6 --repeat 2 --max-model-len 8"
    [figures] = run("bench", *sizes.split()).rows
    prefill, decode = [[40] * 20], [[1] * 20]
    assert steps == prefill + decode * 4 + (prefill + decode * 6) * 2
    assert (figures["prefill_tokens_per_s"], figures["decode_tokens_per_s"]) == (800, 20)
    assert figures["ttft_ms"]["p99"] == figures["tpot_ms"]["p50"] == 1000


def test_a_chunked_prefill_still_decodes_the_whole_batch(run, steps):
    sizes = "--batch 4 --prompt-len 30 --new-tokens 3 --repeat 1 --max-num-batched-tokens 16"
    [figures] = run("bench", *sizes.split()).rows
    assert steps[-3:] == [[1] * 4] * 3 != steps[-4:-1]
    assert figures["decode_tokens_per_s"] == 4


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_the_figures_of_a_real_clock(run, model):
    [figures] = run("bench", "--prompt-len", 8, "--new-tokens", 0, model=model).rows
    assert figures["decode_tokens_per_s"] is None
    assert 0 < figures["host_overhead_fraction"] < 1
    assert figures["peak_rss_mb"] > 50


def test_threads_is_the_count_in_use_when_unset(cli, checkpoint):
    runner = ModelRunner(RunnerConfig(model=checkpoint("llama"), backend="cpu"))
    options = "--backend cpu --prompt-len 2 --new-tokens 0 --repeat 1 --json"
    done = cli("bench", "--model", checkpoint("llama"), *options.split())
    assert json.loads(done.stdout)["threads"] == runner.backend.threads


def test_a_workload_counts_the_wait_in_the_queue(run, steps):
    line = json.dumps({"prompt": "abc", "max_tokens": 5, "ignore_eos": True}) + "\n"
    done = run("bench", "--workload", "-", "--max-num-seqs", 1, stdin=line * 3 + "{}")
    [figures] = done.rows
    assert (done.exit_code, figures["requests"], figures["failed"]) == (1, 4, 1)
    assert "line 4" in done.stderr
    assert (figures["duration_s"], figures["output_tokens_per_s"]) == (15, 1)
    assert (figures["ttft_ms"]["p50"], figures["tpot_ms"]["p99"]) == (6000, 1000)


def test_a_workload_counts_every_choice_and_times_only_what_streams(run, steps):
    lines = [{"prompt": "abc", "max_tokens": 5, "ignore_eos": True, "n": n} for n in (3, None)]
    [figures] = run("bench", "--workload", "-", stdin="\n".join(map(json.dumps, lines))).rows
    assert figures["output_tokens"] == 20
    assert (figures["ttft_ms"]["mean"], figures["tpot_ms"]["mean"]) == (1000, 1000)


def test_an_empty_answer_is_no_failure(run):
    done = run("bench", "--workload", "-", stdin='{"prompt": "a", "regex": ""}')
    assert (done.exit_code, done.rows[0]["failed"], done.rows[0]["output_tokens"]) == (0, 0, 0)


def test_requests_arrive_at_the_rate(run, steps):
    line = json.dumps({"prompt": "abc", "max_tokens": 1}) + "\n"
    [figures] = run("bench", "--workload", "-", "--request-rate", 0.01, stdin=line * 200).rows
    assert figures["requests_per_s"] == pytest.approx(0.01, rel=0.2)
    assert figures["ttft_ms"]["p50"] == pytest.approx(1000)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--request-rate 1", "need --workload"),
        ("--n 2", "need --workload"),
        ("--workload - --batch 2", "--batch is for random prompts"),
        ("--workload - --request-rate 0", "--request-rate"),
        ("--workload -", "no request"),
        ("--prompt-len 5000", "come to 5129 tokens"),
        ("--batch 4 --num-blocks 20", "needs 64 KV blocks"),
    ],
)
def test_a_benchmark_that_cannot_run_says_why(run, arguments, cause):
    done = run("bench", *arguments.split())
    assert done.exit_code == 2 and cause in done.stderr
