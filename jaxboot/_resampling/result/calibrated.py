"""Make a result's calibrated draws, which the default interval and p-value read.

Draws are the replicates, corrected for what a small, sparse or skewed sample cannot show. They have
the axes (resample, entry), where an entry is one number of the flattened statistic. Their ``Tails``
say what lies beyond the last of them: degrees of freedom, and the statistic's range. This module
only chooses where they come from, and ``infer/`` holds the formulas:

- A plain sample calibrates its replicates by its profile, a summary of how its units (rows or
  clusters) influence each entry.
- A quantile's draws follow the law of the order statistics.
- An effect's draws are made from its two independent arms, the control and the treatment.
- A result of ``map`` or of a paired contrast may inherit draws that were made from another's.

A sample is the data behind a group of ``by=``, and a stack is one sample that holds all groups. A
contrast is an effect, such as a difference, and is paired if its two sides share units.

``xp`` is NumPy in an eager call, whose costly steps are cached by ``_remembered``, and
``jax.numpy`` in a trace. Arrays that are too large to leave an accelerator are worked on there, by
``run_where_it_lies``.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.placement import brought_back, run_where_it_lies
from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot._resampling.infer import comparison
from jaxboot._resampling.infer.calibration import calibrate
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.order_statistics import quantile_draws
from jaxboot._resampling.infer.profile import Profile, influence_shown_by, no_gradient, profile_of
from jaxboot._resampling.infer.survey import influence_and_traits
from jaxboot._resampling.result.contents import Arms, Inherited, Replicated
from jaxboot._resampling.sample.sample import Sample

Calibration = tuple[AnyArray, Tails]


class Calibrated(Replicated):
    """The layer of ``Result`` that makes its draws, when they are first needed."""

    def _calibration(self, xp: ModuleType) -> Calibration:
        """Return the draws, with a row for each resample, and what is known beyond them.

        Every default interval or p-value starts here, and an eager result makes them only once.
        """
        return self._remembered(self._calibrate, xp)

    def _widened(self, factor: AnyArray, xp: ModuleType) -> Self:
        """Return a result whose draws lie ``factor`` times as far out, where that is over 1.

        The offline evaluation of a bandit needs this, since a log from a policy that was learning
        calls for wider intervals than independent rows do. The draws stay within the statistic's
        range. They are stored as inherited and curved, so that neither this result nor a contrast
        of its groups makes them afresh from influence values.
        """
        draws, tails = self._calibration(xp)
        estimate = xp.asarray(self._estimate)
        stretched = estimate + factor * (draws - estimate)
        wide = xp.clip(stretched, tails.low, tails.high).astype(draws.dtype)
        applies = xp.full(estimate.shape, factor > 1)
        return self._replace(_inherited=Inherited(wide, tails, applies, is_curved=applies))

    def _calibrate(self, xp: ModuleType) -> Calibration:
        """Make the draws and their tails. Entries that inherit theirs keep those.

        ``_inherited`` holds draws that were made from another result's, and ``applies`` marks the
        entries that take them. All the others come from the source that suits this kind of result.
        """
        inherited = _usable(self._inherited, xp)
        if inherited is not None and inherited.applies is None:  # all entries inherit
            return inherited.draws, inherited.tails
        if self._arms is not None:
            draws, tails = self._of_arms(self._arms, xp)
        elif self._is_of_quantiles:
            draws, tails = self._of_order_statistics(xp)
        else:
            draws, tails = self._of_profile(xp)
        if inherited is not None:
            draws, tails = run_where_it_lies(
                _chosen, inherited.applies, (inherited.draws, inherited.tails), (draws, tails)
            )
        # An entry is absent if its group could not be resampled, or has no data in its column.
        return self._with_absent_as_nan(draws), tails

    def _of_profile(self, xp: ModuleType) -> Calibration:
        """Calibrate the result's own replicates by its profile.

        This is the usual case: one sample or its groups, with a statistic that is no quantile.
        """
        profile = self._remembered(self._profile, xp)
        own = self._as_arm(xp)
        draws = run_where_it_lies(
            calibrate, own.replicates, own.baseline, profile, self.bayesian, own.estimate
        )
        return draws, profile.tails

    def _as_arm(self, xp: ModuleType) -> comparison.Arm:
        """Return the estimate, the baseline about which the replicates vary, and the replicates.

        Calibration takes a result in this form, and so do the formulas that compare its entries.
        The baseline is the estimate, except in the inner result that holds the two samples of
        ``compare``. That keeps its replicates as deviations, and so has a baseline of 0.
        """
        baseline = self._estimate if self._baseline is None else self._baseline
        return comparison.Arm(
            _wide(self._estimate, xp), _wide(baseline, xp), _usable(self._replicates, xp)
        )

    def _seeds(self, xp: ModuleType) -> AnyArray:
        """Give each entry the seed of its group, for the random numbers that calibration adds.

        The columns of one group thus share those numbers, as they share their rows, and independent
        groups do not.
        """
        return xp.repeat(xp.asarray(self._group_seeds), self._group_layout.size)

    @np.errstate(all="ignore")
    def _profile(self, xp: ModuleType) -> Profile:
        """Summarise what calibration must know of each entry, from influence values and traits.

        Traits are facts about the statistic, such as its range. ``influence_and_traits`` finds them
        and the influence from the data. Streamed rows were summed and not kept, so their influence
        is inferred from the replicates. No derivative passes through influence or traits.
        """
        estimate = _wide(self._estimate, xp)
        error = _wide(self._standard_error, xp)
        if self._streamed is None:
            # A stack gives the entries of all groups in one call, and any other sample one group's.
            layout = self._layout if self._is_stack else self._group_layout
            influence, traits = self._by_group_or_stack(
                lambda samples, _: influence_and_traits(samples, layout, xp)
            )
        else:
            traits = _usable(self._streamed.traits, xp)
            replicates = _usable(self._replicates, xp)
            influence = run_where_it_lies(
                influence_shown_by, replicates, error, traits.num_informative, self.bayesian
            )
        # ``is_derived`` marks a function of the statistic, which is calibrated as resting on
        # several entries. One that inherits its draws is not treated so.
        traits = traits._replace(is_derived=traits.is_derived * ~self._is_inherited)
        influence, traits = jax.tree.map(no_gradient, (influence, traits))
        influence = jax.tree.map(lambda values: _wide(values, xp), influence)
        return profile_of(estimate, error, self._seeds(xp), influence, traits)

    def _of_arms(self, arms: Arms, xp: ModuleType) -> Calibration:
        """Make the draws of an effect between independent groups.

        As a rule each arm is calibrated in the light of the other, from both profiles. Where a
        profile does not describe an arm, the arms' own draws are combined instead.

        ``arms.groups`` is the result that holds the groups, and ``arms.entries``, (2, entry), says
        which of its entries are the control and the treatment of each effect.
        """
        groups = arms.groups
        both = groups._as_arm(xp)

        def from_draws_of_arms() -> Calibration:
            """Calibrate each arm alone, and take the effect between them draw by draw."""
            draws, tails = groups._calibration(xp)
            return run_where_it_lies(
                comparison.combined_draws, self._effect, both, draws, tails, arms.entries
            )

        if self._is_of_quantiles:
            return from_draws_of_arms()
        estimate = _wide(self._estimate, xp)
        profile = groups._remembered(groups._profile, xp)
        from_profiles = run_where_it_lies(
            comparison.effect_draws,
            self._effect,
            estimate,
            both,
            profile,
            arms.entries,
            self.bayesian,
        )
        if groups._inherited is None:
            return from_profiles
        # Influence values say nothing of a curve, such as the logarithm of a rare event's rate. So
        # an effect combines its arms' own draws if either is a nonlinear ``map`` (``is_curved``).
        combined = from_draws_of_arms()
        is_curved = (groups._is_inherited & xp.asarray(groups._inherited.is_curved))[arms.entries]
        return run_where_it_lies(_chosen, is_curved.any(0), combined, from_profiles)

    def _of_order_statistics(self, xp: ModuleType) -> Calibration:
        """Make the draws of quantiles, group by group, from the law of the order statistics.

        That law holds at any sample size, so quantiles need no profile.
        """
        replicates = _usable(self._replicates, xp)
        seeds = self._seeds(xp)

        def of_group(samples: Sequence[Sample], entries: slice) -> Calibration:
            """Make the draws of one group's ``entries``, from its data and its replicates."""
            own = run_where_it_lies(_columns, replicates, np.arange(len(seeds))[entries])
            sample = brought_back(samples[0]) if xp is np else samples[0]
            return run_where_it_lies(quantile_draws, sample, own, seeds[entries])

        return self._by_group(of_group)


def _usable(arrays: PyTree, xp: ModuleType) -> PyTree:
    """Return JAX's arrays for a trace, or else NumPy's, but for those that stay on a device.

    A result may hold either kind, and a question must compute in its own. Only an array that is too
    large to copy from an accelerator stays there.
    """
    return jax.tree.map(jnp.asarray, arrays) if xp is jnp else brought_back(arrays)


def _wide(values: AnyArray, xp: ModuleType) -> AnyArray:
    """Convert to float64 for NumPy. A trace keeps the type that it has.

    Eager calibration thus has float64's digits, even for a result that was drawn in float32.
    """
    return xp.asarray(values, float if xp is np else None)


def _columns(table: AnyArray, numbers: AnyArray) -> AnyArray:
    """Take one group's entries, which have these numbers, from a table (resample, entry).

    The transposes keep each entry's resamples together in memory.
    """
    return table.T[numbers].T


def _chosen(applies: AnyArray, ours: PyTree, others: PyTree) -> PyTree:
    """Take each entry from ``ours`` where ``applies`` is true, and else from ``others``.

    Both are a pair of draws and tails, with entries last. This joins the two where the entries of
    one result are calibrated in different ways.
    """
    xp = namespace(applies, ours, others)
    return jax.tree.map(lambda a, b: xp.where(applies, a, b), tuple(ours), others)
