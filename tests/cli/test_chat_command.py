import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from hpu_runner import Engine, ModelRunner, SamplingParams

SYSTEM = {"role": "system", "content": "Be brief."}
LETTERS = [part for token in range(69, 95) for part in ("--allowed-token-ids", token)]


def test_each_answer_knows_the_history_and_computes_only_what_is_new(run, checkpoint, tmp_path):
    flags = ["--system", SYSTEM["content"], "--max-tokens", 5, "--block-size", 1, *LETTERS]
    done = run("chat", *flags, "--stats", tmp_path / "stats", stdin="\ufeffone\r\n\n/exit\n")
    messages, params = [SYSTEM], SamplingParams(max_tokens=5, allowed_token_ids=range(69, 95))
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        for text, row in zip(["one", "/exit"], done.rows, strict=True):
            messages.append({"role": "user", "content": text})
            [result] = engine.generate([messages], params)
            assert row["token_ids"] == result.token_ids
            messages.append({"role": "assistant", "content": result.text})
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["prefix_cache_hit_tokens"] >= done.rows[0]["prompt_tokens"]


def test_old_turns_are_forgotten_and_a_bad_message_costs_none(run):
    stdin = b"a\n" + b"x" * 200 + b"\n\xff\nb\nc\nd\ne\n"
    done = run("chat", "--max-tokens", 2, "--max-model-len", 100, *LETTERS, stdin=stdin)
    assert "too long" in done.rows[1]["error"] and "not valid Unicode" in done.rows[2]["error"]
    lengths = [row["prompt_tokens"] for row in done.rows if "error" not in row]
    assert lengths == [20, 44, 68, 92, 68]
    assert done.exit_code == 1 and "the oldest 4 messages no longer fit" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_any_number_of_ctrl_c_stop_the_answer_and_sigterm_the_program(run, monkeypatch, number):
    real, calls = ModelRunner.submit, []

    def submit(*arguments):
        calls.append(None)
        if len(calls) in (3, 9):
            for each in (signal.SIGINT, signal.SIGINT, number):
                signal.raise_signal(each)
        return real(*arguments)

    monkeypatch.setattr(ModelRunner, "submit", submit)
    done = run("chat", "--max-tokens", 9, *LETTERS, stdin="a\nb\nc\n")
    if number == signal.SIGTERM:
        assert (done.exit_code, done.rows) == (143, [])
    else:
        assert [row["finish_reason"] for row in done.rows] == ["abort", "abort", "length"]
        assert done.exit_code == 0 and len(done.rows[0]["text"]) == 3


def test_on_a_terminal(checkpoint):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hpu_runner", "chat", "--model", checkpoint("llama"), "--json"]
    command += ["--backend", "cpu", "--threads", "1", "--max-tokens", "1"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen(command, env=environment, **streams) as process:

        def at_prompt_type(keys):
            seen = b""
            while b"\x1b[?2004h" not in seen:  # it turns on bracketed paste as it starts to read
                assert select.select([ours], [], [], 120)[0], seen
                seen += os.read(ours, 4096)
            os.write(ours, keys)
            return seen.decode()

        try:
            opening = at_prompt_type(b"dropped\x03")
            at_prompt_type(b"bxy\x7f\x7f\x01a\r")  # two backspaces, and then to the line's start
            at_prompt_type(b"/clear\r")
            process.send_signal(signal.SIGINT)  # as a key does between an answer and the prompt
            at_prompt_type(b"\x1b[A\x1b[A\r")  # up, twice
            at_prompt_type(b"\x04")
            first, again = map(json.loads, process.stdout)
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert first == again and first["prompt_tokens"] == 21
    assert re.search(
        r"Running on cpu \(\w+, 1 thread\) in \w+\. .* room for [\d,]+ tokens", opening
    )
