"""A function of a statistic: its values on the replicates, and its slopes for the chain rule."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.runner import Runner
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.quantiles import running_max
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.draw.replicators import check_replicates
from jaxboot._resampling.infer import effects
from jaxboot._resampling.sample.sample import Arm, Derived, Sample
from jaxboot.stats import Caller

_NAME = "the function given to map"
_PROBES = 64
_REPLICATES_COMPARED = 1024
_STRETCHES = np.array([1, 10, 1000, -1, -10, -1000])[:, None, None, None]


class Mapped(NamedTuple):
    """Arrays have an axis of groups, and then one of the function's entries."""

    layout: Layout
    estimate: AnyArray
    replicates: AnyArray  # with the resamples first
    slopes: AnyArray  # with a last axis for the statistic's entries
    low: AnyArray
    high: OptionalArray
    image: OptionalArray  # of the ladder, with its two axes first
    flat: Function | None  # from row to row, if JAX can trace it


def _of_row(row: AnyArray, function: Function, adapted: Adapted, layout: Layout) -> AnyArray:
    return flatten(adapted.call(function, layout.unflatten(row)), row.dtype)


def apply(
    function: Function,
    layout: Layout,
    estimate: AnyArray,
    replicates: AnyArray,
    error: AnyArray,
    ladder: AnyArray,
    mode: Mode,
) -> Mapped:
    """The function's range is what it gives far outside the replicates, where an end may lie."""
    xp, (count, groups, size) = mode.xp, replicates.shape
    far = estimate + _STRETCHES * (replicates[:_PROBES] - estimate)[None]
    others = (x.reshape(-1, groups, size).astype(estimate.dtype) for x in (ladder, far))
    rows = xp.concatenate([estimate[None], replicates, *others])
    example = layout.unflatten(estimate[xp.isfinite(estimate).all(1).argmax()])
    adapted = adapt(_NAME, function, example, may_use_host=mode.eager)
    if mode.eager:
        some = replicates[:_PROBES].reshape(-1, size)[:_PROBES]
        adapted = adapted.verified(function, lambda: [(layout.unflatten(row),) for row in some])
    if adapted.on_host:
        flat = None
        out, values, slopes = _on_host(function, layout, example, rows, count, error, mode)
    else:
        flat = Function.of(_of_row, function, adapted, layout)
        out = Layout.of(adapted.trace.outputs)
        if not out.size:
            raise TypeError(f"{_NAME.capitalize()} must return real numbers.")
        check_replicates(count, groups * out.size)
        # A kernel's cache must not hold on to a function that closes over tracers.
        run = _in_jax if adapted.closes_over_tracers else _in_a_kernel
        values, slopes = run(flat, rows.reshape(-1, size), estimate)
        if not adapted.closes_over_tracers:
            values, slopes = mode.fetch((values, slopes))
    xp, values = namespace(values), values.reshape(len(rows), groups, out.size)
    low, high = (xp.where(xp.isnan(values), side, values) for side in (np.inf, -np.inf))
    image = None
    if num_rungs := ladder.shape[1]:
        lows, highs = (x[count + 1 :][: 2 * num_rungs] for x in (low, high))
        compared = min(count, _REPLICATES_COMPARED)
        follows = _follows_one_entry(
            xp.asarray(replicates[:compared]), values[1 : compared + 1], slopes, error
        )
        image = xp.where(follows[None, None], _hulls(lows, highs), np.nan)
    ends = low.min(0), high.max(0)
    return Mapped(out, values[0], values[1 : count + 1], slopes, *ends, image, flat)


def _follows_one_entry(
    inputs: AnyArray, outputs: AnyArray, slopes: AnyArray, error: AnyArray
) -> AnyArray:
    """Whether each output is monotone in one input. A maximum of two may seem so by its slopes."""
    xp = namespace(outputs, slopes)
    source, slope = (slopes != 0).argmax(-1), slopes.sum(-1)
    order = xp.take_along_axis(inputs, source[None], -1).argsort(0)
    rises = xp.diff(xp.take_along_axis(outputs, order, 0), axis=0) / slope[None]
    rounding = 1e-3 * xp.take_along_axis(xp.asarray(error), source, -1)
    return ((slopes != 0).sum(-1) == 1) & ~(rises < -rounding[None]).any(0)


def _hulls(lows: AnyArray, highs: AnyArray) -> AnyArray:
    """The least and the greatest value within each rung, as the function may turn further out."""
    xp = namespace(lows)
    least, greatest = (running_max(xp.maximum(*xp.split(x, 2))) for x in (-lows, highs))
    return xp.stack([-least, greatest])


def _in_jax(flat: Function, rows: AnyArray, estimate: AnyArray) -> tuple[AnyArray, AnyArray]:
    return bounded_vmap(flat, rows), jax.vmap(jax.jacfwd(flat))(jax.lax.stop_gradient(estimate))


_in_a_kernel = Kernel(_in_jax)


def _on_host(
    function: Function,
    layout: Layout,
    example: PyTree,
    rows: np.ndarray,
    count: int,
    error: AnyArray,
    mode: Mode,
) -> tuple[Layout, AnyArray, AnyArray]:
    """Its slopes are central differences, over a thousandth of a standard error."""
    size = rows.shape[-1]
    values: list[list[AnyArray]] = []
    caller = Caller(_NAME, lambda _, row: function(layout.unflatten(row.copy())), ())
    caller.layout = out = Layout.of(caller(None, flatten(example, rows.dtype)))
    check_replicates(count, rows.shape[1] * out.size)
    steps = 1e-3 * np.where(error > 0, error, 1)
    shifts = steps * np.eye(size)[:, None]
    points = np.concatenate([rows, rows[0] + shifts, rows[0] - shifts])

    def at(row: np.ndarray, is_far: bool) -> AnyArray:
        # It need not be defined where no resample lies, nor for a group that has none.
        with suppress(Exception) if is_far or not np.isfinite(row).all() else nullcontext():
            return caller.row(None, row)
        return np.full(out.size, np.nan)

    def advance(_: None, first: int, last: int) -> None:
        values.extend([at(row, i > count) for row in points[i]] for i in range(first, last))

    [_] = Runner(mode, "mapping").run(advance, [None], [len(points)])
    stacked: np.ndarray = np.array(values)
    table, above, below = stacked[: len(rows)], stacked[len(rows) : -size], stacked[-size:]
    return out, table, (above - below).transpose(1, 2, 0) / (2 * steps[:, None])


def derived(
    samples: Sequence[Sample], effect: str | None, mapped: Mapped, group: int
) -> list[Sample]:
    """The samples behind one group, each with the slopes of the new result in its own statistic."""
    xp, values = namespace(mapped.slopes), [sample.value for sample in samples]
    own, changed = xp.nan_to_num(mapped.slopes[group]), []
    for i, (sample, slope) in enumerate(zip(samples, effects.slopes(effect, values), strict=True)):
        slopes, before = own * slope, sample.derived
        function = mapped.flat and Function.of(_of_sample, mapped.flat, before, effect, i, values)
        if before is not None and before.function is None:
            function = None
        # Only whether an arm's error is 0 is kept. Its size comes from the influence values.
        arm = sample.arm and Arm(
            (abs(slopes) * sample.arm.standard_error).sum(1), xp.zeros(len(own))
        )
        slopes = slopes if before is None else (slopes[..., None] * before.slopes[None]).sum(1)
        ends = mapped.low[group], mapped.high[group]
        image = None if mapped.image is None else mapped.image[:, :, group]
        made = Derived(mapped.estimate[group], slopes, ends, image, function)
        changed.append(sample._replace(derived=made, arm=arm))
    return changed


def _of_sample(
    row: AnyArray,
    flat: Function,
    before: Derived | None,
    effect: str | None,
    index: int,
    values: list[AnyArray],
) -> AnyArray:
    """The result as a function of one sample's statistic, with any other's held fixed."""
    own = row if before is None else cast(Function, before.function)(row)
    both = [own if i == index else value for i, value in enumerate(values)]
    return flat(effects.combine(effect, both) if effect else own)
