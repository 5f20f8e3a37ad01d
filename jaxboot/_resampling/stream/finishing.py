"""From the state of an accumulator to a result."""

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.wide import run_wide
from jaxboot._core.tree import Layout
from jaxboot._core.types import FLOAT64, PyTree, default_float, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.result.building import make_result
from jaxboot._resampling.result.contents import Streamed
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Stacked
from jaxboot._resampling.stream import partial_sums
from jaxboot._resampling.stream.partial_sums import Values
from jaxboot._resampling.stream.state import Accumulated
from jaxboot.stats import Moment, metric_shape


def result_of(
    statistic: Moment, state: Accumulated, bayesian: bool, omits: bool, mode: Mode
) -> Result:
    """A group with under two rows is NaN. Under a trace, so is all of a state with a fault."""
    if mode.eager:
        state = jax.device_get(state)
        state.opened()[0].check()
    if state._part is None or (mode.eager and state.num_rows < 2):
        raise ValueError(f"Resampling needs at least 2 rows, but there are {state.num_rows}.")
    dtype = FLOAT64 if mode.eager else default_float()
    values, streamed, num_omitted = run_wide(_finished, statistic, state, bayesian, dtype)

    schema, warnings = state.schema, ()
    groups, layout = schema.groups, Layout.of(values.estimate, 1)
    if groups is not None:
        layout = Stacked(layout.structure, layout.shapes, schema.num_groups)
        is_whole = streamed.num_rows.max(1) > 1 if mode.eager else np.ones(layout.count, bool)
        groups = groups._replace(num_samples=tuple(is_whole.astype(int).tolist()))
        if not is_whole.all():
            which = groups.some((~is_whole).tolist())
            warnings = (f"These groups have under 2 rows, and are NaN: {which}.",)  # type: ignore[assignment]
    if omits and statistic.columnwise:
        num_omitted = num_omitted + np.zeros(metric_shape(schema.example), np.int32)
    if mode.eager and not num_omitted.ndim:
        num_omitted = int(num_omitted)
    flat = values.origin.ravel(), values.estimate.ravel()
    replicates = values.replicates.reshape(len(values.replicates), -1)
    draws = Draws(mode, (), statistic.name, layout, *flat, replicates)
    source = Source(schema.column_names, mode.home, mode.dtype or dtype, num_omitted, warnings)
    return make_result(draws, source, bayesian, state.stream, groups, streamed)


def _finished(statistic: Moment, state: Accumulated, bayesian: bool, dtype: np.dtype) -> PyTree:
    """Return the values, what is known of the rows, and the number omitted."""
    (seen, part), schema = state.opened(), state.schema
    assert part is not None
    xp, moment, shapes = namespace(part), schema.moment(statistic), schema.term_shapes(statistic)
    origin, estimate, replicates = partial_sums.finish(moment, shapes, part, bayesian)
    is_sound = (part.sums[0, :, -1] > 1) & ~seen.faults.any()
    is_sound = is_sound.reshape(-1, *[1] * (estimate.ndim - 1))
    values = Values(origin, *(xp.where(is_sound, x, np.nan) for x in (estimate, replicates)))

    totals = partial_sums.totals_of(moment, shapes, part.sums)
    units = partial_sums.num_units(totals, seen.has_ids)
    traits = partial_sums.traits_of(statistic, schema.example, values, units)
    if dtype != FLOAT64:  # measured from the estimate, the replicates keep their digits
        centre = xp.nan_to_num(estimate, posinf=0, neginf=0)
        values = Values(origin + centre, values.estimate - centre, values.replicates - centre)
    floats = jax.tree.map(lambda x: x.astype(dtype), (values, Streamed(traits, totals[0])))
    return *floats, seen.num_omitted.astype(np.int64 if dtype == FLOAT64 else np.int32)
