"""A user's function meets the sample here, before any plan is made."""

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.types import FLOAT32, FLOAT64, default_float, is_traced, traced_float
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import UserStatistic, check_weighted, in_type


def adapt_statistic(sample: Sample, mode: Mode, may_use_host: bool = True) -> tuple[Sample, Mode]:
    """Return the sample with its function traced or sent to the host, and the mode to run it in.

    A built-in statistic holds no such function, and comes back as it is.
    """
    if not sample.statistic._switches.sees_raw_data:
        return sample, mode
    design, typed = sample.design, mode.in_type(mode.dtype or _own_type(sample, mode))
    with typed.scope():
        table = design.scheme._table
        if table is None or is_traced(table):
            data = in_type(sample.data, typed.dtype)
        else:  # the sample keeps these types, since later steps do not see the table's total
            data = in_type(sample.data, typed.dtype, int(table.sum()))
            sample = sample._replace(data=data)
        weights = design.observed if sample.statistic._switches.weighted else None
        if weights is not None and weights.dtype.kind == "f":
            weights = weights.astype(typed.dtype)
        statistic = sample.statistic._adapted(
            data, weights, mode.eager, may_use_host and mode.eager
        )
        is_compiled = not (mode.eager and statistic._switches.on_host)
        if isinstance(statistic, UserStatistic) and weights is None and is_compiled:
            statistic = _ready_for_rows(statistic, sample, data)
    if mode.eager and statistic._closes_over_tracers:
        return adapt_statistic(sample, mode.traced())
    return sample._replace(statistic=statistic), typed


def _own_type(sample: Sample, mode: Mode) -> np.dtype:
    """Host data is float64, and JAX's arrays keep their type."""
    arrays = jax.tree.leaves(sample.data)
    if not mode.eager:
        return traced_float(arrays)
    is_wide = default_float() == FLOAT64 or any(x.dtype == FLOAT64 for x in arrays)
    return FLOAT64 if is_wide or mode.home is None else FLOAT32


def _ready_for_rows(statistic: UserStatistic, sample: Sample, data: tuple) -> UserStatistic:
    """A compiled function of rows needs resamples of one length, and a trace for its jackknife."""
    design, rows_a_unit = sample.design, 1
    if design.unit_of_row is not None:
        if design.rows_of_unit is None:
            advice = "\nOr pass jb.on_host(function), outside jit."
            check_weighted(statistic, "a compiled resample of unequal clusters", advice)
        rows_a_unit = design.rows_of_unit.shape[1]
    left_out = design.scheme._jackknife_groups(MAX_EXACT_EVALUATIONS).shape[1]
    size = (design.scheme.size - left_out) * rows_a_unit
    fewer = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), jax.typeof(x).dtype), data
    )
    return statistic.ready_to_jackknife(fewer)
