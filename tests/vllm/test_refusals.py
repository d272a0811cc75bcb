"""What the plugin refuses before any model is loaded."""

import importlib.metadata
import logging
import subprocess
import sys

import pytest
from vllm import EngineArgs
from vllm.config import AttentionConfig
from vllm.config.kernel import IrOpPriorityConfig

from hpu_runner.integrations import vllm as plugin
from tests.vllm.servers import environment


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
    with pytest.raises(SystemExit, match=r"works with vLLM 0\.30\.0, and 0\.35\.0 is installed"):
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
        ({"enable_lora": True}, "support LoRA"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "support speculative decoding",
        ),
        ({"quantization": "fp8"}, "support fp8 quantization"),
        ({"runner": "pooling"}, "support pooling models"),
        ({"pipeline_parallel_size": 2}, "support pipeline parallelism"),
        ({"data_parallel_size": 2}, "support data parallelism"),
        ({"logprobs_mode": "processed_logprobs"}, "support --logprobs-mode processed_logprobs"),
        ({"logits_processors": ["some.module:Processor"]}, "support --logits-processors"),
        ({"enable_prompt_embeds": True}, "support --enable-prompt-embeds"),
        ({"kv_cache_dtype": "fp8"}, "support --kv-cache-dtype fp8"),
        ({"load_format": "dummy"}, "support --load-format dummy"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "support --hf-overrides"),
        ({"cpu_offload_gb": 1}, "support offloading weights"),
        ({"scheduler_cls": "some.Scheduler"}, "support --scheduler-cls"),
        ({"max_logprobs": 100}, r"support --max-logprobs 100 \(the most is 64"),
        ({"max_logprobs": -1}, "support --max-logprobs -1"),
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
        ({"kv_cache_dtype": "bfloat16"}, "support --kv-cache-dtype bfloat16 .*here float32"),
        ({"dtype": "float16"}, "dtype: should be .*, got 'float16'"),
        ({"additional_config": {"thread": 1}}, r"takes quantization, threads.*\['thread'\]"),
        ({"additional_config": {"quantization": "int3"}}, "or 'fp8', got 'int3'"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(checkpoint, settings, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(checkpoint("llama")), **settings).create_engine_config()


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
        {"load_format": "hf", "config_format": "hf", "max_logprobs": 64},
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
