"""vLLM's worker: one rank's runner, started and stepped in vLLM's order."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download
from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_runner import ConfigError, ModelForwardBatch, ModelRunner, Request
from hpu_runner.integrations.vllm import cache
from hpu_runner.integrations.vllm.nodes import WorkersMeeting
from hpu_runner.integrations.vllm.pooling import Pooler
from hpu_runner.integrations.vllm.scheduler import StepOutput
from hpu_runner.integrations.vllm.settings import runner_config
from hpu_runner.integrations.vllm.steps import Step, Steps
from hpu_runner.integrations.vllm.versions import WorkerOfEitherRelease
from hpu_runner.integrations.vllm.watchdog import Watchdog

_MODEL_FILES = ["*config*.json", "modules.json", "model*.safetensors", "model*.index.json"]
_PROBE = "hpu-runner:probe"


@dataclass
class UnreadOutput(AsyncModelRunnerOutput):
    """The output of a step that the device may still be running."""

    read: Callable[[], StepOutput]

    def get_output(self) -> StepOutput:
        return self.read()

    def get_kv_connector_output(self) -> None:
        """None: no KV cache is transferred."""


def _unsupported(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"hpu-runner does not support {feature}")

    return refuse


class HpuRunnerWorker(WorkerOfEitherRelease, WorkerBase):
    """One rank's runner, behind every method that vLLM can call on a worker."""

    runner: ModelRunner

    # Start-up, in the order of vLLM's calls.

    def init_device(self) -> None:
        config = runner_config(self.vllm_config).replace(model=self._folder(self.model_config))
        if config.speculative_model:
            draft = self.speculative_config.draft_model_config
            config = config.replace(speculative_model=self._folder(draft))
        self._meeting = WorkersMeeting(self.vllm_config)
        self.runner = ModelRunner(
            config,
            apply_stop_rules=False,
            rank=self.rank,
            rendezvous=self._meeting,
            table_per_group=not self.scheduler_config.disable_hybrid_kv_cache_manager,
        )
        info, pooler = self.runner.model_info, None
        if self.model_config.runner_type == "generate":
            info.require("generate", self.model_config.model)
        else:
            pooler = Pooler(self.vllm_config, info)
        self._task = pooler.task if pooler else "generate"
        self._steps = Steps(self.runner, self.vllm_config, pooler)
        self._watchdog = Watchdog(self.vllm_config)

    def _folder(self, model: ModelConfig) -> str:
        """The very revision that vLLM took the tokenizer and the configuration from."""
        if Path(model.model).is_dir():
            return str(model.model)
        return snapshot_download(
            model.model,
            revision=model.revision,
            token=self.model_config.hf_token,
            cache_dir=self.load_config.download_dir,
            allow_patterns=_MODEL_FILES,
        )

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.runner.load_model()

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return cache.cache_layers(self.runner)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return cache.cache_bytes(self.runner, self.vllm_config)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Nothing to do: `--max-model-len auto` only lowers it, so the runner's limit holds."""

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        cache.allocate_cache(self.runner, kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        began = time.perf_counter()
        self.runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - began, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (self._task,)

    # Serving.

    def execute_model(self, scheduler_output: SchedulerOutput) -> StepOutput | UnreadOutput | None:
        """Launch a step. For one that generates, None asks vLLM to call `sample_tokens`."""
        with self._watchdog:
            self._step = self._steps.launch(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return self._read(self._step)
        return None if self._task == "generate" else self._output()

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput | UnreadOutput:
        with self._watchdog:
            self._steps.sample(self._step, grammar_output)
        return self._output()

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(list(self._steps.drafts), list(self._steps.drafts.values()))

    def _output(self) -> StepOutput | UnreadOutput:
        # A worker in its own process would be read from another thread, and on rank 0 alone.
        # There the scheduler works meanwhile anyway.
        in_engine = self.parallel_config.distributed_executor_backend == "uni"
        unread = UnreadOutput(partial(self._read, self._step))
        return unread if in_engine else unread.get_output()

    def _read(self, step: Step) -> StepOutput:
        with self._watchdog:
            return self._steps.read(step)

    def run_one_token(self) -> None:
        """A step of the worker's own, in block 0, which vLLM never hands out."""
        request = Request(_PROBE, [0], block_tables=[[0]] * len(self.runner.cache_windows))
        with self._watchdog:
            self.runner.execute_model(
                ModelForwardBatch(new_requests=[request], num_scheduled_tokens={_PROBE: 1})
            )
            self.runner.execute_model(ModelForwardBatch(finished_request_ids=[_PROBE]))

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
    ) -> None:
        """The runner's log and trace, in the folder that vLLM keeps for its own profiler's."""
        settings = self.vllm_config.profiler_config
        if not settings.torch_profiler_dir:
            raise ConfigError("profiling needs a torch_profiler_dir in --profiler-config")
        if not is_start:
            self.runner.stop_profile()
            return
        first = settings.delay_iterations if delay_iterations is None else delay_iterations
        count = settings.max_iterations if max_iterations is None else max_iterations
        name = re.sub(r"[^\w-]", "_", profile_prefix or "")  # it may come from a client
        folder = Path(settings.torch_profiler_dir, name)
        self.runner.start_profile(folder, range(first, first + count if count else sys.maxsize))

    def shutdown(self) -> None:
        if hasattr(self, "runner"):
            self._meeting.leave()
            self.runner.close()

    # LoRA.

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._steps.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._steps.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._steps.adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return set(self._steps.adapters.names)

    # Pausing. vLLM has stopped its scheduler by now, and an error here would leave it stopped.

    def synchronize_device(self) -> None:
        self._steps.wait()

    def reset_encoder_cache(self) -> None:
        """Nothing to do: there is none."""

    def sleep(self, level: int = 1) -> None:
        """Nothing to do: as in vLLM's own worker without --enable-sleep-mode, memory is kept."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nothing to do: `sleep` kept everything."""

    # The rest.

    def get_model_inspection(self) -> str:
        """The text of `repr(llm)`."""
        return f"{self.runner.model_info.architecture} on hpu-runner's {self.runner.config.backend}"

    get_model = _unsupported("access to a torch model: its own is Paddle's")
    save_sharded_state = save_tensorized_model = _unsupported("saving weights")
    checkpoint_prepare = checkpoint_restore = _unsupported("checkpoints of a running process")
    reload_weights = update_weights = init_weight_transfer_engine = _unsupported("updating weights")
    start_weight_update = start_draft_weight_update = finish_weight_update = update_weights
    shutdown_weight_transfer_engine = compute_weight_checksums = update_weights
