"""Say which group or column of a result is best, and how they rank.

Rivals are the groups that differ only in the first column of ``by=``, or with no groups the
columns. An entry is one number of the flattened statistic, and a contest is the set of entries that
compete: the same entry in each of a set of rivals. ``contests`` lists their entries, with the axes
(contest, rival). A gap is the difference of two such entries, treatment less control.

Both answers are read from the gaps' draws, which are their replicates once corrected for a small
sample. So they agree with the intervals of ``against`` and ``pairwise``.
"""

from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.grouping import group_maxima, group_sums
from jaxboot._core.inputs.options import check_level
from jaxboot._core.printing import Interval, Summary, require_one
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import AnyArray, PyTree, is_traced, namespace
from jaxboot._resampling.infer import tails
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.profile import no_gradient
from jaxboot._resampling.result import contrasts
from jaxboot._resampling.result.contrasts import Pair
from jaxboot._resampling.result.questions import DEFAULT, Questioned


class _Rows(NamedTuple):
    """How the table of a decision, which is a ``Best`` or a ``Ranks``, is laid out and labelled."""

    subject: str  # the statistic's name
    layout: Layout  # which gives a flat row of entries the statistic's own shape
    labels: tuple[str, ...]  # of the printed rows, one for each entry
    keys: tuple[tuple[Hashable, ...], ...]  # the rows' pandas index, if there are groups
    index_names: tuple[str | None, ...]  # of that index's levels

    @classmethod
    def of(cls, result: Questioned) -> "_Rows":
        """Copy a result's labels, so that a decision can print itself without that result."""
        index, names = result._index()
        return cls(
            subject=result._name,
            layout=result._layout,
            labels=tuple(result._labels()),
            keys=tuple(index),
            index_names=tuple(names),
        )

    def summary(self, title: str, columns: dict[str, AnyArray]) -> Summary:
        """Return the table of ``Best`` or ``Ranks``, from columns with a value for each entry."""
        table = {name: np.array(column) for name, column in columns.items()}
        return Summary(title, list(self.labels), table, (), None, self.keys, self.index_names)


@entry_points
class Best(Tree):
    """What ``Result.best`` returns. It is a pytree, and prints as a table."""

    _estimate: AnyArray
    _probability: AnyArray
    _expected_loss: AnyArray
    _rows: _Rows = static()
    _lower_is_better: bool

    @property
    def probability(self) -> PyTree:
        """The chance that each is the best of its rivals. A tie is shared."""
        return self._rows.layout.unflatten(self._probability)

    @property
    def expected_loss(self) -> PyTree:
        """How far each falls short of the best on average, in the units of the statistic."""
        return self._rows.layout.unflatten(self._expected_loss)

    def summary(self) -> Summary:
        """A row for each entry, with its estimate, its probability and its expected loss."""
        require_one("summary", runs_now(self) and self._estimate.ndim == 1)
        title = f"The {'lowest' if self._lower_is_better else 'highest'} {self._rows.subject}"
        columns = {"estimate": self._estimate, "probability": self._probability}
        return self._rows.summary(title, columns | {"expected_loss": self._expected_loss})

    def __repr__(self) -> str:
        return repr(self.summary()) if _is_printable(self._estimate) else object.__repr__(self)


def _is_printable(values: object) -> bool:
    """Tell whether these are the concrete values of one result, and not a trace or a batch.

    Only those can be shown as a table, and ``repr`` must not raise on the rest.
    """
    return isinstance(values, np.ndarray | jax.Array) and not is_traced(values) and values.ndim == 1


def _contests(result: Questioned, question: str) -> np.ndarray:
    """Return the entries that compete, as (contest, rival).

    A contest with fewer rivals is padded with the number of entries, which is one past the last.
    ``question`` names the user's call, for the error if there are no rivals.
    """
    # Rivals come as the numbers of groups or columns, and each has ``size`` consecutive entries.
    sets = contrasts.rivals(result, question)
    size = contrasts.entries_a_rival(result)
    most_rivals = max(len(rivals) for rivals in sets)
    members = np.full((len(sets), size, most_rivals), result._layout.size, np.int32)
    for i, rivals in enumerate(sets):
        members[i, :, : len(rivals)] = size * np.array(rivals) + np.arange(size)[:, None]
    return members.reshape(-1, most_rivals)


def _entries_of(result: Questioned, pairs: Sequence[Pair]) -> np.ndarray:
    """Return the two entries behind each gap: the controls' in row 0, the treatments' in row 1.

    A pair of rivals has a gap for each of their entries. This lets a decision tell whose win or
    loss each gap's draws show.
    """
    size = contrasts.entries_a_rival(result)
    first_entries = size * np.array(pairs).T
    return (first_entries[..., None] + np.arange(size)).reshape(2, -1).astype(np.int32)


def _in_contests(values: AnyArray, contests: AnyArray) -> AnyArray:
    """Lay out a value for each entry as (contest, rival), with NaN for the padding.

    Rivals can then be compared along one axis, as to find each contest's leader.
    """
    xp = namespace(values, contests)
    padding = xp.full((1, *values.shape[1:]), np.nan, values.dtype)
    return xp.concatenate([values, padding])[contests]


def _by_entry(values: AnyArray, contests: AnyArray, size: int) -> AnyArray:
    """Undo ``_in_contests``: put values back in the order of the ``size`` entries.

    Answers are found by contest, and the user gets them by entry. ``group_sums`` adds each value
    into the bin of its entry, where it is alone. Padding falls in a last bin, which is dropped.
    """
    return group_sums(values.ravel(), contests.ravel(), size + 1)[:size]


def best(result: Questioned, lower_is_better: bool) -> Best:
    """Find each rival's chance of being the best, and its expected loss.

    Each is set against the leader of its contest, which has the best estimate. So with two rivals
    the chance agrees with ``against``.
    """
    mode = Mode.of(result, home=home_of(result._estimate))
    xp = mode.xp
    sign = -1 if lower_is_better else 1
    contests = _contests(result, "best")
    scores = _in_contests(sign * no_gradient(xp.asarray(result._estimate)), contests)
    places = xp.nan_to_num(scores, nan=-np.inf).argmax(1)
    leaders = xp.take_along_axis(xp.asarray(contests), places[:, None], 1)
    if mode.eager:
        pairs = _pairs_with_leaders(result, contests, leaders)
    else:  # a trace cannot know which lead
        pairs = contrasts.all_pairs(result, "best")

    gaps = contrasts.of_pairs(result, pairs, "difference")
    competes = ~xp.isnan(scores)
    # ``_arms`` is set only if the gaps are between independent groups.
    are_paired = gaps._arms is None
    inputs = _entries_of(result, pairs), contests, leaders, competes, sign, are_paired
    # This calls ``_chances_and_losses(table, *inputs)``, on the table of the gaps' draws.
    (chances, losses), _ = gaps._evaluate(_chances_and_losses, DEFAULT, inputs)
    size = result._layout.size
    return Best(
        _estimate=result._estimate,
        _probability=result._delivered(_by_entry(chances, contests, size), mode),
        _expected_loss=result._delivered(_by_entry(losses, contests, size), mode),
        _rows=_Rows.of(result),
        _lower_is_better=lower_is_better,
    )


def _pairs_with_leaders(result: Questioned, contests: AnyArray, leaders: AnyArray) -> list[Pair]:
    """List once each pair of rivals of which one leads some contest, the earlier as control.

    ``best`` needs only these gaps, whose number grows as the rivals do and not as their square.
    """
    leading, others = np.broadcast_arrays(leaders, contests)
    is_pair = (others != leading) & (others < result._layout.size)
    entries = np.sort([leading[is_pair], others[is_pair]], 0)
    rivals = entries // contrasts.entries_a_rival(result)
    return [Pair(*pair) for pair in np.unique(rivals, axis=1).T.tolist()]


def _chances_and_losses(
    table: Table,
    pairs: AnyArray,
    contests: AnyArray,
    leaders: AnyArray,
    competes: AnyArray,
    sign: int,
    are_paired: bool,
) -> tuple[AnyArray, AnyArray]:
    """Return each rival's share of the draws that it wins, and its mean shortfall from the winner.

    Both are (contest, rival). Rivals that tie share a draw, and a draw with a NaN is left out.

    Args:
        table: Holds the draws of the gaps as its ``replicates``, (draw, gap).
        pairs: The control's entry and the treatment's for each gap, as (2, gap).
        leaders: The entry that leads each contest, as (contest, 1).
        competes: False for padding, and for a rival whose estimate is NaN.
        sign: -1 if lower is better, and else 1.
        are_paired: Whether the rivals were resampled together, as columns are.
    """
    xp = namespace(table, leaders)
    _, treatments = pairs
    gap_to_leader = _gaps_to_leaders(pairs, contests, leaders, xp)
    # How far each rival is ahead of its leader, with the axes (contest, rival, draw).
    signs = sign * xp.where(xp.asarray(treatments)[gap_to_leader] == contests, 1, -1)
    scores = signs[..., None] * table.replicates.T[gap_to_leader]
    # A paired rival that equals the leader in every resample is a copy of it, and ties with it.
    # Calibration spreads the draws of their gap, by which it would beat the leader half the time.
    is_no_gap = (table.standard_error == 0) & (table.estimate == 0) & are_paired
    is_copy = xp.asarray(is_no_gap)[gap_to_leader]
    scores = xp.where(((contests == leaders) | is_copy)[..., None], 0, scores)
    scores = xp.where(competes[..., None], scores, -np.inf)

    top = scores.max(1, keepdims=True)
    is_top = scores == top
    is_defined = ~xp.isnan(top)
    shares = is_top / xp.maximum(is_top.sum(1, keepdims=True), 1)
    shortfalls = xp.where(is_top | ~is_defined, 0, top - scores)
    num_draws = is_defined.sum(-1)
    chances = xp.where(competes, shares.sum(-1) / num_draws, np.nan)
    losses = xp.where(competes, shortfalls.sum(-1) / num_draws, np.nan)
    return chances, losses


def _gaps_to_leaders(
    pairs: AnyArray, contests: AnyArray, leaders: AnyArray, xp: ModuleType
) -> AnyArray:
    """Return the number of the gap between each rival and its leader, as (contest, rival).

    What it gives for a leader itself, or for padding, means nothing. With it, each rival's draws
    are looked up among those of the gaps. ``pairs`` holds the two entries of each gap, as (2, gap),
    and ``leaders`` the entry that leads each contest, as (contest, 1).
    """
    controls, treatments = pairs
    nobody = contests.size  # a number that no entry has
    is_leader = group_sums(xp.ones(len(leaders)), leaders[:, 0], nobody + 1) > 0
    # For each gap, the entry that it sets against a leader.
    follower = xp.where(
        is_leader[controls], treatments, xp.where(is_leader[treatments], controls, nobody)
    )
    # An entry follows in at most one gap, so the maximum simply looks that gap up.
    gap_of_entry = group_maxima(xp.arange(len(follower), dtype=float), follower, nobody + 1)
    return xp.maximum(gap_of_entry, 0).astype(np.int32)[contests]


@entry_points
class Ranks(Tree):
    """What ``Result.ranks`` returns. It is a pytree, and prints as a table."""

    _value: AnyArray  # of the statistic
    _gaps: Questioned  # between all pairs of rivals
    _pairs: AnyArray  # the control's entry and the treatment's for each gap, as (2, gap)
    _contests: AnyArray
    _families: Sequence[AnyArray]  # the gaps of each contest
    _rows: _Rows = static()

    @property
    def estimate(self) -> PyTree:
        """The rank of each estimate, from 1 for the largest. Those that tie share the best."""
        return self._rows.layout.unflatten(self._ends(None)[..., 0, :])

    def interval(self, level: float = 0.95) -> Interval:
        """The best and the worst rank that each may have, for all rivals at once.

        One is ruled out of a place only by those that a band over all pairs sets apart from it
        (Mogstad, Romano, Shaikh and Wilhelm, 2024).
        """
        check_level(level)
        ends = self._ends(level)
        return Interval(*(self._rows.layout.unflatten(ends[..., side, :]) for side in range(2)))

    def summary(self, level: float = 0.95) -> Summary:
        """A row for each entry, with its estimate, its rank and the interval of that."""
        require_one("summary", runs_now(self) and self._value.ndim == 1)
        check_level(level)
        low, high = self._ends(level)
        columns = {"estimate": self._value, "rank": self._ends(None)[0], "low": low, "high": high}
        title = f"Ranks by {self._rows.subject}; {100 * level:g}% simultaneous intervals"
        return self._rows.summary(title, columns)

    def __repr__(self) -> str:
        return repr(self.summary()) if _is_printable(self._value) else object.__repr__(self)

    def _ends(self, level: float | None) -> AnyArray:
        """Return each entry's best rank in row 0, and its worst in row 1.

        The best is 1 more than the number of rivals that are surely above it. The worst is the size
        of its contest, less those surely below it. A gap is sure if its band at this ``level``
        excludes 0, or with no level if its estimate is not 0. With no level, row 0 is thus the rank
        of each estimate.
        """
        if self._value.ndim > 1:
            return jax.vmap(lambda ranks: ranks._ends(level))(self)
        mode = Mode.of(self, level, home=home_of(self._value))
        xp = mode.xp
        size = len(self._value)
        value, pairs, contests = map(xp.asarray, (self._value, self._pairs, self._contests))
        if level is None:
            low = high = value[pairs[1]] - value[pairs[0]]
        else:
            # This calls ``_bands`` on the table of the gaps' draws.
            (low, high), _ = self._gaps._evaluate(_bands, DEFAULT, (self._families, level))

        # Each gap is listed twice: as a win for its control, and then as one for its treatment.
        wins = xp.concatenate([high < 0, low > 0]).astype(value.dtype)
        losers, winners = pairs[::-1].ravel(), pairs.ravel()
        num_above = group_sums(wins, losers, size)
        num_below = group_sums(wins, winners, size)
        competes = ~xp.isnan(_in_contests(value, contests))
        contest_sizes = xp.broadcast_to(competes.sum(1, keepdims=True), contests.shape)
        num_rivals = _by_entry(contest_sizes, contests, size)
        ends = xp.where(xp.isnan(value), np.nan, xp.stack([1 + num_above, num_rivals - num_below]))
        return self._gaps._delivered(ends, mode)


def ranks(result: Questioned) -> Ranks:
    """Take the gaps between all pairs of rivals, and sort them into a family for each contest.

    ``Ranks`` keeps these, and reads its intervals from them at whatever level is asked for later.
    """
    pairs = contrasts.all_pairs(result, "ranks")
    contests = _contests(result, "ranks")
    entries = _entries_of(result, pairs)
    contest_numbers = np.indices(contests.shape)[0]
    contest_of_entry = _by_entry(contest_numbers, contests, result._layout.size)
    contest_of_gap = contest_of_entry[entries[0]]
    families = [np.flatnonzero(contest_of_gap == i) for i in np.unique(contest_of_gap)]
    gaps = contrasts.of_pairs(result, pairs, "difference")
    return Ranks(result._estimate, gaps, entries, contests, families, _Rows.of(result))


def _bands(table: Table, families: list[AnyArray], level: float) -> AnyArray:
    """Return the low and the high end of a simultaneous band on the gaps, as (2, gap).

    Each family of gaps, which is those of one contest, gets a band of its own, so that none is
    widened by the others. A rank's interval counts the gaps whose band excludes 0. The ``table``
    holds the gaps' draws, and ``families`` the numbers of each family's gaps.
    """
    xp = namespace(table, families)

    def band(entries: AnyArray) -> AnyArray:
        """Return the band of one family, from the table cut down to these gaps."""
        by_entry = table._replace(rounding=None)  # the only field with no axis of entries
        own = jax.tree.map(lambda x: xp.asarray(x).T[entries].T, by_entry)
        return tails.band(own, level)

    order = xp.concatenate(families).argsort()
    return xp.concatenate([band(family) for family in families], axis=1)[:, order]
