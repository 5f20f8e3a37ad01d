"""The state of an accumulator, and how two states become one."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.wide import as_words, from_words, run_wide
from jaxboot._core.inputs.labels import check_one_spelling, spellings_of
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import FLOAT64, AnyArray, Count, Shape, is_traced, namespace
from jaxboot._resampling.sample.data import check_columns_agree
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.sample.missing import present_entries
from jaxboot._resampling.stream import ledger, partial_sums
from jaxboot._resampling.stream.ledger import Ledger
from jaxboot._resampling.stream.partial_sums import Part
from jaxboot.stats import Moment, by_metric, metric_shape


class Schema(NamedTuple):
    """What the rows look like, as far as is known yet."""

    column_shapes: tuple[Shape, ...] | None = None
    column_names: tuple[str, ...] | None = None
    all_columns: tuple[str, ...] = ()  # as in a ``Source``
    by_metric: bool = False  # whether gaps have given each metric a total weight of its own
    groups: Groups | None = None

    @property
    def num_groups(self) -> int:
        return 1 if self.groups is None else len(self.groups.keys)

    @property
    def example(self) -> list[np.ndarray]:
        """One row of each array."""
        return [np.ones((1, *shape)) for shape in self.column_shapes or ()]

    def moment(self, statistic: Moment) -> Moment:
        """Return the statistic in the form whose terms are summed."""
        return by_metric(statistic) if self.by_metric else statistic

    def arguments(self) -> list[AnyArray]:
        """Return one row of the arguments of that form."""
        return [*self.example, present_entries(self.example)] if self.by_metric else [*self.example]

    def term_shapes(self, statistic: Moment) -> tuple[Shape, ...]:
        return self.moment(statistic)._term_shapes(*self.arguments())

    def shape_of_sums(self, statistic: Moment, num_resamples: int) -> Shape:
        width = 1 + sum(map(math.prod, self.term_shapes(statistic)))
        return 1 + num_resamples, self.num_groups, width

    def joined(self, other: "Schema") -> "Schema":
        """Return the schema of the rows of both, unless they do not belong together."""
        for name in "column_shapes", "column_names":
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours and theirs and ours != theirs:
                raise ValueError(f"The columns differ from the earlier ones: {theirs}, not {ours}.")
        check_columns_agree("These rows and the earlier ones", other.all_columns, self.all_columns)
        return Schema(
            self.column_shapes or other.column_shapes,
            self.column_names or other.column_names,
            self.all_columns or other.all_columns,
            self.by_metric or other.by_metric,
            _all_groups(self.groups, other.groups),
        )


def _all_groups(a: Groups | None, b: Groups | None) -> Groups | None:
    """List the groups of both in sorted order, unless either has an order of its own."""
    if a is None or b is None or a.keys == b.keys:
        return a or b
    if len(a.columns) != len(b.columns):
        raise ValueError(f"by= has {len(b.columns)} columns, but had {len(a.columns)} before.")
    keys = list(dict.fromkeys(a.keys + b.keys))
    for labels in zip(*keys, strict=True):
        check_one_spelling("by", spellings_of(labels))
    are_sorted = all(list(side.keys) == sorted(side.keys) for side in (a, b))
    return a._replace(keys=tuple(sorted(keys) if are_sorted else keys))


class Accumulated(Tree):
    """What an ``Accumulator`` has seen. It is a pytree, whose size does not grow with the rows.

    Its 64-bit numbers are held as pairs of words, so that no transformation can round them.
    """

    stream: AnyArray
    _ledger: Ledger
    _part: Part | None
    owner: tuple[tuple[str, Hashable], ...] = static()
    schema: Schema = static(default=Schema())
    has_own_numbers: bool = False  # whether a trace gave each shard its first row

    @property
    def num_rows(self) -> Count:
        """How many rows have been counted. Under a trace it is a float."""
        if self._part is None:
            return 0
        pieces = run_wide(_num_rows, self._part.sums)
        return pieces.sum(-1) if is_traced(pieces) else pieces.astype(np.int64).sum(-1).tolist()

    @property
    def next_row(self) -> Count:
        """The number that the next row will have, unless ``first_row`` gives another."""
        return from_words(np.asarray(self._ledger.next_row), np.int64).tolist()

    def going_on_from(self, next_row: AnyArray) -> "Accumulated":
        """Return it with another number for its next row, given as a pair of words."""
        return self._replace(_ledger=self._ledger._replace(next_row=next_row))

    def opened(self) -> tuple[Ledger, Part | None]:
        """Return the 64-bit contents. Call this inside ``run_wide``."""
        seen = jax.tree.map(lambda words: from_words(words, np.int64), self._ledger)
        return seen, jax.tree.map(lambda words: from_words(words, FLOAT64), self._part)

    def holding(self, seen: Ledger, part: Part | None) -> "Accumulated":
        """Return it with other contents. Call this inside ``run_wide``."""
        if self.schema.by_metric and part is not None:  # each metric may come to have its own frame
            zeros = np.zeros(metric_shape(self.schema.example))
            part = part._replace(frame=jax.tree.map(lambda leaf: leaf + zeros, part.frame))
        return self._replace(
            _ledger=jax.tree.map(lambda values: as_words(values, np.int64), seen),
            _part=jax.tree.map(lambda values: as_words(values, FLOAT64), part),
        )


def _num_rows(sums: AnyArray) -> AnyArray:
    """Return the count as two float32 numbers that add up to it."""
    count = from_words(sums[..., 0, :, -1, :], FLOAT64).sum(-1)
    parts = [count - count % 2**24, count % 2**24]
    return namespace(sums).stack(parts, -1).astype(np.float32)


def merged(statistic: Moment, a: Accumulated, b: Accumulated) -> Accumulated:
    """Return the state of the rows of both."""
    schema = a.schema.joined(b.schema)
    if a._part and b._part and (a.schema.groups is None) != (b.schema.groups is None):
        raise ValueError("Give by= with every chunk of every shard, or with none.")
    # The ledgers go apart from the sums, which may be on a device, where nothing can be refused.
    seen = run_wide(_joined_ledgers, a._ledger, b._ledger, a.stream, b.stream)
    both = a._replace(schema=schema)
    return both._replace(_ledger=seen, _part=run_wide(_added_parts, statistic, both, a, b))


def _joined_ledgers(a: Ledger, b: Ledger, our_stream: AnyArray, their_stream: AnyArray) -> Ledger:
    a, b = jax.tree.map(lambda words: from_words(words, np.int64), (a, b))
    seen = ledger.joined(a.requiring(keys=(our_stream == their_stream).all()), b)
    return jax.tree.map(lambda values: as_words(values, np.int64), seen)


def _added_parts(statistic: Moment, both: Accumulated, *states: Accumulated) -> Part | None:
    schema = both.schema
    parts = [
        _in_schema(statistic, part, state.schema, schema)
        for state in states
        if (part := state.opened()[1]) is not None
    ]
    if len(parts) == 2:
        parts = [partial_sums.add(schema.moment(statistic), schema.term_shapes(statistic), *parts)]
    return both.holding(Ledger.blank(), parts[0])._part if parts else None


def _in_schema(statistic: Moment, part: Part, old: Schema, new: Schema) -> Part:
    """Give the sums a place for each metric's total and for each group that ``new`` has."""
    if new.by_metric and not old.by_metric:
        part = partial_sums.with_metric_totals(old.term_shapes(statistic), part)
    if old.groups is None or new.groups is None or old.groups.keys == new.groups.keys:
        return part
    places = {key: place for place, key in enumerate(old.groups.keys)}
    with_an_empty_group = namespace(part).pad(part.sums, ((0, 0), (0, 1), (0, 0)))
    order = np.array([places.get(key, len(places)) for key in new.groups.keys])
    return part._replace(sums=with_an_empty_group[:, order])
