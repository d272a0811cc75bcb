"""Hands the runner's reports to FastDeploy's `TokenProcessor`, in the engine's process."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpu_runner.integrations.fastdeploy.patching import around, find
from hpu_runner.integrations.fastdeploy.reports import NO_TOKEN, PREEMPTED, Entry, Receiver


class Reader(threading.Thread):
    """The processor sees only plain steps of one token a slot. The rest is added to its results."""

    def __init__(self, processor: Any) -> None:
        super().__init__(daemon=True)
        self._processor, self._reports = processor, Receiver(processor.cfg.parallel_config)
        self._report: dict[int, Entry] = {}
        processor.use_logprobs, processor.cfg = False, copy.copy(processor.cfg)
        processor.cfg.speculative_config = copy.copy(processor.cfg.speculative_config)
        processor.cfg.speculative_config.method = None
        around(processor, "postprocess")(self._complete)
        if not hasattr(find("config"), "PREEMPTED_TOKEN_ID"):
            self._requeue_only_when_dropped()

    def run(self) -> None:
        for report in self._reports:
            try:
                self.hear(report)
            except Exception:  # as in FastDeploy's own loop, the other requests go on
                find("utils", "llm_logger").exception("a report could not be processed")

    def hear(self, report: Sequence[Entry]) -> None:
        import paddle

        self._report = {entry.slot: entry for entry in report}
        count = max(self._report) + 1
        words = np.full((2 + count, 1), NO_TOKEN)  # a flag, the count, and a token a slot
        words[:2, 0] = 1, count
        for entry in report:
            words[2 + entry.slot] = entry.token
        self._processor.output_tokens = paddle.to_tensor(words, place=paddle.CPUPlace())
        self._processor._process_batch_output()

    def _complete(self, stock: Any, batch_result: list[Any], *args: Any) -> None:
        for result in batch_result:
            entry = self._report[result.outputs.index]
            if entry.error:  # or the client would hear of a request that had stopped
                result.error_code, result.error_msg = 500, entry.error
            if entry.logprobs:
                lists = find("worker.output", "LogprobsLists")
                result.outputs.top_logprobs = lists(*([column] for column in entry.logprobs))
                result.outputs.logprob = entry.logprobs[1][0]
            if (rows := entry.prompt_logprobs) is not None:
                columns = zip(*rows, strict=True) if rows else np.zeros((3, 0, 1))
                tensors = find("worker.output", "LogprobsTensors")
                result.prompt_logprobs = tensors(*map(np.array, columns))
        stock(batch_result, *args)

    def _requeue_only_when_dropped(self) -> None:
        """The engine takes any report with no token for a preempted request as its last.

        One from before the runner heard of the preemption can be followed by another token, which
        the resumed request would give again. So it waits for PREEMPTED, as later versions do.
        """
        scheduler = self._processor.resource_manager
        self._processor._reschedule_preempt_task = lambda *args: None

        @around(scheduler, "reschedule_preempt_task")
        def _(stock: Any, request_id: str, *args: Any) -> None:
            dropped = (slot for slot, entry in self._report.items() if entry.token == PREEMPTED)
            if scheduler.req_dict.get(request_id) in dropped:
                stock(request_id, *args)
