"""Llama-3.1-8B in bfloat16 on one Gaudi 2, against FastDeploy. Every time is calculated.

    python -m benchmarks.card [PART ...] [--tuning] [--seeds N] [--workload WORD]

Our side is the serving path on a dry simulated card. FastDeploy's side is not its own code: it is a
list of its launches and copies, read from its source and priced by the same simulator. The list was
checked once against FastDeploy's own Python runner on a dry card, with stand-ins for its C++ ops.
docs/performance.md has the method. The output is Markdown.
"""

import argparse
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.card.traffic import HELD_OUT_SEED, TUNING_SEED, WORKLOADS
from hpu_runner.ops import install_simulator

PARTS = ("steps", "throughput", "overlap", "pairs", "warmup", "ranks")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--tuning", action="store_true", help="use the seeds that are for tuning")
    parser.add_argument("--seeds", type=int, default=3, help="how many to add up")
    parser.add_argument("--workload", default="", help="only those with this in their names")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    first = TUNING_SEED if arguments.tuning else HELD_OUT_SEED
    seeds = range(first, first + arguments.seeds)
    workloads = {
        name: each for name, each in WORKLOADS.items() if arguments.workload.lower() in name.lower()
    }
    if unknown := set(parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    if not workloads or not 0 < arguments.seeds <= HELD_OUT_SEED:
        parser.error(f"give 1 to {HELD_OUT_SEED} seeds, and a word of {'; '.join(WORKLOADS)}")

    install_simulator()
    import paddle  # noqa: F401  (it must load the plugin before the fused ops are imported)

    from benchmarks.card import ours, tables

    logging.getLogger("hpu_runner").setLevel(logging.ERROR)
    print("Calculated, not measured: central (optimistic, pessimistic).", end=" ")
    print(f"{'Tuning' if arguments.tuning else 'Held-out'} seeds: {', '.join(map(str, seeds))}.")
    if set(parts) - {"throughput", "ranks"}:
        runner = ours.start()
        if "warmup" in parts:
            tables.warmup(runner)
        if "steps" in parts:
            tables.steps(runner)
        if "pairs" in parts:
            tables.pairs(runner, seeds)
        if "overlap" in parts:
            tables.overlap(runner)
        runner.close()
    if "throughput" in parts:
        tables.throughput(workloads, seeds)
    if "ranks" in parts:
        spawn, counts = multiprocessing.get_context("spawn"), (2, 8)
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            waits = [f"{count:g}" for count in pool.map(ours.waits_a_step, counts)]
        tables.show(["Ranks", "Waits a step, counted"], zip(counts, waits, strict=True))


if __name__ == "__main__":
    main()
