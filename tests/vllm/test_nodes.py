"""`vllm serve --nnodes 2`, on two hosts that share nothing of their networks but one link."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from hpu_runner import Engine, SamplingParams
from tests.support.on_card import NEAR_TIE, disagreements, reference_engine
from tests.vllm.hosts import LINK, two_hosts
from tests.vllm.servers import serve
from tests.vllm.test_devices import FLAGS, NEW_TOKENS, PROMPTS, served_through_preemption

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make the two hosts")
END_SECONDS = 100  # well within vLLM's own limit for a step
QUICK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # or every process imports vLLM anew


@pytest.fixture
def hosts():
    with two_hosts() as (first, second), first.entered():
        yield first, second


def family(pid):
    return [root := psutil.Process(pid), *root.children(recursive=True)]


def assert_ended(server, processes):
    _, alive = psutil.wait_procs(processes, END_SECONDS)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert processes[0].returncode == 1  # the server's
    with pytest.raises(OSError):
        server.get("/health")


def test_experts_on_two_hosts_until_the_link_goes_silent(checkpoint, hosts, tmp_path):
    (first, second), folder = hosts, checkpoint("qwen3_moe")
    flags = [*FLAGS, "--nnodes=2", f"--master-addr={first.address}"]
    flags += ["--tensor-parallel-size=2", "--enable-expert-parallel", "--master-port=7000"]
    wrong_log, log = tmp_path / "wrong", tmp_path / "second"

    def wrong_node_then_right():
        with second.headless(folder, wrong_log, *flags, "--max-num-seqs=3", **QUICK) as wrong:
            status = wrong.wait(280)
        return status, stack.enter_context(second.headless(folder, log, *flags))

    with ExitStack() as stack, ThreadPoolExecutor(1) as threads:
        started = threads.submit(wrong_node_then_right)
        server = stack.enter_context(serve(folder, tmp_path / "first", *flags, **QUICK))
        status, node = started.result()
        assert status == 1
        assert "its max_num_seqs is '3', and rank 0's is '4'" in wrong_log.read_text()

        results = served_through_preemption(server)
        assert first.listening() == ["127.0.0.1", first.address]  # the API, and the engine's queue
        assert second.listening() == [second.address]  # its worker's queue

        # Rank 0 then waits in a collective, and rank 1 for a step that never comes.
        processes = family(server.pid) + family(node.pid)[1:]
        second.ip("link", "set", "dev", LINK, "down")
        with pytest.raises(openai.InternalServerError):
            server.complete([5])
        assert_ended(server, processes)
        assert node.wait(END_SECONDS) == 1
        assert f"at {second.address}) has ended, or has been out of" in server.log.read_text()
        assert f"at {first.address}) has ended, or has been out of" in log.read_text()

    with Engine.from_pretrained(folder, backend="cpu") as engine:
        expected = engine.generate(PROMPTS, SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]


def test_two_simulated_cards_a_host_until_one_host_dies(checkpoint, hosts, tmp_path):
    """Through Paddle's process group, as on Gaudis. A host has modules 0 and 1, and no others."""
    (first, second), folder = hosts, checkpoint("llama3")
    flags = [*FLAGS, "--nnodes=2", f"--master-addr={first.address}", "--tensor-parallel-size=4"]
    cards = {"backend": "sim", "HPU_RUNNER_SIM_PROCESS_GROUP": "1", "HPU_RUNNER_SIM_MODULES": "0,1"}
    with (
        second.headless(folder, tmp_path / "second", *flags, **cards, **QUICK) as node,
        serve(folder, tmp_path / "first", *flags, **cards, **QUICK) as server,
    ):
        results = served_through_preemption(server)
        assert first.listening() == ["0.0.0.0", "127.0.0.1", first.address]  # with Paddle's store
        assert second.listening() == [second.address] * 2

        processes = family(server.pid)
        os.killpg(node.pid, signal.SIGKILL)  # while the server is idle
        assert_ended(server, processes)
        assert f"at {second.address}) has ended" in server.log.read_text()

    with reference_engine(folder) as reference:
        errors, gaps = disagreements(reference, PROMPTS, results)
    assert errors.max() < NEAR_TIE and errors.mean() < NEAR_TIE / 8 and gaps.max() < NEAR_TIE
