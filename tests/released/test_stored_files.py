"""Files that a release read or wrote open whole today, and its output keys are all still printed.

The folders beside this file are never edited. Their models are the tests' tiny checkpoints, and
`printed.json` has the first line of each command's `--json`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from hpu_runner import profiling
from hpu_runner.cli.config_file import read_config_file
from hpu_runner.cli.main import main

RELEASE = Path(__file__).parent / "0.1.0"
SECOND = Path(__file__).parent / "0.2.0"
PRINTED = json.loads((RELEASE / "printed.json").read_text())
ON_CPU = "--model llama --backend cpu --threads 1"


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch, checkpoint):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "files"))
    for model in ("llama", "bert", "bert-rerank"):
        Path(model).symlink_to(checkpoint(model))


def run(command):
    result = CliRunner().invoke(main, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def leaves(value, path=()):
    """Each plain value in `value`, by the keys and indices that lead to it."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, (*path, key)).items()}


def assert_holds(today, released, tolerance=0):
    expected, found = leaves(released), leaves(today)
    assert {at: found.get(at, "gone") for at in expected} == pytest.approx(expected, abs=tolerance)


def keys_of(value):
    """Less indices, and keys that are sizes or token ids."""
    return {tuple(key for key in path if not str(key).isdigit()) for path in leaves(value)}


def test_the_config_is_read_as_yaml_reads_it():
    expected = yaml.safe_load(Path("config.yaml").read_text())
    assert {"quantization": None} | read_config_file(Path("config.yaml")) == expected


def test_the_request_lines_get_the_same_answers():
    """Kernels may add in another order, which moves float32's last digits."""
    assert_holds(run(f"generate {ON_CPU} --input requests.jsonl"), lines_of("answers.jsonl"), 1e-4)


def test_the_bucket_plan_is_read_whole():
    assert_holds(run("buckets --config config.yaml")[0], json.loads(Path("plan.json").read_text()))


def test_the_config_and_its_bucket_plan_serve_on_the_simulated_card():
    answers = run("generate --config config.yaml --input requests.jsonl --stats today.json")
    assert [len(answer["token_ids"]) > 0 for answer in answers] == [True] * 8
    (today,) = lines_of("today.json")
    assert today["device"]["recipes_after_warmup"] == 0
    assert keys_of(lines_of("stats.json")) <= keys_of(today)


@pytest.mark.parametrize("log", ["run.log", "ops.log.jsonl"])
def test_profile_records_give_the_same_figures(log):
    released = PRINTED[f"profile report {log}"]
    assert released["skipped_lines"] == 0
    assert_holds(profiling.report(log), released | {"findings": []}, 1e-6)


def test_the_text_log_is_read_without_its_records():
    Path("run.log.jsonl").unlink()
    report = profiling.report("run.log")
    times = re.findall(r"Sampler execution time\(ms\): ([\d.]+)", Path("run.log").read_text())
    assert (report["steps"], report["skipped_lines"]) == (len(times), 0) == (6, 0)
    assert report["stages"]["Sampler"]["total_ms"] == pytest.approx(sum(map(float, times)))


def test_todays_records_and_text_log_have_all_that_was_released(monkeypatch):
    def wording(log):
        return set(re.sub(r"\d[\d.]* *", "0", Path(log).read_text()).splitlines())

    monkeypatch.setenv("HPU_PROFILE_LOG", "today.log")
    run(f"generate {ON_CPU} --prompt Hi --max-tokens 2")
    assert wording("today.log") == wording("run.log")
    (released, *_), (today, *_) = lines_of("ops.log.jsonl"), lines_of("today.log.jsonl")
    assert keys_of(released) - {("ops",)} <= keys_of(today)


def test_what_reads_a_released_verify_report_reads_todays():
    """Nothing here reads one back. Which figures a check quotes is its own affair."""
    (released,), (today,) = lines_of("verify.json"), run(f"verify {ON_CPU}")
    assert today["version"] == released["version"] and released.keys() <= today.keys()
    assert {path for path in keys_of(released) if "figures" not in path} <= keys_of(today)
    for part in ("ops", "model", "device"):
        assert all(isinstance(check["figures"], dict) for check in today[part])
        assert {check["status"] for check in today[part]} <= {"passed", "failed", "not checked"}


@pytest.mark.parametrize("command", PRINTED)
def test_the_output_keeps_its_keys(command):
    assert keys_of(PRINTED[command]) <= keys_of(run(command)[0])


def test_a_jobs_answers_resume():
    *kept, last = (SECOND / "job-answers.jsonl").read_text().splitlines(keepends=True)
    Path("out").write_text("".join(kept))
    command = f"generate {ON_CPU} --input {SECOND / 'job.jsonl'} --output out --resume"
    assert CliRunner().invoke(main, command.split()).stderr == "3 of 6 requests failed\n"
    added = json.loads(Path("out").read_text().removeprefix("".join(kept)))
    assert keys_of(json.loads(last)) <= keys_of(added)


def test_a_bucket_plan_of_version_2_is_read_whole():
    limits = "--max-model-len 8192 --max-num-seqs 16 --max-num-batched-tokens 512"
    (today,) = run(f"buckets {limits} --bucket-plan {SECOND / 'plan.json'}")
    assert_holds(today, json.loads((SECOND / "plan.json").read_text()))


def test_a_calibration_of_version_1_serves():
    scales = SECOND / "calibration.json"
    fp8 = f"--quantization fp8 --kv-cache-dtype fp8 --calibration {scales}"
    (answer,) = run(f"generate --config config.yaml {fp8} --prompt Hi --max-tokens 2")
    assert len(answer["token_ids"]) == 2
