"""``map``: a result for a function of the statistic.

An entry that rests on one other inherits that one's draws, through the function. An entry that
rests on several is calibrated afresh, from the influence values that the chain rule gives it. The
columns share their unseen unit, so it would cancel in a difference of their draws, though two
models that seldom disagree are a very small sample.
"""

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
from jaxboot._resampling.infer.profile import constant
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
from jaxboot._resampling.sample.sample import Derived
from jaxboot.stats import name_of

# The function's range is what it gives on some draws, and this many times as far out as they lie.
_DRAWS_STRETCHED = 32
_STRETCHES = np.array([10, 1000, -1, -10, -1000])[:, None, None, None]


@np.errstate(all="ignore")
def mapped(result: R, function: UserFunction) -> R:
    bound = Function.of(function)
    mode = Mode.of(result._replicates, bound, home=home_of(result._estimate))
    draws, tails = calibration_of(result)
    arrays = result._estimate, result._replicates, result._standard_error, draws, *tails
    with jax.enable_x64(mode.eager or jax.enable_x64.value):
        estimate, replicates, error, draws, *rest = by_group(result, mode, *arrays)
        tails, count, size = Tails(*rest), len(replicates), result._each.size
        extra = _points_to_try(constant(estimate), constant(draws), tails)
        try:
            mapping = chain_rule.mapping_of(bound, result._each, estimate, replicates, error, mode)
            values = mapping.values(_joined(estimate[None], replicates, *extra), 1 + count)
        except IndexError as fault:
            entries = printable(", ".join(result._entry_labels()[:20]))
            fault.add_note(f"map's function gets arrays, to index by position. Entries: {entries}.")
            raise
        mode = mode.traced() if is_traced(values) else mode
        xp, tried = mode.xp, constant(values[-2 * len(extra[1]) :])
        near, wide = (dependence(half, size) for half in xp.split(tried, 2))
        # A quantile's draws hold no unseen unit that could cancel.
        all_inherit = size == 1 or result._is_of_quantiles or (mode.eager and near.is_single.all())
        seen, inherited = [values[: -len(tried)]], None
        if all_inherit or not mode.eager or near.is_single.any():
            seen.append(mapping.values(_joined(estimate[None], draws, *extra), 1)[1 : 1 + count])
        low, high = _range_of(seen)
        total_slopes = xp.nan_to_num(mapping.total_slopes())
        if len(seen) > 1:
            shifts = constant(draws - estimate)
            own = _inherited(seen[1], values, shifts, near, total_slopes, tails, (low, high))
            inherited = own._replace(
                draws=own.draws.astype(result._estimate.dtype),
                applies=None if all_inherit else near.is_single.ravel(),
            )
        slopes: list[Slopes]
        if mode.eager and (near.is_single & ~near.is_constant).all():
            slopes = [*map(Picks, near.source[:, None], total_slopes[:, None])]
        else:
            slopes = mapping.slopes()

    parts = [brought_back(part) if mode.eager else for_a_trace(part) for part in result._parts]
    samples = []
    for i, part in enumerate(parts):
        made = Derived(values[0, i], (slopes[i],), (low[i], high[i]), mapping.flat)
        samples += chain_rule.derived(part, result._effect_of_samples, made) if part else []
    layout, groups = mapping.layout, result._groups
    absent = result._is_absent.reshape(len(parts), -1).all(1, keepdims=True)
    if groups is not None:
        groups = groups._replace(lacking=())
        layout = Stacked(layout.structure, layout.shapes, len(parts))
    name = name_of(function)
    name = f"{'f' if name == 'statistic' else name}({result._name})"
    values = xp.where(absent, np.nan, values[: 1 + count]) if absent.any() else values
    return with_values(result, mode, values[0], values[1 : 1 + count])._replace(
        _samples=tuple(samples),
        _layout=layout,
        _groups=groups,
        _column_names=_names_kept(result, mapping.layout, name, near, wide),
        _effect=None,
        _name=name,
        _inherited=inherited,
        _streamed=streamed_after(result, mode, slopes, low, high),
    )


def _joined(*rows: AnyArray) -> AnyArray:
    return namespace(rows).concatenate(rows, dtype=rows[0].dtype)


def _points_to_try(estimate: AnyArray, draws: AnyArray, tails: Tails) -> list[AnyArray]:
    """Return points that show the function's range, and probes near the estimate and far off."""
    xp = namespace(estimate, draws)
    shifts = xp.nan_to_num(draws[:_DRAWS_STRETCHED] - estimate[None], posinf=0, neginf=0)
    far = xp.clip(estimate + _STRETCHES * shifts[None], tails.low, tails.high)
    down, up = shifts.min(0), shifts.max(0)
    up = xp.where(up > down, up, down + 1e-3 * (1 + xp.abs(estimate)))
    reach = 10 * xp.abs(estimate) + 100 * (up - down)
    near, wide = probes(estimate + down, estimate + up), probes(estimate - reach, estimate + reach)
    corners = xp.clip(wide, tails.low, tails.high)  # for inputs whose draws move as one
    return [xp.concatenate([far.reshape(-1, *estimate.shape), corners]), near, wide]


def _range_of(tables: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
    xp, tables = namespace(tables), [*map(constant, tables)]
    if xp is np:  # nanmin would warn of a group that is absent
        ends = [(np.fmin.reduce(table), np.fmax.reduce(table)) for table in tables]
    else:
        ends = [(xp.nanmin(table, 0), xp.nanmax(table, 0)) for table in tables]
    return xp.fmin(ends[0][0], ends[-1][0]), xp.fmax(ends[0][1], ends[-1][1])


def _inherited(
    values: AnyArray,
    of_replicates: AnyArray,
    shifts: AnyArray,
    found: Dependence,
    slopes: AnyArray,
    tails: Tails,
    limits: tuple[AnyArray, AnyArray],
) -> Inherited:
    """Make it from the function's values on draws that lie at these shifts from the estimate.

    ``of_replicates`` has its value on the estimate, and then those on the replicates.
    """
    xp, (low, high) = namespace(values, shifts, found), limits
    rises = xp.take_along_axis(shifts, found.source[None], -1) * slopes[None]
    if xp is not np or np.isnan(values).any():
        is_spoilt = xp.isinf(shifts).any(-1, keepdims=True) & xp.isnan(values)
        # A draw outside the function's domain, as below 0 for a logarithm, lies at an end.
        single = xp.where(rises > 0, high, xp.where(rises < 0, low, np.nan))
        values = xp.where(xp.isnan(values) & found.is_single & ~is_spoilt, single, values)
        # An infinite input spoils even the entries that do not rest on it.
        single = xp.where(xp.isinf(rises), rises, of_replicates[1 : 1 + len(values)])
        unknown = at_either_end(len(values), xp.full_like(low, -np.inf), xp.full_like(low, np.inf))
        values = xp.where(is_spoilt, xp.where(found.is_single, single, unknown), values)
        low = xp.where((values == -np.inf).any(0), -np.inf, low)
        high = xp.where((values == np.inf).any(0), np.inf, high)
    some = slice(_DRAWS_STRETCHED)
    bends = xp.abs(constant(values[some] - of_replicates[0]) - rises[some]).max(0)
    is_curved = ~(bends <= 1e-3 * xp.abs(rises[some]).max(0))
    df, tail_df = (xp.take_along_axis(xp.asarray(x), found.source, -1) for x in tails[:2])
    own = Tails._make(array.ravel() for array in (df, tail_df, low, high))
    draws = values.reshape(len(values), -1)
    return Inherited(np.asfortranarray(draws) if xp is np else draws, own, None, is_curved.ravel())


def _names_kept(
    result: Replicated, layout: Layout, name: str, near: Dependence, wide: Dependence
) -> tuple[str, ...] | None:
    """An entry keeps a column's name if it rests on that one alone, and no other entry does."""
    names = result._entry_names
    has_own_keys = layout.structure.num_nodes > 1 and layout != result._each
    if names is None or has_own_keys:
        return None
    if len(names) == 1 == layout.size:
        return names
    if is_traced(near):
        return None
    is_single = (near.is_single & wide.is_single).all(0)
    sources = np.where(near.is_constant, np.where(wide.is_constant, -1, wide.source), near.source)
    source = sources.max(0)
    is_single &= (source >= 0) & ((sources == source) | (sources < 0)).all(0)
    is_single &= np.bincount(source[is_single], minlength=len(names))[source] == 1
    pairs = zip(source, is_single, layout.names(name), strict=True)
    return tuple(names[i] if is_kept else plain for i, is_kept, plain in pairs)
