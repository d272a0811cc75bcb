import json
import signal
import subprocess
import sys

import pytest

from hpu_runner import Engine, SamplingParams
from hpu_runner.text.tokenizer import Tokenizer


def jsonl(*requests):
    return "".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in requests)


def test_lines_come_in_input_order_with_what_the_engine_gives(run, checkpoint):
    requests = jsonl(
        {"id": "slow", "prompt": "one", "max_tokens": 12, "logprobs": 2},
        {"prompt_token_ids": [5, 6], "logprobs": 0, "max_tokens": None},
        {"id": "slow", "messages": [{"role": "user", "content": "hi"}]},
    )
    done = run("generate", "--input", "-", "--max-tokens", 3, "--ignore-eos", stdin=requests)
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        [first] = engine.generate(
            ["one"], SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2)
        )
    assert (done.exit_code, done.stderr) == (0, "")
    assert done.rows[0] == {
        "id": "slow",
        "token_ids": first.token_ids,
        "text": first.text,
        "finish_reason": "length",
        "logprobs": first.logprobs,
        "top_logprobs": [{str(k): v for k, v in top.items()} for top in first.top_logprobs],
        "top_tokens": first.top_tokens,
        "prompt_tokens": 3,
    }
    assert [(row["id"], len(row["token_ids"])) for row in done.rows[1:]] == [(1, 3), ("slow", 3)]
    assert [list(row)[4:-1] for row in done.rows[1:]] == [["logprobs"], []]


def test_chat_wraps_a_prompt_as_a_users_message(run):
    message = jsonl({"messages": [{"role": "user", "content": "hi"}]})
    wrapped = run("generate", "--prompt", "hi", "--chat", "--max-tokens", 5).rows
    assert wrapped == run("generate", "--input", "-", "--max-tokens", 5, stdin=message).rows
    assert wrapped != run("generate", "--prompt", "hi", "--max-tokens", 5).rows


def test_bad_lines_are_named_and_the_others_run(run):
    bad = {
        "{oops": "not valid JSON",
        "{}": "it has none",
        '{"prompt": "a", "messages": []}': "it has prompt and messages",
        '{"prompt": [1]}': "prompt should be text",
        '{"prompt_token_ids": "1 2"}': "whole numbers",
        '{"prompt_token_ids": [99999]}': "outside the vocabulary",
        '{"prompt": ""}': "empty",
        '{"prompt": "\\ud83d"}': "lone surrogate",
        '{"prompt": "a", "stop": "\\ud83d"}': "stop",
        '{"prompt": "a", "top_p": NaN}': "top_p",
        '{"prompt": "a", "max_token": 1}': "did you mean 'max_tokens'",
        json.dumps({"messages": [{}] * 70_000}): "65,536 messages",
        json.dumps({"prompt": "a", "bad_words": ["a" * 4000] * 70}): "262,144 characters",
    }
    good = {"prompt": "a", "max_tokens": 4}
    done = run("generate", "--input", "-", stdin=jsonl(good, *bad, good))
    first, *refused, last = done.rows
    assert (done.exit_code, done.stderr) == (1, "13 of 15 requests failed\n")
    assert last == first | {"id": 14} and len(first["token_ids"]) == 4
    for index, (row, cause) in enumerate(zip(refused, bad.values(), strict=True), 1):
        assert (list(row), row["id"]) == (["id", "error"], index)
        assert row["error"].startswith(f"line {index + 1}: ") and cause in row["error"]


def test_text_output_cannot_drive_a_terminal(cli, checkpoint):
    [escape] = Tokenizer.find(checkpoint("llama")).encode("\x1b")
    model = ["--model", checkpoint("llama"), "--backend", "cpu"]
    forced = ["generate", *model, "--allowed-token-ids", escape, "--max-tokens", 2]
    assert cli(*forced, "--prompt", "a").stdout == "\\x1b\\x1b\n"
    done = cli(*forced, "--prompt", "a\x07", "--prompt", "", "--prompt", "c")
    assert done.stdout == "[0] a\\x07\n\\x1b\\x1b\n\n[2] c\n\\x1b\\x1b\n"
    assert done.stderr.startswith("Error in request 1: the prompt is empty\n")


def test_text_output_says_once_that_it_has_no_logprobs(cli, checkpoint):
    options = ["--backend", "cpu", "--max-tokens", 1, "--logprobs", 0, "--prompt=a", "--prompt=b"]
    done = cli("generate", "--model", checkpoint("llama"), *options)
    assert (done.exit_code, done.stderr) == (0, "log-probabilities are printed only with --json\n")


def test_no_tokenizer_means_null_text(run):
    line = jsonl({"prompt_token_ids": [5], "max_tokens": 2})
    [row] = run("generate", "--input", "-", model="llama-biased", stdin=line).rows
    assert (len(row["token_ids"]), row["text"]) == (2, None)


def test_stats(run, tmp_path):
    lines = jsonl(*[{"prompt_token_ids": list(range(20))}] * 2)
    options = ["--max-tokens", 3, "--ignore-eos", "--stats", tmp_path / "stats.json"]
    run("generate", "--input", "-", *options, stdin=lines)
    assert json.loads((tmp_path / "stats.json").read_text()) == {
        "steps": 3,
        "mixed_steps": 0,
        "preemptions": 0,
        "prefix_cache_hit_tokens": 16,
        "scheduled_tokens": 20 + 4 + 2 * 2,
        "padded_tokens": 0,
        "draft_tokens": 0,
        "accepted_tokens": 0,
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either --prompt or --input"),
        ("--prompt a --input -", "either --prompt or --input"),
        ("--input missing.jsonl", "No such file"),
        ("--prompt a --config missing.yaml", "missing.yaml: No such file"),
        ("--prompt a --stats missing/stats.json", "missing/stats.json: No such file"),
        ("--prompt a --max-num-seq 2", "--max-num-seqs"),
        ("--prompt a --max-num-seqs 0", "max_num_seqs"),
        ("--prompt a --temperature -1", "temperature"),
        ("--prompt a --logit-bias {", "--logit-bias"),
        ('--prompt a --logit-bias {"5":1,"5":2}', "--logit-bias"),
        ("--prompt a --model ./missing/model/folder", "missing/model/folder"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(run, arguments, cause):
    done = run("generate", *arguments.split())
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_ctrl_c_while_an_extension_loads_is_no_traceback(run, monkeypatch):
    def load(engine, config):
        raise ImportError("initialization failed") from KeyboardInterrupt()

    monkeypatch.setattr(Engine, "__init__", load)
    done = run("generate", "--prompt", "a")
    assert (done.exit_code, done.stderr) == (130, "Error: interrupted\n")


@pytest.mark.parametrize(
    ("ending", "status"), [("SIGINT", 130), ("closed pipe", 141), ("SIGTERM", 143)]
)
def test_a_live_pipe_is_answered_at_once_and_ends_cleanly(checkpoint, ending, status):
    arguments = ["--model", checkpoint("llama"), "--backend", "cpu", "--input", "-", "--json"]
    command = [sys.executable, "-m", "hpu_runner", "generate", *arguments]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # An ignored signal would be inherited.
    default = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, **pipes, bufsize=0) as process:
        signal.signal(signal.SIGINT, default)
        process.stdin.write(b'{"prompt": "a", "max_tokens": 2}\n')
        assert len(json.loads(process.stdout.readline())["token_ids"]) == 2
        if ending == "closed pipe":
            process.stdout.close()
        process.stdin.write(b'{"prompt": "b", "max_tokens": 900, "ignore_eos": true}\n')
        if ending != "closed pipe":
            process.send_signal(signal.Signals[ending])
        assert process.wait(60) == status
        assert process.stderr.read() == (b"Error: interrupted\n" if status == 130 else b"")


def test_a_line_takes_the_chat_options(run):
    begun = [{"role": "assistant", "content": "th"}]
    options = {"tools": [{"type": "function"}], "chat_template_kwargs": {"eos_token": "!"}}
    lines = [
        {"messages": begun, "continue_final_message": True},
        {"prompt": "<|start|>assistant\nth"},
        {"messages": begun, **options},
        {"prompt": "<|start|>assistant\nth!\n<|start|>assistant\n"},
    ]
    stdin = "\n".join(map(json.dumps, lines))
    rows = run("generate", "--input", "-", "--max-tokens", 2, "--logprobs", 0, stdin=stdin).rows
    assert rows[0]["logprobs"] == rows[1]["logprobs"] != rows[2]["logprobs"] == rows[3]["logprobs"]


def test_a_hint_names_the_key_that_was_meant_or_none(run):
    keys = ["max_completion_tokens", "stop_sequences", "max_prompt_tokens"]
    stdin = "\n".join(json.dumps({"prompt": "a", key: 1}) for key in keys)
    hints = [
        row["error"].partition("(")[2] for row in run("generate", "--input", "-", stdin=stdin).rows
    ]
    assert hints == ["did you mean 'max_tokens'?)", "did you mean 'stop'?)", ""]


def test_a_lines_constraint_replaces_the_flags(run):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    lines = jsonl({"prompt": "a"}, {"prompt": "a", "json_schema": schema | {"type": "object"}})
    done = run("generate", "--input", "-", "--choice", "yes", "--choice", "no", stdin=lines)
    by_flag, by_line = (row["text"] for row in done.rows)
    assert by_flag in ("yes", "no") and json.loads(by_line) == {"a": 1}
