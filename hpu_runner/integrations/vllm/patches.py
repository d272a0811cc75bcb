"""The few of vLLM's own methods that the plugin replaces, where vLLM has no hook.

All are in the process that takes requests. None changes what is scheduled or computed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor

from hpu_runner.integrations.vllm import metrics
from hpu_runner.integrations.vllm.failures import error_of
from hpu_runner.integrations.vllm.reloads import salt_reloaded_adapters


@functools.cache
def apply() -> None:
    _raise_failed_generations()
    _read_outputs_first()
    _exit_as_the_engine_did()
    salt_reloaded_adapters()
    _leave_quantization_to_the_runner()
    _leave_auto_dtype_to_the_runner()


def _raise_failed_generations() -> None:
    """The offline `LLM` is left alone: there a whole batch would be lost."""
    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def generate_or_raise(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(generate(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "error" and output.stop_reason:
                        raise error_of(output.stop_reason)
                yield result

    AsyncLLM.generate = generate_or_raise


def _read_outputs_first() -> None:
    """vLLM drops the runner's counters, and the reason why a pooling request failed."""
    process_outputs = OutputProcessor.process_outputs

    @functools.wraps(process_outputs)
    def read_and_process(
        self: OutputProcessor, outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
    ) -> Any:
        for output in outputs:
            metrics.record(output)
            if output.finish_reason == FinishReason.ERROR and output.pooling_output is not None:
                state = self.request_states.get(output.request_id)
                if state and state.queue:
                    state.queue.put(error_of(output.stop_reason, pooling=True))
        return process_outputs(self, outputs, *args, **kwargs)

    OutputProcessor.process_outputs = read_and_process


def _exit_as_the_engine_did() -> None:
    """A server whose engine has failed would end with status 0, and so not be restarted."""
    entry: Any = sys.modules.get("vllm.entrypoints.launchers.api_server.entry")
    if entry is None:  # no server runs in this process
        return
    serve_http = entry.serve_http

    async def close_and_fail(closing: Awaitable[None]) -> None:
        await closing
        raise SystemExit(1)

    @functools.wraps(serve_http)
    async def serve_or_fail(app: Any, *args: Any, **kwargs: Any) -> Any:
        engine, on_purpose = app.state.engine_client, False
        shutdown = engine.shutdown

        def note_and_shut_down(*args: Any, **kwargs: Any) -> None:
            nonlocal on_purpose
            on_purpose = True  # from here on it looks like an engine that has failed
            shutdown(*args, **kwargs)

        engine.shutdown = note_and_shut_down
        closing = await serve_http(app, *args, **kwargs)
        return close_and_fail(closing) if engine.errored and not on_purpose else closing

    entry.serve_http = serve_or_fail


def _leave_quantization_to_the_runner() -> None:
    """vLLM would import its kernels for a checkpoint's format, and refuse what those cannot do."""
    ModelConfig._verify_quantization = lambda self: None
    VllmConfig._get_quantization_config = staticmethod(lambda model_config, load_config: None)


def _leave_auto_dtype_to_the_runner() -> None:
    """For a quantized checkpoint it depends on the kernels. vLLM forgets that it was `auto`."""
    create_model_config = EngineArgs.create_model_config

    @functools.wraps(create_model_config)
    def create_and_note(self: EngineArgs) -> ModelConfig:
        model = create_model_config(self)
        if self.dtype == "auto" and model.model_arch_config.quantization_config:
            self.additional_config = {"dtype": "auto", **self.additional_config}
        return model

    EngineArgs.create_model_config = create_and_note
