"""What a result holds, and how its entries are grouped and named.

An entry is one number of the statistic. A result keeps its entries in flat rows, with one group of
``by=`` after another, and a ``Layout`` turns such a row back into the statistic's own pytree.

A contrast is a result that holds an effect, such as a difference, of a treatment against a control.
Those are its arms if they are independent. It is paired if they share units, which are the rows or
clusters that are resampled. Draws are the replicates once they are calibrated for a small sample,
as the default interval reads them.

A sample is the data with all that fixed its replicates, which some intervals go back to. A stack is
one sample that holds all the groups. A metric is one column of the data.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.placement import for_pickle, run_where_it_lies
from jaxboot._core.printing import list_labels
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.traits import Traits
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.stack import unstack


class Arms(Tree):
    """The independent groups that a contrast compares, each as a control or as a treatment."""

    groups: Any  # the result that holds them all
    controls: tuple[int, ...] = static()  # for each comparison, the numbers of its two groups
    treatments: tuple[int, ...] = static()

    @property
    def entries(self) -> np.ndarray:
        """For each entry of the contrast, the two entries of ``groups`` that it compares.

        Row 0 holds those of the controls, and row 1 those of the treatments. With it, one indexing
        takes both sides of every effect from any array of ``groups``.
        """
        size = self.groups._group_layout.size
        firsts = size * np.array([self.controls, self.treatments], np.int32)
        return (firsts[..., None] + np.arange(size, dtype=np.int32)).reshape(2, -1)


class Inherited(NamedTuple):
    """Draws that are a function of another result's draws, and need no calibration of their own."""

    draws: AnyArray
    tails: Tails  # what lies beyond the last draw: the degrees of freedom, and the range
    applies: OptionalArray = None  # to which entries, unless to all
    # For each entry, whether its draws are a nonlinear function of their source's. Influence values
    # cannot describe such an entry, so a contrast of its groups combines these draws instead.
    is_curved: OptionalArray = None


class Streamed(NamedTuple):
    """All that is known of rows that were summed in chunks or on many devices, and not kept."""

    traits: Traits  # facts about each entry, such as its range and its sample size
    num_rows: AnyArray  # as (group, metric), with one column if all metrics share their rows


class Sides(NamedTuple):
    """Each side's number of units and its estimate, for the report of a contrast.

    Both arrays have a row for the control and one for the treatment, and a column for each entry.
    """

    counts: AnyArray
    values: AnyArray


class Replicated(Tree):
    """The first layer of ``Result``: its fields, and the bookkeeping of its groups and entries.

    Its arrays have a last axis of entries, and ``_replicates`` has an axis of resamples before
    that. A batch of results from ``vmap`` has further axes in front.
    """

    _estimate: AnyArray
    _replicates: AnyArray
    _standard_error: AnyArray
    _num_undefined: AnyArray  # how many replicates are NaN or infinite
    _samples: tuple[Sample, ...]  # group after group, or stacks; none if the rows were streamed
    _group_seeds: AnyArray  # of the calibration's random numbers
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    _effect: str | None = static()  # of a contrast
    _name: str  # of the statistic
    bayesian: bool
    _groups: Groups | None = static()  # of ``by=``; its ``keys`` hold a tuple of labels for each
    _streamed: Streamed | None
    _sides: Sides | None  # of any contrast
    _arms: Arms | None  # of a contrast between independent groups
    _inherited: Inherited | None
    # The value about which the replicates vary, if that is not the estimate. The arms of a
    # comparison keep their replicates as deviations, and so have 0 here.
    _baseline: OptionalArray

    def __getstate__(self) -> dict[str, PyTree]:
        """Return what ``pickle`` saves, with 64-bit JAX arrays as NumPy's, so that none narrows."""
        # The copy has only the fields, and nothing that was cached.
        return for_pickle(vars(self._replace()))

    @property
    def _group_layout(self) -> Layout:
        """The layout of one group's entries.

        ``_layout`` covers all groups, and this one's size is the stride from a group to the next.
        """
        return Layout(self._layout.structure, self._layout.shapes)

    @property
    def _num_groups(self) -> int:
        """How many groups a flat row holds. A result without ``by=`` is treated as one group."""
        return 1 if self._groups is None else len(self._groups.keys)

    @property
    def _is_stack(self) -> bool:
        """Whether each of its one or two samples holds all the groups.

        Work that goes group by group must then split them first.
        """
        return bool(self._samples) and self._samples[0].design.is_stack

    @property
    def _effect_of_samples(self) -> str | None:
        """The effect that combines a group's two samples, or None if there is none to apply.

        The samples of a paired contrast hold the effect already, as a quantity derived from them.
        """
        return None if self._arms is None else self._effect

    @property
    def _is_inherited(self) -> AnyArray:
        """For each entry, whether its draws are a function of another result's.

        Such entries are spared the warnings about their replicates, which were judged at the
        source.
        """
        inherited = self._inherited
        if inherited is None or inherited.applies is None:
            return np.full(self._layout.size, inherited is not None)
        return inherited.applies

    @property
    def _is_of_quantiles(self) -> bool:
        """Whether the statistic is quantiles, whose draws follow the law of the order statistics.

        They are calibrated and contrasted in their own way, and not from influence values.
        """
        return bool(self._samples and self._samples[0].statistic._quantile_levels)

    @property
    def _samples_by_group(self) -> list[tuple[Sample, ...]]:
        """The samples behind each group. Without ``by=`` there is one group.

        A group has one sample, or two in a contrast, or none if it could not be resampled. A stack
        is split for this, so that work on one group's rows is the same for every result.
        """
        if self._groups is None:
            return [self._samples]
        if self._is_stack:
            members = [unstack(stack, self._has_samples) for stack in self._samples]
            return [
                tuple(sample for sample in of_group if sample is not None)
                for of_group in zip(*members, strict=True)
            ]
        samples = iter(self._samples)
        return [tuple(islice(samples, count)) for count in self._groups.num_samples]

    def _by_group(self, compute: Callable[[tuple[Sample, ...], slice], PyTree]) -> PyTree:
        """Call ``compute(samples, entries)`` for each group, and join the answers' last axes.

        ``entries`` is the group's slice of the flat row. A group with no samples borrows the answer
        of another, to keep the shapes. Its replicates are NaN, and ``_with_absent_as_nan`` later
        hides that answer.

        Intervals and tests that go back to the rows are computed in this way.
        """
        size = self._group_layout.size
        answers = {}
        for number, samples in enumerate(self._samples_by_group):
            if samples:
                answers[number] = compute(samples, slice(number * size, (number + 1) * size))
        if self._groups is None:
            return answers[0]
        any_other = next(iter(answers.values()))
        in_order = [answers.get(number, any_other) for number in range(self._num_groups)]

        def joined(*leaves: PyTree) -> PyTree:
            """Join one array of each group's answer, in the order of the groups."""
            return run_where_it_lies(_join_answers, *leaves)

        return jax.tree.map(joined, *in_order)

    def _by_group_or_stack(self, compute: Callable[[tuple[Sample, ...], slice], PyTree]) -> PyTree:
        """Do as ``_by_group`` does, for a ``compute`` that also takes stacks whole.

        Influence values and counts are found for all groups of a stack at once, which is much
        faster.
        """
        return compute(self._samples, slice(None)) if self._is_stack else self._by_group(compute)

    @property
    def _has_samples(self) -> np.ndarray:
        """For each group, whether it could be resampled.

        One that could not, as for having a single row, keeps its place in the result and is NaN.
        ``num_samples`` counts the samples behind each group, and is 0 for such a one.
        """
        return np.array([1] if self._groups is None else self._groups.num_samples) > 0

    @property
    def _is_absent(self) -> np.ndarray:
        """For each entry, whether its group could not be resampled, or lacks its metric.

        These entries are NaN in every answer, and are not warned of again as undefined replicates.
        ``_groups.lacking`` numbers the entries whose column has no data in their group.
        """
        if self._groups is None:
            return np.zeros(self._layout.size, bool)
        absent = np.repeat(~self._has_samples, self._group_layout.size)
        absent[list(self._groups.lacking)] = True
        return absent

    def _entry_labels(self) -> list[str]:
        """Label one group's entries: by the data's columns, or else after the statistic.

        Summaries show these, and the user names a column by them, as in ``against`` or a null.
        """
        return list(self._entry_names or self._group_layout.names(self._name))

    @property
    def _entry_names(self) -> tuple[str, ...] | None:
        """The names of the columns, if there is an entry for each.

        Otherwise it is None, as for a correlation of two columns, which neither name describes.
        """
        names = self._column_names or ()
        shapes = self._layout.shapes
        # The statistic must be one array, or a pytree of single numbers.
        is_flat = len(shapes) == 1 or not any(shapes)
        return names if is_flat and len(names) == self._group_layout.size else None

    def _labels(self) -> list[str]:
        """Label each entry of each group, as the rows of a summary do.

        Plots and warnings name the entries in the same way.
        """
        entries = self._entry_labels()
        if self._groups is None:
            return entries
        if len(entries) == 1:
            return self._groups.titles
        return [f"{group}: {entry}" for group in self._groups.titles for entry in entries]

    def _index(self) -> tuple[list[tuple[Hashable, ...]], list[str | None]]:
        """Return a pandas index for a summary's rows, as tuples, and the names of its levels.

        There is a level for each column of ``by=``, and one for the entries if there are several.
        Without groups both lists are empty.
        """
        if self._groups is None:
            return [], []
        keys, names = self._groups.keys, self._groups.columns
        if self._group_layout.size <= 1:
            return list(keys), list(names)
        entries = self._entry_labels()
        return [(*key, entry) for key in keys for entry in entries], [*names, None]

    def _name_affected(self, affected: np.ndarray) -> str:
        """Name the ``affected`` entries for a message, as " for a, b", unless there is only one."""
        return "" if affected.size == 1 else f" for {list_labels(self._labels(), affected)}"

    def _with_absent_as_nan(self, value: AnyArray) -> AnyArray:
        """Put NaN in each entry whose group could not be resampled, or lacks that metric.

        ``value`` is an answer with entries last. It may hold numbers there that were borrowed from
        another group, and must not reach the user.
        """
        if self._groups is None or (all(self._groups.num_samples) and not self._groups.lacking):
            return value
        # This is a plain call, or one compiled program if ``value`` is large and on a device.
        return run_where_it_lies(_with_nan, value, self._is_absent)

    def _remembered(self, compute: Callable[[ModuleType], PyTree], xp: ModuleType) -> PyTree:
        """Return ``compute(xp)``, which is cached under the name of that method.

        Nothing is cached for ``jax.numpy``, whose values belong to one trace. Draws, influence
        values and the like may cost as much as the bootstrap did, and many intervals and p-values
        share them. ``xp`` is NumPy in an eager call.
        """
        if xp is jnp:
            return compute(xp)
        if compute.__name__ not in self._memory:
            self._memory[compute.__name__] = compute(xp)
        return self._memory[compute.__name__]

    @cached_property
    def _memory(self) -> dict[str, PyTree]:
        """The cache of ``_remembered``. As it is no field, a changed copy starts it anew."""
        return {}


def _with_nan(values: AnyArray, is_absent: AnyArray) -> AnyArray:
    """Do the work of ``_with_absent_as_nan``, in a function that a device compiles once."""
    return namespace(values).where(is_absent, np.nan, values)


def _join_answers(*leaves: AnyArray) -> AnyArray:
    """Join the groups' answers by entries, in a function that a device compiles once."""
    return namespace(leaves).concatenate(leaves, -1)
