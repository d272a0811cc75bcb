"""`HPUModelRunner`, as FastDeploy's Gaudi worker calls it, over `ModelRunner`."""

from __future__ import annotations

import json
import os
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

from hpu_runner import ConfigError, ModelError, ModelForwardBatch, ModelRunner, ModelRunnerOutput
from hpu_runner.integrations.fastdeploy.reports import FAILED, PREEMPTED, open_sender
from hpu_runner.integrations.fastdeploy.settings import runner_config
from hpu_runner.integrations.fastdeploy.slots import Slot


class TaskType(IntEnum):
    PREFILL = 0
    DECODE = 1  # more blocks, sent when a request is about to run out
    PREEMPTED = 2
    EXTEND = 3  # a second block table, which no text request asks for


class HPUModelRunner:
    """The scheduler sends chunks of prompts and blocks. Decoding and ending are left to this."""

    def __init__(
        self, fd_config: Any, device: str, device_id: str, rank: int, local_rank: int
    ) -> None:
        """`rank` is the world size. The rank itself comes from Paddle's launcher."""
        from fastdeploy import envs
        from fastdeploy.utils import get_logger

        self.fd_config, self.device, self.device_id = fd_config, device, device_id
        self.rank, self.local_rank = rank, local_rank
        self.is_warmuping = False  # the worker sets it; no warmup step comes through here
        profile_log = Path(envs.FD_LOG_DIR, "hpu_model_runner_profile.log")
        os.environ.setdefault("HPU_PROFILE_LOG", str(profile_log))

        self.runner = ModelRunner(runner_config(fd_config), apply_stop_rules=False)
        if self.runner.model_info.has_source:
            name = self.runner.model_info.architecture
            raise ModelError(f"FastDeploy splits prompts, which {name} must read whole")
        self.runner.model_info.require("generate", self.runner.config.model)
        self._log = get_logger("hpu_model_runner", "hpu_model_runner.log")
        self._send = open_sender(fd_config.parallel_config)
        self._block_size = fd_config.cache_config.block_size
        self._warm = False
        self._slots: dict[int, Slot] = {}
        # What the runner has yet to hear.
        self._leaving: list[str] = []
        self._joining: set[int] = set()
        self._new_blocks: dict[str, list[int]] = {}

    # Start-up, in order.

    def load_model(self) -> None:
        self.runner.load_model()

    def profile_run(self) -> None:
        """Nothing to measure: the runner's cache budget already leaves room for a step."""

    def available_memory(self) -> int:
        cache, config = self.fd_config.cache_config, self.runner.config
        budget = int(self.runner.cache_budget() * cache.gpu_memory_utilization)
        if config.backend == "hpu":
            return budget
        # The host's memory is not ours alone: take what a full batch can use.
        blocks = self.fd_config.model_config.max_model_len // self._block_size
        usable = config.max_num_seqs * (blocks + cache.enc_dec_block_num)
        return min(budget, int(usable * self.runner.block_bytes))

    def cal_theortical_kvcache(self) -> int:
        return self.runner.block_bytes

    def update_share_input_block_num(self, num_gpu_blocks: int) -> None:
        self.runner.allocate_cache(num_gpu_blocks)

    def warm_up_bucket(self) -> None:
        if not self._warm:
            self.runner.warm_up()
        self._warm = True

    def capture_model(self) -> None:
        """The worker skips warmup unless HPU_WARMUP_BUCKET is 1. Here only 0 skips it."""
        self.warm_up_bucket()

    # Serving.

    def insert_tasks_v1(self, req_dicts: list[Any], num_running_requests: int = 0) -> None:
        preempted = {}
        for task in req_dicts:
            kind, index = task.task_type.value, task.idx
            slot = self._slots.get(index)
            if kind == TaskType.PREFILL:
                self._leave(index)
                self._slots[index] = Slot.from_task(task, self.runner.model_info.vocab_size)
                self._joining.add(index)
            elif slot is None or slot.request_id != task.request_id:
                continue  # it has ended, and the scheduler has yet to hear
            elif kind == TaskType.DECODE:
                more = task.block_tables[len(slot.blocks) :]
                slot.blocks += more
                if index not in self._joining:
                    self._new_blocks.setdefault(str(index), []).extend(more)
            elif kind == TaskType.PREEMPTED:
                self._leave(index)
                preempted[index] = PREEMPTED
            else:
                slot.refusal = f"hpu-runner does not support {task.task_type.name} tasks"
        if preempted:
            self._send(preempted)

    def not_need_stop(self) -> bool:
        """Whether a step would run anything."""
        return any(slot.chunk or slot.can_decode(self._block_size) for slot in self._slots.values())

    def exist_prefill(self) -> int:
        return int(any(slot.chunk for slot in self._slots.values()))

    def execute_model(self, model_forward_batch: object = None) -> ModelRunnerOutput | None:
        """One step. The argument is the list that `insert_tasks_v1` has already had."""
        counts = self._token_counts()
        batch = ModelForwardBatch(
            finished_request_ids=self._leaving,
            new_requests=[self._slots[index].as_request(str(index)) for index in self._joining],
            new_block_ids=self._new_blocks,
            num_scheduled_tokens={str(index): count for index, count in counts.items()},
        )
        output = self.runner.execute_model(batch)
        self._leaving, self._joining, self._new_blocks = [], set(), {}
        if output is None:
            self._keep_ranks_together()
            return None
        for index, count in counts.items():
            self._slots[index].computed += count
        if report := self._report(output):
            self._send(report)
            if not self._slots:
                self._log.info("Idle. Since warmup: %s", json.dumps(self.runner.stats()))
        return output

    def insert_prefill_inputs(self, req_dicts: object, num_running_requests: int = 0) -> NoReturn:
        raise ConfigError("hpu-runner does not support the old scheduler")

    def get_model(self) -> NoReturn:
        raise ConfigError("hpu-runner does not support replacing or rebalancing weights")

    def _token_counts(self) -> dict[int, int]:
        """Every chunk, which the scheduler counts as done, then decoding as the budget allows."""
        counts = {index: slot.chunk for index, slot in self._slots.items() if slot.chunk}
        spare = self.runner.config.max_num_batched_tokens - sum(counts.values())
        ready = [index for index, slot in self._slots.items() if slot.can_decode(self._block_size)]
        return counts | dict.fromkeys(ready[: max(spare, 0)], 1)

    def _report(self, output: ModelRunnerOutput) -> dict[int, int]:
        report = {}
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            index = int(name)
            slot = self._slots[index]
            if not tokens and name not in output.errors:
                continue
            if why := slot.refusal or output.errors.get(name):
                self._log.error("Request %r failed: %s", slot.request_id, why)
                report[index] = FAILED
            else:
                report[index] = slot.accept(tokens[0], self.fd_config.model_config.max_model_len)
            if report[index] == FAILED or report[index] in slot.eos_token_ids:
                self._leave(index)
        return report

    def _leave(self, index: int) -> None:
        if self._slots.pop(index, None):
            self._leaving.append(str(index))
            self._joining.discard(index)
            self._new_blocks.pop(str(index), None)

    def _keep_ranks_together(self) -> None:
        """With `use_ep` the worker counts on each step's collectives to end its loop's turn."""
        parallel = self.fd_config.parallel_config
        if parallel.tensor_parallel_size > 1:
            import paddle.distributed

            paddle.distributed.barrier(parallel.tp_group)
