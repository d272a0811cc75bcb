"""Run a case on a back end and on `reference`, and measure the difference."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.registry import create_backend
from hpu_runner.verify.bench import Bench, Case
from hpu_runner.verify.fp8 import Narrowing
from hpu_runner.verify.noise import row_sizes
from hpu_runner.verify.precision import precision_of
from hpu_runner.verify.report import Check, crashed, judged

_Outputs = list[tuple[str, NDArray[Any]]]


@dataclass(frozen=True)
class _Errors:
    """Three measures of how far a result is from the reference's, or the most that they may be."""

    worst: float  # relative to the largest value in the row
    mean: float  # relative to the row's root mean square
    gain: float  # the share by which the results are too large or too small on the whole


def _tolerances(case: Case, options: BackendOptions) -> _Errors:
    dtype = "float32" if case.in_float32 else options.dtype
    precision = precision_of(dtype, options.quantization, options.kv_cache_dtype)
    mean = precision.op_tolerance * math.sqrt(case.roundings)  # they add up as a random walk
    mean = math.hypot(mean, 2 * precision.of_cached)  # keys and values, with room to spare
    # Rounding errors cancel in the gain, so it shows a fault that is smaller than they are.
    return _Errors(worst=2.5 * mean, mean=mean, gain=0.4 * mean)


def check_op(
    case: Case, create: Callable[[BackendOptions], Backend], options: BackendOptions
) -> Check:
    """`case` on a new back end, at exact sizes and then padded."""
    options = replace(options, lora=case.lora)
    if case.in_float32:
        options = replace(options, quantization=None)
    if not case.has_keys_and_values:
        options = replace(options, kv_cache_dtype="auto")
    exact = replace(options, quantization=None, kv_cache_dtype="auto")
    worst, rows = 0.0, defaultdict(list)

    for padded in (False, True):
        backend = create(options)  # first, since it may have to come before Paddle's import
        expected = _expected(case, exact, padded)
        narrowing = Narrowing(backend)
        layout = "padded" if padded else "unpadded"
        try:
            actual = list(case.run(Bench(backend, padded=padded)))
        except Exception as error:  # whatever a device throws belongs in the report
            return crashed(case.name, error)
        used = narrowing.options
        allowed = _tolerances(case, used if case.has_matrices else replace(used, quantization=None))
        if [name for name, _ in actual] != [name for name, _ in expected]:
            return judged(case.name, False, f"{layout}: gave other results than were asked for")
        for (name, got), (_, wanted) in zip(actual, expected, strict=True):
            if got.shape != wanted.shape:
                shapes = f"shape {list(got.shape)}, not {list(wanted.shape)}"
                return judged(case.name, False, f"{name}, {layout}: {shapes}")
            errors = _relative_errors(got, wanted)
            worst = max(worst, float(errors.max(initial=0)))
            if worst > allowed.worst:
                at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
                values = f"{got[at]:.6g} at {list(at)}, where the reference has {wanted[at]:.6g}"
                detail = f"{name}, {layout}: {values}"
                return judged(case.name, False, detail, tolerance=allowed.worst)
            if wanted.dtype.kind == "f" and wanted.size:
                rows[name].append(_mean_and_gain(got, wanted))

    # The results of one name are judged together, so that exact ones do not dilute the others.
    by_name = [np.hstack(parts).mean(axis=1) for parts in rows.values()]
    mean, gain = np.abs([[0.0, 0.0], *by_name]).max(axis=0).tolist()
    return _judge(case.name, _Errors(worst, mean, gain), allowed)


def _judge(name: str, found: _Errors, allowed: _Errors) -> Check:
    detail = (
        f"error {found.worst:.1e} of {allowed.worst:.1e} allowed, "
        f"mean {found.mean:.1e} of {allowed.mean:.1e}, gain {found.gain:.1e} of {allowed.gain:.1e}"
    )
    return judged(
        name,
        found.mean <= allowed.mean and found.gain <= allowed.gain,
        detail,
        error=found.worst,
        tolerance=allowed.worst,
        mean_error=found.mean,
        mean_tolerance=allowed.mean,
        gain_error=found.gain,
        gain_tolerance=allowed.gain,
    )


@functools.lru_cache(maxsize=8)  # enough for one case on several back ends
def _expected(case: Case, options: BackendOptions, padded: bool) -> _Outputs:
    return list(case.run(Bench(create_backend("reference", options), padded=padded)))


def _relative_errors(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.float64]:
    """Relative to the largest value in each one's row. Integers have to be equal."""
    if wanted.dtype.kind != "f":
        return np.where(got == wanted, 0.0, np.inf)
    sizes = np.abs(wanted).max(axis=-1, keepdims=True, initial=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.abs(got.astype(np.float64) - wanted) / sizes
    return np.where(got == wanted, 0.0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _mean_and_gain(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.float64]:
    """[2, rows]: each row's mean error, and the part of its error that lies along `wanted`."""
    finite = np.isfinite(wanted)  # the others have been found equal
    got, wanted = (np.where(finite, x, 0).reshape(-1, x.shape[-1]) for x in (got, wanted))
    sizes = np.maximum(row_sizes(wanted), np.finfo(np.float32).tiny)
    errors = (got.astype(np.float64) - wanted) / sizes
    return np.stack([abs(errors).mean(axis=1), (errors * wanted / sizes).mean(axis=1)])
