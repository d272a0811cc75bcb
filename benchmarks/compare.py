"""Run us and each installed peer in turn, and print the ratios. See docs/performance.md.

python -m benchmarks.compare --peer-models DIR --llama-cpp BIN --ik-llama-cpp BIN --openvino PY
"""

import json
import statistics
import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import click
import psutil
from tqdm import tqdm

from benchmarks.ceilings import Ceiling
from benchmarks.contenders import US, Contenders
from benchmarks.workloads import MAIN_WORKLOADS, QUANTIZATIONS, WORKLOADS
from hpu_runner.models.checkpoint import Checkpoint

_PATH = click.Path(exists=True, path_type=Path)
_IN_THE_RUNNING = 0.8  # of the fastest peer's rate in the first round


def in_the_running(name: str, rates: dict[str, list[float]]) -> bool:
    """Whether a program runs again after the first round: peers that are far behind don't."""
    firsts = [own[0] for peer, own in rates.items() if peer != US]
    return name == US or rates[name][0] >= _IN_THE_RUNNING * max(firsts)


def summarize(rates: dict[str, list[float]], ceiling: float | None) -> dict:
    """Ratios are taken within a round, against whichever peer was fastest in it."""
    ours, peers = rates[US], {name: own for name, own in rates.items() if name != US}
    by_round = zip_longest(*peers.values(), fillvalue=0)
    ratios = [mine / max(theirs) for mine, theirs in zip(ours, by_round, strict=bool(peers))]
    medians = {name: statistics.median(own) for name, own in rates.items()}
    return {
        "tokens_per_s": medians,
        "fastest_peer": max(peers, key=medians.get, default=None),
        "ratio": ratios and [statistics.median(ratios), min(ratios), max(ratios)],
        "ceiling": ceiling,
    }


def as_row(workload: str, width: int, result: dict) -> str:
    rates, peer, ceiling = result["tokens_per_s"], result["fastest_peer"], result["ceiling"]
    cells = [
        WORKLOADS[workload].title.capitalize(),
        width,
        f"{rates[US]:.4g}",
        f"{rates[peer]:.4g} ({peer})" if peer else "",
        "{:.2f} ({:.2f} to {:.2f})".format(*result["ratio"]) if peer else "",
        f"{rates[US] / ceiling:.0%} of {ceiling:.0f}" if ceiling else "",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def plot(results: dict[tuple[str, int], dict], path: Path) -> None:
    from matplotlib.figure import Figure

    widths, names = (
        sorted({w for _, w in results}, reverse=True),
        [*dict.fromkeys(n for n, _ in results)],
    )
    figure = Figure(figsize=(3.6 * len(names), 2.1 * len(widths)), layout="constrained")
    grid = figure.subplots(len(widths), len(names), squeeze=False)
    for (name, width), result in results.items():
        axes, best = grid[widths.index(width), names.index(name)], defaultdict(float)
        for form, rate in result["tokens_per_s"].items():
            best[form.split()[0]] = max(best[form.split()[0]], rate)
        colors = ["#0b6fb8" if program == US else "#b5b5b5" for program in best]
        axes.bar_label(axes.barh(list(best), list(best.values()), color=colors), fmt=" %.0f")
        axes.set_title(f"{WORKLOADS[name].title}, {width}-bit", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("tokens a second", fontsize=10)
    figure.savefig(path, dpi=90)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--peer-models", type=_PATH, help="Holds the peers' conversions of the model.")
@click.option("--llama-cpp", type=_PATH, help="The folder of llama-batched-bench.")
@click.option("--ik-llama-cpp", type=_PATH, help="The same, of ik_llama.cpp.")
@click.option("--openvino", type=_PATH, help="A Python that has openvino-genai.")
@click.option("--ctranslate2", type=_PATH, help="A Python that has ctranslate2.")
@click.option("--workload", multiple=True, type=click.Choice(WORKLOADS), default=MAIN_WORKLOADS)
@click.option("--width", multiple=True, type=click.Choice(QUANTIZATIONS), default=[*QUANTIZATIONS])
@click.option("--threads", default=psutil.cpu_count(logical=False))
@click.option("--rounds", default=3, help="Each runs every program once more, in turn.")
@click.option("--repeat", default=2, help="Runs in one process, of which the best counts.")
@click.option("--avx2", is_flag=True, help="Hold us, the Python peers and the ceilings to AVX2.")
@click.option("--plot", "picture", type=click.Path(path_type=Path), help="Draw the rates here.")
def main(workload, width, rounds, picture, **setup):
    contenders = Contenders(**setup)
    model_config = json.loads(
        (Checkpoint.open(contenders.model).folder / "config.json").read_bytes()
    )
    cells = [(name, bits) for bits in width for name in workload]
    rates, ceilings = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for number in tqdm(range(rounds), unit="round", disable=None):
        for bits in width:
            ceilings[bits].append(Ceiling(model_config, bits, contenders.threads, contenders.avx2))
        for cell in cells:
            for name, measure in contenders.of(*cell):
                if not number or in_the_running(name, rates[cell]):
                    rates[cell][name].append(measure())
                    tqdm.write(f"{cell} {name}: {rates[cell][name][-1]:.1f}", file=sys.stderr)

    print("| Workload | Bits | Ours | Fastest peer | Ratio (range) | Share of the ceiling |")
    print("|---|---|---|---|---|---|")
    results = {}
    for name, bits in cells:
        # A busy host only ever lowers a measured limit, so the highest is nearest to the truth.
        limits = [ceiling.tokens_per_s(WORKLOADS[name]) for ceiling in ceilings[bits]]
        results[name, bits] = summarize(rates[name, bits], limits[0] and max(limits))
        print(as_row(name, bits, results[name, bits]))
    print("\nMedian tokens a second:")
    for (name, bits), result in results.items():
        print(
            name,
            bits,
            {program: round(rate, 1) for program, rate in result["tokens_per_s"].items()},
        )
    print("\nLimits, in 1e9 a second, by round:")
    for bits, measured in ceilings.items():
        print(
            bits,
            {key: [round(c.limits[key] / 1e9) for c in measured] for key in measured[0].limits},
        )
    if picture:
        plot(results, picture)


if __name__ == "__main__":
    main()
