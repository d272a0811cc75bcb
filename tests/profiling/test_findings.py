from pathlib import Path

import pytest

from hpu_runner import profiling
from tests.support.profiles import USUAL_MS, fastdeploy_step, record, write_records


def report_of(records, **options):
    return profiling.report(write_records(Path("a.jsonl"), records, **options))


def test_a_healthy_run_gets_no_advice():
    [finding] = report_of([record()] * 50)["findings"]
    assert finding.startswith("Nothing stands out. Model takes 80%")


def test_a_full_cache_that_holds_all_that_the_limits_allow_is_large_enough():
    [finding] = report_of([record(kv_blocks=[8 * 64, 8 * 64])])["findings"]
    assert finding.startswith("Nothing stands out")


def test_a_pause_too_short_to_feel_is_no_finding():
    quick = {stage: ms / 10 for stage, ms in USUAL_MS.items()}
    records = [record(ms=quick), record((50, 4, 4, 16))]
    [finding] = report_of(records)["findings"]
    assert finding.startswith("Nothing stands out")


def test_padding_and_the_bucket_that_would_save_most():
    prompts = [353] * 9 + [500, 250]
    report = report_of(record((n, 32, 0, 0), (512 if n > 256 else 256, 32, 0, 0)) for n in prompts)
    assert report["padding"]["buckets"][0] == {
        "encoder_tokens": 512,
        "decoder_rows": 0,
        "steps": 10,
        "tokens": 5120,
        "padding_tokens": 9 * 159 + 12,
    }
    # 1,449 of 5,376 tokens; then 153 of 4,080
    assert report["findings"][0].startswith(
        "27% of prefill tokens are padding: add a bucket at 368, which leaves 4%."
    )


def test_a_block_list_of_several_windows_counts_whole():
    report = report_of([record((0, 0, 4, 40), (0, 0, 4, 16), block_lists=[0, 48])])
    assert report["padding"]["decoder_blocks"] == {"real": 40, "padded": 48, "share": 0.166667}


def test_a_first_time_shape_is_set_against_its_later_steps():
    report = report_of([record(ms={"Model": 508}, new_shape=True), *[record()] * 9])
    assert report["new_shapes"]["extra_ms"] == 500
    assert report["findings"][0].startswith("1 step met a shape that warmup had not compiled")


def test_a_compilation_shows_in_fastdeploys_log():
    Path("fd.log").write_text("".join(fastdeploy_step(model=1018.5) + 5 * fastdeploy_step()))
    findings = profiling.report("fd.log")["findings"]
    assert "nor whether sync mode was on" in findings[0]
    assert "the first time as later, 1,000 ms in all" in findings[1]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([record(sync=False)], "Sync mode was off"),
        ([record(ms={"Sampler": 9.5})], "Sampler takes 50%"),
        ([record(ms={"_prepare_inputs": 9.8})], "_prepare_inputs takes 50%"),
        ([record(ms={"PostProcessing": 9.8})], "PostProcessing takes 50%"),
        (
            [record((0, 0, 1, 16), (0, 0, 4, 16))],
            "75% of decode rows are padding: add a bucket at 1",
        ),
        ([record((0, 0, 4, 4), (0, 0, 4, 16))], "75% of the KV blocks"),
        ([record((32, 2, 0, 0), (32, 8, 0, 0))], "75% of the KV blocks that prefill"),
        ([record(rank=1, world_size=4)], "covers 1 of 4 ranks"),
        ([record(device={})], "The card was simulated"),
        ([record(kv_blocks=[63, 64])], "raise num_blocks"),
        ([record(), record(kind="idle")], "50% of the time went to steps of padding alone"),
        ([record(), record(step=4)], "lack 3 steps"),
        ([record(), record(pid=8)], "2 processes"),
        ([*[record()] * 9, record(ms={"Model": 108})], "mostly in Model, which cost 50%"),
        ([record(), record((500, 32, 4, 16), ms={"Model": 98})], "100.0 ms against 10.0 ms"),
        ([record(device={"Model": {"host_syncs": 1}})], "waited for the device 1 time in Model"),
        ([record(device={"Sampler": {"cpu_fallbacks": 2}})], "device lacks 2 times in Sampler"),
        ([record(ops=[["mlp", 0, 5, 1e8, 2e9]])], "50% of decode time, at 20.0 GB/s and 400 GFLOP"),
        (
            [record(ops=[["mlp", layer, ms, 0, 0] for layer, ms in enumerate([1, 1, 3, 1])])] * 20,
            "mlp takes 3.0 times as long in layer 2",
        ),
    ],
)
def test_each_cause_is_named(records, words):
    assert words in " ".join(report_of(records)["findings"])


def test_the_engines_time_is_told_from_a_pause():
    assert "50% of the time passed between" in report_of([record()] * 200, gap_ms=10)["findings"][0]
    assert report_of([record()] * 9, gap_ms=5000)["between_steps_ms"] == 0
