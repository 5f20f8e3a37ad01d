"""Which group or column is best, and how they rank. Both are read from their contrasts' draws."""

from collections.abc import Hashable, Sequence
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
from jaxboot._resampling.infer.profile import constant
from jaxboot._resampling.result import contrasts
from jaxboot._resampling.result.contrasts import Pair
from jaxboot._resampling.result.questions import DEFAULT, Questioned


class _Rows(NamedTuple):
    """How a decision's table is laid out and labelled."""

    subject: str
    layout: Layout
    labels: tuple[str, ...]
    keys: tuple[tuple[Hashable, ...], ...]
    index_names: tuple[str | None, ...]

    @classmethod
    def of(cls, result: Questioned) -> "_Rows":
        index, names = result._index()
        return cls(
            result._name, result._layout, tuple(result._labels()), tuple(index), tuple(names)
        )

    def summary(self, title: str, columns: dict[str, AnyArray]) -> Summary:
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
    return isinstance(values, np.ndarray | jax.Array) and not is_traced(values) and values.ndim == 1


def _contests(result: Questioned, question: str) -> np.ndarray:
    """Return the entries that compete, a row a contest, padded with the number of entries."""
    sets, size = contrasts.rivals(result, question), _entries_a_rival(result)
    members = np.full((len(sets), size, max(map(len, sets))), result._layout.size, np.int32)
    for own, rows in zip(sets, members, strict=True):
        rows[:, : len(own)] = size * np.array(own) + np.arange(size)[:, None]
    return members.reshape(-1, members.shape[-1])


def _entries_a_rival(result: Questioned) -> int:
    return 1 if result._groups is None else result._each.size


def _entries_of(result: Questioned, pairs: Sequence[Pair]) -> np.ndarray:
    """Return the control's entry behind each entry of the pairs' contrast, and the treatment's."""
    size = _entries_a_rival(result)
    return (size * np.array(pairs).T[..., None] + np.arange(size)).reshape(2, -1).astype(np.int32)


def _in_contests(values: AnyArray, contests: AnyArray) -> AnyArray:
    """Lay the entries out by contest, with NaN for the padding."""
    xp = namespace(values, contests)
    return xp.concatenate([values, xp.full((1, *values.shape[1:]), np.nan, values.dtype)])[contests]


def _by_entry(values: AnyArray, contests: AnyArray, size: int) -> AnyArray:
    return group_sums(values.ravel(), contests.ravel(), size + 1)[:size]


def best(result: Questioned, lower_is_better: bool) -> Best:
    """Set each rival against the one that leads, so that two of them agree with ``against``."""
    mode, sign = Mode.of(result, home=home_of(result._estimate)), -1 if lower_is_better else 1
    xp, contests = mode.xp, _contests(result, "best")
    scores = _in_contests(sign * constant(xp.asarray(result._estimate)), contests)
    places = xp.nan_to_num(scores, nan=-np.inf).argmax(1)
    leaders = xp.take_along_axis(xp.asarray(contests), places[:, None], 1)
    if mode.eager:
        leading, others = np.broadcast_arrays(leaders, contests)
        is_pair = (others != leading) & (others < result._layout.size)
        ends = np.sort([leading[is_pair], others[is_pair]], 0) // _entries_a_rival(result)
        pairs = [Pair(*pair) for pair in np.unique(ends, axis=1).T.tolist()]
    else:  # a trace cannot know which lead
        pairs = contrasts.all_pairs(result, "best")
    gaps = contrasts.of_pairs(result, pairs, "difference")
    inputs = (
        _entries_of(result, pairs),
        contests,
        leaders,
        ~xp.isnan(scores),
        sign,
        gaps._arms is None,
    )
    found, _ = gaps._evaluate(_chances_and_losses, DEFAULT, inputs)
    columns = (_by_entry(values, contests, result._layout.size) for values in found)
    delivered = (result._delivered(values, mode) for values in columns)
    return Best(result._estimate, *delivered, _Rows.of(result), lower_is_better)  # type: ignore[call-arg, arg-type]


def _chances_and_losses(
    table: Table,
    pairs: AnyArray,
    contests: AnyArray,
    leaders: AnyArray,
    competes: AnyArray,
    sign: int,
    are_paired: bool,
) -> tuple[AnyArray, AnyArray]:
    xp, (controls, treatments), size = namespace(table, leaders), pairs, contests.size
    is_leader = group_sums(xp.ones(len(leaders)), leaders[:, 0], size + 1) > 0
    # Find for each entry the contrast that sets it against its leader, and which way round.
    follower = xp.where(
        is_leader[controls], treatments, xp.where(is_leader[treatments], controls, size)
    )
    numbers = group_maxima(xp.arange(len(follower), dtype=float), follower, size + 1)
    chosen = xp.maximum(numbers, 0).astype(np.int32)[contests]
    signs = sign * xp.where(xp.asarray(treatments)[chosen] == contests, 1, -1)
    scores = signs[..., None] * table.replicates.T[chosen]
    # The leader's copies tie with it. Set against it alone, each would beat it half the time.
    is_copy = xp.asarray((table.standard_error == 0) & (table.estimate == 0) & are_paired)[chosen]
    scores = xp.where(((contests == leaders) | is_copy)[..., None], 0, scores)
    scores = xp.where(competes[..., None], scores, -np.inf)

    top = scores.max(1, keepdims=True)
    is_top, is_defined = scores == top, ~xp.isnan(top)
    shares = is_top / xp.maximum(is_top.sum(1, keepdims=True), 1)
    losses = xp.where(is_top | ~is_defined, 0, top - scores)
    count = is_defined.sum(-1)
    chances, losses = (xp.where(competes, x.sum(-1) / count, np.nan) for x in (shares, losses))
    return chances, losses


@entry_points
class Ranks(Tree):
    """What ``Result.ranks`` returns. It is a pytree, and prints as a table."""

    _value: AnyArray  # of the statistic
    _gaps: Questioned  # between all pairs of rivals
    _pairs: AnyArray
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
        """Return the best and the worst ranks. With no level, those that the estimates allow."""
        if self._value.ndim > 1:
            return jax.vmap(lambda ranks: ranks._ends(level))(self)
        mode = Mode.of(self, level, home=home_of(self._value))
        xp, size = mode.xp, len(self._value)
        value, pairs, contests = map(xp.asarray, (self._value, self._pairs, self._contests))
        if level is None:
            low = high = value[pairs[1]] - value[pairs[0]]
        else:
            low, high = self._gaps._evaluate(_bands, DEFAULT, (self._families, level))[0]
        wins = xp.concatenate([high < 0, low > 0]).astype(value.dtype)
        num_above = group_sums(wins, pairs[::-1].ravel(), size)
        num_below = group_sums(wins, pairs.ravel(), size)
        competes = ~xp.isnan(_in_contests(value, contests))
        num_rivals = _by_entry(competes.sum(1, keepdims=True) + 0 * contests, contests, size)
        ends = xp.where(xp.isnan(value), np.nan, xp.stack([1 + num_above, num_rivals - num_below]))
        return self._gaps._delivered(ends, mode)


def ranks(result: Questioned) -> Ranks:
    pairs, contests = contrasts.all_pairs(result, "ranks"), _contests(result, "ranks")
    entries, numbers = _entries_of(result, pairs), np.indices(contests.shape)[0]
    contest_of_gap = _by_entry(numbers, contests, result._layout.size)[entries[0]]
    families = [np.flatnonzero(contest_of_gap == i) for i in np.unique(contest_of_gap)]
    gaps = contrasts.of_pairs(result, pairs, "difference")
    return Ranks(result._estimate, gaps, entries, contests, families, _Rows.of(result))


def _bands(table: Table, families: list[AnyArray], level: float) -> AnyArray:
    """Return a band for each contest apart, so that none is widened by the others."""
    xp = namespace(table, families)

    def band(entries: AnyArray) -> AnyArray:
        own = jax.tree.map(lambda x: xp.asarray(x).T[entries].T, table._replace(rounding=None))
        return tails.band(own, level)

    order = xp.concatenate(families).argsort()
    return xp.concatenate([*map(band, families)], axis=1)[:, order]
