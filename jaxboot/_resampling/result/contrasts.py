"""A result's groups, or else its columns, set against one another."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.options import check_size
from jaxboot._core.printing import some_of
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.draw.replicators import MAX_VALUES
from jaxboot._resampling.infer import comparison, effects
from jaxboot._resampling.infer.profile import constant
from jaxboot._resampling.infer.slopes import Picks
from jaxboot._resampling.infer.survey import are_linked
from jaxboot._resampling.result import chain_rule
from jaxboot._resampling.result.contents import Arms, Inherited, Replicated, Sides, Streamed
from jaxboot._resampling.result.remaking import (
    R,
    by_group,
    calibration_of,
    streamed_after,
    with_values,
)
from jaxboot._resampling.result.sides import sides_of
from jaxboot._resampling.sample.groups import Groups, Key, Stacked, pairs_against
from jaxboot._resampling.sample.sample import Derived, Sample


class Pair(NamedTuple):
    """The numbers of two groups, or of two columns. A group may lack its control."""

    control: int | None
    treatment: int


def rivals(result: Replicated, question: str) -> list[list[int]]:
    """Return the sets of groups that differ in the first column of by= alone, or all columns."""
    groups = result._groups
    if groups is None:
        if any(len(shape) > 1 for shape in result._layout.shapes):
            raise ValueError(f"{question} needs one row of columns. Choose one with map.")
        sets = [list(range(result._layout.size))]
    else:
        _check_not_compared(groups, question)
        segments: dict[Key, list[int]] = {}
        for number, key in enumerate(groups.keys):
            segments.setdefault(key[1:], []).append(number)
        sets = list(segments.values())
    if max(map(len, sets)) < 2:
        raise ValueError(
            f"{question} needs a result from by= with several groups, or several columns."
        )
    return sets


def _check_not_compared(groups: Groups, question: str) -> None:
    if groups.reference:
        raise ValueError(f"{question} needs a result from by=, whose groups are not yet compared.")


def all_pairs(result: Replicated, question: str) -> list[Pair]:
    """Set each rival against each earlier one."""
    sets = rivals(result, question)
    size = sum(len(own) * (len(own) - 1) // 2 for own in sets) * len(result._replicates)
    size *= 1 if result._groups is None else result._each.size
    advice = "Lower num_resamples, or use against."
    check_size(f"The pairs that {question} needs", size, MAX_VALUES // 4, advice)
    return [Pair(*pair) for own in sets for pair in combinations(own, 2)]


def against(result: R, reference: Hashable, effect: str) -> R:
    groups = result._groups
    if groups is None:
        (columns,) = rivals(result, "against")
        control = _column_called(reference, result._entry_labels())
        return of_pairs(result, [Pair(control, i) for i in columns if i != control], effect)
    _check_not_compared(groups, "against")
    pairs = [Pair(partner, other) for other, partner in pairs_against(groups, reference)]
    keys = [groups.keys[pair.treatment] for pair in pairs]
    contrast = _of_groups(result, pairs, effect, keys, reference)
    if any(is_alone := [pair.control is None for pair in pairs]):
        alone = groups._replace(keys=tuple(keys)).some(is_alone)
        note = f"These groups have no {reference!r} to be set against, and are NaN: {alone}."
        notes = *result._design_warnings, note  # type: ignore[attr-defined]
        contrast = contrast._replace(_design_warnings=notes)
    return contrast


def _column_called(reference: Hashable, labels: list[str]) -> int:
    if labels.count(str(reference)) == 1:
        return labels.index(str(reference))
    if isinstance(reference, int | np.integer) and -len(labels) <= reference < len(labels):
        return int(reference) % len(labels)
    known = some_of([*map(repr, labels)], np.ones(len(labels)))
    raise ValueError(
        f"With no groups from by=, against takes the name or the place of one column, and "
        f"{reference!r} is neither. The columns are {known}."
    )


def of_pairs(result: R, pairs: Sequence[Pair], effect: str) -> R:
    """Return the effect within each pair, named by both its members."""
    groups = result._groups
    if groups is None:
        return _of_columns(result, np.array(pairs, np.int32).T, effect)
    keys = [
        (
            effects.name_of_pair(effect, groups.keys[a or 0][0], groups.keys[b][0]),
            *groups.keys[b][1:],
        )
        for a, b in pairs
    ]
    return _of_groups(result, pairs, effect, keys, "each other")


@np.errstate(all="ignore")
def _of_groups(
    result: R, pairs: Sequence[Pair], effect: str, keys: list[Key], reference: Hashable
) -> R:
    mode = Mode.of(result._replicates, home=home_of(result._estimate))
    groups = result._groups
    assert groups is not None
    controls = tuple(pair.control or 0 for pair in pairs)
    treatments = tuple(pair.treatment for pair in pairs)
    arms, sides = Arms(result, controls, treatments), np.array([controls, treatments])
    is_whole = result._has_samples[sides].all(0)
    is_whole &= [pair.control is not None for pair in pairs]
    if not is_whole.any():
        raise ValueError(f"No two groups that could be resampled are set against {reference!r}.")

    def compared(values: AnyArray) -> AnyArray:
        both = [values[..., side, :] for side in sides]
        return mode.xp.where(is_whole[:, None], effects.combine(effect, both), np.nan)

    values = by_group(result, mode, result._estimate, result._replicates)
    contrast = with_values(result, mode, *map(compared, values))
    if result._is_stack:
        couples = [[result._samples[0]._replace(chosen=side) for side in (controls, treatments)]]
    else:
        parts = result._parts
        couples = [[*parts[a], *parts[b]] for a, b in sides.T[is_whole]]
    if result._streamed is not None:
        contrast = contrast._replace(_streamed=_streamed_effect(result, mode, arms))
    if is_paired := any(map(are_linked, couples)):
        couples = [_with_slopes(couple, effect) for couple in couples]
        difference = partial(_of_groups, result, pairs, "difference", keys, reference)
        contrast = contrast._replace(
            _inherited=_inherited(result, effect, arms.entries, difference)
        )
    lacking = np.flatnonzero(result._is_absent[arms.entries].any(0))
    counts, levels = sides_of(result, arms.entries)
    has_side = np.ones(sides.shape, bool)
    has_side[0] = [pair.control is not None for pair in pairs]
    has_side = has_side.repeat(result._each.size, 1)
    return contrast._replace(
        _sides=Sides(counts * has_side, namespace(levels).where(has_side, levels, np.nan)),
        _samples=tuple(sample for couple in couples for sample in couple),
        _layout=Stacked(result._layout.structure, result._layout.shapes, len(pairs)),
        _group_seeds=mode.xp.asarray(result._group_seeds)[np.array(controls)],
        _effect=effect,
        _arms=None if is_paired else arms,
        _groups=groups._replace(
            keys=tuple(keys),
            num_samples=tuple(map(int, 2 * is_whole)),
            reference=(reference,),
            lacking=tuple(lacking.tolist()),
            are_linked=is_paired,
        ),
    )


def _streamed_effect(result: R, mode: Mode, arms: Arms) -> Streamed:
    """Return what is known of the rows behind effects, each of which rests on two groups."""
    unbounded = np.full(arms.entries.shape[1], np.inf)
    both = Picks(arms.entries, np.ones(arms.entries.shape))
    known = cast(Streamed, streamed_after(result, mode, [both], -unbounded, unbounded))
    sides = np.array([arms.controls, arms.treatments])
    return known._replace(num_rows=known.num_rows[sides].sum(0))


def _with_slopes(couple: list[Sample], effect: str) -> list[Sample]:
    """Make the effect a quantity derived from both samples, whose influence values then add up."""
    estimate = effects.combine(effect, [sample.value for sample in couple])
    unbounded = np.full(len(estimate), np.inf)
    made = Derived(estimate, (), (-unbounded, unbounded), None)
    return chain_rule.derived(couple, effect, made)


@np.errstate(all="ignore")
def _of_columns(result: R, pairs: np.ndarray, effect: str) -> R:
    """Columns share their rows, so their contrast is calibrated from its own influence values."""
    mode = Mode.of(result._replicates, home=home_of(result._estimate))
    xp, arrays = mode.xp, by_group(result, mode, result._estimate, result._replicates)
    estimate, replicates = (values[..., 0, :] for values in arrays)
    value = _contrast_of(estimate, effect, pairs)
    slopes = effects.slopes(effect, [*constant(estimate)[pairs]])
    weights = xp.stack([slope + xp.zeros(len(value)) for slope in slopes])
    unbounded = np.full(len(value), np.inf)
    made = Derived(
        value,
        (Picks(pairs, xp.nan_to_num(weights, posinf=0, neginf=0)),),
        (-unbounded, unbounded),
        Function.of(_contrast_of, effect, pairs),
    )
    samples = brought_back(result._samples) if mode.eager else for_a_trace(result._samples)
    labels = result._entry_labels()
    return with_values(result, mode, value, _contrast_of(replicates, effect, pairs))._replace(
        _samples=tuple(
            chain_rule.derived(samples, result._effect_of_samples, made) if samples else ()
        ),
        _layout=Layout.of(value),
        _column_names=tuple(effects.name_of_pair(effect, labels[a], labels[b]) for a, b in pairs.T),
        _effect=effect,
        _inherited=_inherited(
            result, effect, pairs, partial(_of_columns, result, pairs, "difference")
        ),
        _streamed=streamed_after(result, mode, made.slopes, -unbounded, unbounded),
        _sides=sides_of(result, pairs),
    )


def _contrast_of(rows: AnyArray, effect: str, pairs: AnyArray) -> AnyArray:
    return effects.combine(effect, [rows.T[side].T for side in pairs])


def _inherited(
    result: R, effect: str, pairs: np.ndarray, difference: Callable[[], R]
) -> Inherited | None:
    """Return the draws of a paired contrast, unless it is calibrated as a sample is.

    The draws of quantiles keep their correlation, and so serve as they are. A ratio or a lift is
    made from the draws of the difference and of the control, so all three agree on no effect.
    """
    if not (result._is_of_quantiles or effects.divides(effect)):
        return None
    draws, tails = calibration_of(result)
    both = result._as_arm(namespace(draws))
    if result._is_of_quantiles:
        return Inherited(*comparison.combined_draws(effect, both, draws, tails, pairs))
    return Inherited(
        *comparison.paired_quotients(effect, both, draws, calibration_of(difference()), pairs)
    )
