import re
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from hpu_runner import ConfigError, RequestError, RunnerConfig, SamplingParams, __version__
from hpu_runner.cli.config_file import read_config_file
from hpu_runner.cli.options import config_options, sampling_options

ROOT = Path(__file__).parents[2]


def parse(*arguments):
    given = {}
    command = click.command()(config_options(sampling_options(lambda **kw: given.update(kw))))
    assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    return given


def test_a_flag_beats_the_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("model: a\nthreads: 3\nenable_overlap: true\nblock_size: 8\n")
    given = parse("--config", str(path), "--threads", "2", "--no-enable-overlap")
    expected = {"model": "a", "threads": 2, "enable_overlap": False, "block_size": 8}
    assert given == {"settings": expected, "sampling": {}}


def test_adapters_by_name(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("lora_modules:\n  sql: a=b\n  007: c\n")
    flags = ["--lora-modules", "sql=a=b", "--lora-modules", "007=c"]
    named = {"lora_modules": {"sql": "a=b", "007": "c"}}
    assert parse(*flags)["settings"] == parse("--config", str(path))["settings"] == named


def test_lists_repeat_and_structures_are_json():
    flags = [
        "--stop",
        "a",
        "--stop",
        "b",
        "--stop-token-sequences",
        "[1,2]",
        "--seed",
        "0",
        "--logit-bias",
    ]
    assert SamplingParams(**parse(*flags, '{"5":1}')["sampling"]) == SamplingParams(
        stop=["a", "b"], stop_token_sequences=[[1, 2]], seed=0, logit_bias={5: 1}
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_bytes("# 模型\r\nmodel: 模型\r\n\r\nnum_blocks:\r\nthreads: 2".encode(encoding))
    assert read_config_file(path) == {"model": "模型", "threads": 2}


def test_a_value_in_the_file_means_what_it_does_as_a_flag(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("model: 2.10\nblock_size: 016\nenable_overlap: off\ndata_parallel_size: 2")
    expected = {"model": "2.10", "block_size": 16, "enable_overlap": False, "data_parallel_size": 2}
    assert read_config_file(path) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"stop": [1, 2, 3]},
        {"allowed_token_ids": ["a", "b", "c"]},
        {"stop_token_sequences": [["a", "b", "c"], ["d"]]},
        {"logit_bias": {1: "a", 2: "b", 3: "c"}},
    ],
)
def test_a_list_is_checked_only_up_to_its_first_bad_item(options):
    """Collecting a finding for each of a million items took over a minute."""
    with pytest.raises(RequestError) as caught:
        SamplingParams(**options)
    assert str(caught.value).count("should") == 1
    assert caught.value.__context__.error_count() <= 2  # the item, and perhaps the list's length


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"threads: 1\nthreads: 2", "line 2: threads is set twice"),
        (b"max-num-seqs: 1", "line 1: unknown key 'max-num-seqs' (did you mean 'max_num_seqs'?)"),
        (b"- threads", "key: value"),
        (b"threads: [1", "not valid YAML"),
        (b"threads: &a [*a]", "single, plain value"),
        (b"threads: 2026-13-45", "line 1: threads: should be a valid integer"),
        (b"\nmax_model_len: 1:30", "line 2: max_model_len: should be a valid integer"),
        (b"threads: true", "line 1: threads: should be a valid integer"),
        (b"threads: 0", "line 1: threads: should be greater than or equal to 1"),
        (b"thread:", "did you mean 'threads'"),
        (b"model: !!python/name:os.system", "single, plain value"),
        (b"model: caf\xe9", "UTF-8"),
        pytest.param(b"model: " + b"[" * 600, "nested too deeply", id="deep"),
        pytest.param(b"#" * 10**5, "limit", id="long"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=re.escape(cause)):
        read_config_file(tmp_path / "config.yaml")


@pytest.mark.parametrize(("name", "backend"), [("cpu", "cpu"), ("gaudi", "hpu")])
def test_the_shipped_configs_are_valid(name, backend):
    assert RunnerConfig(**read_config_file(ROOT / f"configs/{name}.yaml")).backend == backend


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    keys = [*RunnerConfig.model_fields, *SamplingParams.model_fields]
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_no_model_says_how_to_give_one(cli):
    done = cli("generate", "--prompt", "a")
    assert done.exit_code == 2 and "give --model" in done.stderr


def test_version(cli):
    assert cli("--version").stdout == f"hpu-runner {__version__}\n"


def test_help_lists_the_commands_without_importing_paddle():
    command = [sys.executable, "-X", "importtime", "-m", "hpu_runner", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("generate", "bench", "embed", "profile"))
    assert not re.search(r"\| +paddle$", done.stderr, re.MULTILINE)
