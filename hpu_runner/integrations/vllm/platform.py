"""What vLLM asks of a platform: the worker to start, and the settings and requests to refuse."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms import Platform, PlatformEnum

from hpu_runner import RequestError
from hpu_runner.integrations import chosen_backend

# vLLM loads this module partway through its own import, so the rest of it is imported late.
if TYPE_CHECKING:
    from argparse import ArgumentParser

    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput

_SCHEDULERS = {  # by whether scheduling is asynchronous
    False: f"{__package__}.scheduler.RunnerScheduler",
    True: f"{__package__}.scheduler.AsyncRunnerScheduler",
}


class HpuRunnerPlatform(Platform):
    """The runner, as the device that vLLM believes it runs on."""

    _enum = PlatformEnum.OOT
    device_name = "hpu-runner"
    device_type = "cpu"  # torch's device. The card is Paddle's, and torch never sees it

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """The dtypes, in the order that makes `--dtype auto` mean what it does to the runner."""
        on_host = chosen_backend() in ("cpu", "reference")
        return [torch.float32, torch.bfloat16] if on_host else [torch.bfloat16]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return chosen_backend()

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's kernels run."""

    @classmethod
    def set_device(cls, device: torch.device | None) -> None:
        """Each runner chooses its own."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        from hpu_runner.integrations.vllm import patches

        patches.apply()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from hpu_runner.integrations.vllm.flags import check_flags
        from hpu_runner.integrations.vllm.settings import take_quantization
        from hpu_runner.integrations.vllm.versions import settle_config

        # vLLM comes here again with each copy of the configuration, by then filled in.
        is_copy = vllm_config.scheduler_config.scheduler_cls in _SCHEDULERS.values()
        if vllm_config.model_config is not None and not is_copy:
            check_flags(vllm_config)
            take_quantization(vllm_config)
            settle_config(vllm_config)
            if vllm_config.speculative_config:  # a step's drafts come from the last one's tokens
                vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from hpu_runner.integrations.vllm.nodes import settle_addresses
        from hpu_runner.integrations.vllm.settings import runner_config

        if vllm_config.model_config is None:
            return
        runner_config(vllm_config)  # refuses now what the worker would refuse a minute later
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.HpuRunnerWorker"
        scheduler.scheduler_cls = _SCHEDULERS[bool(scheduler.async_scheduling)]
        settle_addresses(parallel)

    @classmethod
    def validate_request(
        cls, processed_inputs: EngineInput, params: SamplingParams | PoolingParams
    ) -> None:
        from vllm import SamplingParams
        from vllm.v1.serial_utils import MsgpackEncoder

        from hpu_runner.integrations.vllm.settings import sampling_params

        if processed_inputs["type"] != "token":
            raise VLLMValidationError("hpu-runner takes prompts of text or token ids only")
        try:
            if isinstance(params, SamplingParams):
                sampling_params(params)
        except RequestError as error:
            raise VLLMValidationError(str(error)) from None
        try:  # vLLM would meet this on the way to the engine, and answer with an empty 500
            MsgpackEncoder().encode(params)
        except (OverflowError, UnicodeError) as error:
            raise VLLMValidationError(f"an option cannot be sent to the engine: {error}") from None
