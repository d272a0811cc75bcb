"""How a step's tokens reach FastDeploy's engine: by System V queue or, on request, by ZMQ."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpu_runner import DeviceError

NO_TOKEN, FAILED, PREEMPTED = -1, -3, -9
MAX_SLOTS = 512
_IPC_CREAT = 0o1000

Report = Mapping[int, int]  # by slot: a token, FAILED or PREEMPTED


class _Message(ctypes.Structure):
    _fields_ = (("type", ctypes.c_long), ("words", ctypes.c_int32 * (2 + MAX_SLOTS)))


def as_words(report: Report) -> list[int]:
    """The queue's layout: a flag that the engine only tests for -2, a count, an entry a slot."""
    count = max(report, default=-1) + 1
    return [1, count, *(report.get(slot, NO_TOKEN) for slot in range(count))]


class Queue:
    """The queue of the Gaudi plugin's `save_output` and `get_output`, with no tensor needed."""

    def __init__(self, number: int) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.id = self._call("msgget", self._call("ftok", b"./", number), _IPC_CREAT | 0o600)

    def send(self, report: Report) -> None:
        message, words = _Message(type=1), as_words(report)
        message.words[: len(words)] = words
        self._call("msgsnd", self.id, ctypes.byref(message), ctypes.c_size_t(4 * len(words)), 0)

    def receive(self) -> list[int]:
        message = _Message()
        size = ctypes.c_size_t(ctypes.sizeof(message.words))
        count = self._call("msgrcv", self.id, ctypes.byref(message), size, ctypes.c_long(0), 0)
        return list(message.words[: count // 4])

    def _call(self, function: str, *arguments: object) -> int:
        while (result := int(getattr(self._libc, function)(*arguments))) == -1:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise DeviceError(f"the token queue's {function} failed: {os.strerror(code)}")
        return result


def open_sender(parallel_config: Any) -> Callable[[Report], None]:
    from fastdeploy import envs

    if parallel_config.tensor_parallel_rank:
        return lambda report: None  # rank 0 has the same tokens
    if not envs.FD_USE_GET_SAVE_OUTPUT_V1:
        return Queue(int(parallel_config.local_engine_worker_queue_port)).send

    import zmq
    from fastdeploy.inter_communicator import ZmqIpcClient
    from fastdeploy.output.stream_transfer_data import DecoderState, StreamTransferData

    client = ZmqIpcClient(f"get_save_output_rank{parallel_config.local_data_parallel_id}", zmq.PUSH)
    client.connect()
    entry = functools.partial(StreamTransferData, DecoderState.TEXT)
    return lambda report: client.send_pyobj(
        [entry(slot, np.array([token])) for slot, token in report.items()]
    )
