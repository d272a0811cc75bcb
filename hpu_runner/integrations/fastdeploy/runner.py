"""`HPUModelRunner`, as FastDeploy's Gaudi worker calls it, over `ModelRunner`."""

from __future__ import annotations

import json
import os
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

from hpu_runner import ConfigError, ModelError, ModelForwardBatch, ModelRunner, ModelRunnerOutput
from hpu_runner.integrations.fastdeploy.guides import Grammars
from hpu_runner.integrations.fastdeploy.reports import PREEMPTED, Entry, Sender, as_row
from hpu_runner.integrations.fastdeploy.settings import runner_config
from hpu_runner.integrations.fastdeploy.slots import Slot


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
        self._send = Sender(fd_config.parallel_config).send
        self._vocab_size = self.runner.model_info.vocab_size
        self._grammars = Grammars(self.runner.model_folder, self._vocab_size)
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
        blocks = -(-self.fd_config.model_config.max_model_len // self._block_size)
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
        dropped = []
        for task in req_dicts:
            kind, index = task.task_type.name, task.idx
            slot = self._slots.get(index)
            if slot and slot.request_id != task.request_id:
                slot = None
            if kind == "PREFILL":
                self._leave(index)
                new = Slot.from_task(task, self.fd_config, self._vocab_size, self._grammars)
                new.prompt_logprobs = slot.prompt_logprobs if slot else []  # of earlier chunks
                self._slots[index] = new
                self._joining.add(index)
            elif slot is None:
                continue  # it has ended, and the scheduler has yet to hear
            elif kind == "DECODE":  # more blocks, sent when a request is about to run out
                more = task.block_tables[len(slot.blocks) :]
                slot.blocks += more
                if index not in self._joining:
                    self._new_blocks.setdefault(str(index), []).extend(more)
            elif kind in ("PREEMPTED", "ABORT"):  # later versions abort, and take the same answer
                self._leave(index)
                dropped.append(Entry(index, PREEMPTED))
            else:
                slot.error = f"hpu-runner does not support {kind} tasks"
        self._send(dropped)

    def not_need_stop(self) -> bool:
        """Whether a step would run anything."""
        return any(slot.chunk or slot.can_decode(self._block_size) for slot in self._slots.values())

    def exist_prefill(self) -> int:
        return int(any(slot.chunk for slot in self._slots.values()))

    def execute_model(self, model_forward_batch: object = None) -> ModelRunnerOutput | None:
        """One step. The argument is the list that `insert_tasks_v1` has already had."""
        counts, drafts = self._schedule()
        batch = ModelForwardBatch(
            finished_request_ids=self._leaving,
            new_requests=[self._slots[index].as_request() for index in self._joining],
            new_block_ids=self._new_blocks,
            num_scheduled_tokens={
                str(index): count + len(drafts.get(str(index), ()))
                for index, count in counts.items()
            },
            draft_token_ids=drafts,
        )
        output = self._run(batch, [self._slots[index] for index in counts])
        self._leaving, self._joining, self._new_blocks = [], set(), {}
        if output is None:
            self._keep_ranks_together()
            return None
        by_request = []
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            slot = self._slots[int(name)]
            slot.computed += counts[slot.index] + len(tokens[1:])  # and its accepted drafts
            by_request.append(self._entries(slot, tokens, output))
        for report in zip_longest(*by_request):
            self._send([entry for entry in report if entry])
        if not self._slots:
            self._log.info("Idle. Since warmup: %s", json.dumps(self.runner.stats()))
        return output

    def get_model(self) -> NoReturn:
        raise ConfigError("hpu-runner does not support replacing or rebalancing weights")

    def _schedule(self) -> tuple[dict[int, int], dict[str, list[int]]]:
        """Every chunk, which the scheduler counts as done. The budget's rest decodes and drafts."""
        counts = {index: slot.chunk for index, slot in self._slots.items() if slot.chunk}
        spare = max(self.runner.config.max_num_batched_tokens - sum(counts.values()), 0)
        ready = [slot for slot in self._slots.values() if slot.can_decode(self._block_size)][:spare]
        spare, drafts = spare - len(ready), {}
        for slot in ready:
            counts[slot.index] = 1
            if slot.drafts and spare and not slot.guide:
                drafts[str(slot.index)] = slot.drafts[:spare]
                spare -= len(slot.drafts[:spare])
        return counts, drafts

    def _run(self, batch: ModelForwardBatch, slots: list[Slot]) -> ModelRunnerOutput | None:
        guides = {str(slot.index): slot.guide for slot in slots if slot.guide}
        if not guides:
            return self.runner.execute_model(batch)
        launched = self.runner.forward(batch)
        assert launched is not None
        masks = {name: guide.bitmask(self._vocab_size) for name, guide in guides.items()}
        return launched.sample({name: m for name, m in masks.items() if m is not None}).result()

    def _entries(self, slot: Slot, tokens: list[int], output: ModelRunnerOutput) -> list[Entry]:
        """What to report of one request's step. It leaves if that ends it."""
        name = str(slot.index)
        slot.drafts = output.draft_token_ids.get(name, [])
        slot.prompt_logprobs += map(as_row, output.prompt_logprobs.get(name, ()))
        logprobs = [*output.accepted_logprobs.get(name, ()), output.logprobs.get(name)]
        if name in output.errors or (tokens and slot.error):
            new = iter([slot.fail(slot.error or output.errors[name])])
        else:
            new = map(slot.accept, tokens, logprobs + [None] * len(tokens))
        entries = []
        for entry in new:
            entries.append(entry)
            if entry.error:
                self._log.error("Request %r failed: %s", slot.request_id, entry.error)
            if entry.token in slot.eos_token_ids:
                self._leave(slot.index)
                break
        return entries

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
