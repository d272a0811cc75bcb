"""Each part of the comparison, printed as a Markdown table."""

from contextlib import closing
from itertools import groupby

import numpy as np

from benchmarks.card import ours
from benchmarks.card.fastdeploy_scheduler import SETTINGS, shapes
from benchmarks.card.fastdeploy_step import CASES, Settings, price, shape_of
from benchmarks.card.setting import MAX_NUM_SEQS, Row
from benchmarks.card.traffic import TOKENS_A_USER, Turn, write_turns

STEPS = {
    "Decode, 1 row at 1,000": [Row(1, 1000)],
    "Decode, 32 at 1,000": [Row(1, 1000)] * 32,
    "Decode, 128 at 1,100": [Row(1, 1100)] * 128,
    "Decode, 32 at 8,300": [Row(1, 8300)] * 32,
    "Decode, 8 at 17,000": [Row(1, 17000)] * 8,
    "Prefill, 1 x 2,048": [Row(2048, 0)],
    "Prefill, 16 x 128": [Row(128, 0)] * 16,
    "2,048 on 12k cached": [Row(2048, 12 * 1024)],
    "2,048 on 30k cached": [Row(2048, 30 * 1024 - 128)],  # leaves room for its answer
    "128 on 6k cached": [Row(128, 6 * 1024)],
    "16 x 128, each on 4k cached": [Row(128, 4 * 1024)] * 16,
}
RANDOM_STEPS = 30
LAUNCH_SECONDS = np.array([case["launch_seconds"] for case in CASES])


def show(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _cases(values, form):
    return "{} ({}, {})".format(*(format(value, form) for value in values))


def warmup(runner):
    card = runner.card
    row = [f"{card.counters()['recipes']:,}", _cases(card.times().elapsed, ".0f")]
    show(["Our recipes after warmup", "Warmup, calculated s"], [row])


def steps(runner):
    """FastDeploy gets each as one step, at its best settings, and admits its rows for nothing."""

    def compare(name, rows):
        prefill = [row for row in rows if row.tokens > 1]
        lengths = [row.cached + 1 for row in rows if row.tokens == 1]
        prices = [price(shape_of(prefill, lengths, each), admitting=False) for each in SETTINGS]
        peer, our = min(prices, key=lambda each: each.card[0]), ours.one_step(runner, rows)
        return [
            name,
            f"{our.launches} / {peer.launches}",
            _cases(1000 * our.times.card, ".1f"),
            _cases(1000 * peer.card, ".1f"),
            _cases(our.times.card / peer.card, ".2f"),
            _cases(our.times.elapsed / peer.elapsed, ".2f"),
        ]

    header = ["Step", "Launches, ours / FastDeploy's", "Ours, calculated ms of the card"]
    header += ["FastDeploy's", "Ratio of times", "With the host, no overlap"]
    show(header, (compare(*each) for each in STEPS.items()))


def pairs(runner, seeds):
    def scored_and_needed(rows):
        needed = sum(row.tokens * (row.cached + (row.tokens + 1) / 2) for row in rows)
        return ours.one_step(runner, rows).pairs, needed

    def random_rows(rng):
        count, size = int(rng.choice([1, 1, 2, 4, 8])), ours.BLOCK_SIZE
        tokens = rng.integers(32, ours.MAX_NUM_BATCHED_TOKENS // count + 1, count).tolist()
        cached = (size * rng.integers(4096 // size, 30000 // size, count)).tolist()
        return list(map(Row, tokens, cached))

    ratios = {
        name: np.divide(*scored_and_needed(rows))
        for name, rows in STEPS.items()
        if rows[0].tokens > 1 and rows[0].cached
    }
    rngs = map(np.random.default_rng, seeds)
    drawn = [scored_and_needed(random_rows(rng)) for rng in rngs for _ in range(RANDOM_STEPS)]
    scored, needed = np.array(drawn).T
    ratios[f"{len(drawn)} random steps of 1 to 8 rows on 4k to 30k"] = scored.sum() / needed.sum()
    ratios["The worst of those"] = (scored / needed).max()
    header = ["Prefill on a cached context", "Pairs scored over pairs needed"]
    show(header, ([name, f"{ratio:.2f}"] for name, ratio in ratios.items()))


def throughput(workloads, seeds):
    """In each case of the figures, FastDeploy gets the settings that are best on these requests."""

    def compare(runner, name, workload):
        runs, recipes = [write_turns(workload, seed) for seed in seeds], runner.card.compiled.total
        before, launched = recipes(), runner.card.counters()["launches"]
        our = sum(ours.serve(runner, turns, sampled=workload.sampled).seconds for turns in runs)
        launches = runner.card.counters()["launches"] - launched
        prices = {
            each: [price(shape) for turns in runs for shape in shapes(turns, each)]
            for each in SETTINGS
        }
        seconds = {each: sum(step.elapsed for step in prices[each]) for each in SETTINGS}
        peer = np.min(list(seconds.values()), axis=0)
        best = min(SETTINGS, key=lambda each: seconds[each][0])
        used = [set().union(*(s.recipes for s in prices[each])) for each in (best, Settings())]
        tokens = len(runs) * workload.users * TOKENS_A_USER
        return [
            name,
            _cases(tokens / our, ".0f"),
            _cases(tokens / peer, ".0f"),
            _cases(peer / our, ".2f"),
            _cases(peer / (our - launches * LAUNCH_SECONDS), ".2f"),
            f"{seconds[Settings()][0] / our[0]:.2f}",
            "{} / {} / {}".format(*best),
            f"{len(used[0]):,} ({len(used[1]):,})",
            recipes() - before,
        ]

    def rows():
        for size, alike in groupby(workloads.items(), lambda each: each[1].block_size):
            with closing(ours.start(size)) as runner:
                yield from (compare(runner, *each) for each in alike)

    header = ["Traffic", "Ours, calculated tokens/s", "FastDeploy's best", "Ratio of rates"]
    header += ["If our launches were free", "Against its defaults"]
    header += ["Its best block / chunk / prefill rows"]
    header += ["Recipes it needs, not charged (at its defaults)", "Ours after warmup"]
    show(header, rows())


def overlap(runner):
    """The same requests with overlap and without, on prompts of 1,100 tokens."""

    def idle_share(served, sequences):
        full = [times for tokens, times in served.steps if tokens == sequences]
        decoding = full[-3] - full[2]
        return _cases(np.maximum(decoding.card_idle, 0) / decoding.elapsed, ".1%")

    def compare(sequences, answer):
        turns = [[Turn(user, [10 + user] * 1100, answer)] for user in range(sequences)]
        on, off = (ours.serve(runner, turns, overlap=each) for each in (True, False))
        delays = np.concatenate(on.token_times) - np.concatenate(off.token_times)
        return [
            sequences,
            idle_share(on, sequences),
            idle_share(off, sequences),
            f"{_cases((delays > 1e-9).sum(axis=0), 'd')} of {len(delays):,}",
            _cases(1000 * np.maximum(delays.max(axis=0), 0), ".2f"),
        ]

    header = ["Sequences", "Card idle in decode with overlap, calculated", "Without"]
    header += ["Tokens that come later with it", "By at most, ms"]
    show(header, (compare(*each) for each in [(1, 20), (MAX_NUM_SEQS, MAX_NUM_SEQS + 20)]))
