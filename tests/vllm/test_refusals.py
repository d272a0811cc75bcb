"""What the plugin refuses before any model is loaded."""

import importlib.metadata
import subprocess
import sys

import pytest
from vllm import EngineArgs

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
        ({"dtype": "float16"}, "dtype: should be .*, got 'float16'"),
        ({"additional_config": {"thread": 1}}, r"takes quantization, threads.*\['thread'\]"),
        ({"additional_config": {"quantization": "int4"}}, "should be 'int8', got 'int4'"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(checkpoint, settings, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(checkpoint("llama")), **settings).create_engine_config()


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
