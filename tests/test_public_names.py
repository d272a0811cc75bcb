"""The released interface. It may grow; nothing in it may go, move or get another default.

Each release's is in `tests/released/`. Adding a name needs no change here or there.
"""

import copy
import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import click
import pydantic
import pytest

import hpu_runner
from hpu_runner import Engine, RunnerConfig, SamplingParams
from hpu_runner.cli.profile import compare, profile
from tests.support.interface import breaks, describe

RELEASES = sorted((Path(__file__).parent / "released").glob("*/interface.json"))
VARIABLES = """
    HPU_RUNNER_BACKEND HPU_RUNNER_CPU_ISA HPU_RUNNER_SIM_MEMORY_MB HPU_WARMUP_BUCKET
    HPU_WARMUP_MODEL_LEN MAX_PREFILL_NUM SEQUENCE_STEP_PREFILL CONTEXT_BLOCK_STEP_PREFILL
    BATCH_STEP_DECODE BLOCK_STEP_DECODE HPU_PROFILE_LOG HPU_PERF_BREAKDOWN_SYNC_MODE HPU_PROFILE_OPS
    HPU_PROFILE_MAX_MB HPU_PROFILE_KEEP HABANA_PROFILE PROFILE_START PROFILE_END
    HPU_PROFILE_TRACE_DIR HPU_RUNNER_SIM_FIGURES HPU_RUNNER_SIM_MODULES HPU_RUNNER_SIM_PROCESS_GROUP
"""


def broken():
    today = describe()
    return [line for path in RELEASES for line in breaks(json.loads(path.read_text()), today)]


def test_all_that_was_released_is_kept():
    assert RELEASES and broken() == []


def test_the_released_environment_variables_are_still_named():
    source = "".join(path.read_text() for path in Path(hpu_runner.__file__).parent.rglob("*.py"))
    assert [name for name in VARIABLES.split() if f'"{name}"' not in source] == []


def test_what_a_runner_shows(checkpoint):
    config = hpu_runner.RunnerConfig(model=checkpoint("llama"), backend="cpu")
    runner = hpu_runner.ModelRunner.from_config(config)
    shown = [
        (runner, "config model_folder model_info cache_windows"),
        (runner.model_info, "architecture job vocab_size max_positions eos_token_ids"),
        (runner.model_info, "decoder_start_token_id"),
        (runner.forward_meta, "total_batch_encoder total_batch_decoder seq_lens_encoder"),
        (runner.forward_meta, "batch_ids_encoder batch_ids_decoder"),
    ]
    for holder, names in shown:
        assert set(names.split()) <= set(dir(holder))
    assert " ".join(runner.share_inputs).startswith(
        "ids_remove_padding block_list_encoder block_indices_encoder "
        "block_list_decoder block_indices_decoder"
    )


def test_no_public_name_imports_paddle():
    script = (
        "import sys; from hpu_runner import *; from hpu_runner.ops import *; "
        "from hpu_runner.profiling import *; sys.exit('paddle' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


# Planted changes. Each is a function of `monkeypatch`.


def method(name, function):
    return lambda patch: patch.setattr(Engine, name, function, raising=False)


def score(*fields):
    made = dataclasses.make_dataclass("Score", fields)
    return lambda patch: patch.setattr(hpu_runner, "Score", made)


def keys(settings, **changes):
    def plant(patch):
        changed = pydantic.create_model(settings.__name__, __base__=settings, **changes)
        patch.setattr(hpu_runner, settings.__name__, changed)

    return plant


def parameters(edit):
    return lambda patch: patch.setattr(compare, "params", edit(copy.copy(compare.params)))


def threshold(*spellings, **settings):
    option = click.Option(spellings, **settings)
    return parameters(lambda params: [p for p in params if p.name != "threshold"] + [option])


SCORE, ERROR, LABEL = ("score", float), ("error", str, None), ("label", str, None)
BREAKING = {
    "an export goes": lambda patch: patch.setattr(hpu_runner, "__all__", hpu_runner.__all__[:-1]),
    "a method goes": lambda patch: patch.delattr(Engine, "rerank"),
    "a context manager goes": lambda patch: patch.delattr(Engine, "__enter__"),
    "a property turns method": method("device_seconds", lambda self: 0),
    "an argument goes": method("embed", lambda self, texts: 0),
    "an argument is renamed": method("embed", lambda self, inputs, *, truncate=False: 0),
    "arguments swap": method("rerank", lambda self, texts, query, *, truncate=False: 0),
    "an argument cuts in": method("generate", lambda self, prompts, lora=None, params=None: 0),
    "an argument turns keyword": method("generate", lambda self, prompts, *, params=None: 0),
    "an argument loses its name": method("embed", lambda self, texts, /, *, truncate=False: 0),
    "a default changes": method("embed", lambda self, texts, *, truncate=True: 0),
    "a new argument is required": method("embed", lambda self, texts, *, truncate=False, n: 0),
    "a field goes": score(SCORE),
    "a field cuts in": score(SCORE, LABEL, ERROR),
    "a key's default changes": keys(SamplingParams, temperature=(float, 1.0)),
    "a new key is required": keys(SamplingParams, planted=(int, ...)),
    "a choice goes": keys(RunnerConfig, dtype=(Literal["auto", "bfloat16"], "auto")),
    "an error loses a base": lambda patch: patch.setattr(
        hpu_runner, "ConfigError", type("ConfigError", (hpu_runner.RunnerError,), {})
    ),
    "a command goes": lambda patch: patch.delitem(profile.commands, "compare"),
    "a flag is renamed": threshold("--least", default=10),
    "a flag's default changes": threshold("--threshold", default=5),
    "a flag loses its value": threshold("--threshold", is_flag=True),
    "a command's arguments swap": parameters(lambda params: params[::-1]),
}
HARMLESS = {
    "a method": method("planted", lambda self: 0),
    "a last argument": method("generate", lambda self, prompts, params=None, lora=None: 0),
    "a keyword": method("classify", lambda self, texts, *, batch=1, truncate=False: 0),
    "a last field": score(SCORE, ERROR, LABEL),
    "a key": keys(SamplingParams, planted=(int, 1)),
    "a choice": keys(RunnerConfig, dtype=(Literal["auto", "fp8", "bfloat16", "float32"], "auto")),
    "a command": lambda patch: patch.setitem(profile.commands, "planted", click.Command("planted")),
    "a flag's second spelling": threshold("--threshold", "--least", default=10),
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_planted_break_is_caught(monkeypatch, change):
    BREAKING[change](monkeypatch)
    assert broken()


@pytest.mark.parametrize("addition", HARMLESS)
def test_an_addition_is_allowed(monkeypatch, addition):
    before = describe()
    HARMLESS[addition](monkeypatch)
    assert describe() != before and broken() == []
