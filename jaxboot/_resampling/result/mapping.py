"""Make the result of ``Result.map``, for a user's function of the statistic.

An entry is one number of the flattened statistic. The function's inputs are the old entries of one
group, and its outputs are the new ones. Its replicates are simply its values on the old replicates.
The work lies in its draws: the replicates, calibrated for a small sample, in part by adding the
weight of a unit (a row or a cluster) that the sample has not seen.

An output that rests on one input inherits that one's draws, through the function. An output that
rests on several is calibrated afresh, from the influence values that the chain rule gives it. The
columns share their unseen unit, so it would cancel in a difference of their draws, though two
models that seldom disagree are a very small sample.

Which inputs an output rests on is found by trying the function at some points, the probes of
``dependence.py``. Arrays here have the axes (group, entry) last.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.functions.bound import Function
from jaxboot._core.printing import printable
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, UserFunction, is_traced, namespace
from jaxboot._resampling.infer.comparison import at_either_end
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.profile import no_gradient
from jaxboot._resampling.infer.slopes import Picks, Slopes
from jaxboot._resampling.result import chain_rule
from jaxboot._resampling.result.contents import Inherited, Replicated
from jaxboot._resampling.result.dependence import Dependence, dependence, probes
from jaxboot._resampling.result.remaking import (
    R,
    by_group,
    calibration_of,
    streamed_after,
    with_values,
)
from jaxboot._resampling.sample.groups import Stacked
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot.stats import name_of

# The function's range is what it gives on this many draws, each moved these multiples of its
# distance from the estimate.
_DRAWS_STRETCHED = 32
_STRETCHES = np.array([10, 1000, -1, -10, -1000], np.float32)[:, None, None, None]
# If an input's draws do not vary, its two probes lie this share of 1 + |estimate| apart.
_LEAST_PROBE_STEP = 1e-3
# The wide probes lie this many times the estimate, plus this many times the draws' range, away.
_REACH_IN_ESTIMATES = 10
_REACH_IN_RANGES = 100
# An output is curved if it leaves its tangent by more than this share of the tangent's own rise.
_MOST_BEND = 1e-3
_LABELS_SHOWN = 20  # in the note on an error


class _Findings(NamedTuple):
    """What applying the function has shown. Arrays have the axes (group, output) last."""

    mapping: chain_rule.Mapping
    mode: Mode  # which is traced if the function's values are
    values: AnyArray  # on the estimate, then on each replicate, and then on the points tried
    low: AnyArray  # the least and the greatest value that it was seen to take
    high: AnyArray
    slopes: list[Slopes]  # its derivative at each group's estimate
    inherited: Inherited | None
    near: Dependence  # what each output rests on, near the estimate and far from it
    wide: Dependence


@np.errstate(all="ignore")
def mapped(result: R, function: UserFunction) -> R:
    """Return the result for ``function(statistic)``, with the function applied to each group.

    An eager call evaluates the function in 64 bits, whatever JAX's setting. The old result's
    ``tails`` hold each entry's degrees of freedom and its range, from ``low`` to ``high``.
    """
    bound = Function.of(function)
    mode = Mode.of(result._replicates, bound, home=home_of(result._estimate))
    draws, tails = calibration_of(result)
    with jax.enable_x64(mode.eager or jax.enable_x64.value):
        found = _apply(result, bound, mode, draws, tails)
    mode = found.mode

    samples = _derived_samples(result, found)
    layout = found.mapping.layout
    groups = result._groups
    if groups is not None:
        # ``lacking`` numbers the old entries that had no data, and does not apply to the outputs.
        groups = groups._replace(lacking=())
        layout = Stacked(layout.structure, layout.shapes, result._num_groups)
    function_name = name_of(function)  # which is "statistic" for a lambda
    name = f"{'f' if function_name == 'statistic' else function_name}({result._name})"
    values = found.values[: 1 + len(result._replicates)]
    # A group that could not be resampled stays NaN, whatever the function makes of it.
    is_absent = result._is_absent.reshape(result._num_groups, -1).all(1, keepdims=True)
    if is_absent.any():
        values = mode.xp.where(is_absent, np.nan, values)
    return with_values(result, mode, values[0], values[1:])._replace(
        num_omitted=_num_omitted(result.num_omitted, found),  # type: ignore[attr-defined]
        _samples=samples,
        _layout=layout,
        _groups=groups,
        _column_names=_names_kept(result, found.mapping.layout, name, found.near, found.wide),
        _effect=None,
        _name=name,
        _inherited=found.inherited,
        # If the rows were summed and not kept, this carries over what is known of them.
        _streamed=streamed_after(result, mode, found.slopes, found.low, found.high),
    )


def _apply(result: R, function: Function, mode: Mode, draws: AnyArray, tails: Tails) -> _Findings:
    """Evaluate the function on the result's replicates, and on its ``draws`` if any inherit.

    This gathers all that the new result needs of the function: its values, its range, its slopes,
    and what each output rests on.
    """
    # Split the flat last axis of each array into (group, entry).
    estimate, replicates, error, draws = by_group(
        result, mode, result._estimate, result._replicates, result._standard_error, draws
    )
    tails = Tails(*by_group(result, mode, *tails))
    num_resamples = len(replicates)
    num_inputs = result._group_layout.size
    far, near_probes, wide_probes = _points_to_try(no_gradient(estimate), no_gradient(draws), tails)

    def points(rows: AnyArray) -> AnyArray:
        """Join all points into one array, which has the same shape for replicates and for draws."""
        parts = estimate[None], rows, far, near_probes, wide_probes
        return namespace(parts).concatenate(parts, dtype=estimate.dtype)

    try:
        mapping = chain_rule.mapping_of(
            function, result._group_layout, estimate, replicates, error, mode
        )
        values = mapping.values(points(replicates), num_required=1 + num_resamples)
    except IndexError as fault:
        entries = printable(", ".join(result._entry_labels()[:_LABELS_SHOWN]))
        fault.add_note(f"map's function gets arrays, to index by position. Entries: {entries}.")
        raise
    # A function that closes over a tracer makes the call traced, even on a concrete result.
    mode = mode.traced() if is_traced(values) else mode
    xp = mode.xp
    num_probes = len(near_probes) + len(wide_probes)
    at_near_probes, at_wide_probes = xp.split(no_gradient(values[-num_probes:]), 2)
    near = dependence(at_near_probes, num_inputs)
    wide = dependence(at_wide_probes, num_inputs)

    # A quantile's draws hold no unseen unit that could cancel, so any function of them inherits.
    # A trace cannot see which outputs rest on one input, and so prepares draws for all.
    all_inherit = (
        num_inputs == 1 or result._is_of_quantiles or (mode.eager and near.is_single.all())
    )
    any_may_inherit = all_inherit or not mode.eager or near.is_single.any()
    seen = [values[:-num_probes]]  # the probes may lie outside the statistic's range
    if any_may_inherit:
        of_draws = mapping.values(points(draws), num_required=1)[1 : 1 + num_resamples]
        seen.append(of_draws)
    low, high = _range_of(seen)
    total_slopes = xp.nan_to_num(mapping.total_slopes())
    inherited = None
    if any_may_inherit:
        shifts = no_gradient(draws - estimate)
        inherited = _inherited(of_draws, values, shifts, near, total_slopes, tails, (low, high))
        inherited = inherited._replace(
            draws=inherited.draws.astype(result._estimate.dtype),
            applies=None if all_inherit else near.is_single.ravel(),
        )

    slopes: list[Slopes]
    if mode.eager and (near.is_single & ~near.is_constant).all():
        # Each output has one slope, so its Jacobian is sparse: one source and one weight.
        slopes = [
            Picks(sources[None], weights[None])
            for sources, weights in zip(near.source, total_slopes, strict=True)
        ]
    else:
        slopes = mapping.slopes()
    return _Findings(mapping, mode, values, low, high, slopes, inherited, near, wide)


def _derived_samples(result: Replicated, found: _Findings) -> tuple[Sample, ...]:
    """Return the result's samples, each with a record of the function for the chain rule.

    A sample is the data behind a group of ``by=``. An interval later finds each unit's influence on
    the old statistic from it, and the record turns that into its influence on the outputs.
    """
    samples: list[Sample] = []
    for group, part in enumerate(result._samples_by_group):
        if not part:
            continue
        # The arrays become NumPy's, or are narrowed to the types that a trace can hold.
        usable = brought_back(part) if found.mode.eager else for_a_trace(part)
        made = Derived(
            estimate=found.values[0, group],
            slopes=(found.slopes[group],),
            range=(found.low[group], found.high[group]),
            function=found.mapping.flat,
        )
        samples += chain_rule.derived(usable, result._effect_of_samples, made)
    return tuple(samples)


def _points_to_try(
    estimate: AnyArray, draws: AnyArray, tails: Tails
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return three sets of points at which to try the function, each as (point, group, entry).

    The first lie far out, but within the statistic's range, and show the function's range. The
    second are probes that span the first few draws, and the third are probes far beyond them. The
    near probes decide which outputs inherit their draws, and an output keeps a column's name only
    if the wide ones agree. ``tails.low`` and ``tails.high`` are the ends of the statistic's range.
    """
    xp = namespace(estimate, draws)
    shifts = xp.nan_to_num(draws[:_DRAWS_STRETCHED] - estimate[None], posinf=0, neginf=0)
    stretched = xp.clip(estimate + _STRETCHES * shifts[None], tails.low, tails.high)
    down, up = shifts.min(0), shifts.max(0)
    up = xp.where(up > down, up, down + _LEAST_PROBE_STEP * (1 + xp.abs(estimate)))
    reach = _REACH_IN_ESTIMATES * xp.abs(estimate) + _REACH_IN_RANGES * (up - down)
    near = probes(estimate + down, estimate + up)
    wide = probes(estimate - reach, estimate + reach)
    # Inputs that are highly correlated move together in every stretched draw. The wide probes set
    # them far apart, and so show more of the range of a function such as their difference.
    corners = xp.clip(wide, tails.low, tails.high)
    far = xp.concatenate([stretched.reshape(-1, *estimate.shape), corners])
    return far, near, wide


def _range_of(tables: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Return each output's least and greatest value in one or two tables, leaving out NaN.

    The tables are the function's values, as (point, group, output). What they span is taken for its
    range, which bounds the new result's intervals.
    """
    xp = namespace(tables)
    tables = [no_gradient(table) for table in tables]
    if xp is np:  # nanmin would warn of a group that is absent
        lows = [np.fmin.reduce(table) for table in tables]
        highs = [np.fmax.reduce(table) for table in tables]
    else:
        lows = [xp.nanmin(table, 0) for table in tables]
        highs = [xp.nanmax(table, 0) for table in tables]
    return xp.fmin(lows[0], lows[-1]), xp.fmax(highs[0], highs[-1])


def _inherited(
    values: AnyArray,
    of_replicates: AnyArray,
    shifts: AnyArray,
    found: Dependence,
    slopes: AnyArray,
    tails: Tails,
    limits: tuple[AnyArray, AnyArray],
) -> Inherited:
    """Make the outputs' draws from the function's values on the inputs' draws.

    The new result's default interval reads these. Where the function gives NaN on a draw, the
    direction of its tangent says where that belongs. Outputs that leave their tangent are marked as
    curved, since a contrast of groups cannot describe those by influence values.

    Args:
        values: The function of each draw, as (draw, group, output).
        of_replicates: Its value on the estimate, and then those on the replicates.
        shifts: The inputs' draws less their estimate.
        found: Which input each output rests on.
        slopes: The derivative of each output in that input.
        tails: Those of the inputs. An output keeps the degrees of freedom of its own input.
        limits: The least and the greatest value of each output.
    """
    xp = namespace(values, shifts, found)
    low, high = limits
    # How far each draw would move each output, if the function were its tangent.
    rises = xp.take_along_axis(shifts, found.source[None], -1) * slopes[None]
    if xp is not np or np.isnan(values).any():
        is_spoilt = xp.isinf(shifts).any(-1, keepdims=True) & xp.isnan(values)
        # A draw outside the function's domain, as below 0 for a logarithm, lies at an end.
        nearer_end = xp.where(rises > 0, high, xp.where(rises < 0, low, np.nan))
        values = xp.where(xp.isnan(values) & found.is_single & ~is_spoilt, nearer_end, values)
        # An infinite input spoils even the outputs that do not rest on it. Those take their
        # replicate. Of an output that rests on several inputs, nothing is then known.
        stand_in = xp.where(xp.isinf(rises), rises, of_replicates[1 : 1 + len(values)])
        # Draws that are -inf and +inf in turn, which make an interval unbounded.
        unknown = at_either_end(len(values), xp.full_like(low, -np.inf), xp.full_like(low, np.inf))
        values = xp.where(is_spoilt, xp.where(found.is_single, stand_in, unknown), values)
        low = xp.where((values == -np.inf).any(0), -np.inf, low)
        high = xp.where((values == np.inf).any(0), np.inf, high)

    first_few = slice(_DRAWS_STRETCHED)
    bends = xp.abs(no_gradient(values[first_few] - of_replicates[0]) - rises[first_few]).max(0)
    is_straight = bends <= _MOST_BEND * xp.abs(rises[first_few]).max(0)
    df = xp.take_along_axis(xp.asarray(tails.df), found.source, -1)
    tail_df = xp.take_along_axis(xp.asarray(tails.tail_df), found.source, -1)
    own_tails = Tails(df.ravel(), tail_df.ravel(), low.ravel(), high.ravel())
    draws = values.reshape(len(values), -1)
    if xp is np:
        draws = np.asfortranarray(draws)
    return Inherited(draws, own_tails, is_curved=~is_straight.ravel())


def _sole_sources(near: Dependence, wide: Dependence) -> tuple[np.ndarray, np.ndarray]:
    """Return an input's number for each output, and whether it rests on that one alone.

    It must do so in all groups, and by both sets of probes, whose findings must be concrete. Such
    an output can keep its column's name and count of omitted rows. Each ``Dependence`` says, as
    (group, output), whether an output rests on at most one input, whether on none, and on which.
    """
    # An output that is flat near the estimate may show its input further off. -1 stands for none.
    wide_sources = np.where(wide.is_constant, -1, wide.source)
    sources = np.where(near.is_constant, wide_sources, near.source)
    source = sources.max(0)
    groups_agree = ((sources == source) | (sources < 0)).all(0)
    return source, (near.is_single & wide.is_single).all(0) & (source >= 0) & groups_agree


def _num_omitted(counts: AnyArray, found: _Findings) -> AnyArray:
    """Carry the ``counts`` of each column's omitted rows over to the function's outputs.

    If every output rests on one column, it takes that column's count. Otherwise no count belongs to
    one output, and the largest stands for all.
    """
    if not np.ndim(counts):  # one count for all columns
        return counts
    layout = found.mapping.layout
    if not is_traced(found.near) and len(layout.shapes) == 1:
        source, has_one_source = _sole_sources(found.near, found.wide)
        if has_one_source.all():
            # Columns lie along a statistic's last axes, so they repeat among its flat entries.
            return counts.ravel()[source % counts.size].reshape(layout.shapes[0])
    return counts.max()


def _names_kept(
    result: Replicated, layout: Layout, name: str, near: Dependence, wide: Dependence
) -> tuple[str, ...] | None:
    """Name the outputs after the data's columns where that is right, or return None for none.

    An output keeps a column's name if it rests on that one alone, in all groups, and no other
    output does. The rest are named after the function, which is called ``name`` and whose output
    has this ``layout``.

    So the logarithms of a table's means are still labelled by its columns. ``near`` and ``wide``
    say what each output rests on, by the two sets of probes.
    """
    names = result._entry_names  # None unless there is an entry for each named column
    # A function that returns a dict or a tuple of a new form names its outputs by that.
    has_own_keys = layout.structure.num_nodes > 1 and layout != result._group_layout
    if names is None or has_own_keys:
        return None
    if len(names) == 1 and layout.size == 1:
        return names
    if is_traced(near):
        return None
    source, has_one_source = _sole_sources(near, wide)
    num_claims = np.bincount(source[has_one_source], minlength=len(names))
    keeps_name = has_one_source & (num_claims[source] == 1)
    outputs = zip(source, keeps_name, layout.names(name), strict=True)
    return tuple(names[column] if keeps else plain for column, keeps, plain in outputs)
