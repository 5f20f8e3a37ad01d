"""What a result holds, and the table that it gathers from that for each question."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import (
    brought_back,
    for_a_trace,
    for_pickle,
    run_where_it_lies,
)
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import some_of, warn
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, PyTree, namespace
from jaxboot._resampling.infer import cautions, effects, intervals, permutation
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.pooling import shared_strata
from jaxboot._resampling.infer.studentized import with_errors
from jaxboot._resampling.infer.widening import (
    Evidence,
    Widening,
    evidence_of,
    joint_survey,
    survey,
    widening_of,
)
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.stack import unstack

Report = Callable[[str], None] | None


class Replicated(Tree):
    """Flat arrays, with a last axis for the statistic's entries."""

    _estimate: AnyArray
    _replicates: AnyArray
    _standard_error: AnyArray
    _num_undefined: AnyArray
    _samples: tuple[Sample, ...]
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    _effect: str | None = static()
    _name: str
    bayesian: bool
    _groups: Groups | None = static()

    def __getstate__(self) -> dict[str, PyTree]:
        return for_pickle(vars(self._replace()))

    @property
    def _each(self) -> Layout:
        """The layout of one group's entries."""
        return Layout(self._layout.structure, self._layout.shapes)

    @property
    def _num_groups(self) -> int:
        return 1 if self._groups is None else len(self._groups.keys)

    @property
    def _is_stack(self) -> bool:
        """Whether each of its one or two samples holds all the groups."""
        return bool(self._samples) and self._samples[0].design.is_stack

    @property
    def _is_linked(self) -> bool:
        """Whether it compares groups that share clusters. Their samples' slopes then say how."""
        return self._groups is not None and self._groups.are_linked

    @property
    def _effect_of_samples(self) -> str | None:
        return None if self._is_linked else self._effect

    @property
    def _parts(self) -> list[tuple[Sample, ...]]:
        """The samples behind each group. Without ``by=`` there is one group."""
        if self._groups is None:
            return [self._samples]
        if self._is_stack:
            is_whole = np.array(self._groups.num_samples) > 0
            each = zip(*(unstack(stack, is_whole) for stack in self._samples), strict=True)
            return [tuple(filter(None, part)) for part in each]
        samples = iter(self._samples)
        return [tuple(islice(samples, count)) for count in self._groups.num_samples]

    def _by_group(self, compute: Callable[[tuple[Sample, ...], slice], PyTree]) -> PyTree:
        """``compute(samples, entries)`` of each group, side by side along the last axis.

        A group with no samples is NaN in every replicate, so any other's answer will do for it,
        until ``_blanked``.
        """
        size = self._each.size
        answers = {
            i: compute(part, slice(i * size, (i + 1) * size))
            for i, part in enumerate(self._parts)
            if part
        }
        if self._groups is None:
            return answers[0]
        any_other = next(iter(answers.values()))

        def joined(*leaves: PyTree) -> PyTree:
            return run_where_it_lies(_side_by_side, *leaves)

        return jax.tree.map(
            joined, *(answers.get(i, any_other) for i in range(len(self._groups.keys)))
        )

    def _of_all(self, compute: Callable[[tuple[Sample, ...], slice], PyTree]) -> PyTree:
        """Do as ``_by_group`` does, for a ``compute`` that also takes stacks whole."""
        return compute(self._samples, slice(None)) if self._is_stack else self._by_group(compute)

    @property
    def _is_absent(self) -> np.ndarray:
        """For each entry, whether its group could not be resampled, or lacks its metric."""
        if self._groups is None:
            return np.zeros(self._layout.size, bool)
        absent = np.repeat(np.equal(self._groups.num_samples, 0), self._each.size)
        absent[list(self._groups.lacking)] = True
        return absent

    def _entry_labels(self) -> list[str]:
        names = self._column_names
        if names is not None and self._layout.shapes in (((len(names),),), ((),) * len(names)):
            return list(names)
        return self._each.names(self._name)

    def _labels(self) -> list[str]:
        entries = self._entry_labels()
        if self._groups is None:
            return entries
        if len(entries) == 1:
            return self._groups.titles
        return [f"{group}: {entry}" for group in self._groups.titles for entry in entries]

    def _index(self) -> tuple[list[tuple[Hashable, ...]], list[str | None]]:
        """For pandas: the parts of each row's label, and their names."""
        if self._groups is None:
            return [], []
        entries = [(entry,) for entry in self._entry_labels()] if self._each.size > 1 else [()]
        index = [(*key, *entry) for key in self._groups.keys for entry in entries]
        return index, [*self._groups.columns, *[None] * len(entries[0])]

    def _which(self, affected: np.ndarray) -> str:
        return "" if affected.size == 1 else f" for {some_of(self._labels(), affected)}"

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
        mode = Mode.of(self, inputs, home=home_of(self._estimate))
        result = self if mode.eager else for_a_trace(self)
        with np.errstate(all="ignore"), mode.on_its_device():
            table = result._table(method, mode.xp)
            value, doubts, some = run_where_it_lies(_answer, function, table, inputs)
            if report and method:
                for caution in result._cautions(table._replace(replicates=some), method, doubts):
                    report(caution)
        value = self._blanked(mode.fetch(value))
        return self._delivered(value, mode) if deliver else value

    def _blanked(self, value: AnyArray) -> AnyArray:
        """Put NaN in each entry that is absent."""
        if self._groups is None or (all(self._groups.num_samples) and not self._groups.lacking):
            return value
        return namespace(value).where(self._is_absent, np.nan, value)

    def _delivered(self, value: AnyArray, mode: Mode) -> AnyArray:
        return value if mode.home is None else mode.deliver(value.astype(self._estimate.dtype))

    def _table(self, method: str | None, xp: ModuleType) -> Table:
        """Gather the replicates with all else that ``method`` needs."""
        arrays = self._estimate, self._replicates, self._standard_error
        estimate, replicates, error = map(xp.asarray, arrays) if xp is jnp else brought_back(arrays)
        estimate, error = xp.asarray(estimate), xp.asarray(error)
        table = Table(estimate, replicates, error, self._rounding())
        if method in ("expanded", "bca", "studentized") and not self._samples:
            raise ValueError(f"{method} needs the rows, and these were streamed or sharded.")
        if method in ("expanded", "bca"):
            acceleration, widening = self._remembered(self._corrections, xp)
            table = table._replace(
                acceleration=acceleration, widening=widening if method == "expanded" else None
            )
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
        if method not in ("expanded", "studentized"):
            yield from cautions.about_clusters(self._samples, self.bayesian)
        if table.xp is np:
            if self._samples and self._samples[0].arm is not None:
                errors = self._of_all(lambda part, _: [np.asarray(s.arm[0]) for s in part])  # type: ignore[index]
                yield from cautions.about_arms(table, errors, self._which)
            yield from cautions.about_position(table, self._which)
            yield from (doubt for doubt, applies in doubts.items() if applies)

    def _permutation_test(self, null: AnyArray, alternative: str) -> AnyArray:
        if self._effect is None:
            raise ValueError(
                "A permutation test needs two groups, from compare or against, and no map."
            )
        if self._is_linked:
            raise ValueError("Groups that may share clusters have no permutation test.")
        if self._samples[0].statistic._switches.on_host or self._samples[0].derived is not None:
            raise ValueError("A function on the host, or from map, has no permutation test.")
        none = effects.no_effect(self._effect)
        valid = require(
            (null == none).all(), f"A permutation test has one null: no effect, which is {none:g}."
        )
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._permutation_test(null, alternative))(self)
        mode = Mode.of(self, null, home=home_of(self._estimate))

        def test(samples: Sequence[Sample], _: slice) -> AnyArray:
            # A ratio to a negative control falls as the difference rises.
            falls = mode.fetch(samples[0].estimate) < 0 if self._effect == "ratio" else False
            numbers = shared_strata(*(sample.shared_strata for sample in samples))
            samples = [
                s._replace(shared_strata=own) for s, own in zip(samples, numbers, strict=True)
            ]
            control, treatment = samples if mode.eager else for_a_trace(samples)
            with mode.on_its_device():
                count = self._replicates.shape[-2]
                greater, less, both = permutation.p_values(control, treatment, count)
            one_sided = mode.xp.where(falls ^ (alternative == "less"), less, greater)
            return both if alternative == "two-sided" else one_sided

        chosen = self._blanked(self._by_group(test))
        return self._delivered(mode.xp.where(valid, chosen, np.nan), mode)

    def _rounding(self) -> Numbers:
        """Beside an outlier, float32's share of the spread would span resamples without it."""
        if {sample.dtype for sample in self._samples} == {FLOAT64}:
            return 1e-11
        flags = brought_back([sample.has_outlier for sample in self._samples])
        outlier = functools.reduce(operator.or_, flags, False)
        return namespace(outlier).where(outlier, np.float32(1e-11), np.float32(3e-5))

    def _remembered(self, compute: Callable[[ModuleType], PyTree], xp: ModuleType) -> PyTree:
        """Costly and fixed, so it is kept, unless it belongs to a trace."""
        if xp is jnp:
            return compute(xp)
        if compute.__name__ not in self._memory:
            self._memory[compute.__name__] = compute(xp)
        return self._memory[compute.__name__]

    @cached_property
    def _memory(self) -> dict[str, PyTree]:
        return {}

    def _corrections(self, xp: ModuleType) -> tuple[AnyArray, Widening]:
        """BCa's acceleration, and what the expanded interval adds."""
        surveys: dict[int, PyTree] = {}
        error, effect = xp.asarray(self._standard_error), self._effect_of_samples
        layout = self._layout if self._is_stack else self._each

        def survey_once(sample: Sample) -> PyTree:
            """Groups that are set against one control share its influence values."""
            if id(sample) not in surveys:
                surveys[id(sample)] = survey(sample, xp)
            return surveys[id(sample)]

        def of_group(samples: Sequence[Sample], entries: slice) -> tuple[AnyArray, Evidence]:
            if self._is_linked:
                own, samples = [joint_survey(samples, xp)], [samples[0]._replace(arm=None)]
            else:
                own = [*map(survey_once, samples)]
            values = [xp.asarray(s.value) for s in samples]
            values = values if xp is np else jax.lax.stop_gradient(values)
            evidence = evidence_of(samples, own, effect, error[entries], layout, xp)
            influences = [influence for influence, _ in own]
            return xp.asarray(effects.acceleration(effect, values, influences)), evidence

        acceleration, evidence = self._of_all(of_group)
        return acceleration, widening_of(evidence, effect, self._num_groups, xp)

    def _studentize(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        if self._is_linked:
            raise ValueError("Groups that may share clusters have no studentized comparison.")

        def of_group(samples: Sequence[Sample], _: slice) -> tuple[AnyArray, AnyArray]:
            parts = [with_errors(sample, self._replicates.shape[-2]) for sample in samples]
            pivots, error = run_where_it_lies(_pivots, self._effect, parts)
            return pivots, xp.asarray(error)

        return self._by_group(of_group)


def _answer(function: Callable[..., AnyArray], table: Table, inputs: tuple[PyTree, ...]) -> PyTree:
    """Return the function's value, its doubts, and the replicates that the cautions look at."""
    table = table._replace(doubts={})
    return function(table, *inputs), table.doubts, table.replicates[: cautions.REPLICATES_INSPECTED]


def _pivots(
    effect: str | None, parts: list[tuple[AnyArray, AnyArray]]
) -> tuple[AnyArray, AnyArray]:
    """Return the bootstrap t statistics of an effect, and the data's own standard error."""
    values, errors = zip(*parts, strict=True)
    error = effects.pooled_error(effect, values, errors)
    return intervals.pivots(effects.combine(effect, values), error), error[0]


def _side_by_side(*leaves: AnyArray) -> AnyArray:
    return namespace(leaves).concatenate(leaves, -1)
