"""A command that is stopped, in each of its phases. The signals are sent from within it."""

import json
import signal
import subprocess
import sys
import time
import weakref
from unittest import mock

import pytest

from hpu_runner import DeviceError, Engine, ModelRunner

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@pytest.fixture(autouse=True)
def handlers():
    """A signal that the command does not handle fails the test, and does not end pytest."""

    def unhandled(number, _):
        pytest.fail(f"signal {number} was not handled")

    ours = [signal.default_int_handler, unhandled, unhandled]
    before = list(map(signal.signal, SIGNALS, ours))
    yield
    assert list(map(signal.signal, SIGNALS, before)) == ours


def before_call(monkeypatch, method, act, number=1):
    """Calls `act` before the `number`th call of a runner's `method`."""
    real, calls = getattr(ModelRunner, method), []

    def call(*arguments):
        calls.append(None)
        if len(calls) == number:
            act()
        return real(*arguments)

    monkeypatch.setattr(ModelRunner, method, call)


def assert_quiet_end(done, number):
    said = "Error: interrupted\n" if number == signal.SIGINT else ""
    assert (done.exit_code, done.stderr) == (128 + number, said)


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
@pytest.mark.parametrize("phase", ["load_model", "warm_up", "submit", "close"])
def test_a_signal_ends_any_phase_quietly(run, monkeypatch, phase, number):
    before_call(monkeypatch, phase, lambda: signal.raise_signal(number))
    assert_quiet_end(run("generate", "--prompt", "a", "--max-tokens", 2), number)


def in_a_finalizer(number):
    weakref.finalize(set(), signal.raise_signal, number)


def under_a_bare_except(number):
    try:
        signal.raise_signal(number)
    except BaseException:
        return


def swallow_and_go_on(swallow, number):
    swallow(number)
    for _ in range(1000):  # the rest of a long load
        time.sleep(0.01)
    pytest.fail("the signal was lost")


@pytest.mark.parametrize("number", SIGNALS[:2], ids=lambda number: number.name)
@pytest.mark.parametrize("swallow", [in_a_finalizer, under_a_bare_except])
def test_a_swallowed_signal_comes_again(run, monkeypatch, swallow, number):
    before_call(monkeypatch, "load_model", lambda: swallow_and_go_on(swallow, number))
    assert_quiet_end(run("generate", "--prompt", "a"), number)


def test_a_swallowed_ctrl_c_comes_again_in_a_program(checkpoint, monkeypatch):
    before_call(monkeypatch, "load_model", lambda: swallow_and_go_on(in_a_finalizer, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        Engine.from_pretrained(checkpoint("llama"), backend="cpu")


def test_an_ignored_hangup_stays_ignored(run, monkeypatch):
    before_call(monkeypatch, "submit", lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    done = run("generate", "--prompt", "a", "--max-tokens", 2)
    signal.signal(signal.SIGHUP, before)
    assert (done.exit_code, len(done.rows)) == (0, 1)


@pytest.mark.parametrize("module", ["paddle.base.libpaddle", "paddle.optimizer.adam"])
def test_sigterm_in_the_middle_of_paddles_import_is_no_crash(checkpoint, module):
    program = """if True:
        import signal, sys
        from hpu_runner.cli.main import main

        module = sys.argv.pop(1)

        def watch(event, arguments):
            if event == "import" and arguments[0] == module:
                try:
                    signal.raise_signal(signal.SIGTERM)
                except KeyboardInterrupt as error:  # as an extension reports it
                    raise ImportError("initialization failed") from error

        sys.addaudithook(watch)
        main()
    """
    arguments = [module, "generate", "--model", checkpoint("llama"), "--backend=cpu", "--prompt=a"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (143, b"", b"")


def fail_the_device():
    raise DeviceError("the card is gone")


def terminate_twice():
    """As `timeout` does, which signals the process and then its group."""
    with mock.patch("time.monotonic", return_value=time.monotonic()):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)


# The first request outlasts the run. The third step ends the request with the id 3.
REQUESTS = "".join(
    json.dumps({"prompt": "a", "max_tokens": count, "ignore_eos": True}) + "\n"
    for count in (900, 2, 1, 3, 900)
)


@pytest.mark.parametrize(
    ("act", "status", "finished"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, [1, 2, 3]),
        (terminate_twice, 143, [1, 2, 3]),
        (fail_the_device, 1, [1, 2]),
    ],
    ids=["SIGINT", "SIGTERM", "device"],
)
def test_finished_answers_outlive_the_run(run, monkeypatch, act, status, finished):
    before_call(monkeypatch, "submit", act, number=3)
    done = run("generate", "--input", "-", stdin=REQUESTS)
    assert (done.exit_code, [row["id"] for row in done.rows]) == (status, finished)
    assert [len(row["token_ids"]) for row in done.rows] == [2, 1, 3][: len(finished)]


def test_a_later_sigterm_ends_a_step_that_is_stuck(run, monkeypatch):
    def stuck():
        signal.raise_signal(signal.SIGTERM)
        monkeypatch.setattr("hpu_runner.engine.interrupt._ECHO_SECONDS", -1)
        signal.raise_signal(signal.SIGTERM)
        waited.append(True)

    waited = []
    before_call(monkeypatch, "submit", stuck, number=3)
    done = run("generate", "--input", "-", stdin=REQUESTS)
    assert (done.exit_code, [row["id"] for row in done.rows], waited) == (143, [1, 2], [])


def test_finished_answers_for_reading_start_on_a_line_of_their_own(cli, checkpoint, monkeypatch):
    before_call(monkeypatch, "submit", terminate_twice, number=3)
    arguments = ["--model", checkpoint("llama"), "--backend=cpu", "--allowed-token-ids=100"]
    done = cli("generate", *arguments, "--input", "-", stdin=REQUESTS)
    lines = [line for line in done.stdout.splitlines() if line]
    assert lines[::2] == ["[0] a", "[1] a", "[2] a", "[3] a"]
    assert [len(text) for text in lines[1::2]] == [3, 2, 1, 3]


def test_finished_embeddings_outlive_the_run(run, monkeypatch):
    before_call(monkeypatch, "submit", terminate_twice, number=2)
    lines = '{"text": "one"}\n' * 9
    done = run("embed", "--input", "-", "--max-num-seqs", 2, model="bert", stdin=lines)
    assert (done.exit_code, [row["id"] for row in done.rows]) == (143, [0, 1, 2, 3])
