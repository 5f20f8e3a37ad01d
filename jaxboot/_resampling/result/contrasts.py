"""One result from another: its groups set against one, or a function of it."""

from collections.abc import Hashable
from typing import TypeVar, cast

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.functions.bound import Function
from jaxboot._core.printing import printable
from jaxboot._core.tree import Layout
from jaxboot._core.types import FLOAT64, AnyArray, UserFunction, is_traced, namespace
from jaxboot._resampling.infer import effects, expanded
from jaxboot._resampling.result import chain_rule
from jaxboot._resampling.result.arrays import restored
from jaxboot._resampling.result.contents import Replicated
from jaxboot._resampling.sample.groups import Groups, Stacked, pairs_against
from jaxboot._resampling.sample.sample import Arm, Derived, Sample
from jaxboot.stats import name_of

R = TypeVar("R", bound=Replicated)


def _by_group(result: Replicated, mode: Mode) -> list[AnyArray]:
    """The estimate, the replicates and the errors, with axes (group, entry) last."""
    arrays = result._estimate, result._replicates, result._standard_error
    usable = [np.asarray(x, FLOAT64) for x in arrays] if mode.eager else for_a_trace(arrays)
    return [mode.xp.asarray(x).reshape(*x.shape[:-1], -1, result._each.size) for x in usable]


def _with_values(result: R, mode: Mode, estimate: AnyArray, replicates: AnyArray) -> R:
    estimate, rows = estimate.ravel(), replicates.reshape(len(replicates), -1)
    # From the estimate, the spread keeps its digits.
    origin = mode.xp.nan_to_num(estimate, posinf=0, neginf=0)
    rows = np.subtract(rows, origin, order="F") if mode.eager else rows - origin
    arrays = restored(mode, result._estimate.dtype, origin, estimate - origin, rows)
    names = "_estimate", "_replicates", "_standard_error", "_num_undefined"
    return result._replace(**dict(zip(names, arrays, strict=True)))


@np.errstate(all="ignore")
def against(result: R, groups: Groups, reference: Hashable, effect: str) -> R:
    mode = Mode.of(result._replicates, home=home_of(result._estimate))
    estimate, replicates, _ = _by_group(result, mode)
    arms = effects.arm_of(
        replicates.reshape(len(replicates), -1) - estimate.ravel(), estimate.ravel()
    )
    arms = Arm(*(array.reshape(estimate.shape) for array in arms))
    others, partners = zip(*pairs_against(groups, reference), strict=True)
    controls, exists = tuple(j or 0 for j in partners), np.array(groups.num_samples) > 0
    is_whole = exists[list(others)] & exists[list(controls)] & [j is not None for j in partners]
    samples = _pairs(result, arms, (controls, others), is_whole)
    links = [sample.link for sample in samples]
    are_linked = any(a is not None and a == b for a, b in zip(links[::2], links[1::2], strict=True))
    absent = result._is_absent.reshape(len(exists), -1)
    lacking = absent[list(others)] | absent[list(controls)]
    groups = Groups(
        tuple(groups.keys[i] for i in others),
        *groups[1:3],
        tuple(map(int, 2 * is_whole)),
        (reference,),
        tuple(np.flatnonzero(lacking).tolist()),
        are_linked,
    )
    if not is_whole.any():
        raise ValueError(f"No group has a reference group {reference!r} that could be resampled.")

    def compared(values: AnyArray) -> AnyArray:
        both = (values[..., np.array(chosen), :] for chosen in (controls, others))
        return mode.xp.where(is_whole[:, None], effects.combine(effect, [*both]), np.nan)

    notes = result._design_warnings  # type: ignore[attr-defined]
    if None in partners:
        alone = groups.some([j is None for j in partners])
        notes += (f"These groups have no {reference!r} to be set against, and are NaN: {alone}.",)
    if are_linked:
        pairs = zip(samples[::2], samples[1::2], strict=True)
        samples = tuple(sample for pair in pairs for sample in _with_slopes(pair, effect))
    return _with_values(result, mode, compared(estimate), compared(replicates))._replace(
        _samples=samples,
        _layout=Stacked(result._layout.structure, result._layout.shapes, len(others)),
        _effect=effect,
        _groups=groups,
        _design_warnings=notes,
    )


def _pairs(
    result: Replicated, arms: Arm, sides: tuple[tuple[int, ...], ...], is_whole: np.ndarray
) -> tuple[Sample, ...]:
    """Return the control and the treatment of each whole pair in turn, or else of a stack."""
    if result._is_stack:
        return tuple(
            result._samples[0]._replace(
                chosen=side, arm=Arm(*(x[np.array(side)].ravel() for x in arms))
            )
            for side in sides
        )
    parts = [
        [sample._replace(arm=Arm(*(x[i] for x in arms))) for sample in part]
        for i, part in enumerate(result._parts)
    ]
    whole = (
        pair for pair, is_kept in zip(zip(*sides, strict=True), is_whole, strict=True) if is_kept
    )
    return tuple(parts[i][0] for pair in whole for i in pair)


def _with_slopes(pair: tuple[Sample, Sample], effect: str) -> list[Sample]:
    """Make the effect a quantity derived from both samples, whose influence values then add up."""
    values, control = [sample.value for sample in pair], cast(Arm, pair[0].arm)
    xp, estimate = namespace(values, control), effects.combine(effect, values)
    unbounded = xp.full((1, len(estimate)), np.inf)
    identity = chain_rule.Mapped(
        Layout.of(estimate),
        estimate[None],
        estimate[None, None],
        xp.eye(len(estimate))[None],
        -unbounded,
        unbounded,
        None,
        None,
    )
    may_vanish = effects.divides(effect) & (control.sign == 0)
    clearance = xp.where(may_vanish, xp.abs(values[0]) / control.standard_error, np.inf)
    return [
        sample._replace(derived=cast(Derived, sample.derived)._replace(clearance=clearance))
        for sample in chain_rule.derived(pair, effect, identity, 0)
    ]


@np.errstate(all="ignore")
def mapped(result: R, function: UserFunction) -> R:
    bound = Function.of(function)
    mode = Mode.of(result._replicates, bound, home=home_of(result._estimate))
    ladder: AnyArray = np.zeros((2, 0))
    if result._samples and not result.bayesian:
        ladder = result._compute(expanded.ladder, "expanded", report=None)
    with jax.enable_x64(mode.eager or jax.enable_x64.value):
        estimate, replicates, error = _by_group(result, mode)
        ladder = np.asarray(ladder) if mode.eager else jax.lax.stop_gradient(for_a_trace(ladder))
        try:
            values = chain_rule.apply(
                bound, result._each, estimate, replicates, error, ladder, mode
            )
        except IndexError as fault:
            entries = printable(", ".join(result._entry_labels()[:20]))
            fault.add_note(f"map's function gets arrays, to index by position. Entries: {entries}.")
            raise
    mode = mode.traced() if is_traced(values.estimate) else mode
    parts = [brought_back(part) if mode.eager else for_a_trace(part) for part in result._parts]
    samples = (
        chain_rule.derived(part, result._effect_of_samples, values, i)
        for i, part in enumerate(parts)
        if part
    )
    layout, groups = values.layout, result._groups
    absent = result._is_absent.reshape(len(parts), -1).all(1, keepdims=True)
    if groups is not None:
        groups = groups._replace(lacking=())
        layout = Stacked(layout.structure, layout.shapes, len(parts))
    arrays = (mode.xp.where(absent, np.nan, x) for x in (values.estimate, values.replicates))
    name = name_of(function)
    return _with_values(result, mode, *arrays)._replace(
        _samples=tuple(sample for part in samples for sample in part),
        _layout=layout,
        _groups=groups,
        _column_names=result._column_names if values.layout == result._each else None,
        _effect=None,
        _name=f"f({result._name})" if name == "statistic" else f"{name}({result._name})",
    )
