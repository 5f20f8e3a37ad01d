"""Readies a user's function for the data, before the bootstrap draws any resample.

The function is traced on the data if JAX can do that. Otherwise it is sent to the *host*, to be
called from Python on each resample, which only an *eager* call, outside ``jit``, can do. Either way
it gets the data as it came, only cast to the call's float type. Integers stay integers unless their
sums could overflow.

A function that takes no weights is handed resampled rows. Its *units*, the rows or clusters that
are resampled, must then be all of one size, for compiled code to have fixed shapes.
"""

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.types import FLOAT32, FLOAT64, default_float, is_traced, traced_float
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import UserStatistic, cast_raw_data, check_weighted


def adapt_statistic(sample: Sample, mode: Mode, may_use_host: bool = True) -> tuple[Sample, Mode]:
    """Return the sample with its function traced or sent to the host, and the mode to run it in.

    Only a statistic that ``sees_raw_data`` holds such a function, and any other comes back as it
    is. Whatever is about to run a user's function calls this first, so that nothing later has to
    catch a failed trace. A caller that needs compiled code passes ``may_use_host=False``.
    """
    if not sample.statistic._switches.sees_raw_data:
        return sample, mode
    design = sample.design
    typed_mode = mode.with_dtype(mode.dtype or _own_type(sample, mode))
    with typed_mode.scope():
        frequencies = design.scheme._frequencies
        if frequencies is None or is_traced(frequencies):
            data = cast_raw_data(sample.data, typed_mode.dtype)
        else:
            # The sample keeps these types, since later steps do not see the frequencies' total.
            data = cast_raw_data(sample.data, typed_mode.dtype, int(frequencies.sum()))
            sample = sample._replace(data=data)
        # The example weights for the trace are those of the rows in the data itself.
        weights = design.observed if sample.statistic._switches.takes_weights else None
        if weights is not None and weights.dtype.kind == "f":
            weights = weights.astype(typed_mode.dtype)
        # This tries the trace. If it fails, the function is marked for the host, where allowed.
        statistic = sample.statistic._adapted(
            data, weights, mode.eager, may_use_host and mode.eager
        )
        is_compiled = not (mode.eager and statistic._switches.on_host)
        if isinstance(statistic, UserStatistic) and weights is None and is_compiled:
            statistic = _ready_for_rows(statistic, sample, data)
    if mode.eager and statistic._closes_over_tracers:
        # The data is concrete, but the function's results are traced, so the call must be too.
        return adapt_statistic(sample, mode.traced())
    return sample._replace(statistic=statistic), typed_mode


def _own_type(sample: Sample, mode: Mode) -> np.dtype:
    """Return the float type in which a user's function runs, if the caller has named none.

    NumPy's data gets float64, and JAX's arrays keep their type. ``adapt_statistic`` casts the data
    to it, so the function sees the precision that it would if the user called it. ``mode.home`` is
    None unless the user passed JAX arrays.
    """
    arrays = jax.tree.leaves(sample.data)
    if not mode.eager:
        return traced_float(arrays)
    is_wide = default_float() == FLOAT64 or any(x.dtype == FLOAT64 for x in arrays)
    return FLOAT64 if is_wide or mode.home is None else FLOAT32


def _ready_for_rows(statistic: UserStatistic, sample: Sample, data: tuple) -> UserStatistic:
    """Prepare a compiled function that takes resampled rows, and not weights.

    Compiled code has fixed shapes. So clusters of unequal sizes are refused, and the function is
    traced once more on the smaller number of rows that its jackknife will pass. The statistic that
    is returned holds that trace, or is marked as having no jackknife if the trace failed.
    """
    design = sample.design
    rows_a_unit = 1
    if design.unit_of_row is not None:
        # This table of (cluster, row) exists only if all clusters have one size.
        if design.rows_of_unit is None:
            advice = "\nOr pass jb.on_host(function), outside jit."
            # This raises, since the function takes no weights.
            check_weighted(statistic, "a compiled resample of unequal clusters", advice)
        rows_a_unit = design.rows_of_unit.shape[1]
    # The jackknife's groups have a row for each turn, of the units that it leaves out.
    units_left_out = design.scheme._jackknife_groups(MAX_EXACT_EVALUATIONS).shape[1]
    rows_kept = (design.scheme.size - units_left_out) * rows_a_unit
    shorter_data = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows_kept, *x.shape[1:]), jax.typeof(x).dtype), data
    )
    return statistic.ready_to_jackknife(shorter_data)
