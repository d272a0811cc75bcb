"""Ends a process of vLLM's that has failed where vLLM would not notice, or only minutes later.

vLLM does notice a process that has ended: it fails the open requests, and stops the server.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from multiprocessing.connection import wait
from typing import NoReturn

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from hpu_runner import DeviceError

_logger = init_logger("vllm.hpu_runner")
_VLLMS_PROCESSES = ("EngineCore", "VllmWorker")  # any other is the user's own, under `vllm.LLM`
_ORDERLY_END_SECONDS = 30


def _owns_process() -> bool:
    return multiprocessing.current_process().name.startswith(_VLLMS_PROCESSES)


def _end_process(error: BaseException | None) -> NoReturn:
    _logger.critical("This process cannot go on serving", exc_info=error)
    os._exit(1)  # an orderly exit could wait for the very thread or rank that has failed


def end_with_the_socket_threads() -> None:
    """Left alone, the engine outlives the threads that carry its requests and outputs."""
    report = threading.excepthook

    def report_or_end(failure: threading.ExceptHookArgs) -> None:
        if failure.thread and re.search("process_(in|out)put_sockets", failure.thread.name):
            _end_process(failure.exc_value)
        report(failure)

    if _owns_process():
        threading.excepthook = report_or_end


def end_with_the_workers() -> None:
    """An engine that awaits another node's answer does not hear that a worker of its own died."""
    children = multiprocessing.active_children()
    workers = [child for child in children if child.name.startswith("VllmWorker")]

    def outlive_them_briefly() -> None:
        wait([worker.sentinel for worker in workers])
        time.sleep(_ORDERLY_END_SECONDS + envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)
        _end_process(DeviceError("a worker has ended, and the engine still waits"))

    if workers and _owns_process():
        threading.Thread(target=outlive_them_briefly, daemon=True).start()


class Watchdog:
    """Surrounds a worker's part in a step, and ends the process if that never returns.

    An alarm needs neither a thread nor the interpreter's lock, which a stuck call may hold. It
    prints every thread's stack first.
    """

    def __init__(self, config: VllmConfig) -> None:
        self._seconds = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS if _owns_process() else 0
        # vLLM only logs the error of a rank that does not answer, and the others wait for it.
        self._ends_on_error = config.parallel_config.distributed_executor_backend == "mp"
        if self._seconds:
            assert sys.__stderr__
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)

    def __enter__(self) -> None:
        if self._seconds:
            signal.alarm(self._seconds)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._seconds:
            signal.alarm(0)
        if isinstance(error, Exception) and self._ends_on_error:
            _end_process(error)
