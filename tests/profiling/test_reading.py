"""Every form of log that `profile report` takes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hpu_runner import profiling
from hpu_runner.profiling.reports import read
from tests.support.profiles import STAGES, fastdeploy_step, record, write_records

SAMPLES = Path(__file__).parent / "samples"
BARE = """\
_prepare_inputs time(ms): 0.21, BT=132
Model execution time(ms): 18.4, BT=132, block_list_encoder_shape=[2], block_indices_encoder_shape=[2]
Model execution time(ms): 18.4, BT=132, block_list_decoder_shape=[16], block_indices_decoder_shape=[4]
RebuildPadding execution time(ms): 0.03, BT=132
ComputeLogits execution time(ms): 1.9, BT=132
Sampler execution time(ms): 0.1, BT=132
PostProcessing execution time(ms): 0.05, BT=132
"""  # noqa: E501


def report_of(content):
    Path("x.log").write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
    return profiling.report("x.log")


def test_the_stored_version_1_files_still_open():
    lines = [json.loads(line) for line in (SAMPLES / "v1.log.jsonl").read_text().splitlines()]
    serving = [line for line in lines if not line["warmup"]]
    from_records = profiling.report(SAMPLES / "v1.log")
    from_text = report_of((SAMPLES / "v1.log").read_bytes())
    assert from_records["warmup"]["steps"] == len(lines) - len(serving) > 0
    assert from_records["ops"] and from_records["device"] and from_records["padding"]["buckets"]
    for report in (from_records, from_text):
        assert (report["steps"], report["skipped_lines"]) == (len(serving), 0)
        for kind in ("prefill", "mixed", "decode"):
            assert report["kinds"][kind]["count"] == sum(line["kind"] == kind for line in serving)
        for stage in STAGES:
            total = sum(line["stages_ms"][stage] for line in serving)
            assert report["stages"][stage]["total_ms"] == pytest.approx(total, abs=1e-3)


def test_json_has_the_fixed_keys_and_counts_the_two_model_lines_once(cli):
    Path("x.log").write_text("".join(BARE.replace("18.4", str(ms)) for ms in range(1, 102)))
    report = json.loads(cli("report", "x.log", "--json").stdout)
    assert (report["steps"], list(report["stages"])) == (101, STAGES)
    figures = [report["stages"]["Model"][key] for key in ("count", "total_ms", "p50_ms", "p99_ms")]
    assert figures == [101, 5151, 51, 100]
    assert list(report["kinds"]) == ["mixed"]


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-03-01 09:30:00.123 | INFO     | worker:run:12 - ",
        "[2026-03-01 09:30:00,123] [INFO    ] (runner.py:execute:15) [thread=1] ",
        "pod-7 stdout F INFO     2026-03-01 09:30:00,123 311   runner.py[line:1] ",
        "INFO     2026-03-01 09:30:00,123 311   runner.py[line:1] [otel_trace_id=9] ",
        "日志 ",
    ],
)
def test_any_prefix(prefix):
    prefixed = [prefix + line for line in 2 * BARE.splitlines(keepends=True)]
    assert report_of(prefixed)["stages"] == report_of(2 * BARE)["stages"]


@pytest.mark.parametrize("clean", [2 * BARE, (SAMPLES / "v1.log.jsonl").read_text()], ids=len)
def test_as_an_editor_saves_it(clean):
    saved = "\ufeff" + clean.replace("\n", "\r\n\r\n  \r\n").rstrip()
    assert report_of(saved) == report_of(clean)


def test_fastdeploys_nested_timers_count_once_and_its_warmup_not_at_all():
    lines = fastdeploy_step(model=900, warmup=True) + fastdeploy_step(prompt=128, rows=0)
    lines += fastdeploy_step(prompt=128) + 2 * fastdeploy_step()
    report = report_of(lines)
    assert (report["steps"], report["warmup"]) == (4, {"steps": 1, "total_ms": 904.5})
    assert report["step"]["total_ms"] == pytest.approx(4 * 23)
    assert report["stages"]["PostProcessing"]["total_ms"] == 12
    assert report["stages"]["PostProcessing"]["share"] == pytest.approx(0.25 / 23, abs=1e-6)
    assert sum(stage["share"] for stage in report["stages"].values()) == pytest.approx(1, abs=1e-5)
    kinds = {kind: figures["count"] for kind, figures in report["kinds"].items()}
    assert kinds == {"prefill": 1, "mixed": 1, "decode": 2}
    assert report["new_shapes"]["count"] == 2  # warmup had the decode step's


@pytest.mark.parametrize("chunk", [200, 1 << 20])
def test_fastdeploys_ranks_share_a_file(chunk, monkeypatch):
    monkeypatch.setattr(read, "_CHUNK", chunk)
    ranks = 3 * fastdeploy_step(pid=1, model=10), 3 * fastdeploy_step(pid=1234567, model=20)
    report = report_of(line for pair in zip(*ranks, strict=True) for line in pair)
    totals = [(rank["pid"], rank["steps"], rank["total_ms"]) for rank in report["processes"]]
    assert totals == [(1, 3, 43.5), (1234567, 3, 73.5)]


def test_fastdeploys_shapes_as_paddle_prints_them():
    import paddle

    def printed(match):
        return f"shape={paddle.zeros([int(match[1])]).shape}"

    lines = fastdeploy_step(prompt=128) + fastdeploy_step()
    report = report_of(re.sub(r"shape=\[(\d+)\]", printed, line) for line in lines)
    assert report == report_of(lines)
    assert report["stages"]["Model"]["total_ms"] == 37


def test_a_log_that_was_grepped_for_one_stage():
    report = report_of(line for line in 3 * fastdeploy_step() if "Sampler" in line)
    assert (report["steps"], list(report["stages"])) == (3, ["Sampler"])


def test_a_text_log_cut_anywhere_gives_no_wrong_time():
    text = "".join(fastdeploy_step())
    whole = report_of(text)["stages"]
    for end in range(1, len(text), 7):
        report = report_of(text + text[:end])
        assert report["skipped_lines"] <= 1
        for stage, figures in report["stages"].items():
            assert figures["p50_ms"] == figures["max_ms"] == whole[stage]["max_ms"]


def test_foreign_text_lines_are_skipped_and_counted():
    foreign = [
        b"Traceback (most recent call last):",
        b"\xff\xfe\x00",
        b"Tokenizer execution time(ms): 4.0, BT=1",
        b"DraftModel execution time(ms): 4.0, BT=1",
        b"Sampler execution time(ms): nan, BT=1",
        b"Sampler execution time(ms): -4, BT=1",
        b"Sampler execution time(ms): 0.INFO     2026-03-01 09",
    ]
    report = report_of(b"\n".join([BARE.encode(), *foreign, BARE.encode(), b"_prepare_inputs ti"]))
    assert report["skipped_lines"] == len(foreign) + 1
    assert report["stages"] == report_of(2 * BARE)["stages"]


def test_foreign_records_are_skipped_and_counted(tmp_path):
    broken = [record(ms={"Model": -1}), record(time=float("nan")), record(kind="new")]
    text = write_records(tmp_path / "a", [record(), *broken, record(a_later_key=1)]).read_text()
    report = report_of(f'hello\n[]\n{{"version": 3}}\n{"[" * 5000}\n{text}{text[:90]}')
    assert (report["steps"], report["skipped_lines"]) == (2, 8)


def test_the_records_beside_a_log_stand_for_it_unless_it_is_anothers():
    Path("x.log.jsonl").write_bytes((SAMPLES / "v1.log.jsonl").read_bytes())
    report = report_of(f"hello\n{(SAMPLES / 'v1.log').read_text()}INFO   ")
    assert (report["files"], report["skipped_lines"]) == (["x.log.jsonl"], 2)
    assert report_of(fastdeploy_step())["files"] == ["x.log"]


@pytest.mark.parametrize("chunk", [2000, 1 << 20])
def test_records_that_a_removed_or_replaced_log_left_behind_do_not_count(chunk, monkeypatch):
    monkeypatch.setattr(read, "_CHUNK", chunk)

    def runs(name, *pids):
        return "".join((SAMPLES / name).read_text().replace("12604", pid) for pid in pids)

    Path("x.log.jsonl").write_text(runs("v1.log.jsonl", "11111", "22222", "33333"))
    report = report_of(runs("v1.log", "22222", "33333"))
    assert [process["pid"] for process in report["processes"]] == [22222, 33333]
    assert (report["files"], report["warmup"]["steps"]) == (["x.log.jsonl"], 4)
    assert report_of(runs("v1.log", "44444"))["files"] == ["x.log"]
    assert len(profiling.report("x.log.jsonl")["processes"]) == 3


def test_what_cannot_be_read_is_named(cli, tmp_path):
    Path("empty").touch()
    Path("bare").write_text(BARE)
    write_records(tmp_path / "newer", [record(version=2)])
    write_records(tmp_path / "good", [record()])
    for words, message in [
        (["empty"], "empty: no serving steps"),
        (["absent"], "does not exist"),
        (["newer"], "format version 2"),
        (["good", "bare"], "one kind at a time"),
        (["good", "--html", "good"], "good is an input"),
    ]:
        result = cli("report", *words)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr


def test_the_tools_do_not_import_paddle():
    command = [sys.executable, "-X", "importtime", "-m", "hpu_runner", "profile", "report"]
    child = subprocess.run([*command, SAMPLES / "v1.log"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in child.stderr.splitlines()}
    assert "Findings" in child.stdout and "numpy" in imported
    assert not imported & {"paddle", "matplotlib"}
