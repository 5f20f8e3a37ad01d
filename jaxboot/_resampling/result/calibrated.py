"""Where a result's calibrated draws come from.

A sample's own are its replicates, calibrated by its profile, or for a quantile follow the law of
the order statistics. An effect's are made from those of its two arms. ``map`` hands draws on.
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
from jaxboot._resampling.infer.profile import Profile, constant, influence_shown_by, profile_of
from jaxboot._resampling.infer.survey import survey
from jaxboot._resampling.result.contents import Arms, Inherited, Replicated
from jaxboot._resampling.sample.sample import Sample

Calibration = tuple[AnyArray, Tails]


class Calibrated(Replicated):
    def _calibration(self, xp: ModuleType) -> Calibration:
        """Return the draws, with a row for each resample, and what is known beyond them."""
        return self._remembered(self._calibrate, xp)

    def _widened(self, factor: AnyArray, xp: ModuleType) -> Self:
        """Return a result whose draws lie ``factor`` times as far from the estimate."""
        (draws, tails), estimate = self._calibration(xp), xp.asarray(self._estimate)
        wide = xp.clip(estimate + factor * (draws - estimate), tails.low, tails.high).astype(
            draws.dtype
        )
        applies = xp.full(estimate.shape, factor > 1)
        return self._replace(_inherited=Inherited(wide, tails, applies, applies))

    def _calibrate(self, xp: ModuleType) -> Calibration:
        inherited = _usable(self._inherited, xp)
        if inherited is not None and inherited.applies is None:
            return inherited.draws, inherited.tails
        if self._arms is not None:
            draws, tails = self._of_arms(self._arms, xp)
        elif self._is_of_quantiles:
            draws, tails = self._of_order_statistics(xp)
        else:
            profile, own = self._remembered(self._profile, xp), self._as_arm(xp)
            arguments = own.replicates, own.baseline, profile, self.bayesian, own.estimate
            draws, tails = run_where_it_lies(calibrate, *arguments), profile.tails
        if inherited is not None:
            draws, tails = run_where_it_lies(
                _chosen, inherited.applies, inherited[:2], (draws, tails)
            )
        return self._blanked(draws), tails

    def _as_arm(self, xp: ModuleType) -> comparison.Arm:
        baseline = self._estimate if self._baseline is None else self._baseline
        estimate, baseline = (_wide(values, xp) for values in (self._estimate, baseline))
        return comparison.Arm(estimate, baseline, _usable(self._replicates, xp))

    def _seeds(self, xp: ModuleType) -> AnyArray:
        return xp.repeat(xp.asarray(self._group_seeds), self._each.size)

    @np.errstate(all="ignore")
    def _profile(self, xp: ModuleType) -> Profile:
        estimate, error = _wide(self._estimate, xp), _wide(self._standard_error, xp)
        if self._streamed is None:
            layout = self._layout if self._is_stack else self._each
            influence, traits = self._of_all(lambda samples, _: survey(samples, layout, xp))
        else:
            traits = _usable(self._streamed.traits, xp)
            shown = _usable(self._replicates, xp), error, traits.num_outcomes, self.bayesian
            influence = run_where_it_lies(influence_shown_by, *shown)
        traits = traits._replace(is_derived=traits.is_derived * ~self._is_inherited)
        influence, traits = jax.tree.map(constant, (influence, traits))
        influence = jax.tree.map(lambda values: _wide(values, xp), influence)
        return profile_of(estimate, error, self._seeds(xp), influence, traits)

    def _of_arms(self, arms: Arms, xp: ModuleType) -> Calibration:
        arguments: PyTree
        groups, both = arms.groups, arms.groups._as_arm(xp)
        if self._is_of_quantiles:
            arguments = self._effect, both, *groups._calibration(xp), arms.entries
            return run_where_it_lies(comparison.combined_draws, *arguments)
        estimate, profile = _wide(self._estimate, xp), groups._remembered(groups._profile, xp)
        arguments = self._effect, estimate, both, profile, arms.entries, self.bayesian
        calibration = run_where_it_lies(comparison.effect_draws, *arguments)
        if groups._inherited is None:
            return calibration
        # Influence values say nothing of a curve, such as the logarithm of a rare event's rate.
        arguments = self._effect, both, *groups._calibration(xp), arms.entries
        combined = run_where_it_lies(comparison.combined_draws, *arguments)
        is_curved = (groups._is_inherited & xp.asarray(groups._inherited.is_curved))[arms.entries]
        return run_where_it_lies(_chosen, is_curved.any(0), combined, calibration)

    def _of_order_statistics(self, xp: ModuleType) -> Calibration:
        replicates, seeds = _usable(self._replicates, xp), self._seeds(xp)

        def of_group(samples: Sequence[Sample], entries: slice) -> Calibration:
            own = run_where_it_lies(_columns, replicates, np.arange(len(seeds))[entries])
            sample = brought_back(samples[0]) if xp is np else samples[0]
            return run_where_it_lies(quantile_draws, sample, own, seeds[entries])

        return self._by_group(of_group)


def _usable(arrays: PyTree, xp: ModuleType) -> PyTree:
    """Return JAX's arrays for a trace, or else NumPy's, but for those that stay on a device."""
    return jax.tree.map(jnp.asarray, arrays) if xp is jnp else brought_back(arrays)


def _wide(values: AnyArray, xp: ModuleType) -> AnyArray:
    return xp.asarray(values, float if xp is np else None)


def _columns(table: AnyArray, numbers: AnyArray) -> AnyArray:
    return table.T[numbers].T


def _chosen(applies: AnyArray, ours: PyTree, others: PyTree) -> PyTree:
    xp = namespace(applies, ours, others)
    return jax.tree.map(lambda a, b: xp.where(applies, a, b), tuple(ours), others)
