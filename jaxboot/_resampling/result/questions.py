"""How a question is put to a result: the table that its method needs, and its cautions."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace, run_where_it_lies
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import warn
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, PyTree, namespace
from jaxboot._resampling.infer import cautions, effects, intervals, multiplicity, permutation
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.pooling import shared_strata
from jaxboot._resampling.infer.profile import compared, constant
from jaxboot._resampling.infer.studentized import with_errors
from jaxboot._resampling.infer.survey import influences_of
from jaxboot._resampling.result.calibrated import Calibrated
from jaxboot._resampling.result.contents import Arms
from jaxboot._resampling.sample.sample import Sample

Report = Callable[[str], None] | None
DEFAULT = "expanded"  # the name of the method that reads the calibrated draws


class Questioned(Calibrated):
    def _compute(
        self,
        function: Callable[..., AnyArray],
        method: str | None = None,
        *inputs: PyTree,
        report: Report = warn,
        deliver: bool = True,
    ) -> AnyArray:
        """Return ``function(table, *inputs)`` for each result of a batch, and report any doubts."""
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._compute(function, method, *inputs))(self)
        value, mode = self._evaluate(function, method, inputs, report)
        value = self._blanked(value)
        return self._delivered(value, mode) if deliver else value

    def _evaluate(
        self,
        function: Callable[..., PyTree],
        method: str | None,
        inputs: tuple[PyTree, ...],
        report: Report = None,
    ) -> tuple[PyTree, Mode]:
        mode = Mode.of(self, inputs, home=home_of(self._estimate))
        result = self if mode.eager else for_a_trace(self)
        with np.errstate(all="ignore"), mode.on_its_device():
            table = result._table(method, mode.xp)
            value, doubts = run_where_it_lies(_answer, function, table, inputs)
            if report and method:
                for caution in result._cautions(table, method, doubts):
                    report(caution)
        return mode.fetch(value), mode

    def _delivered(self, value: AnyArray, mode: Mode) -> AnyArray:
        return value if mode.home is None else mode.deliver(value.astype(self._estimate.dtype))

    def _table(self, method: str | None, xp: ModuleType) -> Table:
        """Gather the replicates, or the draws, with all else that ``method`` needs."""
        arrays = self._estimate, self._replicates, self._standard_error
        estimate, replicates, error = map(xp.asarray, arrays) if xp is jnp else brought_back(arrays)
        estimate, error = xp.asarray(estimate), xp.asarray(error)
        table = Table(estimate, replicates, error, self._rounding())
        if method in ("bca", "studentized") and not self._samples:
            raise ValueError(f"{method} needs the rows, and these were streamed or sharded.")
        if method == DEFAULT:
            draws, tails = self._calibration(xp)
            table = table._replace(replicates=draws, tails=tails)
        if method == "bca":
            table = table._replace(acceleration=self._remembered(self._acceleration, xp))
        if method == "studentized":
            pivots, error = self._remembered(self._studentize, xp)
            if xp is np and ((error == 0) & (table.standard_error > 0)).any():
                raise ValueError(
                    "The statistic's influence values are all 0, as for a quantile of tied data or "
                    "one inside your own function, so it cannot be studentized. Use the default."
                )
            table = table._replace(pivots=pivots, pivot_error=error)
        return table

    def _cautions(self, table: Table, method: str, doubts: dict[str, AnyArray]) -> Iterator[str]:
        if method not in (DEFAULT, "studentized"):
            yield from cautions.about_clusters(self._samples)
        if table.xp is not np:
            return
        if self._arms is not None:
            are_flat = self._flat_arms(self._arms, method)
            yield from cautions.about_arms(table.standard_error, are_flat, self._which)
        some = run_where_it_lies(_first_rows, brought_back(self._replicates))
        # The law of a quantile's draws holds at any position, and other draws were judged already.
        is_judged = ~np.asarray(self._is_inherited) & (
            method != DEFAULT or not self._is_of_quantiles
        )
        error = table.standard_error * (is_judged | (method != DEFAULT))
        own = table._replace(replicates=some, standard_error=error)
        yield from cautions.about_position(own, self._which)
        yield from (doubt for doubt, applies in doubts.items() if applies)

    def _flat_arms(self, arms: Arms, method: str) -> np.ndarray:
        """Tell which arms do not vary. By default, one that has merely seen no event does."""
        groups, entries = arms.groups, arms.entries
        are_flat = np.asarray(groups._standard_error)[entries] == 0
        if method != DEFAULT or not are_flat.any():
            return are_flat
        if self._is_of_quantiles:
            return np.zeros_like(are_flat)
        profile = groups._remembered(groups._profile, np)
        both = compared(profile.at(entries[0]), profile.at(entries[1]), [-1, 1])
        return are_flat & np.array([own.above + own.below == 0 for own in both])

    def _permutation_test(self, null: AnyArray, alternative: str, adjust: str | None) -> AnyArray:
        if adjust == "max":
            raise ValueError("A permutation test takes adjust='holm' or 'fdr', and not 'max'.")
        if self._effect is None:
            raise ValueError(
                "A permutation test needs two groups, from compare or against, and no map."
            )
        if self._groups is not None and self._groups.are_linked:
            raise ValueError("Groups that may share clusters have no permutation test.")
        if self._arms is None:
            raise ValueError("Columns are paired, so they have no permutation test.")
        if not self._samples:
            raise ValueError("A permutation test needs the rows, and these were streamed.")
        if self._samples[0].statistic._switches.on_host or self._samples[0].derived is not None:
            raise ValueError("A function on the host, or from map, has no permutation test.")
        none = effects.no_effect(self._effect)
        valid = require(
            (null == none).all(), f"A permutation test has one null: no effect, which is {none:g}."
        )
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._permutation_test(null, alternative, adjust))(
                self
            )
        mode = Mode.of(self, null, home=home_of(self._estimate))
        errors = mode.xp.asarray(self._arms.groups._standard_error)[self._arms.entries].sum(0)

        def test(samples: Sequence[Sample], entries: slice) -> AnyArray:
            # A ratio to a negative control falls as the difference rises.
            falls = mode.fetch(samples[0].estimate) < 0 if self._effect == "ratio" else False
            numbers = shared_strata(*(sample.shared_strata for sample in samples))
            samples = [
                s._replace(shared_strata=own) for s, own in zip(samples, numbers, strict=True)
            ]
            control, treatment = samples if mode.eager else for_a_trace(samples)
            with mode.on_its_device():
                count = self._replicates.shape[-2]
                greater, less, both = permutation.p_values(
                    control, treatment, count, errors[entries]
                )
            one_sided = mode.xp.where(falls ^ (alternative == "less"), less, greater)
            return both if alternative == "two-sided" else one_sided

        chosen = multiplicity.adjusted(self._blanked(self._by_group(test)), adjust)
        return self._delivered(mode.xp.where(valid, chosen, np.nan), mode)

    def _rounding(self) -> Numbers:
        """Beside an outlier, float32's share of the spread would span resamples without it."""
        if {sample.dtype for sample in self._samples} == {FLOAT64}:
            return 1e-11
        flags = brought_back([sample.has_outlier for sample in self._samples])
        outlier = functools.reduce(operator.or_, flags, False)
        return namespace(outlier).where(outlier, np.float32(1e-11), np.float32(3e-5))

    def _acceleration(self, xp: ModuleType) -> AnyArray:
        effect = self._effect_of_samples

        def of_group(samples: Sequence[Sample], _: slice) -> AnyArray:
            influences = influences_of(samples, xp)
            values = [constant(xp.asarray(sample.value)) for sample in samples]
            return xp.asarray(effects.acceleration(effect, values[: len(influences)], influences))

        return self._of_all(of_group)

    def _studentize(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        if self._groups is not None and self._groups.are_linked:
            raise ValueError("Groups that may share clusters have no studentized comparison.")
        if self._samples[0].num_covariates:
            raise ValueError("A result with covariates has no studentized interval.")

        def of_group(samples: Sequence[Sample], _: slice) -> tuple[AnyArray, AnyArray]:
            parts = [with_errors(sample, self._replicates.shape[-2]) for sample in samples]
            pivots, error = run_where_it_lies(_pivots, self._effect_of_samples, parts)
            return pivots, xp.asarray(error)

        return self._by_group(of_group)


def _answer(function: Callable[..., AnyArray], table: Table, inputs: tuple[PyTree, ...]) -> PyTree:
    """Return the function's value, and the doubts that it has noted."""
    table = table._replace(doubts={})
    return function(table, *inputs), table.doubts


def _first_rows(replicates: AnyArray) -> AnyArray:
    return replicates[: cautions.REPLICATES_INSPECTED]


def _pivots(
    effect: str | None, parts: list[tuple[AnyArray, AnyArray]]
) -> tuple[AnyArray, AnyArray]:
    """Return the bootstrap t statistics of an effect, and the data's own standard error."""
    values, errors = zip(*parts, strict=True)
    error = effects.pooled_error(effect, values, errors)
    return intervals.pivots(effects.combine(effect, values), error), error[0]
