"""All of `verify`'s checks, in order."""

from __future__ import annotations

import copy
import importlib.metadata
import os
import platform
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import hpu_runner
from hpu_runner.config import RunnerConfig
from hpu_runner.engine.engine import Engine
from hpu_runner.errors import ConfigError, ModelError
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.model_runner.sizing import backend_options, resolve_config
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.fp8_plan import plan_fp8
from hpu_runner.models.info import ModelInfo
from hpu_runner.ops import registry
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.groups import Ranks
from hpu_runner.profiling.flags import Flags
from hpu_runner.verify import device
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.fp8 import check_calibration, check_saturation
from hpu_runner.verify.model import compare_pooled, compare_predictions
from hpu_runner.verify.ops import check_op
from hpu_runner.verify.report import Check, Report, crashed
from hpu_runner.verify.steps import pool
from hpu_runner.verify.unproven import unproven
from hpu_runner.verify.workload import Text, Workload, pooling_prompts

_PACKAGES = ("paddlepaddle", "paddle-intel-hpu", "numpy")
_SETUP = ("backend", "dtype", "quantization", "kv_cache_dtype", "block_size")
_MODEL_SETUP = ("model", "max_model_len", "max_num_seqs", "max_num_batched_tokens")


def verify(settings: dict[str, Any], save_figures: Path | None = None) -> Report:
    """`settings` are `RunnerConfig`'s keys. Without a model, only the ops are checked."""
    has_model = settings.get("model") is not None
    config = RunnerConfig(**settings | ({} if has_model else {"model": "none"}))
    with device.recipe_folder() as recipes:
        checkpoint = Checkpoint.open(config.model, config.revision) if has_model else None
        config = resolve_config(config, checkpoint.info) if checkpoint else _resolve(config)
        if config.backend == "reference":
            raise ConfigError("verify holds a back end against reference: choose cpu, hpu or sim")
        if save_figures and config.backend != "hpu":
            raise ConfigError(
                f"--save-figures needs a real card, not the {config.backend} back end"
            )
        setup = {key: getattr(config, key) for key in _SETUP + _MODEL_SETUP * has_model}
        # Refuses what the back end cannot serve, and loads its plugin before anything else can.
        backend = registry.create_backend(config.backend, _options(config))
        if path := getattr(backend, "path", None):
            setup["instructions"] = path

        # The model goes first: the ops' cases would compile shapes that its warmup may have missed.
        model = [Check("greedy tokens", "not checked", "needs --model")]
        costs = device.not_checked("needs --model")
        head_sizes = []
        if checkpoint:
            sizes = config.tensor_parallel_size, config.data_parallel_size
            ranks = Ranks.laid_out(0, *sizes, config.enable_expert_parallel)
            head_sizes.append(checkpoint.cache_layout(ranks).groups[0].key_dim)
            text = Text.for_model(checkpoint)
            setup["text"] = text.origin
            # An FP8 checkpoint may run in FP8 with no setting, and is then checked as if with one.
            served = copy.copy(backend)
            served.options = backend_options(config, 0)
            plan = plan_fp8(checkpoint, ranks, served)
            as_served = config.replace(quantization="fp8") if plan.ops else config
            rounded = _with_rounded_activations(as_served, checkpoint.info)
            model, costs = _check_model(config, rounded, checkpoint.info, text, recipes)
            if plan.used and checkpoint.info.job == "generate":
                model.append(check_calibration(config, plan, text.tokens))
            config = as_served
        if backend.compiles_shapes:
            trusted = unproven(backend.options.limits.block_size, head_sizes, _has_fp8(config))
        else:
            trusted = []
            costs = device.not_checked(f"{config.backend} compiles nothing, and has no device")
        ops = _check_ops(config)
        if save_figures:
            costs.append(_time_ops(backend, save_figures))
    return Report(setup, _versions(), ops, model, costs, trusted)


def _resolve(config: RunnerConfig) -> RunnerConfig:
    name = registry.resolve_backend(config.backend)
    return config.replace(
        backend=name,
        dtype="bfloat16" if config.dtype == "auto" else config.dtype,
        block_size=config.block_size or registry.default_block_size(name),
    )


def _options(config: RunnerConfig) -> BackendOptions:
    assert config.dtype != "auto" and config.block_size
    return BackendOptions(
        limits=limits_for(config.block_size),
        dtype=config.dtype,
        quantization=config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        threads=config.threads,
        device_id=config.device_id,
    )


def _check_ops(config: RunnerConfig) -> list[Check]:
    def create(options: BackendOptions) -> Backend:
        return registry.create_backend(config.backend, options)

    cases = tqdm(CASES, desc="Checking ops", leave=False, disable=None)
    checks = [check_op(case, create, _options(config)) for case in cases]
    return [*checks, check_saturation(create(_options(config)))] if _has_fp8(config) else checks


def _with_rounded_activations(config: RunnerConfig, info: ModelInfo) -> RunnerConfig:
    """`cpu` multiplies a checkpoint's 4-bit codes by activations in int8."""
    keeps_codes = config.backend == "cpu" and not config.quantization
    if keeps_codes and config.dtype != "float32" and info.stored_dtype in ("int4", "fp4"):
        return config.replace(quantization="int8")
    return config


def _has_fp8(config: RunnerConfig) -> bool:
    return "fp8" in (config.quantization, config.kv_cache_dtype)


def _check_model(
    config: RunnerConfig, rounded: RunnerConfig, info: ModelInfo, text: Text, recipes: Path
) -> tuple[list[Check], list[Check]]:
    """The checks of the model's results, and of what they cost the device.

    `rounded` has the settings whose rounding errors are to be expected.
    """

    def compiled() -> int:
        return sum(1 for _ in recipes.iterdir())

    sync_mode, on_gaudi = Flags.read(os.environ).sync, config.backend == "hpu"
    drafts: list[Check] = []
    more_waits = 0
    try:
        with device.fallbacks_as_errors() if on_gaudi else nullcontext():
            if info.job == "generate":
                with Engine(config) as engine:
                    in_warmup, workload = compiled(), Workload(engine, info, text)
                    compare = partial(compare_predictions, rounded, workload.serve())
                    served = engine.stats()
                    workload.exercise()
                    stats = engine.stats()
                    if config.speculative_method:
                        drafts.append(_check_drafts(served))
                    if config.speculative_model:  # its drafts are read early for penalties
                        more_waits = stats["steps"] - served["steps"]
            else:
                with closing(ModelRunner.from_config(config)) as runner:
                    in_warmup, prompts = compiled(), pooling_prompts(runner.config, text)
                    pooled = pool(runner, prompts)
                    compare = partial(compare_pooled, rounded, info.job, prompts, pooled)
                    stats = runner.stats()
    except (ConfigError, ModelError):
        raise
    except Exception as error:  # whatever a device throws belongs in the report
        return [crashed("serving", error)], device.not_checked("the model did not run")
    if "device" in stats:
        costs = device.from_counters(stats, sync_mode=sync_mode, more_waits=more_waits)
    else:
        costs = device.from_recipe_files(in_warmup, compiled(), stats["steps"])
    return compare() + drafts, costs


def _check_drafts(stats: dict[str, Any]) -> Check:
    """Whether the tokens that are held against the reference went through speculation."""
    drafted, accepted = stats["draft_tokens"], stats["accepted_tokens"]
    if not drafted:
        return Check("drafts", "not checked", "the limits leave no room for a draft")
    detail = f"{drafted} drafted and {accepted} accepted, in the greedy tokens above"
    return Check("drafts", "passed", detail, {"drafted": drafted, "accepted": accepted})


def _time_ops(backend: Backend, path: Path) -> Check:
    from hpu_runner.ops.hpu.backend import HpuBackend
    from hpu_runner.verify.timing import save_figures

    assert isinstance(backend, HpuBackend)
    try:
        figures = save_figures(backend._device, path, _versions())
    except Exception as error:  # whatever a device throws belongs in the report
        return crashed("timing", error)
    return Check("timing", "passed", f"{len(figures)} figures measured, and in {path}", figures)


def _versions() -> dict[str, str]:
    versions = {"hpu-runner": hpu_runner.__version__}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | {"python": platform.python_version(), "system": platform.platform()}
