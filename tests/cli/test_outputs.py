"""Outputs that are inputs, are full or are closed, and users' text in them."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REQUEST = '{"prompt": "a", "max_tokens": 2}\n'
SAMPLE = Path(__file__).parents[1] / "profiling/samples/v1.log.jsonl"
has_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def in_shell(arguments, redirection):
    command = shlex.join([sys.executable, "-m", "hpu_runner", *map(str, arguments)])
    return subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)


@pytest.mark.parametrize(
    "victim", ["in.jsonl", "link", "config.yaml", "model/config.json", "model/chat_template.jinja"]
)
def test_stats_never_overwrite_an_input(run, checkpoint, tmp_path, victim):
    shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (tmp_path / "in.jsonl").write_text(REQUEST)
    (tmp_path / "link").hardlink_to(tmp_path / "in.jsonl")
    (tmp_path / "config.yaml").write_text("max_num_seqs: 2\n")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages }}")
    before = (tmp_path / victim).read_text()
    files = {"input": "in.jsonl", "config": "config.yaml", "model": "model", "stats": victim}
    done = run("generate", *(f"--{flag}={tmp_path / name}" for flag, name in files.items()))
    assert (done.exit_code, done.stdout) == (2, "")
    assert f"{victim} is an input" in done.stderr
    assert (tmp_path / victim).read_text() == before


def test_a_profile_is_never_appended_to_the_requests(run, tmp_path, monkeypatch):
    (requests := tmp_path / "run.jsonl").write_text(REQUEST)
    monkeypatch.setenv("HPU_PROFILE_LOG", str(tmp_path / "run"))
    assert (run("generate", "--input", requests).exit_code, requests.read_text()) == (2, REQUEST)


def test_stats_can_follow_the_answers(run):
    answer, stats = run("generate", "--input=-", "--stats=/dev/stdout", stdin=REQUEST).rows
    assert len(answer["token_ids"]) == stats["steps"] == 2


@pytest.mark.parametrize("words", ["buckets --save", "verify --save-figures"])
def test_what_is_saved_never_overwrites_the_config(cli, tmp_path, words):
    config = tmp_path / "config.yaml"
    config.write_text("max_model_len: 256\n")
    done = cli(*words.split(), config, "--config", config)
    assert "config.yaml is an input" in done.stderr
    assert (done.exit_code, config.read_text()) == (2, "max_model_len: 256\n")


def test_answers_are_never_appended_to_their_requests(checkpoint, tmp_path):
    (requests := tmp_path / "in.jsonl").write_text(REQUEST)
    arguments = ["generate", "--model", checkpoint("llama"), "--backend=cpu", "--input", requests]
    done = in_shell(arguments, f">> {requests}")
    assert (done.returncode, requests.read_text()) == (2, REQUEST)


@has_full_device
def test_a_full_disk_is_named(run, cli):
    for done in (
        run("generate", "--input", "-", "--stats", "/dev/full", stdin=REQUEST),
        cli("buckets", "--max-model-len", 256, "--save", "/dev/full"),
        cli("profile", "plan", SAMPLE, "--save", "/dev/full"),
    ):
        assert done.exit_code == 1
        assert done.stderr.endswith("Error: cannot write /dev/full: No space left on device\n")


@has_full_device
@pytest.mark.parametrize(
    ("arguments", "redirection", "cause"),
    [
        ("buckets --max-model-len 256", "> /dev/full", "No space left on device"),
        ("buckets --max-model-len 256", ">&-", "Bad file descriptor"),
        ("--version", "> /dev/full", "No space left on device"),
    ],
)
def test_standard_output_that_takes_nothing_is_named(arguments, redirection, cause):
    done = in_shell(arguments.split(), redirection)
    assert (done.returncode, done.stderr) == (1, f"Error: cannot write standard output: {cause}\n")


@has_full_device
@pytest.mark.parametrize("redirection", ["2>&- <&-", "2> /dev/full"])
def test_answers_come_though_nobody_reads_the_errors(checkpoint, redirection):
    arguments = ["generate", "--model", checkpoint("llama"), "--backend=cpu", "--max-tokens=2"]
    done = in_shell([*arguments, "--prompt=", "--prompt=a"], redirection)
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["[1]", "a"])


@pytest.mark.parametrize("ending", ["\n", "\r", "\x85", "\u2028"])
def test_users_text_fakes_no_line(cli, checkpoint, ending):
    fake = f"x{ending}FAKE"
    requests = [
        {"id": fake, "prompt": "a"},
        {"id": fake, "prompt": "a", "logit_bias": {fake: 1}},
        {"prompt": "a", fake: 1},
    ]
    arguments = ["--model", checkpoint("llama"), "--backend=cpu", "--allowed-token-ids=100"]
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = cli("generate", *arguments, "--max-tokens=1", "--input=-", stdin=lines)
    assert [len(text.splitlines()) for text in (done.stdout, done.stderr)] == [2, 3]
    assert "FAKE] a" in done.stdout
    assert len(cli("generate", "--prompt=a", "--config", fake).stderr.splitlines()) == 1
