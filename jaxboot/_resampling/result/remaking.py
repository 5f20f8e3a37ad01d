"""What contrasts and ``map`` share: a result's arrays by group, and a result with new values."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import for_a_trace
from jaxboot._core.types import FLOAT64, AnyArray, PyTree
from jaxboot._resampling.infer.intervals import Table, Tails
from jaxboot._resampling.infer.slopes import Slopes
from jaxboot._resampling.infer.traits import Traits
from jaxboot._resampling.result.arrays import restored
from jaxboot._resampling.result.contents import Streamed
from jaxboot._resampling.result.questions import DEFAULT, Questioned

R = TypeVar("R", bound=Questioned)


def by_group(result: Questioned, mode: Mode, *arrays: AnyArray) -> list[AnyArray]:
    """Give the arrays the axes (group, entry) last, in float64 if the call is eager."""
    usable = [np.asarray(x, FLOAT64) for x in arrays] if mode.eager else for_a_trace(arrays)
    return [mode.xp.asarray(x).reshape(*x.shape[:-1], -1, result._each.size) for x in usable]


def calibration_of(result: Questioned) -> tuple[AnyArray, Tails]:
    return result._evaluate(_calibration, DEFAULT, ())[0]


def _calibration(table: Table) -> PyTree:
    return table.replicates, table.tails


def with_values(result: R, mode: Mode, estimate: AnyArray, replicates: AnyArray) -> R:
    """Return the result with these values, and with nothing yet said of their draws."""
    estimate, rows = estimate.ravel(), replicates.reshape(len(replicates), -1)
    # From the estimate, the spread keeps its digits.
    origin = mode.xp.nan_to_num(estimate, posinf=0, neginf=0)
    rows = np.subtract(rows, origin, order="F") if mode.eager else rows - origin
    arrays = restored(mode, result._estimate.dtype, origin, estimate - origin, rows)
    names = "_estimate", "_replicates", "_standard_error", "_num_undefined"
    fields = dict(zip(names, arrays, strict=True))
    return result._replace(**fields, _arms=None, _sides=None, _inherited=None)


def streamed_after(
    result: Questioned, mode: Mode, slopes: Sequence[Slopes], low: AnyArray, high: AnyArray
) -> Streamed | None:
    """Return what is known of a quantity with this range, if it is derived from streamed rows.

    Each of the ``slopes`` takes an equal run of the result's entries, such as one group's.
    """
    if result._streamed is None:
        return None
    xp, size = mode.xp, low.size // len(slopes)
    runs = xp.asarray(result._streamed.traits.num_outcomes).reshape(len(slopes), -1)
    counts = [
        xp.minimum(step.least(run), run.max()) + xp.zeros(size)
        for step, run in zip(slopes, runs, strict=True)
    ]
    traits = Traits(xp.concatenate(counts), low.ravel(), high.ravel(), is_derived=True)
    traits = Traits._make(1.0 * values + xp.zeros(low.size) for values in traits)
    return Streamed(traits, result._streamed.num_rows.max(1, keepdims=True))
