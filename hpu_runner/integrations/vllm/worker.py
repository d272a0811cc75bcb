"""vLLM's worker: one rank's runner, started and stepped in vLLM's order."""

from __future__ import annotations

import time
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_runner import ModelRunner
from hpu_runner.integrations.vllm.scheduler import StepOutput
from hpu_runner.integrations.vllm.settings import runner_config
from hpu_runner.integrations.vllm.steps import Steps, UnreadOutput


class HpuRunnerWorker(WorkerBase):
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
        """vLLM never touches the cache. It needs a block's tokens and bytes, and nothing else."""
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
        """As for the runner alone, no more than the limits can use, unless a size was given."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        config = self.runner.config
        assert config.max_model_len and config.block_size
        usable = 1 + config.max_num_seqs * -(-config.max_model_len // config.block_size)
        budget = int(self.runner.cache_budget() * self.cache_config.gpu_memory_utilization)
        return min(usable * self.runner.block_bytes, budget)

    def update_max_model_len(self, max_model_len: int) -> None:
        """`--max-model-len auto` only ever lowers it, so the runner's limit still holds."""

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
        """None asks vLLM to call `sample_tokens`, which it does only for a step with tokens."""
        self._unread = self._steps.submit(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else self._unread.get_output()

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput | UnreadOutput:
        # A worker in its own process would be read from another thread, and on rank 0 alone.
        # There the scheduler works meanwhile anyway.
        in_engine = self.parallel_config.distributed_executor_backend == "uni"
        return self._unread if in_engine else self._unread.get_output()

    def reset_encoder_cache(self) -> None:
        """There is none. vLLM calls this whenever it pauses."""

    def shutdown(self) -> None:
        if hasattr(self, "runner"):
            self.runner.close()
