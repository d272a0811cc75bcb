"""Every change that is made to FastDeploy at run time. Each one's docstring is its reason."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model, model_validator

from hpu_runner.errors import RunnerError
from hpu_runner.integrations import chosen_backend
from hpu_runner.integrations.fastdeploy.admission import Admission
from hpu_runner.integrations.fastdeploy.bodies import adopt_or_refuse
from hpu_runner.integrations.fastdeploy.patching import around, find, unsupported
from hpu_runner.integrations.fastdeploy.reader import Reader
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
    _use_new_scheduler()
    _leave_quantization_to_runner()
    _allow_logprobs()
    _read_whole_http_bodies()


def apply() -> None:
    _replace_runner()
    _replace_token_reader()
    _accept_any_architecture()
    _settle_settings_before_launch()
    _admit_requests()
    _start_no_cache_service()
    _stop_scheduler_hanging()
    _answer_failed_completions()


def _is_worker() -> bool:
    return Path(sys.argv[0]).name == "worker_process.py"


def _restart_worker_with_simulated_card() -> None:
    """The card must be in place before Paddle is imported, and the worker imports it first."""
    if _is_worker() and chosen_backend() == "sim" and "hpu_runner.ops.sim" not in sys.modules:
        os.execv(sys.executable, [sys.executable, "-u", "-c", _WITH_SIMULATED_CARD, *sys.argv])


def _pass_for_gaudi() -> None:
    """On a CPU, FastDeploy has no worker, no V1 scheduler and no prefix cache."""
    platform = find("platforms", "current_platform")
    if not platform.is_intel_hpu():
        for name in dir(platform):
            if name.startswith("is_"):
                setattr(platform, name, functools.partial(bool, name == "is_intel_hpu"))


def _use_new_scheduler() -> None:
    """The old one leaves the blocks to the runner. No answer depends on which of them runs."""
    if os.environ.get("ENABLE_V1_KVCACHE_SCHEDULER") == "0":
        os.environ["ENABLE_V1_KVCACHE_SCHEDULER"] = "1"
        logging.getLogger("hpu_runner").warning("hpu-runner always uses the V1 scheduler")


def _leave_quantization_to_runner() -> None:
    """The worker refuses the formats that FastDeploy's own layers lack, such as AWQ."""
    find("model_executor.layers.quantization").parse_quant_config = lambda *args, **kwargs: None


def _allow_logprobs() -> None:
    """--enable-logprob is refused on a Gaudi, for want of an op that the runner does not need."""
    if _is_worker() and "--enable_logprob" in sys.argv:
        sys.argv.remove("--enable_logprob")

    @around(find("engine.args_utils", "EngineArgs"), "__post_init__")
    def _(stock: Any, self: Any) -> None:
        wanted, self.enable_logprob = self.enable_logprob, False
        stock(self)
        self.enable_logprob = wanted


def _read_whole_http_bodies() -> None:
    """The server drops the fields that it lacks, and gives any later refusal status 500."""

    def checked(cls: type, body: Any, parse: Any) -> Any:
        request = parse(body)
        if isinstance(body, dict):
            adopt_or_refuse(body, request)
        return request

    protocol = "entrypoints.openai.protocol"
    for name in ("ChatCompletionRequest", "CompletionRequest"):
        stock = find(protocol, name)
        check: Any = {"checked": model_validator(mode="wrap")(checked)}
        model = create_model(
            name, __base__=stock, __module__=stock.__module__, __validators__=check
        )
        setattr(find(protocol), name, model)


def _replace_runner() -> None:
    """The worker imports its runner by name, insists on a card, and assumes that it has 96 GiB."""
    stand_in: Any = ModuleType("fastdeploy.worker.hpu_model_runner")
    stand_in.HPUModelRunner = HPUModelRunner
    sys.modules[stand_in.__name__] = stand_in
    worker = find("worker.hpu_worker", "HpuWorker")

    @around(worker, "determine_available_memory")
    def _(stock: Any, self: Any) -> Any:
        return self.model_runner.available_memory()

    def init_device(stock: Any, self: Any) -> None:
        self.model_runner = HPUModelRunner(self.fd_config, "cpu", "0", self.rank, self.local_rank)

    if chosen_backend() != "hpu":
        around(worker, "init_device")(init_device)


def _replace_token_reader() -> None:
    """One of its own needs the vendor's op, and the other loses token 0 and failures."""
    find("output.token_processor", "TokenProcessor._process_batch_output")

    @around(find("output.token_processor", "TokenProcessor"), "run")
    def _(stock: Any, self: Any) -> None:
        self.worker = Reader(self)
        self.worker.start()


def _accept_any_architecture() -> None:
    """FastDeploy refuses models that it has no code for, such as Llama. The runner decides."""
    models = functools.partial(find, "model_executor.models.model_base")
    category = models("ModelCategory.TEXT_GENERATION")

    @around(models("ModelRegistry"), "_try_inspect_model_cls")
    def _(stock: Any, *args: Any) -> Any:
        return stock(*args) or models("ModelInfo.from_model_cls")(object, category=category)


def _settle_settings_before_launch() -> None:
    """A worker's error only reaches its log, and some settings never reach the worker at all."""

    @around(find("config", "FDConfig"), "postprocess")
    def _(stock: Any, self: Any) -> None:
        self.structured_outputs_config.guided_decoding_backend = "off"  # the runner has its own
        stock(self)
        try:
            config = runner_config(self)
        except AttributeError as error:
            raise unsupported(f"it has no setting {error.name}") from error
        cache = self.cache_config
        # It rounds down, and then never admits a prompt that ends in the last block, nor any after.
        if self.model_config.max_model_len > cache.max_block_num_per_seq * cache.block_size:
            cache.max_block_num_per_seq += 1
            cache.postprocess(config.max_num_batched_tokens, config.max_num_seqs)
        if config.backend != "hpu":  # Paddle's launcher has to be told that the devices exist
            devices = ",".join(map(str, range(self.worker_num_per_node)))
            self.parallel_config.device_ids = os.environ["CUDA_VISIBLE_DEVICES"] = devices
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"


def _admit_requests() -> None:
    """This is the last sight of the options that FastDeploy garbles, and of a bad request."""

    @around(find("input.preprocess", "InputPreprocessor"), "create_processor")
    def _(stock: Any, self: Any) -> Any:
        processor = stock(self)
        admission = Admission(self.model_config, processor.generation_config)

        def admit(stock: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            return admission.admit(request, lambda: stock(request, *args, **kwargs))

        around(processor, "process_request_dict")(admit)
        if hasattr(processor, "process_request"):
            around(processor, "process_request")(admit)
        return processor


def _start_no_cache_service() -> None:
    """It moves blocks between GPUs and hosts. On Gaudi, only the first data rank skips it."""
    find("engine.common_engine", "EngineService").start_cache_service = lambda *args, **kwargs: []


def _stop_scheduler_hanging() -> None:
    """On Gaudi it waits for a whole block of the step's budget, forever and with its lock held.

    The runner takes chunks that start anywhere in a block, so the scheduler need not know.
    """
    scheduler = find("engine.sched.resource_manager_v1")
    if "is_intel_hpu" in inspect.getsource(scheduler):
        scheduler.current_platform = copy.copy(scheduler.current_platform)
        scheduler.current_platform.is_intel_hpu = lambda: False


def _answer_failed_completions() -> None:
    """The server swallows the error of a completion that is not streamed, and then hangs up."""
    if serving := sys.modules.get("fastdeploy.entrypoints.openai.serving_completion"):

        @around(serving.OpenAIServingCompletion, "completion_full_generator")
        async def _(stock: Any, *args: Any, **kwargs: Any) -> Any:
            if (answer := await stock(*args, **kwargs)) is None:
                raise RunnerError("the request failed: the reason is in api_server.log")
            return answer
