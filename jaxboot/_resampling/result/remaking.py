"""The steps that contrasts and ``map`` share, when they make one result from another.

A contrast is an effect, such as a difference, between a result's groups or columns. A result keeps
the numbers of its statistic, its entries, in flat rows, one group after another. Its draws are its
replicates once corrected for a small sample, as the default interval reads them.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import for_a_trace
from jaxboot._core.types import FLOAT64, AnyArray, PyTree
from jaxboot._resampling.infer.intervals import Table, Tails
from jaxboot._resampling.infer.slopes import Slopes
from jaxboot._resampling.infer.traits import Traits
from jaxboot._resampling.result.arrays import restore_origin
from jaxboot._resampling.result.contents import Streamed
from jaxboot._resampling.result.questions import DEFAULT, Questioned

R = TypeVar("R", bound=Questioned)


def by_group(result: Questioned, mode: Mode, *arrays: AnyArray) -> list[AnyArray]:
    """Split each array's last axis into (group, entry), in float64 if the call is eager.

    A contrast picks groups along that new axis, and ``map`` applies its function to each. A trace
    gets the arrays narrowed to the types that it can hold.
    """
    usable = [np.asarray(x, FLOAT64) for x in arrays] if mode.eager else for_a_trace(arrays)
    return [
        mode.xp.asarray(x).reshape(*x.shape[:-1], -1, result._group_layout.size) for x in usable
    ]


def calibration_of(result: Questioned) -> tuple[AnyArray, Tails]:
    """Return a result's draws, (resample, entry), and what is known of the tails beyond them.

    The new result may inherit its own draws from these. ``_evaluate`` applies a function to the
    ``Table`` of arrays that an interval reads, which are NumPy's in an eager call and JAX's in a
    trace.
    """
    return result._evaluate(_calibration, DEFAULT, ())[0]


def _calibration(table: Table) -> PyTree:
    """Read the draws and tails from the default method's table, where draws replace replicates."""
    return table.replicates, table.tails


def with_values(result: R, mode: Mode, estimate: AnyArray, replicates: AnyArray) -> R:
    """Return the result with a new estimate and replicates, and with their standard error.

    What described the old values is cleared: a contrast's two groups (``_arms``), their counts and
    estimates (``_sides``), and draws taken from another result. The caller sets the other fields.
    ``estimate`` is (..., entry) and ``replicates`` (resample, ..., entry), and both are flattened.
    """
    estimate = estimate.ravel()
    rows = replicates.reshape(len(replicates), -1)
    # Measured from the estimate, the spread keeps its digits.
    origin = mode.xp.nan_to_num(estimate, posinf=0, neginf=0)
    deviations = np.subtract(rows, origin, order="F") if mode.eager else rows - origin
    # ``restore_origin`` measures the spread, adds the origin back, and sends all to the user's
    # device.
    new_estimate, new_replicates, standard_error, num_undefined = restore_origin(
        mode, result._estimate.dtype, origin, estimate - origin, deviations
    )
    return result._replace(
        _estimate=new_estimate,
        _replicates=new_replicates,
        _standard_error=standard_error,
        _num_undefined=num_undefined,
        _arms=None,
        _sides=None,
        _inherited=None,
    )


def streamed_after(
    result: Questioned, mode: Mode, slopes: Sequence[Slopes], low: AnyArray, high: AnyArray
) -> Streamed | None:
    """Describe the rows behind a quantity derived from a streamed result. Any other gives None.

    A streamed result was made from sums, and kept no rows. Its draws are therefore calibrated from
    its ``Traits``: each entry's range, and its sample size, ``num_informative``. A new entry gets
    the least sample size among the entries that it rests on, and the most that one unit of a
    proportion among them could move it.

    The quantity ranges from ``low`` to ``high``. The result's entries are cut into equal runs, such
    as its groups, and ``slopes`` holds the quantity's Jacobian for each run.
    """
    if result._streamed is None:
        return None
    xp = mode.xp
    outputs_a_run = low.size // len(slopes)
    before = Traits._make(xp.asarray(x).reshape(len(slopes), -1) for x in result._streamed.traits)
    # An entry that was itself derived is no proportion, and has its move already.
    least_count = xp.minimum(before.num_outcomes, before.num_informative)
    moves_before = before.unit + before.is_proportion / least_count
    zeros = xp.zeros(outputs_a_run)
    sizes = []
    moves = []
    for derivative, size, move in zip(slopes, before.num_informative, moves_before, strict=True):
        # ``least`` is infinite for an output with no slope, which gets the largest size of its run.
        sizes.append(zeros + xp.minimum(derivative.least(size), size.max()))
        moves.append(zeros + derivative.largest_move(move))
    traits = Traits(
        num_outcomes=np.inf,
        num_informative=xp.concatenate(sizes),
        low=low.ravel(),
        high=high.ravel(),
        unit=xp.nan_to_num(xp.concatenate(moves), posinf=0),
        is_derived=True,
    )
    # Every trait becomes an array of floats, with a number for each new entry.
    traits = Traits._make(1.0 * values + xp.zeros(low.size) for values in traits)
    # ``num_rows`` is (group, column). An output may mix columns, so it reports the largest count.
    return Streamed(traits, result._streamed.num_rows.max(1, keepdims=True))
