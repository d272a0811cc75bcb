"""`generate` as a batch job: `--output`, `--resume`, `metadata` and what shapes a chat."""

import errno
import fcntl
import json
import signal
import subprocess
import sys
import time

import pytest

REQUESTS = [
    {"id": "slow", "prompt": "one", "max_tokens": 30, "metadata": {"gold": ["é", 1]}},
    {"prompt": "two"},
    {"id": "1", "prompt": "three", "n": 2},
    "{broken",
    {"id": 3, "prompt": "takes the id that the broken line shows"},
    {"id": "refused", "prompt": "", "metadata": 5},
]


def jsonl(requests):
    return "".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in requests)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(run, out):
    def start(*flags, requests=REQUESTS):
        common = ["--input", "-", "--output", out, "--max-tokens", 2, "--ignore-eos"]
        return run("generate", *common, *flags, stdin=jsonl(requests))

    return start


def test_answers_are_written_as_they_end(job, run, out):
    done = job()
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert (done.exit_code, done.stdout, done.stderr) == (1, "", "2 of 6 requests failed\n")
    assert rows[-1]["id"] == "slow" and rows[-1]["metadata"] == {"gold": ["é", 1]}
    assert rows[0].pop("line") == 4 and rows[1]["metadata"] == 5
    printed = run(
        "generate", "--input", "-", "--max-tokens", 2, "--ignore-eos", stdin=jsonl(REQUESTS)
    )
    assert sorted(map(json.dumps, rows)) == sorted(map(json.dumps, printed.rows))
    assert list(printed.rows[2]) == ["id", "choices", "prompt_tokens"]


def test_a_job_cut_anywhere_goes_on_with_nothing_lost_or_doubled(job, out, tmp_path):
    job()
    whole = out.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    cuts = {0, 1, *(end + shift for end in ends[::2] for shift in (-1, 0, 1, 4))}
    for kept in [*(whole[:cut] for cut in cuts), whole[: ends[1] + 1] + b"\0" * 9]:
        out.write_bytes(kept)
        assert job("--resume").stderr.endswith("2 of 6 requests failed\n")
        assert sorted(out.read_bytes().splitlines(True)) == sorted(whole.splitlines(True))
    before = out.read_bytes()
    job("--resume", "--stats", tmp_path / "stats")
    assert out.read_bytes() == before
    assert json.loads((tmp_path / "stats").read_text())["scheduled_tokens"] == 0


def test_a_killed_job_has_kept_what_had_ended(checkpoint, job, out):
    command = [sys.executable, "-m", "hpu_runner", "generate", "--model", checkpoint("llama")]
    command += ["--backend", "cpu", "--input", "-", "--output", out, "--max-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        process.stdin.write(jsonl(REQUESTS[:2]))
        process.stdin.flush()
        while not out.exists() or out.read_text().count("\n") < 2:
            assert process.poll() is None
            time.sleep(0.02)
        assert "another run is writing" in job("--resume").stderr
        process.send_signal(signal.SIGKILL)
    kept = out.read_text()
    job("--resume")
    assert out.read_text().startswith(kept) and out.read_text().count("\n") == 6


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ('{"id": 0, "error": "x"}\n', [], "give --resume"),
        ("my notes", ["--resume"], "line 1 is no answer"),
        ('{"id": 0, "prompt": "a request"}\n', ["--resume"], "line 1 is no answer"),
        ('{"id": 0, "prompt": "a request"}', ["--resume"], "line 1 is no answer"),
        ('{"id": 0, "err\n{"id": 1, "error": "x"}\n', ["--resume"], "line 1 is no answer"),
    ],
)
def test_another_file_is_left_as_it_is(job, out, content, flags, cause):
    out.write_text(content)
    done = job(*flags)
    assert (done.exit_code, out.read_text()) == (2, content) and cause in done.stderr


def test_the_output_is_not_the_input_or_the_stats(run, job, out):
    assert "--resume needs" in run("generate", "--prompt", "a", "--resume").stderr
    assert "another file" in job("--stats", out).stderr
    out.write_text('{"prompt": "a"}\n')
    assert "is an input" in run("generate", "--input", out, "--output", out, "--resume").stderr
    with out.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # no refused run still holds it


def test_a_repeated_id_and_a_strangers_answer_are_named(job, out):
    out.write_text('{"id": "other", "error": "x"}\n')
    done = job("--resume", requests=[{"id": "a", "prompt": "x"}, {"id": "a", "prompt": "y"}])
    assert "line 2: an earlier line has this id" in done.stderr
    assert "1 answers whose ids are not in the input" in done.stderr
    assert (done.exit_code, out.read_text().count('"a"')) == (1, 1)


def test_a_wrong_adapter_flag_files_no_failures(job, out):
    done = job("--lora", "typo")
    assert done.exit_code == 2 and "'typo' is none" in done.stderr and not out.exists()


def test_a_key_of_ones_own_is_pointed_to_metadata(run):
    [row] = run("generate", "--input", "-", stdin='{"prompt": "a", "gold": 1}').rows
    assert "your own go under metadata" in row["error"]


def test_system_opens_each_chat_that_has_none(run):
    system, user = {"role": "system", "content": "S"}, {"role": "user", "content": "hi"}
    own = [system | {"content": "mine"}, user]
    lines = [{"prompt": "hi"}, {"messages": [user]}, {"messages": own}]
    spelled = [{"messages": [system, user]}] * 2 + lines[2:]
    flags = ["--input", "-", "--max-tokens", 4]
    given = run("generate", *flags, "--system", "S", stdin=jsonl(lines))
    assert given.rows == run("generate", *flags, stdin=jsonl(spelled)).rows


def test_a_chat_template_of_ones_own(run, tmp_path):
    source, file = "Q: {{ messages[0].content }}", tmp_path / "own.jinja"
    file.write_text(source, encoding="utf-8-sig")
    plain = run("generate", "--prompt", "Q: hi", "--max-tokens", 4).rows
    flags = ["--prompt", "hi", "--chat", "--max-tokens", 4, "--chat-template"]
    assert run("generate", *flags, source).rows == run("generate", *flags, file).rows == plain
    assert "No such file" in run("generate", *flags, tmp_path / "none").stderr


def test_score_lines(run, tmp_path):
    lines = [{"id": "a", "context": "x" * 40, "continuation": c, "metadata": c} for c in "yz"]
    stdin = jsonl([*lines, {"context": "x"}])
    done = run("score", "--input", "-", "--stats", tmp_path / "stats", stdin=stdin)
    assert [list(row) for row in done.rows[:2]] == [["id", "logprob", "greedy", "metadata"]] * 2
    assert done.exit_code == 1 and "continuation is required" in done.rows[2]["error"]
    assert json.loads((tmp_path / "stats").read_text())["scheduled_tokens"] == 40 + 8


def test_a_file_system_without_locks_runs_the_job(job, out, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "cannot lock" in job().stderr and len(out.read_text().splitlines()) == len(REQUESTS)
