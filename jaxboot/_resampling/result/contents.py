"""What a result holds, and how its entries are grouped and named."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.placement import for_pickle, run_where_it_lies
from jaxboot._core.printing import some_of
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.traits import Traits
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.stack import unstack


class Arms(Tree):
    """The independent groups that a result compares."""

    groups: Any  # the result that holds them all
    controls: tuple[int, ...] = static()  # for each comparison, the numbers of its two groups
    treatments: tuple[int, ...] = static()

    @property
    def entries(self) -> np.ndarray:
        """Those of the controls in row 0, and those of the treatments in row 1."""
        size = self.groups._each.size
        firsts = size * np.array([self.controls, self.treatments], np.int32)
        return (firsts[..., None] + np.arange(size, dtype=np.int32)).reshape(2, -1)


class Inherited(NamedTuple):
    """Draws that are a function of another result's draws, and need no calibration of their own."""

    draws: AnyArray
    tails: Tails
    applies: OptionalArray = None  # to which entries, unless to all
    is_curved: OptionalArray = (
        None  # of those of ``map``, which are no straight line of their source
    )


class Streamed(NamedTuple):
    """All that is known of rows that were not kept."""

    traits: Traits
    num_rows: AnyArray  # a row for each group, with those of each metric or of all


class Sides(NamedTuple):
    """What a contrast sets against each other. Each array has rows for control and treatment."""

    counts: AnyArray
    values: AnyArray


class Replicated(Tree):
    """Flat arrays, with a last axis for the statistic's entries."""

    _estimate: AnyArray
    _replicates: AnyArray
    _standard_error: AnyArray
    _num_undefined: AnyArray
    _samples: tuple[Sample, ...]
    _group_seeds: AnyArray  # of the calibration's random numbers
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    _effect: str | None = static()
    _name: str
    bayesian: bool
    _groups: Groups | None = static()
    _streamed: Streamed | None
    _sides: Sides | None
    _arms: Arms | None
    _inherited: Inherited | None
    _baseline: OptionalArray  # the estimate as the replicates measure it, unless from 0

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
    def _effect_of_samples(self) -> str | None:
        """How its samples' values combine. Those of a paired contrast hold the effect already."""
        return None if self._arms is None else self._effect

    @property
    def _is_inherited(self) -> AnyArray:
        """For each entry, whether its draws are a function of another result's."""
        inherited = self._inherited
        if inherited is None or inherited.applies is None:
            return np.full(self._layout.size, inherited is not None)
        return inherited.applies

    @property
    def _is_of_quantiles(self) -> bool:
        return bool(self._samples and self._samples[0].statistic._quantile_levels)

    @property
    def _parts(self) -> list[tuple[Sample, ...]]:
        """The samples behind each group. Without ``by=`` there is one group."""
        if self._groups is None:
            return [self._samples]
        if self._is_stack:
            each = zip(*(unstack(stack, self._has_samples) for stack in self._samples), strict=True)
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
    def _has_samples(self) -> np.ndarray:
        """For each group, whether it could be resampled."""
        return np.array([1] if self._groups is None else self._groups.num_samples) > 0

    @property
    def _is_absent(self) -> np.ndarray:
        """For each entry, whether its group could not be resampled, or lacks its metric."""
        if self._groups is None:
            return np.zeros(self._layout.size, bool)
        absent = np.repeat(~self._has_samples, self._each.size)
        absent[list(self._groups.lacking)] = True
        return absent

    def _entry_labels(self) -> list[str]:
        return list(self._entry_names or self._each.names(self._name))

    @property
    def _entry_names(self) -> tuple[str, ...] | None:
        """The names of the columns, if there is an entry for each."""
        names = self._column_names or ()
        shapes = self._layout.shapes
        is_flat = len(shapes) == 1 or not any(shapes)
        return names if is_flat and len(names) == self._each.size else None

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

    def _blanked(self, value: AnyArray) -> AnyArray:
        """Put NaN in each entry that is absent."""
        if self._groups is None or (all(self._groups.num_samples) and not self._groups.lacking):
            return value
        return run_where_it_lies(_with_nan, value, self._is_absent)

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


def _with_nan(values: AnyArray, is_absent: AnyArray) -> AnyArray:
    return namespace(values).where(is_absent, np.nan, values)


def _side_by_side(*leaves: AnyArray) -> AnyArray:
    return namespace(leaves).concatenate(leaves, -1)
