"""Every change that is made to FastDeploy at run time. Each one's docstring is its reason."""

from __future__ import annotations

import copy
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model, model_validator

from hpu_runner.integrations import chosen_backend
from hpu_runner.integrations.fastdeploy import contract, reports, requests
from hpu_runner.integrations.fastdeploy.runner import HPUModelRunner
from hpu_runner.integrations.fastdeploy.settings import runner_config

_WITH_SIMULATED_CARD = """
import runpy, sys
from hpu_runner.ops import install_simulator
install_simulator()
import paddle
paddle.set_device("cpu")  # for FastDeploy's own tensors; the runner's name their place
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def apply_early() -> None:
    _restart_worker_with_simulated_card()
    _pass_for_gaudi()
    _check_http_bodies()


def apply() -> None:
    _replace_runner()
    _accept_any_architecture()
    _check_settings_before_launch()
    _check_requests_at_the_door()
    _start_no_cache_service()
    _stop_scheduler_hanging()
    _requeue_only_when_dropped()
    _read_queue_without_vendor_op()
    _keep_token_zero()
    _report_failures_as_errors()


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of a method, which it gets as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(stock, *args, **kwargs))

    return replace


def _restart_worker_with_simulated_card() -> None:
    """The card must be in place before Paddle is imported, and the worker imports it first."""
    is_worker = Path(sys.argv[0]).name == "worker_process.py"
    if is_worker and chosen_backend() == "sim" and "hpu_runner.ops.sim" not in sys.modules:
        os.execv(sys.executable, [sys.executable, "-u", "-c", _WITH_SIMULATED_CARD, *sys.argv])


def _pass_for_gaudi() -> None:
    """On a CPU, FastDeploy has no worker, no V1 scheduler and no prefix cache."""
    try:
        from fastdeploy.platforms import current_platform

        for name in dir(current_platform):
            if name.startswith("is_"):
                setattr(current_platform, name, functools.partial(bool, name == "is_intel_hpu"))
    except ImportError:
        raise contract.unsupported("it has no platforms.current_platform") from None


def _check_http_bodies() -> None:
    """The server drops the fields that it lacks, and gives any later refusal status 500."""

    def checked(cls: type, body: Any, parse: Any) -> Any:
        request = parse(body)
        if isinstance(body, dict):
            requests.adopt_or_refuse(body, request)
        return request

    for name in ("ChatCompletionRequest", "CompletionRequest"):
        try:
            protocol = importlib.import_module("fastdeploy.entrypoints.openai.protocol")
            stock = getattr(protocol, name)
        except (ImportError, AttributeError):
            raise contract.unsupported(f"it has no entrypoints.openai.protocol.{name}") from None
        check: Any = {"checked": model_validator(mode="wrap")(checked)}
        model = create_model(
            name, __base__=stock, __module__=stock.__module__, __validators__=check
        )
        setattr(protocol, name, model)


def _replace_runner() -> None:
    """The worker imports its runner by name, insists on a card, and assumes that it has 96 GiB."""
    stand_in: Any = ModuleType("fastdeploy.worker.hpu_model_runner")
    stand_in.HPUModelRunner = HPUModelRunner
    sys.modules[stand_in.__name__] = stand_in
    worker = importlib.import_module("fastdeploy.worker.hpu_worker").HpuWorker
    worker.determine_available_memory = lambda self: self.model_runner.available_memory()

    def init_device(self: Any) -> None:
        self.model_runner = HPUModelRunner(self.fd_config, "cpu", "0", self.rank, self.local_rank)

    if chosen_backend() != "hpu":
        worker.init_device = init_device


def _accept_any_architecture() -> None:
    """FastDeploy refuses models that it has no code for, such as Llama. The runner decides."""
    from fastdeploy.model_executor.models.model_base import ModelCategory, ModelInfo, ModelRegistry

    text_model = ModelInfo.from_model_cls(object, category=ModelCategory.TEXT_GENERATION)

    @_around(ModelRegistry, "_try_inspect_model_cls")
    def _(stock: Any, self: Any, architecture: str) -> Any:
        return stock(self, architecture) or text_model


def _check_settings_before_launch() -> None:
    """A worker's error only reaches its log, and some settings never reach the worker at all.

    Without a card, Paddle's launcher also has to be told that the workers' devices exist.
    """
    from fastdeploy.config import FDConfig

    @_around(FDConfig, "check")
    def _(stock: Any, self: Any) -> None:
        try:
            runner_config(self)
        except AttributeError as error:
            raise contract.unsupported(f"it has no setting {error.name}") from error
        stock(self)
        if chosen_backend() != "hpu":
            devices = ",".join(map(str, range(self.worker_num_per_node)))
            self.parallel_config.device_ids = os.environ["CUDA_VISIBLE_DEVICES"] = devices
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"


def _check_requests_at_the_door() -> None:
    """Later than here, a refusal would not reach the client with its reason.

    This is also the last sight of two options that FastDeploy then garbles: it turns temperature 0
    into 1, and a `stop` that is one string into a stop for each of its characters.
    """
    from fastdeploy.input.preprocess import InputPreprocessor

    def checked(vocab_size: int, stock: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        requests.refuse_unsupported(request)
        change = request.__setitem__ if isinstance(request, dict) else request.set
        temperature, stop = request.get("temperature"), request.get("stop")
        if temperature is not None and temperature < requests.NEARLY_ZERO:
            change("top_k", 1)
        if isinstance(stop, str):
            change("stop", [stop])
        request = stock(request, *args, **kwargs)
        requests.sampling_params(request, vocab_size)
        return request

    @_around(InputPreprocessor, "create_processor")
    def _(stock: Any, self: Any) -> Any:
        processor = stock(self)
        for method in ("process_request", "process_request_dict"):
            _around(processor, method)(functools.partial(checked, self.model_config.vocab_size))
        return processor


def _start_no_cache_service() -> None:
    """It moves blocks between GPUs and hosts. On Gaudi, only the first data rank skips it."""
    from fastdeploy.engine.common_engine import EngineService

    EngineService.start_cache_service = lambda *args: []


def _stop_scheduler_hanging() -> None:
    """On Gaudi it waits for a whole block of the step's budget, forever and with its lock held.

    The runner takes chunks that start anywhere in a block, so the scheduler need not know.
    """
    from fastdeploy.engine.sched import resource_manager_v1 as scheduler

    scheduler.current_platform = copy.copy(scheduler.current_platform)
    scheduler.current_platform.is_intel_hpu = lambda: False


def _requeue_only_when_dropped() -> None:
    """The engine takes any report with no token for a preempted request as its last.

    One from before the runner heard of the preemption can be followed by another token, which the
    resumed request would then give again. So it waits for PREEMPTED, as later versions do.
    """
    from fastdeploy.engine.sched.resource_manager_v1 import ResourceManagerV1
    from fastdeploy.output.token_processor import TokenProcessor

    requeue = ResourceManagerV1.reschedule_preempt_task
    ResourceManagerV1.reschedule_preempt_task = lambda *args: None
    TokenProcessor._reschedule_preempt_task = lambda *args: None
    TokenProcessor._reschedule_preempt_task_use_zmq = lambda *args: None

    @_around(TokenProcessor, "_process_batch_output")
    def _(stock: Any, self: Any) -> None:
        stock(self)
        _, count, *tokens = self.output_tokens.numpy()[:, 0].tolist()
        for task, token in zip(self.resource_manager.tasks_list, tokens[:count], strict=False):
            if task is not None and token == reports.PREEMPTED:
                requeue(self.resource_manager, task.request_id)


def _fill(output_tokens: Any, words: list[int]) -> None:
    column = output_tokens.numpy()  # [2 + slots, 1]
    column[: len(words), 0] = words
    output_tokens.set_value(column)


def _read_queue_without_vendor_op() -> None:
    """The engine reads its tokens with an op of the Gaudi plugin."""
    ops: Any = importlib.import_module("fastdeploy.model_executor.ops.intel_hpu")
    queue = functools.cache(lambda: reports.Queue(int(os.environ["INFERENCE_MSG_QUEUE_ID"])))
    if not hasattr(ops, "get_output"):
        ops.get_output = lambda tokens, rank, wait: _fill(tokens, queue().receive())


def _keep_token_zero() -> None:
    """The ZMQ reader drops token 0, and FAILED. The queue's reader does not, so it takes over."""
    from fastdeploy.output.token_processor import TokenProcessor

    def process(self: Any, entries: list[Any]) -> list[Any]:
        report = {entry.batch_id: entry.tokens.item() for entry in entries}
        _fill(self.output_tokens, reports.as_words(report))
        self._process_batch_output()
        return []

    TokenProcessor._process_batch_output_use_zmq = process


def _report_failures_as_errors() -> None:
    """A completion that the runner gave up on would reach the client as one that had stopped."""
    from fastdeploy.output.token_processor import TokenProcessor

    @_around(TokenProcessor, "postprocess")
    def _(stock: Any, self: Any, results: list[Any], *args: Any) -> None:
        for result in results:
            if result.error_msg:
                result.error_code = 500
                result.error_msg = "the runner could not go on: see hpu_model_runner.log"
        stock(self, results, *args)
