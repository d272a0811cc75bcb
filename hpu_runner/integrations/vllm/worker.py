"""vLLM's worker: one rank's runner, started and stepped in vLLM's order."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from huggingface_hub import snapshot_download
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_runner import ModelRunner
from hpu_runner.integrations.vllm.scheduler import StepOutput
from hpu_runner.integrations.vllm.settings import runner_config
from hpu_runner.integrations.vllm.steps import Steps, UnreadOutput


def _unsupported(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"hpu-runner does not support {feature}")

    return refuse


class HpuRunnerWorker(WorkerBase):
    """One rank's runner, behind every method that vLLM can call on a worker."""

    runner: ModelRunner

    # Start-up, in the order of vLLM's calls.

    def init_device(self) -> None:
        config = runner_config(self.vllm_config).replace(model=self._model_folder())
        self.runner = ModelRunner(
            config,
            apply_stop_rules=False,
            rank=self.rank,
            rendezvous=f"127.0.0.1:{self.parallel_config.master_port}",
        )
        self._steps = Steps(self.runner, self.model_config.seed)

    def _model_folder(self) -> str:
        """The very revision that vLLM took the tokenizer and the configuration from."""
        model = self.model_config
        if Path(model.model).is_dir():
            return str(model.model)
        return snapshot_download(
            model.model,
            revision=model.revision,
            token=model.hf_token,
            cache_dir=self.load_config.download_dir,
            allow_patterns=["*config.json", "model*.safetensors", "model.safetensors.index.json"],
            ignore_patterns="*/*",
        )

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.runner.load_model()

    def get_kv_cache_spec(self) -> dict[str, FullAttentionSpec]:
        """A block's tokens and bytes. vLLM never touches the cache, and needs nothing else."""
        spec = FullAttentionSpec(
            block_size=self.runner.config.block_size,
            page_size_padded=self.runner.block_bytes,
            num_kv_heads=1,
            head_size=1,
            dtype=self.model_config.dtype,
        )
        return {"all_layers": spec}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        """The cache's bytes: no more than the limits can use, unless a size was given."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        config = self.runner.config
        assert config.max_model_len and config.block_size
        usable = 1 + config.max_num_seqs * -(-config.max_model_len // config.block_size)
        budget = int(self.runner.cache_budget() * self.cache_config.gpu_memory_utilization)
        return min(usable * self.runner.block_bytes, budget)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Nothing to do: `--max-model-len auto` only lowers it, so the runner's limit holds."""

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.runner.allocate_cache(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        began = time.perf_counter()
        self.runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - began, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    # Serving.

    def execute_model(self, scheduler_output: SchedulerOutput) -> StepOutput | None:
        """Submit a step. For one with tokens, None asks vLLM to call `sample_tokens`."""
        self._unread = self._steps.submit(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else self._unread.get_output()

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput | UnreadOutput:
        # A worker in its own process would be read from another thread, and on rank 0 alone.
        # There the scheduler works meanwhile anyway.
        in_engine = self.parallel_config.distributed_executor_backend == "uni"
        return self._unread if in_engine else self._unread.get_output()

    def shutdown(self) -> None:
        if hasattr(self, "runner"):
            self.runner.close()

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

    def list_loras(self) -> set[int]:
        return set()

    add_lora = remove_lora = pin_lora = _unsupported("LoRA")
    get_model = _unsupported("access to a torch model: its own is Paddle's")
    profile = _unsupported("vLLM's profiler: set HPU_PROFILE_LOG")
    save_sharded_state = save_tensorized_model = _unsupported("saving weights")
    checkpoint_prepare = checkpoint_restore = _unsupported("checkpoints of a running process")
    reload_weights = update_weights = init_weight_transfer_engine = _unsupported("updating weights")
    start_weight_update = start_draft_weight_update = finish_weight_update = update_weights
