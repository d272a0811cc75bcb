"""A PaddlePaddle model runner for Intel Gaudi, with a tuned CPU back end.

What this module, `hpu_runner.ops` and `hpu_runner.profiling` export is public. Nothing else is.
Names load on first use, and Paddle only when a runner is made.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpu_runner import ops as ops
    from hpu_runner import profiling as profiling
    from hpu_runner.config import RunnerConfig as RunnerConfig
    from hpu_runner.engine.engine import Engine as Engine
    from hpu_runner.engine.model_tokenizer import ModelTokenizer as ModelTokenizer
    from hpu_runner.engine.results import Classification as Classification
    from hpu_runner.engine.results import Delta as Delta
    from hpu_runner.engine.results import Embedding as Embedding
    from hpu_runner.engine.results import Likelihood as Likelihood
    from hpu_runner.engine.results import Perplexity as Perplexity
    from hpu_runner.engine.results import Result as Result
    from hpu_runner.engine.results import Score as Score
    from hpu_runner.errors import ConfigError as ConfigError
    from hpu_runner.errors import DeviceError as DeviceError
    from hpu_runner.errors import ModelError as ModelError
    from hpu_runner.errors import RequestError as RequestError
    from hpu_runner.errors import RunnerError as RunnerError
    from hpu_runner.forward_meta.meta import ForwardMeta as ForwardMeta
    from hpu_runner.model_runner.batch import ModelForwardBatch as ModelForwardBatch
    from hpu_runner.model_runner.batch import ModelRunnerOutput as ModelRunnerOutput
    from hpu_runner.model_runner.batch import Request as Request
    from hpu_runner.model_runner.batch import TokenLogprobs as TokenLogprobs
    from hpu_runner.model_runner.pending import LaunchedStep as LaunchedStep
    from hpu_runner.model_runner.pending import PendingStep as PendingStep
    from hpu_runner.model_runner.runner import ModelRunner as ModelRunner
    from hpu_runner.model_runner.sampling_params import SamplingParams as SamplingParams

_EXPORTS = {
    "config": ["RunnerConfig"],
    "engine.engine": ["Engine"],
    "engine.model_tokenizer": ["ModelTokenizer"],
    "engine.results": [
        "Classification",
        "Delta",
        "Embedding",
        "Likelihood",
        "Perplexity",
        "Result",
        "Score",
    ],
    "errors": ["ConfigError", "DeviceError", "ModelError", "RequestError", "RunnerError"],
    "forward_meta.meta": ["ForwardMeta"],
    "model_runner.batch": ["ModelForwardBatch", "ModelRunnerOutput", "Request", "TokenLogprobs"],
    "model_runner.pending": ["LaunchedStep", "PendingStep"],
    "model_runner.runner": ["ModelRunner"],
    "model_runner.sampling_params": ["SamplingParams"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__version__ = "0.2.0"
__all__ = sorted(_HOMES)

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name in ("ops", "profiling"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
