"""What the samples say of how far their own spread can be trusted."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxboot._core.execution.placement import (
    brought_back,
)
from jaxboot._core.tree import Layout
from jaxboot._core.types import (
    AnyArray,
    Numbers,
    OptionalArray,
)
from jaxboot._resampling.draw.engine import with_its_data
from jaxboot._resampling.infer import effects
from jaxboot._resampling.infer.influence import (
    Influence,
    columns_at_once,
    influence_of,
    joint_influence,
)
from jaxboot._resampling.infer.traits import Traits, traits_of
from jaxboot._resampling.sample.sample import Arm, Sample


class Widening(NamedTuple):
    """Each array has an entry for each of the statistic's, and the first five a row a sample."""

    estimates: AnyArray
    errors: AnyArray
    signs: AnyArray
    events: AnyArray  # how far, and which way, one more event would move the sample's statistic
    eventless: AnyArray  # whether it has seen none, and so shows no variation
    inflation: AnyArray  # of the standard error, which makes its square unbiased
    freedom: AnyArray  # Satterthwaite's degrees of freedom of that square
    units: AnyArray  # what those would be on normal data
    clearance: AnyArray  # how many standard errors the statistic's own denominator lies from 0
    range: tuple[AnyArray, AnyArray]
    image: AnyArray  # as in ``Derived``
    effect: str | None


class Evidence(NamedTuple):
    """Each array has a row for each sample, and a column for each entry."""

    estimates: AnyArray
    errors: AnyArray
    signs: AnyArray
    rows_are_units: AnyArray
    unbiased: AnyArray
    influence: Influence
    traits: Traits
    image: OptionalArray


def survey(sample: Sample, xp: ModuleType) -> tuple[Influence, Traits]:
    """Gather all that the default interval reads from a sample's rows."""
    sample = brought_back(sample) if xp is np else sample
    if columns_at_once(sample):
        return influence_of(sample), with_its_data(traits_of, sample)
    return with_its_data(_survey, sample)


def joint_survey(samples: Sequence[Sample], xp: ModuleType) -> tuple[Influence, Traits]:
    """Do the same for a comparison of groups that may share clusters, as if of one sample."""
    both = tuple(brought_back(samples) if xp is np else samples)
    a, b = (with_its_data(traits_of, sample) for sample in both)
    traits = a._replace(
        num_outcomes=xp.minimum(a.num_outcomes, b.num_outcomes),
        num_informative=xp.minimum(a.num_informative, b.num_informative),
    )
    return with_its_data(joint_influence, both), traits


def _survey(sample: Sample) -> tuple[Influence, Traits]:
    found = influence_of(sample), traits_of(sample)
    return found if sample.chosen is None else jax.tree.map(sample.of_chosen, found)


def evidence_of(
    samples: Sequence[Sample],
    surveys: Sequence[tuple[Influence, Traits]],
    effect: str | None,
    standard_error: AnyArray,
    layout: Layout,
    xp: ModuleType,
) -> Evidence:
    """Of one group."""
    if xp is np:
        samples = brought_back(samples)
    dtype = standard_error.dtype if xp is not np else float

    def stack(rows: Sequence[AnyArray]) -> AnyArray:
        return xp.stack([xp.asarray(row, dtype) for row in rows])

    def for_entries(declared: Sequence[AnyArray]) -> AnyArray:
        return stack(
            [x if np.shape(x) == (layout.size,) else layout.broadcast(x) for x in declared]
        )

    arms = [s.arm or Arm(standard_error, xp.zeros(layout.size)) for s in samples]
    errors, signs = map(stack, zip(*arms, strict=True))
    estimates = stack([sample.value for sample in samples])
    influences, declared = zip(*surveys, strict=True)
    influence = Influence(*map(stack, zip(*influences, strict=True)))
    derived = samples[0].derived if effect is None else None
    if derived is not None and len(samples) > 1:
        errors = standard_error * xp.sqrt(_shares(influence.size, 2, xp)) * (errors > 0)
    traits = Traits(*map(for_entries, zip(*declared, strict=True)))
    flags = np.array([[s.design.rows_are_units, s.design.scheme._unbiased] for s in samples])
    rows_are_units, unbiased = np.repeat(flags.T[..., None], layout.size, -1)
    image = None if derived is None else derived.image
    return Evidence(estimates, errors, signs, rows_are_units, unbiased, influence, traits, image)


def widening_of(
    evidence: Evidence, effect: str | None, num_groups: int, xp: ModuleType
) -> Widening:
    """Of all groups, whose entries lie side by side."""
    estimates, errors, signs, rows_are_units, unbiased, influence, traits, image = evidence

    def over_groups(reduce: Callable[..., AnyArray], *arrays: Numbers) -> AnyArray:
        """For each entry, one answer from all the samples of all the groups."""
        rows = (x.reshape(len(x) * num_groups, -1) for x in arrays)
        return xp.tile(reduce(*rows), num_groups)

    def typical(events: AnyArray, totals: AnyArray) -> AnyArray:
        return (_shares(totals, 1, xp) * events).sum(0)

    # A group with no revenue looks like 0/1 outcomes, until the other groups show what it missed.
    proportion = over_groups(partial(xp.all, axis=0), traits.is_proportion != 0)
    disguised, sizes = traits.is_proportion.all(0) & ~proportion, traits.num_outcomes
    counts = xp.minimum(influence.count, traits.num_informative)
    own_freedom = xp.maximum(influence.freedom - (influence.count - counts), 1)

    # BCa's acceleration allows for the kurtosis of moderate skew, as of a variance on normal data.
    allowed = xp.minimum(counts * influence.skew**2 * 0.6, 5)
    excess = xp.maximum(counts * influence.peak - 3 - allowed, 0)
    # A 0/1 outcome has no tail that the sample may have missed, but a unit's total of them has.
    single = rows_are_units & (sizes <= counts)
    excess = xp.where(proportion & single, 0, excess)
    corrections = xp.where(unbiased, 1, xp.maximum(counts / own_freedom, 1))
    slopes = xp.stack([x + xp.zeros_like(errors[0]) for x in effects.slopes(effect, estimates)])
    shares = _shares(abs(slopes) * errors, 2, xp)
    inflation = (shares * corrections).sum(0)
    shares = shares * corrections / inflation
    parts = shares * shares / own_freedom
    freedom, units = 1 / (parts * (1 + excess / 2)).sum(0), 1 / parts.sum(0)

    # An arm may have missed the kind of event that either has seen.
    seen = xp.where(errors > 0, sizes * influence.event, 0), sizes * influence.total
    event = xp.where(disguised, over_groups(typical, *seen), typical(*seen))
    events = xp.where(proportion, (1 - 2 * estimates) * xp.maximum(abs(event), 1), event) / sizes

    eventless = (errors == 0) & (proportion | (abs(estimates) <= 1e-6 * abs(events)))
    signs = xp.where(eventless & ~proportion, xp.sign(events), signs)

    low = xp.where(disguised, over_groups(partial(xp.min, axis=0), traits.low), traits.low.min(0))
    limits = effects.range_of(effect, low, xp.where(disguised, np.inf, traits.high.max(0)), signs)
    clearance = traits.clearance.min(0)
    fixed = events, eventless, xp.sqrt(inflation), freedom, units, clearance, limits, image
    fixed = fixed if xp is np else lax.stop_gradient(fixed)
    return Widening(estimates, errors, signs, *fixed, effect)


def _shares(parts: AnyArray, power: int, xp: ModuleType) -> AnyArray:
    """Of each column's sum of powers, or equal ones if it has none."""
    parts = xp.nan_to_num(parts if xp is np else lax.stop_gradient(parts), posinf=0)
    largest = parts.max(0)
    parts = xp.where(largest > 0, parts / xp.where(largest > 0, largest, 1), 1) ** power
    return parts / parts.sum(0)
