"""The state of an accumulator, and how two states become one.

An accumulator bootstraps rows that arrive in batches, and keeps a state in place of them. A *shard*
is a state that sees some of the rows, and is later merged with the others.

A state has three pieces. Its ``Schema`` describes the columns and the groups. Its ``Ledger``
records which rows it has seen. Its ``Part`` holds the weighted sums of the statistic's *terms*
(such as x and x²) for each resample, with the *frame*: the centre and scale in which the terms were
taken.

A *metric* is one column, for a statistic that treats each column apart. If the metrics have missing
values, or *gaps*, in different rows, each needs a total weight and a frame of its own. The sums are
then said to be *by metric*.

JAX narrows 64-bit arrays unless x64 mode is on. So a state stores each such number as a pair of
32-bit *words*, and is opened only inside ``run_wide``, which computes in 64 bits. That is NumPy for
concrete arrays, and otherwise a trace with x64 on.

The statistic is a ``Moment``, a function of those sums, which have axes (1 + resample, group,
term). The data's own come first, and the last term is the total weight. Groups are those of
``by=``, and ``groups.keys`` has a tuple of labels for each.
"""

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
    """What the rows look like, as far as is known yet.

    It is the static part of a state. It fixes the layout of the sums, and lets a later batch or
    another shard be checked against the rows that are gone.
    """

    # The shape of one row of each array of the data, or None before any batch has shown it.
    column_shapes: tuple[Shape, ...] | None = None
    column_names: tuple[str, ...] | None = None
    all_columns: tuple[str, ...] = ()  # the names in all the data's tables and Series, in turn
    by_metric: bool = False  # whether gaps have given each metric a total weight of its own
    groups: Groups | None = None

    @property
    def num_groups(self) -> int:
        """The length of the sums' axis of groups. With no ``by=``, all rows are one group."""
        return 1 if self.groups is None else len(self.groups.keys)

    @property
    def example(self) -> list[np.ndarray]:
        """A row of ones for each array of the data, to stand in where only shapes matter."""
        return [np.ones((1, *shape)) for shape in self.column_shapes or ()]

    def moment(self, statistic: Moment) -> Moment:
        """Return the statistic in the form whose terms are summed.

        By metric, that is a wrapper which leaves out each metric's gaps, and has one more term that
        counts the entries that are present.
        """
        return by_metric(statistic) if self.by_metric else statistic

    def arguments(self) -> list[AnyArray]:
        """Return one example row of each array that ``self.moment(statistic)`` takes.

        By metric, the data is followed by flags that say which entries are present. They let the
        shapes of the terms and of the frame be found with no real rows.
        """
        if self.by_metric:
            return [*self.example, present_entries(self.example)]
        return [*self.example]

    def term_shapes(self, statistic: Moment) -> tuple[Shape, ...]:
        """Return the shape of each of the terms that one row adds to the sums.

        The sums hold the terms flattened side by side, and are split again by these shapes.
        """
        return self.moment(statistic)._term_shapes(*self.arguments())

    def shape_of_sums(self, statistic: Moment, num_resamples: int) -> Shape:
        """Return the shape of a part's sums, whose axes are (resample, group, term).

        The data's own sums take one more row, and the total weight one more column. A new state's
        zeros have this shape, and a loaded file is checked against it.
        """
        width = 1 + sum(map(math.prod, self.term_shapes(statistic)))
        return 1 + num_resamples, self.num_groups, width

    def joined(self, other: "Schema") -> "Schema":
        """Return the schema of the rows of both. Columns that disagree are refused.

        An update or a merge needs it, since either side may know names, gaps or groups that the
        other has not met. What one side does not yet know, it takes from the other.
        """
        for name in "column_shapes", "column_names":
            ours = getattr(self, name)
            theirs = getattr(other, name)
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
    """List the groups of both in sorted order, unless either has an order of its own.

    Batches may bring different groups, and their merged sums need a place for each. Labels that mix
    text with numbers are refused, since 7 and "7" would count as two groups.
    """
    if a is None or b is None or a.keys == b.keys:
        return a or b
    if len(a.columns) != len(b.columns):
        raise ValueError(f"by= has {len(b.columns)} columns, but had {len(a.columns)} before.")
    keys = list(dict.fromkeys(a.keys + b.keys))
    for labels in zip(*keys, strict=True):
        check_one_spelling("by", spellings_of(labels))
        if len({isinstance(label, str) for label in labels}) > 1:
            raise TypeError("by= holds text in some chunks, and other labels in others.")
    are_sorted = all(list(side.keys) == sorted(side.keys) for side in (a, b))
    return a._replace(keys=tuple(sorted(keys) if are_sorted else keys))


class Accumulated(Tree):
    """What an ``Accumulator`` has seen. It is a pytree, whose size does not grow with the rows.

    Its 64-bit numbers are held as pairs of words, so that no transformation can round them.
    """

    stream: AnyArray  # the words of the random key, from which every weight is hashed
    _ledger: Ledger
    _part: Part | None  # None until a batch, or ``like=``, gives the sums a shape
    owner: tuple[tuple[str, Hashable], ...] = static()  # the settings of its ``Accumulator``
    schema: Schema = static(default=Schema())
    has_own_numbers: bool = False  # whether a trace gave each shard its first row

    @property
    def num_rows(self) -> Count:
        """How many rows have been counted. Under a trace it is a float."""
        if self._part is None:
            return 0
        pieces = run_wide(_num_rows, self._part.sums)
        if is_traced(pieces):
            return pieces.sum(-1)
        return pieces.astype(np.int64).sum(-1).tolist()

    @property
    def next_row(self) -> Count:
        """The number that the next row will have, unless ``first_row`` gives another."""
        return from_words(np.asarray(self._ledger.next_row), np.int64).tolist()

    def going_on_from(self, next_row: AnyArray) -> "Accumulated":
        """Return the state with another number for its next row, given as a pair of words.

        A merge keeps the larger of two next rows, but an update must go on from the end of its own
        batch, and a new state from the user's ``first_row``.
        """
        return self._replace(_ledger=self._ledger._replace(next_row=next_row))

    def opened(self) -> tuple[Ledger, Part | None]:
        """Return the ledger in int64 and the part in float64, to be added to, finished or saved.

        Call this inside ``run_wide``.
        """
        seen = jax.tree.map(lambda words: from_words(words, np.int64), self._ledger)
        part = jax.tree.map(lambda words: from_words(words, FLOAT64), self._part)
        return seen, part

    def holding(self, seen: Ledger, part: Part | None) -> "Accumulated":
        """Return the state with this 64-bit ledger and part in place of its own.

        This is the inverse of ``opened``. Call it inside ``run_wide``. By metric, the frame is
        broadcast to a value for each metric, so that its shape does not change in a later merge.
        """
        if self.schema.by_metric and part is not None:  # each metric may come to have its own frame
            zeros = np.zeros(metric_shape(self.schema.example))
            part = part._replace(frame=jax.tree.map(lambda leaf: leaf + zeros, part.frame))
        return self._replace(
            _ledger=jax.tree.map(lambda values: as_words(values, np.int64), seen),
            _part=jax.tree.map(lambda values: as_words(values, FLOAT64), part),
        )


def _num_rows(sums: AnyArray) -> AnyArray:
    """Return the number of rows in a part, from its sums as pairs of words.

    The count is the data's own total weight, over all groups. Float32 holds whole numbers only up
    to 2**24, so it comes back as two that add up to it, along a last axis. A trace with x64 off
    could not return one float64. The ``sums`` have axes (..., resample, group, term, word).
    """
    count = from_words(sums[..., 0, :, -1, :], FLOAT64).sum(-1)
    remainder = count % 2**24
    return namespace(sums).stack([count - remainder, remainder], -1).astype(np.float32)


def merge_states(statistic: Moment, a: Accumulated, b: Accumulated) -> Accumulated:
    """Return the state of the rows of both.

    This serves ``Accumulator.merge``, and also an update, which makes its batch a state first.
    States with other keys or columns, or with rows in common, are refused, though a trace can only
    note a fault of keys or rows in the ledger.
    """
    schema = a.schema.joined(b.schema)
    only_one_has_groups = (a.schema.groups is None) != (b.schema.groups is None)
    if a.schema.column_shapes and b.schema.column_shapes and only_one_has_groups:
        raise ValueError(
            "Give by= with every chunk of every shard, or with none. If init(like=) has fixed the "
            "state's shapes, the Accumulator needs num_groups too."
        )
    # The ledgers are joined in a call of their own. The sums may be added on a device, in a
    # compiled program that could not raise an error.
    seen = run_wide(_joined_ledgers, a._ledger, b._ledger, a.stream, b.stream)
    both = a._replace(schema=schema)
    part = run_wide(_added_parts, statistic, both, a, b)
    return both._replace(_ledger=seen, _part=part)


def _joined_ledgers(a: Ledger, b: Ledger, our_stream: AnyArray, their_stream: AnyArray) -> Ledger:
    """Join two ledgers that are stored as words. Their states must share a random key.

    Sums that were weighted under different keys belong to different resamples. Other keys, or rows
    seen twice, raise an error or, under a trace, are noted in the ledger.
    """
    ours, theirs = jax.tree.map(lambda words: from_words(words, np.int64), (a, b))
    have_one_key = (our_stream == their_stream).all()
    seen = ledger.joined(ours.requiring(keys=have_one_key), theirs)
    return jax.tree.map(lambda values: as_words(values, np.int64), seen)


def _added_parts(statistic: Moment, both: Accumulated, *states: Accumulated) -> Part | None:
    """Add the sums of two ``states``, laid out in the schema of ``both``.

    The part comes back stored as words, or as None if neither state has one.
    """
    schema = both.schema
    parts = []
    for state in states:
        _, part = state.opened()
        if part is not None:
            parts.append(_in_schema(statistic, part, state.schema, schema))
    if not parts:
        return None
    total = parts[0]
    if len(parts) == 2:
        total = partial_sums.add(schema.moment(statistic), schema.term_shapes(statistic), *parts)
    # Only the part's conversion to words is wanted here, so any ledger will do.
    return both.holding(Ledger.blank(), total)._part


def _in_schema(statistic: Moment, part: Part, old: Schema, new: Schema) -> Part:
    """Give the sums a place for each metric's total and for each group that ``new`` has.

    Two parts can be added only in one layout, so a merge first brings each from its own schema,
    ``old``, to the joint one.
    """
    if new.by_metric and not old.by_metric:
        part = partial_sums.with_metric_totals(
            old.term_shapes(statistic), new.term_shapes(statistic), part
        )
    if old.groups is None or new.groups is None or old.groups.keys == new.groups.keys:
        return part
    places = {key: place for place, key in enumerate(old.groups.keys)}
    order = np.array([places.get(key, len(places)) for key in new.groups.keys])
    # Each group that the part has not met takes its numbers from a last group of zeros.
    pad = namespace(part).pad
    sums = pad(part.sums, ((0, 0), (0, 1), (0, 0)))[:, order]
    tallies = pad(part.tallies, ((0, 1), (0, 0), (0, 0)))[order]
    return Part(part.frame, sums, tallies)
