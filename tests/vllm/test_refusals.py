"""What the plugin refuses before any model is loaded."""

import copy
import importlib.metadata
import logging
import subprocess
import sys

import pytest
from vllm import EngineArgs
from vllm.config import AttentionConfig, PoolerConfig, ProfilerConfig
from vllm.config.kernel import IrOpPriorityConfig

from hpu_runner.integrations import vllm as plugin
from hpu_runner.integrations.vllm.settings import runner_config
from tests.vllm.servers import environment

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def run_python(code, backend):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment(backend), capture_output=True, text=True)


def test_the_plugin_stays_out_unless_asked(monkeypatch):
    (entry,) = importlib.metadata.entry_points(group="vllm.platform_plugins")
    assert entry.load()().endswith("HpuRunnerPlatform")
    monkeypatch.delenv("HPU_RUNNER_BACKEND")
    assert entry.load()() is None


def test_another_version_of_vllm_is_named(monkeypatch):
    monkeypatch.setattr(plugin, "version", lambda name: "0.35.0")
    with pytest.raises(SystemExit, match=r"0\.30\.0 or 0\.36\.0, and 0\.35\.0 is installed"):
        plugin.register()
    monkeypatch.setattr(plugin, "version", lambda name: "0.30.0+cpu")
    assert plugin.register()


def test_a_wrong_back_end_stops_vllm_without_a_traceback():
    done = run_python("from vllm.platforms import current_platform", backend="gaudi")
    assert done.returncode and "Traceback" not in done.stderr
    assert "HPU_RUNNER_BACKEND is wrong" in done.stderr and "'hpu'" in done.stderr


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "--lora-target-modules"),
        (
            {"speculative_config": {**NGRAM, "num_speculative_tokens_per_batch_size": [(1, 4, 2)]}},
            r"support --speculative-config \(num_speculative_tokens_per_batch_size",
        ),
        ({"quantization": "awq"}, "support --quantization awq for this checkpoint"),
        ({"quantization_config": {"linear": "fp8_per_tensor"}}, "support --quantization-config"),
        (
            {"runner": "pooling", "pooler_config": PoolerConfig(logit_mean=1.0)},
            r"support --pooler-config \(logit_mean",
        ),
        ({"profiler_config": ProfilerConfig(profiler="cuda")}, "support the cuda profiler"),
        ({"pipeline_parallel_size": 2}, "support pipeline parallelism"),
        ({"data_parallel_size": 2}, "support data parallelism"),
        ({"logprobs_mode": "processed_logprobs"}, "support --logprobs-mode processed_logprobs"),
        ({"logits_processors": ["some.module:Processor"]}, "support --logits-processors"),
        ({"enable_prompt_embeds": True}, "support --enable-prompt-embeds"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "support --kv-cache-dtype fp8_e5m2"),
        ({"load_format": "dummy"}, "support --load-format dummy"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "support --hf-overrides"),
        ({"cpu_offload_gb": 1}, "support offloading weights"),
        ({"scheduler_cls": "some.Scheduler"}, "support --scheduler-cls"),
        ({"attention_backend": "FLASH_ATTN"}, "support --attention-backend"),
        ({"attention_config": AttentionConfig(use_non_causal=True)}, "--attention-config"),
        ({"model_impl": "vllm"}, "support --model-impl vllm"),
        ({"moe_backend": "triton"}, "support --moe-backend triton"),
        ({"linear_backend": "cutlass"}, "support --linear-backend cutlass"),
        ({"ir_op_priority": IrOpPriorityConfig(rms_norm=["native"])}, "support --ir-op-priority"),
        ({"use_fp64_gumbel": True}, "support --use-fp64-gumbel"),
        ({"device_ids": [3]}, "support --device-ids"),
        ({"enable_dbo": True}, "support --enable-dbo"),
        ({"expert_placement_strategy": "round_robin"}, "support --expert-placement-strategy"),
        ({"kv_sharing_fast_prefill": True}, "support --kv-sharing-fast-prefill"),
        ({"model_loader_extra_config": {"num_threads": 2}}, "--model-loader-extra-config"),
        ({"kv_cache_dtype": "bfloat16"}, "kv.cache.dtype.*bfloat16.*float32"),
        ({"dtype": "float16"}, "dtype: should be .*, got 'float16'"),
        ({"additional_config": {"thread": 1}}, r"takes quantization, .*\['thread'\]"),
        ({"additional_config": {"quantization": "int3"}}, "or 'fp8', got 'int3'"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(checkpoint, settings, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(checkpoint("llama")), **settings).create_engine_config()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quantization": "fp8"}, {"quantization": "fp8"}),
        ({"kv_cache_dtype": "fp8_inc"}, {"kv_cache_dtype": "fp8"}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        (
            {"speculative_config": NGRAM},
            {"speculative_method": "ngram", "num_speculative_tokens": 2},
        ),
    ],
    ids=str,
)
def test_a_flag_becomes_the_runners_setting(checkpoint, monkeypatch, settings, expected):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "sim")
    config = EngineArgs(str(checkpoint("llama")), **copy.deepcopy(settings)).create_engine_config()
    config.__post_init__()  # as the engine's process does
    assert {key: getattr(runner_config(config), key) for key in expected} == expected


@pytest.fixture
def warnings_of(checkpoint, caplog, monkeypatch):
    """The plugin's warnings for these settings, through the second check that vLLM makes too."""
    monkeypatch.setattr(logging.getLogger("vllm.hpu_runner"), "handlers", [caplog.handler])

    def run(**settings):
        EngineArgs(str(checkpoint("llama")), **settings).create_engine_config().__post_init__()
        return {r.getMessage() for r in caplog.records if r.name == "vllm.hpu_runner"}

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tensor_parallel_size": 2},
        {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"},
        {"disable_sliding_window": True},
        {"load_format": "hf", "config_format": "hf", "max_logprobs": -1},
    ],
    ids=str,
)
def test_a_flag_that_asks_for_what_happens_anyway_is_accepted(warnings_of, settings):
    assert warnings_of(**settings) == set()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enforce_eager": True}, "--enforce-eager"),
        ({"optimization_level": 3}, "--optimization-level"),
        ({"cudagraph_capture_sizes": [1]}, "--compilation-config (cudagraph_capture_sizes)"),
        ({"safetensors_load_strategy": "eager"}, "--safetensors-load-strategy eager"),
        ({"distributed_timeout_seconds": 5}, "--distributed-timeout-seconds"),
        ({"cudagraph_metrics": True}, "--cudagraph-metrics"),
    ],
)
def test_a_flag_that_tunes_what_never_runs_is_named(warnings_of, settings, named):
    assert warnings_of(**settings) == {f"These have no effect under hpu-runner: {named}"}


@pytest.mark.parametrize(
    ("backend", "name", "dtype"),
    [
        ("cpu", "llama", "float32"),
        ("cpu", "llama3", "bfloat16"),
        ("cpu", "llama-biased", "float32"),  # stored as float16
        ("sim", "llama", "bfloat16"),
    ],
)
def test_dtype_auto_is_the_runners(checkpoint, monkeypatch, backend, name, dtype):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", backend)
    arguments = EngineArgs(model=str(checkpoint(name)), skip_tokenizer_init=True)
    assert str(arguments.create_model_config().dtype) == f"torch.{dtype}"
