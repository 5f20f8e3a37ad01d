"""Set a result's groups, or else its columns, against one another.

A contrast is a new result, which holds an effect (a difference, a ratio or a lift) of a treatment
against a control, replicate by replicate. Rivals are what may be compared: the groups that differ
only in the first column of ``by=``, or with no groups the statistic's columns. An entry is one
number of the flattened statistic, and draws are the replicates once they are calibrated, which
corrects them for a small sample.

Independent groups become the contrast's ``Arms``, and each is calibrated in the light of the other.
Columns, and groups that share clusters, are paired. Their effect is treated as a quantity derived
from the same units (resampled rows or clusters), whose influence values follow by the chain rule.

A sample is the data behind a group, which intervals go back to, and a stack is one sample that
holds all the groups. A streamed result has no samples, and keeps a few facts about its rows in
``_streamed``.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.options import check_size
from jaxboot._core.printing import list_labels
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.draw.replicators import MAX_VALUES
from jaxboot._resampling.infer import comparison, effects
from jaxboot._resampling.infer.profile import no_gradient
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

_SURE_CORRELATION = 5  # standard errors, which independent groups pass once in a million times


class Pair(NamedTuple):
    """The numbers of two groups, or of two columns. A group may lack its control."""

    control: int | None
    treatment: int


def rivals(result: Replicated, question: str) -> list[list[int]]:
    """List the sets of rivals by their numbers, or raise if no set has two.

    ``question`` is the name of the user's call, for messages. ``against``, ``pairwise``, ``best``
    and ``ranks`` compare only within a set, such as the variants of one country. A group's key
    holds its label in each column of ``by=``, so rivals share all of the key but its first label.
    """
    groups = result._groups
    if groups is None:
        if any(len(shape) > 1 for shape in result._layout.shapes):
            raise ValueError(f"{question} needs one row of columns. Choose one with map.")
        sets = [list(range(result._layout.size))]
    else:
        _check_not_compared(groups, question)
        by_further_labels: dict[Key, list[int]] = {}
        for number, key in enumerate(groups.keys):
            by_further_labels.setdefault(key[1:], []).append(number)
        sets = list(by_further_labels.values())
    if max(map(len, sets)) < 2:
        raise ValueError(
            f"{question} needs a result from by= with several groups, or several columns."
        )
    return sets


def _check_not_compared(groups: Groups, question: str) -> None:
    """Refuse a result that is a contrast already, whose groups are effects and so no rivals.

    Only a contrast's groups have a ``reference``, which is what they were set against.
    """
    if groups.reference:
        raise ValueError(f"{question} needs a result from by=, whose groups are not yet compared.")


def all_pairs(result: Replicated, question: str) -> list[Pair]:
    """Pair each rival with each earlier one, or raise if their replicates would be too many.

    ``pairwise`` and ``ranks`` need all these pairs, and so does ``best`` in a trace. The earlier
    one is the control.
    """
    sets = rivals(result, question)
    num_pairs = sum(len(own) * (len(own) - 1) // 2 for own in sets)
    size = num_pairs * len(result._replicates) * entries_a_rival(result)
    advice = "Lower num_resamples, or use against."
    check_size(f"The pairs that {question} needs", size, MAX_VALUES // 4, advice)
    return [Pair(*pair) for own in sets for pair in combinations(own, 2)]


def entries_a_rival(result: Replicated) -> int:
    """Count the entries of one rival: all those of a group, or the single one of a column.

    Rival ``i`` has that many consecutive entries, so this converts between the two numberings.
    """
    return 1 if result._groups is None else result._group_layout.size


def against(result: R, reference: Hashable, effect: str) -> R:
    """Return the effect of each other rival against the ``reference``.

    With several columns of ``by=``, a group's control is the reference's group with the same labels
    in the further columns, such as its country. A group that has no such control is NaN. The
    warning about it joins ``_design_warnings``, which a result raises and prints under its tables.
    """
    groups = result._groups
    if groups is None:
        (columns,) = rivals(result, "against")
        control = _column_called(reference, result._entry_labels())
        return of_pairs(result, [Pair(control, i) for i in columns if i != control], effect)
    _check_not_compared(groups, "against")
    pairs = [Pair(partner, other) for other, partner in pairs_against(groups, reference)]
    keys = [groups.keys[pair.treatment] for pair in pairs]
    contrast = _of_groups(result, pairs, effect, keys, reference)
    is_alone = [pair.control is None for pair in pairs]
    if any(is_alone):
        alone = groups._replace(keys=tuple(keys)).listed(is_alone)
        note = f"These groups have no {reference!r} to be set against, and are NaN: {alone}."
        notes = *result._design_warnings, note  # type: ignore[attr-defined]
        contrast = contrast._replace(_design_warnings=notes)
    return contrast


def _column_called(reference: Hashable, labels: list[str]) -> int:
    """Return the number of the column that ``reference`` names, by label or else by position.

    This finds the control for ``against`` on a result with no groups.
    """
    if labels.count(str(reference)) == 1:
        return labels.index(str(reference))
    if isinstance(reference, int | np.integer) and -len(labels) <= reference < len(labels):
        return int(reference) % len(labels)
    known = list_labels([*map(repr, labels)], np.ones(len(labels)))
    raise ValueError(
        f"With no groups from by=, against takes the name or the place of one column, and "
        f"{reference!r} is neither. The columns are {known}."
    )


def of_pairs(result: R, pairs: Sequence[Pair], effect: str) -> R:
    """Return the effect within each pair, named by both its members.

    ``pairwise`` returns this contrast, and ``best`` and ``ranks`` read their answers from its
    draws. A name is such as "B - A".
    """
    groups = result._groups
    if groups is None:
        return _of_columns(result, np.array(pairs, np.int32).T, effect)
    keys: list[Key] = []
    for pair in pairs:
        control = groups.keys[pair.control or 0]
        treatment = groups.keys[pair.treatment]
        name = effects.name_of_pair(effect, control[0], treatment[0])
        keys.append((name, *treatment[1:]))
    return _of_groups(result, pairs, effect, keys, "each other")


@np.errstate(all="ignore")
def _of_groups(
    result: R, pairs: Sequence[Pair], effect: str, keys: list[Key], reference: Hashable
) -> R:
    """Return a contrast with a group for each pair of the result's groups, labelled by ``keys``.

    A pair is NaN unless it is whole: it has a control, and both its groups could be resampled.
    ``reference`` is what titles and messages say that the groups are set against.
    """
    mode = Mode.of(result._replicates, home=home_of(result._estimate))
    groups = result._groups
    assert groups is not None
    # Group 0 stands in for a control that is missing.
    controls = tuple(pair.control or 0 for pair in pairs)
    treatments = tuple(pair.treatment for pair in pairs)
    arms = Arms(result, controls, treatments)
    sides = np.array([controls, treatments])
    has_control = np.array([pair.control is not None for pair in pairs])
    is_whole = result._has_samples[sides].all(0) & has_control
    if not is_whole.any():
        raise ValueError(f"No two groups that could be resampled are set against {reference!r}.")

    def compared(values: AnyArray) -> AnyArray:
        """Take each pair's effect, from (..., group, entry) to (..., pair, entry)."""
        both = [values[..., side, :] for side in sides]
        return mode.xp.where(is_whole[:, None], effects.combine(effect, both), np.nan)

    # ``by_group`` splits the last axis into (group, entry), and ``with_values`` flattens it again.
    estimate, replicates = by_group(result, mode, result._estimate, result._replicates)
    contrast = with_values(result, mode, compared(estimate), compared(replicates))
    couples = _couples(arms, is_whole)
    if result._streamed is not None:
        contrast = contrast._replace(_streamed=_streamed_effect(result, mode, arms))
    # Two samples are linked if they may share clusters, and so are not independent.
    is_paired = any(are_linked(couple) for couple in couples)
    difference = partial(_of_groups, result, pairs, "difference", keys, reference)
    if is_paired:
        couples = [_with_slopes(couple, effect) for couple in couples]
        contrast = contrast._replace(
            _inherited=_inherited(result, effect, arms.entries, difference)
        )
    # These effects are NaN, since a side could not be resampled or has no data in that column.
    lacking = np.flatnonzero(result._is_absent[arms.entries].any(0))
    contrast = contrast._replace(
        _sides=_sides_of_arms(arms, has_control),
        _samples=tuple(sample for couple in couples for sample in couple),
        _layout=Stacked(result._layout.structure, result._layout.shapes, len(pairs)),
        _group_seeds=mode.xp.asarray(result._group_seeds)[np.array(controls)],
        _effect=effect,
        _arms=None if is_paired else arms,
        _groups=groups._replace(
            keys=tuple(keys),
            num_samples=tuple(2 if whole else 0 for whole in is_whole),
            reference=(reference,),
            lacking=tuple(lacking.tolist()),
            are_linked=is_paired,
        ),
    )
    if result._streamed is None:
        return contrast
    share_ids = _move_together(*(replicates[:, side] for side in sides)).ravel()
    if mode.eager and not share_ids.any():
        return contrast
    paired = contrast._replace(
        _arms=None, _inherited=_inherited(result, effect, arms.entries, difference)
    )
    draws, tails = calibration_of(paired)
    return contrast._replace(_inherited=Inherited(draws, tails, share_ids, is_curved=share_ids))


def _move_together(control: AnyArray, treatment: AnyArray) -> AnyArray:
    """Tell for each entry whether two groups' replicates, along the first axis, are correlated.

    Streamed groups that share ids are paired, but the ids are gone, and only this shows it. The
    correlation of independent groups has a standard error of one over the root of the number of
    resamples. One that is too small to detect so makes no difference to the interval.
    """
    xp = namespace(control, treatment)
    is_finite = xp.isfinite(control) & xp.isfinite(treatment)
    scores = []
    for side in control, treatment:
        values = xp.where(is_finite, side, 0)
        deviations = is_finite * (values - values.sum(0) / is_finite.sum(0))
        scores.append(deviations / deviations.std(0))
    correlation = (scores[0] * scores[1]).mean(0)
    return abs(correlation) > _SURE_CORRELATION / len(control) ** 0.5


def _couples(arms: Arms, is_whole: np.ndarray) -> list[list[Sample]]:
    """List the control's sample and the treatment's, for each pair that is whole.

    A stack, which is one sample of all groups, gives a single couple for all pairs: itself with the
    controls chosen, and itself with the treatments chosen.

    The contrast keeps these as its samples, for the intervals and tests that need the rows.
    """
    result = arms.groups
    if result._is_stack:
        stack = result._samples[0]
        return [[stack._replace(chosen=arms.controls), stack._replace(chosen=arms.treatments)]]
    samples_of_group = result._samples_by_group
    couples = []
    for control, treatment, whole in zip(arms.controls, arms.treatments, is_whole, strict=True):
        if whole:
            couples.append([*samples_of_group[control], *samples_of_group[treatment]])
    return couples


def _sides_of_arms(arms: Arms, has_control: np.ndarray) -> Sides:
    """Return the counts and the estimates that a summary shows beside each effect.

    Both are (control or treatment, entry), and a missing control has 0 and NaN. ``arms.groups`` is
    the result that holds the groups, and ``arms.entries`` says which of its entries are compared.
    """
    counts, values = sides_of(arms.groups, arms.entries)
    exists = np.stack([has_control, np.ones_like(has_control)]).repeat(
        arms.groups._group_layout.size, 1
    )
    return Sides(counts * exists, namespace(values).where(exists, values, np.nan))


def _streamed_effect(result: R, mode: Mode, arms: Arms) -> Streamed:
    """Return what is known of the rows behind effects, each of which rests on two groups.

    Streamed rows are gone, so this is all that calibration and the report have. An effect is
    unbounded, has the smaller of its two groups' sample sizes, and has the rows of both.
    """
    unbounded = np.full(arms.entries.shape[1], np.inf)
    # This sparse Jacobian only says which two entries each effect rests on, so its weights are 1.
    both = Picks(arms.entries, np.ones(arms.entries.shape))
    known = cast(Streamed, streamed_after(result, mode, [both], -unbounded, unbounded))
    sides = np.array([arms.controls, arms.treatments])
    return known._replace(num_rows=known.num_rows[sides].sum(0))


def _with_slopes(couple: list[Sample], effect: str) -> list[Sample]:
    """Make the effect a quantity derived from both samples, whose influence values then add up.

    This is for groups that share clusters: a cluster's influence on the effect is the sum of what
    it does through each. Each sample comes back with the effect's derivative in its own ``value``,
    which is the statistic of its data.
    """
    estimate = effects.combine(effect, [sample.value for sample in couple])
    unbounded = np.full(len(estimate), np.inf)
    # Nothing is applied after the effect, so there are no further slopes and no function.
    # ``derived`` works out the effect's own derivatives from its name, and records them in the
    # samples, where intervals later find them.
    made = Derived(estimate, slopes=(), range=(-unbounded, unbounded), function=None)
    return chain_rule.derived(couple, effect, made)


@np.errstate(all="ignore")
def _of_columns(result: R, pairs: np.ndarray, effect: str) -> R:
    """Return the contrast of the columns ``pairs[1]`` against the columns ``pairs[0]``.

    Columns share their rows, so the contrast is a quantity derived from the same sample, and is
    calibrated from influence values of its own. To that end ``chain_rule.derived`` records in the
    samples the contrast's sparse Jacobian, ``Picks``, in which each pair has its two columns.
    """
    mode = Mode.of(result._replicates, home=home_of(result._estimate))
    xp = mode.xp
    with_one_group = by_group(result, mode, result._estimate, result._replicates)
    estimate, replicates = (values[..., 0, :] for values in with_one_group)
    value = _contrast_of(estimate, effect, pairs)

    # The effect's partial derivatives in its control and its treatment, as (2, pair).
    slopes = effects.slopes(effect, list(no_gradient(estimate)[pairs]))
    weights = xp.stack([slope + xp.zeros(len(value)) for slope in slopes])
    unbounded = np.full(len(value), np.inf)
    made = Derived(
        estimate=value,
        slopes=(Picks(pairs, xp.nan_to_num(weights, posinf=0, neginf=0)),),
        range=(-unbounded, unbounded),
        function=Function.of(_contrast_of, effect, pairs),
    )
    # The samples' arrays become NumPy's, or are narrowed to the types that a trace can hold.
    samples = brought_back(result._samples) if mode.eager else for_a_trace(result._samples)

    contrast = with_values(result, mode, value, _contrast_of(replicates, effect, pairs))
    if samples:
        samples = tuple(chain_rule.derived(samples, result._effect_of_samples, made))
    labels = result._entry_labels()
    difference = partial(_of_columns, result, pairs, "difference")
    num_omitted = result.num_omitted  # type: ignore[attr-defined]
    # If each column counts its own omitted rows, a pair reports the larger of its two counts.
    if np.shape(num_omitted) == estimate.shape:
        num_omitted = num_omitted[pairs].max(0)
    return contrast._replace(
        num_omitted=num_omitted,
        _samples=samples,
        _layout=Layout.of(value),
        _column_names=tuple(effects.name_of_pair(effect, labels[a], labels[b]) for a, b in pairs.T),
        _effect=effect,
        _inherited=_inherited(result, effect, pairs, difference),
        _streamed=streamed_after(result, mode, made.slopes, -unbounded, unbounded),
        _sides=sides_of(result, pairs),
    )


def _contrast_of(rows: AnyArray, effect: str, pairs: AnyArray) -> AnyArray:
    """Return the effect within each of the ``pairs`` of columns, for one row or for many.

    ``rows`` is (..., column), ``pairs`` is (2, pair) with the controls first, and the answer is
    (..., pair). It serves the estimate, the replicates, and a studentized interval's new resamples.
    """
    return effects.combine(effect, [rows.T[side].T for side in pairs])


def _inherited(
    result: R, effect: str, pairs: np.ndarray, difference: Callable[[], R]
) -> Inherited | None:
    """Return the draws of a paired contrast, or None if it is to be calibrated as a sample is.

    The draws of quantiles keep their correlation, so the effect is taken between them draw by draw.
    Otherwise a ratio or a lift is made from the draws of the difference and of the control, so that
    all three agree on whether there is an effect. A plain difference gives None.

    The contrast keeps these draws for its default interval. ``pairs`` holds the controls' entries
    in row 0 and the treatments' in row 1, and ``difference()`` makes the contrast of their
    differences.
    """
    if not (result._is_of_quantiles or effects.divides(effect)):
        return None
    draws, tails = calibration_of(result)
    both = result._as_arm(namespace(draws))  # the estimates and the replicates of all entries
    if result._is_of_quantiles:
        return Inherited(*comparison.combined_draws(effect, both, draws, tails, pairs))
    return Inherited(
        *comparison.paired_quotients(effect, both, draws, calibration_of(difference()), pairs)
    )
