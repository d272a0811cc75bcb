import re
from pathlib import Path

import pytest

from hpu_runner import profiling
from tests.support.profiles import LIMITS, USUAL_MS, fastdeploy_step, record, write_records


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


def test_padding_and_when_a_plan_is_advised():
    prompts = [353] * 9 + [500, 250]
    one = {"output_rows": [1, 4], "running": 1}
    records = [record((n, 32, 0, 0), (512 if n > 256 else 256, 32, 0, 0), **one) for n in prompts]
    report = report_of(records)
    assert report["padding"]["buckets"][0] == {
        "encoder_tokens": 512,
        "decoder_rows": 0,
        "steps": 10,
        "tokens": 5120,
        "padding_tokens": 9 * 159 + 12,
    }
    # 1,449 of 5,376 tokens
    [short], [long] = report["findings"], report_of(records * 20)["findings"]
    assert long.startswith("27% of prefill tokens are padding. Padding need not cost time")
    assert short.startswith("27% of prefill tokens are padding. This run is too short")
    assert "profile plan" in long and "profile plan" not in short


def test_a_block_list_longer_than_its_bucket_counts_whole():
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
            "75% of decode rows are padding",
        ),
        ([record((0, 0, 4, 4), (0, 0, 4, 16))], "75% of the KV blocks"),
        ([record((32, 2, 0, 0), (32, 8, 0, 0))], "75% of the KV blocks that prefill"),
        ([record(rank=1, world_size=4)], "covers 1 of 4 ranks"),
        ([record(kv_blocks=[63, 64])], "raise num_blocks"),
        ([record(sync=False, backend="hpu")], "Sync mode was off"),
        ([record(), record(kind="idle")], "50% of the steps were padding alone"),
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


FULL_SLOTS, WHOLE_BUDGET = record(running=8), record((508, 32, 4, 16), ms={"Model": 98})


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([FULL_SLOTS] * 248 + [record()] * 12, "248 of 260 steps.*raise max_num_seqs from 8"),
        ([WHOLE_BUDGET] * 30 + [record()] * 10, "30 of 40 .*raise max_num_batched_tokens from 512"),
        ([record(running=8, kv_blocks=[63, 64])] * 40, "raise num_blocks from 64"),
        ([record(joined=[0, 0, 16])] + [record()] * 39, r"preempted, and 16 tokens \(10% of all"),
    ],
    ids=["slots", "token budget", "cache, not slots", "preemptions"],
)
def test_the_one_limit_that_held_a_run_back_is_named(records, words):
    [finding] = report_of(records)["findings"]
    assert re.search(words, finding)


@pytest.mark.parametrize(
    "records",
    [
        [FULL_SLOTS] * 5,
        [FULL_SLOTS] * 10 + [record()] * 30,
        [record(running=8, limits=LIMITS | {"max_num_seqs": 16})] * 30 + [record()],
    ],
    ids=["a burst", "now and then", "each step by its own limits"],
)
def test_a_limit_that_was_only_touched_is_not(records):
    [finding] = report_of(records)["findings"]
    assert finding.startswith("Nothing stands out")


@pytest.mark.parametrize("mark", [{"backend": "sim"}, {"device": {}}], ids=["named", "0.1.0"])
def test_the_simulators_own_time_is_no_finding(mark):
    usual = record(ms={"Sampler": 50, "_prepare_inputs": 50}, sync=False, **mark)
    stall, prompt = usual | {"stages_ms": USUAL_MS | {"Model": 9000}}, usual | {"kind": "mixed"}
    report = report_of([usual] * 20 + [stall, prompt], gap_ms=200)
    assert report["findings"] == ["Nothing stands out in the shapes, the padding or the counters."]
    assert report["work"]["decode_tokens_per_s"] is None


def test_stage_times_on_the_cpu_need_no_sync_mode():
    [finding] = report_of([record(ms={"Sampler": 9.5}, sync=False, backend="cpu")])["findings"]
    assert finding.startswith("Sampler takes 50%")


def test_a_report_gives_its_findings_first_and_then_the_run(cli):
    run = {"model": "org/model", "backend": "cpu"}
    records = [record((30, 4, 0, 0), joined=[40, 10, 0], **run)]
    records += [record((0, 0, rows, 16), joined=[0, 0, 0], **run) for rows in (2, 2, 5)]
    findings, about, *_ = cli("report", write_records(Path("a"), records)).stdout.split("\n\n")
    assert findings.startswith("Findings\n- Nothing stands out")
    assert about.splitlines() == [
        "a",
        "org/model on cpu",
        "max_model_len 1,024, max_num_seqs 8, max_num_batched_tokens 512, block_size 16",
        "4 steps in 0.040 s, 0 lines skipped",
        "30 prefill tokens (750 tokens/s), prefix hit rate 25%",
        "9 decode tokens (225 tokens/s), batch size 3.0 on average and 5 at most",
    ]


@pytest.mark.parametrize(("output_rows", "is_needless"), [(0, False), (1, True)])
def test_the_wait_that_a_chunk_of_a_prompt_leaves_to_the_next_upload(output_rows, is_needless):
    chunk = record(output_rows=[output_rows, 8])
    following = record(device={"_prepare_inputs": {"host_syncs": 1}})
    findings = " ".join(report_of([chunk, following])["findings"])
    assert ("waited for the device" in findings) == is_needless
