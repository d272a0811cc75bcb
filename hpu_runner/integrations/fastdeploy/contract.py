"""What the adapter relies on in FastDeploy, whose source checkouts carry no version number."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.integrations.fastdeploy.requests import KNOWN_OPTIONS
from hpu_runner.integrations.fastdeploy.runner import HPUModelRunner, TaskType

# What is called or patched, by module.
NAMES = {
    "config": ["FDConfig.check"],
    "engine.common_engine": ["EngineService.start_cache_service"],
    "engine.request": ["Request.get", "RequestType"],
    "engine.sampling_params": ["SamplingParams"],
    "engine.sched.resource_manager_v1": [
        "current_platform",
        "ResourceManagerV1.reschedule_preempt_task",
    ],
    "input.preprocess": ["InputPreprocessor.create_processor"],
    "inter_communicator": ["ZmqIpcClient.send_pyobj"],
    "model_executor.models.model_base": [
        "ModelCategory.TEXT_GENERATION",
        "ModelInfo.from_model_cls",
        "ModelRegistry._try_inspect_model_cls",
    ],
    "output.stream_transfer_data": ["DecoderState.TEXT", "StreamTransferData"],
    "output.token_processor": [
        "RECOVERY_STOP_SIGNAL",
        "TokenProcessor.postprocess",
        "TokenProcessor._process_batch_output",
        "TokenProcessor._process_batch_output_use_zmq",
        "TokenProcessor._reschedule_preempt_task",
        "TokenProcessor._reschedule_preempt_task_use_zmq",
    ],
}


def unsupported(why: str) -> ConfigError:
    return ConfigError(
        f"this version of FastDeploy is not supported: {why}. hpu-runner works with commit 8c3513a "
        "of fmiao2372/FastDeploy; unset HPU_RUNNER_BACKEND to use FastDeploy's own runner"
    )


def check() -> None:
    if differences := list(_missing_names()) or list(_additions()):
        raise unsupported("; ".join(differences))


def _missing_names() -> Iterator[str]:
    for module, names in NAMES.items():
        for name in names:
            try:
                attrgetter(name)(importlib.import_module(f"fastdeploy.{module}"))
            except (ImportError, AttributeError):
                yield f"it has no {module}.{name}"


def _additions() -> Iterator[str]:
    """Whatever a later version asks of a runner must not pass unheard."""
    from fastdeploy.engine.request import RequestType
    from fastdeploy.engine.sampling_params import SamplingParams

    for kind in RequestType:
        if TaskType.__members__.get(kind.name) != kind.value:
            yield f"it has the unknown task type {kind.name} = {kind.value}"
    for option in dataclasses.fields(SamplingParams):
        if option.name not in KNOWN_OPTIONS:
            yield f"it has the unknown sampling option {option.name}"

    # Read, not imported: importing it needs the vendor's ops.
    worker = importlib.util.find_spec("fastdeploy.worker.hpu_worker")
    if worker is None or worker.origin is None:
        yield "it has no worker.hpu_worker"
        return
    source = Path(worker.origin).read_text(encoding="utf-8")
    for method in sorted(set(re.findall(r"self\.model_runner\.(\w+)\(", source))):
        if not hasattr(HPUModelRunner, method):
            yield f"its worker calls the unknown method {method}"
