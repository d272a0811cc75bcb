"""The page's pictures, drawn with matplotlib."""

from __future__ import annotations

import base64
import io
import re
from itertools import chain, pairwise
from typing import Final

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from hpu_runner.profiling.reports.steps import KINDS, Array, Steps
from hpu_runner.profiling.reports.summary import Data
from hpu_runner.profiling.reports.tables import bucket_name

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_BLUE, _ORANGE, _GREEN = "#0072b2", "#e69f00", "#009e73"
_SKY, _PINK, _RED = "#56b4e9", "#cc79a7", "#d55e00"
_KIND_COLOURS: Final = dict(zip(KINDS, (_ORANGE, _BLUE, _GREEN, _PINK, "#888888"), strict=True))
_STAGE_COLOURS: Final = (
    "#8da0cb", "#a6d3c4", "#e5c494", "#fc8d62", "#e78ac3",
    "#ffd92f", "#a6d854", "#b3b3b3", _SKY, "#d9d9d9",
)  # fmt: skip
_STYLE: Final = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.hashsalt": "hpu-runner",
}
_POINTS: Final = 600  # on the timeline, for each kind of step
_HALF, _FULL = 5.4, 11.2  # widths, in inches


def draw(steps: Steps, report: Data) -> dict[str, str]:
    """Each picture as a data address."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figures = {
            "timeline": _timeline(steps),
            "shares": _shares(report),
            "latency": _latency(steps),
        }
        if report["padding"] and report["padding"]["buckets"]:
            figures["padding"] = _padding(report["padding"]["buckets"][:8])
        if any(op["layers"] for op in report["ops"]):
            figures["layers"] = _layers(report["ops"])
        return {name: _address(figure) for name, figure in figures.items()}


def _address(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _axes(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


def _legend(figure: Figure, columns: int) -> None:
    """Each label once, though several panels have it."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for handle, label in chain.from_iterable(pairs)}
    spacing = {"handlelength": 1.2, "columnspacing": 1.4}
    figure.legend(handles.values(), handles, loc="outside upper left", ncols=columns, **spacing)


def _step_time_axis(axes: Axes, ms: Array) -> None:
    axes.set_ylabel("step time, ms")
    axes.grid(axis="y")
    if (ms > 0).any() and (spread := ms.max() / ms[ms > 0].min()) > 8:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if spread > 300 else (1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, ms.max() * 1.1 or 1)


def _thinned(chosen: Array, values: Array) -> Array:
    """Indices of `chosen` steps: all, or of each stretch its median and its largest."""
    indices = np.flatnonzero(chosen)
    if len(indices) <= 2 * _POINTS:
        return indices
    edges = np.searchsorted(indices, np.linspace(0, len(chosen), _POINTS + 1))
    stretches = (indices[start:end] for start, end in pairwise(edges) if end > start)
    return np.sort([s[np.argsort(values[s])[[len(s) // 2, -1]]] for s in stretches], axis=None)


def _timeline(steps: Steps) -> Figure:
    figure = Figure(figsize=(_FULL, 3.3 if steps.details else 2.7), layout="constrained")
    heights = [4, 1] if steps.details else [1]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    top, bottom, ms = panels[0], panels[-1], steps.step_ms
    for kind, mask in steps.kinds().items():
        shown = _thinned(mask, ms)
        size = 5 if len(shown) < 200 else 3
        top.plot(shown, ms[shown], "o", ms=size, mew=0, color=_KIND_COLOURS[kind], label=kind)
    if len(new := _thinned(steps.new_shape, ms)):
        top.plot(new, ms[new], "o", ms=7, mew=0.7, mfc="none", color=_RED, label="first-time shape")
    _step_time_axis(top, ms)
    if steps.details:
        shown = _thinned(np.ones(len(steps), bool), held := steps.details.kv_share)
        bottom.fill_between(shown, held[shown], color=_SKY, alpha=0.6, lw=0)
        bottom.set(ylabel="KV held", ylim=(0, held.max() * 1.1 or 1))
        bottom.yaxis.set_major_locator(MaxNLocator(2))
        bottom.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    bottom.set_xlabel("step")
    bottom.margins(x=0.01)
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    bottom.xaxis.set_major_formatter("{x:,.0f}")
    _legend(figure, columns=6)
    return figure


def _shares(report: Data) -> Figure:
    figure, axes = _axes(_HALF, 2.6)
    kinds, left = report["kinds"], np.zeros(len(report["kinds"]))
    for stage, colour in zip(report["stages"], _STAGE_COLOURS, strict=False):
        shares = [figures["stage_shares"][stage] for figures in kinds.values()]
        # Matplotlib leaves a label that begins with an underscore out of the legend.
        label = " " + stage.removeprefix("post_process_hpu::")
        bars = axes.barh(list(kinds), shares, 0.7, left=left, color=colour, label=label)
        labels = [f"{share:.0%}" if share >= 0.07 else "" for share in shares]
        axes.bar_label(bars, labels, label_type="center")
        left += shares
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, columns=3)
    return figure


def _latency(steps: Steps) -> Figure:
    figure, axes = _axes(_HALF, 2.6)
    for kind, mask in steps.kinds().items():
        # At x, all but one step in 10 ** x are faster. A line ends where its steps run out.
        nines = np.linspace(0.05, np.log10(np.clip(mask.sum(), 2, 1000)), 120)
        ms = np.quantile(steps.step_ms[mask], 1 - 10**-nines)
        axes.plot(nines, ms, lw=2, color=_KIND_COLOURS[kind], label=kind)
    axes.set_xticks([np.log10(2), 1, 2, 3], ["p50", "p90", "p99", "p99.9"])
    axes.grid(axis="x")
    _step_time_axis(axes, steps.step_ms)
    _legend(figure, columns=5)
    return figure


def _padding(buckets: list[Data]) -> Figure:
    figure, axes = _axes(_HALF, 1.1 + 0.22 * len(buckets))
    names = [bucket_name(bucket) for bucket in buckets]
    padding = [bucket["padding_tokens"] for bucket in buckets]
    real = [bucket["tokens"] - bucket["padding_tokens"] for bucket in buckets]
    axes.barh(names, real, 0.7, color=_BLUE, label="real tokens")
    axes.barh(names, padding, 0.7, left=real, color=_RED, label="padding")
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _legend(figure, columns=2)
    return figure


def _layers(ops: list[Data]) -> Figure:
    by_kind: dict[str, list[Data]] = {}
    for op in sorted(ops, key=lambda op: op["op"]):
        if op["layers"]:
            by_kind.setdefault(op["kind"], []).append(op)
    names = sorted({op["op"] for layered in by_kind.values() for op in layered})
    figure = Figure(figsize=(_FULL, 2.4), layout="constrained")
    panels = figure.subplots(1, len(by_kind), squeeze=False)[0]
    for axes, (kind, layered) in zip(panels, by_kind.items(), strict=True):
        for op in layered:
            layers = [layer["layer"] for layer in op["layers"]]
            ms = [layer["total_ms"] / layer["calls"] for layer in op["layers"]]
            label = re.sub(r"[^\w ]", "?", op["op"], flags=re.ASCII)  # "$" would begin a formula
            axes.plot(layers, ms, ".-", color=f"C{names.index(op['op'])}", label=label)
        axes.set(title=kind, xlabel="layer", ylabel="ms a call")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y")
    _legend(figure, columns=6)
    return figure
