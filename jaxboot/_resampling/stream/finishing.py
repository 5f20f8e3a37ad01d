"""From the state of an accumulator to a result.

An accumulator bootstraps rows that arrive in batches, and keeps none of them. Its state holds only
weighted sums of a few *terms* of each row, such as x and x², for the data and for each resample.
The statistic is computed from those in float64, and is then handed to the code that builds the
result of any bootstrap. A *fault* is an invalid input that a trace could note in the state but
could not refuse.

The sums have axes (1 + resample, group, term). The data's own come first, and the last term is the
total weight.
"""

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
from jaxboot._resampling.stream import partial_sums, tallies
from jaxboot._resampling.stream.partial_sums import Values
from jaxboot._resampling.stream.state import Accumulated
from jaxboot.stats import Moment, metric_shape


def result_of(
    statistic: Moment, state: Accumulated, bayesian: bool, omits: bool, mode: Mode
) -> Result:
    """Return the bootstrap of all the rows that ``state`` has seen.

    A group or a metric with under two rows is NaN. A state with a fault is refused or, under a
    trace, is all NaN. ``omits`` says whether ``nan_policy`` is ``"omit"``. This ends both
    ``Accumulator.result`` and the bootstrap of sharded rows. ``mode`` says whether the call is
    eager or traced, and on which device and in which float type it answers.

    The state's ``_part`` holds the sums, its ``schema`` describes the columns and groups, and its
    ledger, ``seen``, records the rows and any faults.
    """
    if mode.eager:
        state = jax.device_get(state)
        seen, _ = state.opened()
        seen.check()
    if state._part is None or (mode.eager and state.num_rows < 2):
        raise ValueError(f"Resampling needs at least 2 rows, but there are {state.num_rows}.")
    dtype = FLOAT64 if mode.eager else default_float()
    # ``run_wide`` computes in 64 bits, in NumPy or in a trace.
    values, streamed, num_omitted = run_wide(_finished, statistic, state, bayesian, dtype)

    schema = state.schema
    groups = schema.groups
    # A result holds the statistic flat. The layout gives it its shape again, with any groups first.
    layout = Layout.of(values.estimate, 1)
    warnings: tuple[str, ...] = ()
    if groups is not None:
        layout = Stacked(layout.structure, layout.shapes, schema.num_groups)
        if mode.eager:
            has_enough_rows = streamed.num_rows.max(1) > 1
        else:  # a trace cannot see the counts
            has_enough_rows = np.ones(layout.count, bool)
        # A result takes a group with no samples to be one that could not be resampled.
        groups = groups._replace(num_samples=tuple(has_enough_rows.astype(int).tolist()))
        if not has_enough_rows.all():
            which = groups.listed((~has_enough_rows).tolist())
            warnings = (f"These groups have under 2 rows, and are NaN: {which}.",)
        if mode.eager:
            lacks_metric = (streamed.num_rows < 2) & has_enough_rows[:, None]
            lacking = tallies.by_entry(lacks_metric, values.estimate)
            groups, about_lacking = groups.with_lacking(lacking.reshape(layout.count, -1))
            warnings += about_lacking
    if omits and statistic.columnwise:  # each column reports its own count
        num_omitted = num_omitted + np.zeros(metric_shape(schema.example), np.int32)
    if mode.eager and not num_omitted.ndim:
        num_omitted = int(num_omitted)
    origin = values.origin.ravel()
    estimate = values.estimate.ravel()
    replicates = values.replicates.reshape(len(values.replicates), -1)
    # The result gets no samples, since the rows are gone, and reads ``streamed`` instead.
    draws = Draws(mode, (), statistic.name, layout, origin, estimate, replicates)
    source = Source(schema.column_names, mode.home, mode.dtype or dtype, num_omitted, warnings)
    return make_result(draws, source, bayesian, state.stream, groups, streamed)


def _finished(statistic: Moment, state: Accumulated, bayesian: bool, dtype: np.dtype) -> PyTree:
    """Compute the statistic from the sums. Call this inside ``run_wide``.

    It returns the ``Values``, what is known of the rows (``Streamed``) and the number of rows
    omitted. Floats come back in ``dtype``, and the count in an integer of the same width.

    The ``Values`` are an origin, and the estimate and replicates as distances from it. They have an
    axis of groups and then the statistic's own, and the replicates one of resamples before those.
    Intervals need ``Streamed`` in place of the rows. It holds their counts, and the *traits* of
    each number of the statistic, such as its range and its effective sample size.
    """
    seen, part = state.opened()  # the ledger and the sums, as 64-bit arrays
    assert part is not None
    xp = namespace(part)
    schema = state.schema
    # This wraps the statistic if each column has missing values of its own.
    moment = schema.moment(statistic)
    shapes = schema.term_shapes(statistic)
    origin, estimate, replicates = partial_sums.finish(moment, shapes, part, bayesian)
    totals = partial_sums.totals_of(moment, shapes, part.sums)
    is_sound = tallies.by_entry(totals[0] > 1, estimate) & ~seen.faults.any()
    values = Values(origin, *(xp.where(is_sound, x, np.nan) for x in (estimate, replicates)))

    # With ids the units are clusters, and only those that hold some outcome count.
    outcomes = totals
    if statistic._exposure(*schema.example) is not None:
        outcomes = partial_sums.denominators_of(shapes, part, metric_shape(schema.example))
    units = xp.where(seen.has_ids, partial_sums.effective_units(outcomes), np.inf)
    traits = tallies.traits_of(statistic, schema.example, part.tallies, units, estimate)
    if dtype != FLOAT64:  # measured from the estimate, the replicates keep their digits
        centre = xp.nan_to_num(estimate, posinf=0, neginf=0)
        values = Values(origin + centre, values.estimate - centre, values.replicates - centre)
    streamed = Streamed(traits, totals[0])
    values, streamed = jax.tree.map(lambda x: x.astype(dtype), (values, streamed))
    num_omitted = seen.num_omitted.astype(np.int64 if dtype == FLOAT64 else np.int32)
    return values, streamed, num_omitted
