"""An engine in a process of its own: under a fork, a limit on memory, and a signal handler."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HEAD = """
import json, multiprocessing, os, resource, signal, sys, time, warnings
import psutil
from hpu_runner import Engine, RunnerError, SamplingParams

warnings.filterwarnings("ignore", message=".*use of fork")

def start(**settings):
    return Engine.from_pretrained(sys.argv[1], **{"backend": "cpu"} | settings)

def tokens(engine):
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    return engine.generate([list(range(10, 100))], params)[0].token_ids

def in_child(work):
    '''The status of a child that does `work`, and then exits as a program does.'''
    if not (pid := os.fork()):
        signal.alarm(60)
        work()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


@pytest.fixture
def program(checkpoint):
    def run(code, **variables):
        command = [sys.executable, "-c", HEAD + textwrap.dedent(code), checkpoint("llama")]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=200
        )
        assert (done.returncode, done.stderr) == (0, "")

    return run


def test_a_forked_child_may_use_one_rank_or_just_exit(program, tmp_path):
    program(
        """
        def use():
            assert tokens(engine) == expected
            assert psutil.Process().num_threads() == 3  # itself, a worker and the profile's writer

        with start(threads=2, enable_prefix_caching=False) as engine:
            expected = tokens(engine)
            assert [in_child(lambda: None), in_child(use)] == [0, 0]
            worker = multiprocessing.get_context("fork").Process(target=use)
            worker.start()
            worker.join()
            assert worker.exitcode == 0 and tokens(engine) == expected
        """,
        HPU_PROFILE_LOG=str(tmp_path / "run.log"),
    )
    steps = {}
    for record in map(json.loads, (tmp_path / "run.log.jsonl").read_text().splitlines()):
        if not record["warmup"]:
            steps.setdefault(record["pid"], []).append(record["step"])
    assert sorted(steps.values()) == [[0, 1, 2, 3], [0, 1, 2, 3], list(range(8))]


def test_a_forked_child_leaves_the_ranks_to_its_parent(program):
    program("""
        def use():
            try:
                tokens(engine)
            except RunnerError as error:
                assert "after forking" in str(error)
            else:
                sys.exit("it ran")

        def holds_no_socket():
            assert not psutil.Process().net_connections("all")

        with start(tensor_parallel_size=2) as engine:
            expected = tokens(engine)
            unfinished = engine.stream([[5]], SamplingParams(max_tokens=9, ignore_eos=True))
            next(unfinished)
            assert list(map(in_child, [lambda: None, use, holds_no_socket])) == [0, 0, 0]
            assert tokens(engine) == expected
            assert len(list(unfinished)[-1].result.token_ids) == 9
    """)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux enforces these limits")
def test_the_default_cache_fits_a_limit_on_memory(program):
    program("""
        start(threads=1).close()
        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            before = resource.getrlimit(kind)
            limit = getattr(psutil.Process().memory_info(), used) + 2**29
            resource.setrlimit(kind, (limit, before[1]))
            # These limits could use several GiB.
            with start(threads=1, max_num_seqs=2**14) as engine:
                assert len(tokens(engine)) == 4
                assert engine.config.num_blocks > 1000
            resource.setrlimit(kind, before)
    """)


def test_a_programs_sigterm_handler_outlasts_paddles_import(program):
    program("""
        heard = []
        signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
        with start():
            signal.raise_signal(signal.SIGTERM)
        assert heard == [signal.SIGTERM]
    """)
