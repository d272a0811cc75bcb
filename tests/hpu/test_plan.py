import itertools
import json
import random

import numpy as np
import pytest
from click.testing import CliRunner

from hpu_runner import ConfigError
from hpu_runner.cli.main import main
from hpu_runner.forward_meta.buckets.fitting import fit_to_traffic
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.buckets.planner import plan_buckets
from hpu_runner.forward_meta.shapes import Limits, StepShape

SERVER = Limits(max_model_len=32768, max_num_seqs=128, max_num_batched_tokens=2048, block_size=128)
SMALL = Limits(max_model_len=256, max_num_seqs=20, max_num_batched_tokens=100, block_size=8)
STEP_VARIABLES = (
    "SEQUENCE_STEP_PREFILL",
    "CONTEXT_BLOCK_STEP_PREFILL",
    "BATCH_STEP_DECODE",
    "BLOCK_STEP_DECODE",
)


def up_to(rng, most):
    """Small values and the bound itself come up often."""
    return rng.choice([most, rng.randint(1, most), int(most ** rng.random())])


def random_limits(rng):
    return Limits(1 + up_to(rng, 5000), up_to(rng, 200), up_to(rng, 3000), rng.choice([1, 7, 128]))


def random_step(rng, limits, longest=None, most_prefills=None):
    """A step that `limits` allow, and the blocks of the longest request in each of its parts."""
    longest = longest or limits.max_model_len
    budget, size = limits.max_num_batched_tokens, limits.block_size
    rows = up_to(rng, min(limits.max_num_seqs, budget))
    prefills = min(rng.choice([0, rows, rng.randint(0, rows)]), most_prefills or rows)
    ends = [up_to(rng, longest) for _ in range(rows)]
    tokens = min(sum(ends[:prefills]), budget - (rows - prefills))
    tokens = prefills and max(prefills, up_to(rng, tokens))
    blocks = [-(-end // size) for end in ends]
    prefill, decode = blocks[:prefills], blocks[prefills:]
    need = StepShape(tokens, sum(prefill), len(decode), sum(decode))
    return need, max(prefill, default=0), max(decode, default=0)


def compiled_by(shapes):
    parts = ([("decode", *s[2:]), ("tokens", s[0], s[2])] for s in shapes)
    return set(itertools.chain(*parts)) - {("decode", 0, 0)}


def random_rows(rng, limits, longest=None, most_prefills=None):
    """The starts and counts of prefill rows that `limits` allow."""
    longest, left = longest or limits.max_model_len, limits.max_num_batched_tokens
    starts, counts, share = [], [], up_to(rng, left)
    while left and len(counts) < min(most_prefills or left + len(counts), limits.max_num_seqs):
        counts.append(min(rng.choice([share, up_to(rng, share)]), left, longest))
        starts.append(rng.choice([0, up_to(rng, longest - counts[-1] + 1) - 1]))
        left = (left - counts[-1]) * (rng.random() < 0.9)
    return starts, counts


def assert_cuts(plan, rng, **bounds):
    """Every token is in one tile, which warmup compiled, and which has room for its keys."""
    warmed, size = set(plan.warmup_tiles()), plan.limits.block_size
    for causal in [True, False] * 4:
        starts, counts = random_rows(rng, plan.limits, **bounds)
        tokens = plan.fit(StepShape(sum(counts), 1)).prefill_tokens
        tiles = plan.cut(starts, counts, tokens, causal=causal)
        assert [0, *(tile.end for tile in tiles)] == [*(tile.first for tile in tiles), sum(counts)]
        row_of = np.repeat(np.arange(len(counts)), counts)
        ends = np.concatenate(
            [
                s + (np.arange(n) + 1 if causal else np.full(n, n))
                for s, n in zip(starts, counts, strict=True)
            ]
        )
        for first, end, shape in tiles:
            assert shape in warmed
            assert end - first <= shape.tokens <= tokens
            assert shape.segments == 1 or first + shape.tokens <= tokens
            assert 2 * shape.queries * shape.strip * size < 2**31
            for at in range(first, end, shape.queries):
                own = slice(at, min(at + shape.queries, end))
                last = dict(zip(row_of[own].tolist(), ends[own].tolist(), strict=True))
                assert sum(-(-end // size) for end in last.values()) <= shape.strip


def assert_covers(plan, rng, **bounds):
    assert_cuts(plan, rng, **bounds)
    warmed = compiled_by(plan.warmup_shapes())
    for _ in range(40):
        need, _, longest_decode = random_step(rng, plan.limits, **bounds)
        bucket = plan.fit(need)
        assert compiled_by([bucket]) <= warmed
        assert bucket.prefill_tokens >= need.prefill_tokens
        assert bucket.decode_rows >= need.decode_rows
        assert bucket.decode_blocks >= longest_decode
        assert [size > 0 for size in bucket] == [size > 0 for size in need]
        rows = up_to(rng, plan.limits.max_output_rows)
        assert rows <= plan.fit_outputs(rows) in plan.output_sizes()


def test_every_allowed_step_lands_in_a_warmed_bucket():
    rng = random.Random(0)
    for _ in range(60):
        environ = {name: str(rng.randint(30, 200)) for name in STEP_VARIABLES if rng.random() < 0.2}
        assert_covers(plan_buckets(random_limits(rng), environ), rng)


def test_the_largest_needs_of_different_ranks_fit_one_bucket():
    plan = plan_buckets(SERVER, {})
    bucket = plan.fit(StepShape(2048, 128 * 256, 128, 128 * 256))
    assert compiled_by([bucket]) <= compiled_by(plan.warmup_shapes())


@pytest.mark.parametrize(
    "limits", [SERVER, Limits(131072, 256, 8192, 128), Limits(1 << 20, 8, 32768, 64)]
)
def test_large_limits_keep_the_shapes_few_and_the_masks_small(limits):
    plan = plan_buckets(limits, {})
    assert len(plan.warmup_tiles()) + plan.bucket_counts()["decoder"] <= 1000
    assert_covers(plan, random.Random(0))


def test_a_first_version_plan_with_a_mask_of_2_gib_is_cut_smaller(tmp_path):
    limits, path = Limits(131072, 4, 8192, 128), tmp_path / "plan.json"
    saved = {
        "version": 1,
        "limits": vars(limits),
        "encoder": {"8192": [65, 1024]},
        "decoder": {"4": [1024]},
        "mixed_rows": [4],
        "outputs": [64],
    }
    path.write_text(json.dumps(saved))
    plan = BucketPlan.load(path, limits)
    assert plan.to_json() == saved
    assert_covers(plan, random.Random(0))


def test_rows_on_long_contexts_score_at_most_half_as_much_again_as_they_need():
    rng, plan = random.Random(0), plan_buckets(SERVER, {})
    for _ in range(200):
        rows = up_to(rng, 64)
        counts = [15 + up_to(rng, 2048 // rows - 15) for _ in range(rows)]
        starts = [rng.randint(4096, 30000) for _ in counts]
        tiles = plan.cut(starts, counts, plan.fit(StepShape(sum(counts), 1))[0], causal=True)
        needed = sum(n * (start + (n + 1) / 2) for start, n in zip(starts, counts, strict=True))
        assert sum(tile.shape.tokens * tile.shape.strip * 128 for tile in tiles) <= 1.5 * needed


def test_a_bounded_warmup_is_shorter_and_covers_what_is_within_its_bounds():
    rng = random.Random(1)
    bounded = plan_buckets(SERVER, {"HPU_WARMUP_MODEL_LEN": "500", "MAX_PREFILL_NUM": "3"})
    assert len(bounded.warmup_shapes()) < 0.6 * len(plan_buckets(SERVER, {}).warmup_shapes())
    for _ in range(10):
        assert_covers(bounded, rng, longest=500, most_prefills=3)
    assert bounded.fit(StepShape(1024, 256)) == StepShape(1024, 256)


def test_steps_give_fastdeploys_sizes():
    plan = plan_buckets(
        Limits(max_model_len=1024, max_num_seqs=18, max_num_batched_tokens=700, block_size=128),
        dict(zip(STEP_VARIABLES, ("256", "6", "4", "16"), strict=True)),
    )
    assert list(plan.prefill) == [128, 384, 640, 700]
    assert plan.prefill[128] == (6, 12, 18, 19)
    assert list(plan.decode) == [1, 2, 4, 8, 12, 16, 18]
    assert plan.decode[8] == (16, 32, 48, 64)


@pytest.mark.parametrize("value", ["0", "-4", "four", "1.5", "9" * 5000])
def test_a_bad_variable_is_named(value):
    with pytest.raises(ConfigError, match="BLOCK_STEP_DECODE must be a whole number of at least 1"):
        plan_buckets(SERVER, {"BLOCK_STEP_DECODE": value})


def test_a_plan_survives_saving_and_an_editor(tmp_path):
    plan, path = plan_buckets(SERVER, {}), tmp_path / "plan.json"
    plan.save(path)
    assert BucketPlan.load(path, SERVER) == plan
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert BucketPlan.load(path, SERVER) == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3; this release reads 1 and 2"),
        ({"tiles": {"4": [8]}}, "named by segments and queries"),
        ({"tiles": {"4x32": [8]}}, "tile 4x32 must have from 1 to 100 tokens"),
        ({"tiles": {"4x8": []}}, "one or more"),
        ({"limits": {"max_model_len": 64}}, "made for max_model_len 64, not 256"),
        ({"encoder": {"64": [32]}}, "sizes end at 64, but a step may need 100"),
        ({"encoder": {"100": [4, 31]}}, "strips end at 31, but a step may need 32"),
        ({"encoder": {"100": [999]}}, "memory is set aside for 32"),
        ({"encoder": {"100": [0, 32]}}, "positive"),
        ({"decoder": {}}, "one or more"),
        ({"mixed_rows": [5, 20]}, "one of the decoder's sizes"),
        ({"outputs": ["many"]}, "outputs.0"),
        ({"output": []}, "did you mean 'outputs'"),
    ],
)
def test_a_plan_that_does_not_cover_the_limits_is_refused(tmp_path, change, message):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plan_buckets(SMALL, {}).to_json() | change))
    with pytest.raises(ConfigError, match=f"bucket plan .*plan.json: .*{message}"):
        BucketPlan.load(path, SMALL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not JSON"),
        (b"\xff\x00\xfe", "not JSON"),
        (b"[]", "not a plan"),
    ],
)
def test_another_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        BucketPlan.load(tmp_path / "plan.json", SMALL)


@pytest.mark.parametrize("seed", range(6))
def test_a_fitted_plan_keeps_its_budget_and_still_covers_everything(seed):
    rng = random.Random(seed)
    limits = random_limits(rng)
    needs = np.array([random_step(rng, limits)[0] for _ in range(30 * seed)], int).reshape(-1, 4)
    default = plan_buckets(limits, {})
    for budget in sorted({3, 10, len(default.warmup_shapes())}):
        plan = fit_to_traffic(default, needs, budget)
        assert len(plan.warmup_shapes()) <= budget
        assert_covers(plan, rng)


def test_fitted_token_sizes_match_an_exhaustive_search():
    limits = Limits(max_model_len=128, max_num_seqs=1, max_num_batched_tokens=112, block_size=128)
    default, seen = plan_buckets(limits, {}), [16] * 40 + [48] * 37 + [80] * 15

    def padded(sizes):  # a fifth of the steps are taken to have the default plan's sizes
        means = [
            np.take(sizes, np.searchsorted(sizes, t)).mean() for t in (seen, [*default.prefill])
        ]
        return 0.8 * means[0] + 0.2 * means[1]

    # Each prefill size takes two buckets, alone and mixed; the decode takes one.
    plan = fit_to_traffic(default, np.array([StepShape(t, 1) for t in seen]), budget=7)
    least = min(padded([*sizes, 112]) for sizes in itertools.combinations(range(16, 112, 16), 2))
    assert padded(list(plan.prefill)) == pytest.approx(least)


def test_repeated_sizes_get_buckets_of_their_own():
    needs = [StepShape(304, 3), StepShape(0, 0, 24, 200), StepShape(688, 9, 23, 190)]
    plan = fit_to_traffic(plan_buckets(SERVER, {}), np.array(needs), budget=200)
    assert [plan.fit(need)[::2] for need in needs] == [need[::2] for need in needs]


def test_the_command_prints_and_saves_the_plan_that_a_runner_would_use(checkpoint, tmp_path):
    path, limits = tmp_path / "plan.json", Limits(1024, 16, 512, 128)
    arguments = ["buckets", "--model", str(checkpoint("llama")), "--save", str(path)]
    printed = CliRunner().invoke(main, arguments)
    plan = BucketPlan.load(path, limits)
    assert printed.stdout.startswith(f"{len(plan.warmup_shapes())} buckets")

    arguments = ["buckets", "--max-model-len", "1024", "--bucket-plan", str(path), "--json"]
    counts = json.loads(CliRunner().invoke(main, arguments).stdout)["buckets"]
    assert sum(counts.values()) == len(plan.warmup_shapes())

    refused = CliRunner().invoke(main, ["buckets"])
    assert (refused.exit_code, "--max-model-len" in refused.stderr) == (2, True)
