"""Run a case on a back end and on `reference`, and measure the difference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.registry import create_backend
from hpu_runner.verify.bench import Bench, Case
from hpu_runner.verify.precision import rounding
from hpu_runner.verify.report import Check, crashed, judged

_Outputs = list[tuple[str, NDArray[Any]]]


def check_op(
    case: Case, create: Callable[[BackendOptions], Backend], options: BackendOptions
) -> Check:
    """`case` on a new back end, at exact sizes and then padded."""
    unit = rounding(options.dtype, options.quantization)
    if case.in_float32:
        options, unit = replace(options, quantization=None), rounding("float32")
    tolerance, worst = case.roundings * unit, 0.0

    for padded in (False, True):
        backend = create(options)  # first, since it may have to come before Paddle's import
        expected = _expected(case, replace(options, quantization=None), padded)
        layout = "padded" if padded else "unpadded"
        try:
            actual = list(case.run(Bench(backend, padded=padded)))
        except Exception as error:  # whatever a device throws belongs in the report
            return crashed(case.name, error)
        if [name for name, _ in actual] != [name for name, _ in expected]:
            return judged(case.name, False, f"{layout}: gave other results than were asked for")
        for (name, got), (_, wanted) in zip(actual, expected, strict=True):
            if got.shape != wanted.shape:
                shapes = f"shape {list(got.shape)}, not {list(wanted.shape)}"
                return judged(case.name, False, f"{name}, {layout}: {shapes}")
            errors = _errors(got, wanted)
            worst = max(worst, float(errors.max(initial=0)))
            if worst > tolerance:
                at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
                values = f"{got[at]:.6g} at {list(at)}, where the reference has {wanted[at]:.6g}"
                return judged(case.name, False, f"{name}, {layout}: {values}", tolerance=tolerance)
    detail = f"error {worst:.1e}, within {tolerance:.1e}"
    return judged(case.name, True, detail, error=worst, tolerance=tolerance)


@functools.lru_cache(maxsize=8)  # enough for one case on several back ends
def _expected(case: Case, options: BackendOptions, padded: bool) -> _Outputs:
    return list(case.run(Bench(create_backend("reference", options), padded=padded)))


def _errors(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.float64]:
    """Relative to the largest value in each one's row. Integers have to be equal."""
    if wanted.dtype.kind != "f":
        return np.where(got == wanted, 0.0, np.inf)
    sizes = np.abs(wanted).max(axis=-1, keepdims=True, initial=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.abs(got.astype(np.float64) - wanted) / sizes
    return np.where(got == wanted, 0.0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
