"""The other jobs, in float32, beside transformers and CTranslate2, in turn.

python -m benchmarks.jobs --peers PYTHON_WITH_BOTH
"""

import statistics
import subprocess
import sys
import tempfile

import click
import psutil

from benchmarks.job_programs import JOBS, PROGRAMS


def seconds(python, *arguments):
    command = [python, "-m", "benchmarks.job_programs", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return float(done.stdout.split()[-1])


@click.command(help=__doc__)
@click.option("--peers", required=True, help="A Python that has transformers and ctranslate2.")
@click.option("--job", multiple=True, type=click.Choice(JOBS), default=list(JOBS))
@click.option("--threads", default=psutil.cpu_count(logical=False))
@click.option("--rounds", default=3)
def main(peers, job, threads, rounds):
    us, *others = PROGRAMS
    print(f"| Job | Ours, s | {' | '.join(f'Times as fast as {peer}' for peer in others)} |")
    print("|---" * (2 + len(others)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in job:
            times = [
                {
                    p: seconds(sys.executable if p == us else peers, p, name, threads, scratch)
                    for p in PROGRAMS
                }
                for _ in range(rounds)
            ]
            cells = [JOBS[name].title, f"{statistics.median(each[us] for each in times):.2f}"]
            for peer in others:
                ratios = sorted(each[peer] / each[us] for each in times)
                cells.append(
                    f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
