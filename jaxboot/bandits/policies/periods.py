"""``period=``: each of the latest periods keeps its own sums, so that arms are compared within it.

The state's totals stay the plain sums of all rewards. Beside them is a ring of the open periods'
sums, and a decision levels those afresh, so the order in which views and clicks arrive does not
matter. When the ring is full its oldest period closes, and is levelled into *the past*: one more
period, which also holds any rows that came with no period. The first place of the table holds what
that levelling has changed.
"""

import hashlib
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.inputs.labels import numbered, read_labels
from jaxboot._core.types import AnyArray, Data, Numbers, PyTree, Shape, is_traced, namespace
from jaxboot.bandits.policies import learning, levels
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.prior import Sums
from jaxboot.bandits.policies.state import Periods, State, is_on_host
from jaxboot.bandits.policies.totals import join, split

REMEMBERED = 4096  # periods, so that rows of a closed one are not taken for a new one
_NO_PERIOD = 2**31  # as both words of a code
_FEWEST_OPEN, _MOST_OPEN, _CELLS_OF_ALL_OPEN = 4, 512, 2**17

# The largest reward in the units of the sums, whether any may be negative, and the number of arms.
Scale = tuple[float, bool, int]


def learn(
    policy: RewardModel,
    argument: Argument,
    state: State,
    feedback: Feedback,
    period: Data,
    shape: Shape,
) -> State:
    """Add feedback, whose arms had this shape, to the totals and to its periods' own sums."""
    scale = _scale_of(policy)
    if state._periods is None:
        state = state._replace(_periods=_empty(policy))
    for label, code, rows in _by_period(feedback, period, shape):
        periods, xp = state._periods, namespace(state._periods, code, state._totals)
        is_closed = _is_closed(periods, code, _num_open(policy, periods))
        if is_traced(is_closed) or is_closed:
            if rows.replaces is None and not is_traced(is_closed):
                raise ValueError(
                    f"The period {label!r} is closed: this state keeps only the latest "
                    f"{_num_open(policy, periods):,} apart. Give rows in the order of their "
                    "periods, or use longer periods."
                )
            wanted = xp.ones(len(rows.arms), bool) if rows.where is None else rows.where
            rejected = (wanted & is_closed).sum(dtype=np.int32)
            state = state._replace(num_rejected=state.num_rejected + rejected)
            rows = rows._replace(where=wanted & ~is_closed)
        learnt = learning.learn(policy, argument, state, rows)
        state = learnt._replace(
            _periods=_run(_recorded, scale, periods, code, state._totals, learnt._totals)
        )
    return state


def levelled(policy: RewardModel, state: State) -> AnyArray:
    """Return totals in which every period has the same level."""
    return _run(_levelled, _scale_of(policy), state._periods, state._totals)


def merged(
    policy: RewardModel, pooled: State, states: tuple[State, ...], base: State | None
) -> State:
    """Give the ``pooled`` totals of some states the sums of all their periods."""
    if is_traced(states, base):
        raise TypeError("States with periods are merged outside jit.")
    shards = [(1, jax.device_get(x._periods)) for x in states if x._periods is not None]
    if base is not None and base._periods is not None:
        shards.append((1 - len(states), jax.device_get(base._periods)))
    closed = {
        tuple(own.codes[number % REMEMBERED])
        for _, own in shards
        for number in range(
            max(own.num_seen - REMEMBERED, 0), own.num_seen - _num_open(policy, own)
        )
    }
    by_code: dict[tuple, AnyArray] = {}
    changes: Numbers = 0
    for share, own in shards:
        table, size = share * _table(own, policy._num_cells), _num_open(policy, own)
        changes = changes + table[0]
        for number in range(max(own.num_seen - size, 0), own.num_seen):
            code = tuple(own.codes[number % REMEMBERED])
            by_code[code] = by_code.get(code, 0) + table[1 + number % size]
    blank = _NO_PERIOD, _NO_PERIOD  # the places that an earlier merge left empty
    closed.discard(blank)
    by_code.pop(blank, None)
    if closed & by_code.keys():
        raise ValueError(
            "A period that is open in one of these states has closed in another, so they cannot be "
            "compared within it. Merge the shards in every period, or use longer periods."
        )
    periods = _empty(policy, max(_num_open(policy, own) for _, own in shards), sorted(closed))
    periods.parts[:, : policy._num_cells] = split(changes)
    totals = split(join(np.asarray(pooled._totals)) - sum(by_code.values()))
    for code, sums in by_code.items():
        before, totals = totals, split(join(totals) + sums)
        periods = _run(
            _recorded, _scale_of(policy), periods, np.array(code, np.uint32), before, totals
        )
    return pooled._replace(_periods=periods)


def _scale_of(policy: RewardModel) -> Scale:
    if (scale := policy._scale_for_periods()) is None:
        raise TypeError(
            f"{type(policy).__name__} takes no period=; Thompson does. With contexts or features, "
            "give the period features of its own."
        )
    return *scale, policy.num_arms


def _empty(policy: RewardModel, num_open: int | None = None, closed: PyTree = ()) -> Periods:
    """Return a ring with no sums, which remembers the ``closed`` periods."""
    cells, closed = policy._num_cells, closed[-REMEMBERED // 2 :]
    num_open = num_open or min(max(_CELLS_OF_ALL_OPEN // cells, _FEWEST_OPEN), _MOST_OPEN)
    codes = np.full((REMEMBERED, 2), _NO_PERIOD, np.uint32)
    codes[: len(closed)] = np.reshape(closed, (-1, 2))
    count = np.array(len(closed) + num_open * bool(closed), np.int32)
    return Periods(np.zeros((2, (1 + num_open) * cells, 3), np.float32), codes, count)


def _num_open(policy: RewardModel, periods: PyTree) -> int:
    return periods.parts.shape[1] // policy._num_cells - 1


def _by_period(
    feedback: Feedback, period: Data, shape: Shape
) -> Iterator[tuple[Data, AnyArray, Feedback]]:
    """Give each period's label, code and rows. Periods that can be ordered come in their order."""
    if is_traced(period):
        if np.shape(period) or period.dtype.kind not in "iu":
            raise TypeError("A traced period must be one whole number, for all the rows.")
        high = -(period < 0).astype(np.int32) if period.dtype.itemsize < 8 else period >> 32
        yield None, namespace(period).stack([x.astype(np.uint32) for x in (high, period)]), feedback
        return
    if not len(feedback.arms):
        return
    is_one = np.ndim(period) == 0
    one = period.item() if is_one and isinstance(period, jax.Array) else period
    labels = read_labels("period", [one] if is_one else period, 1 if is_one else (shape or (1,))[0])
    of_row, first_rows, *_ = numbered("period", labels)
    of_entry = of_row.repeat(len(feedback.arms) // len(labels))
    names = [_plain(labels[row]) for row in first_rows]
    are_ordered = len(set(map(type, names))) == 1 and not isinstance(names[0], str)
    for number in sorted(range(len(names)), key=names.__getitem__ if are_ordered else None):
        rows = (
            feedback if len(names) == 1 else jax.tree.map(itemgetter(of_entry == number), feedback)
        )
        yield names[number], _code_of(names[number]), rows


def _plain(label: Data) -> int | datetime | str:
    """Bring a label to one form, in which a day is the same period however it was held."""
    if isinstance(label, np.datetime64):
        label = label.astype("datetime64[us]")
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, datetime):
        moment = label.astimezone(UTC) if label.tzinfo else label
        return datetime.combine(moment.date(), moment.time())
    if isinstance(label, date):
        return datetime(label.year, label.month, label.day)
    is_whole = isinstance(label, int | float) and label % 1 == 0
    return int(label) if is_whole else str(label)


def _code_of(label: int | datetime | str) -> np.ndarray:
    """Return two words. A whole number's are its own, as they are when it is traced."""
    if not isinstance(label, int):
        label = int.from_bytes(hashlib.blake2b(str(label).encode(), digest_size=8).digest())
    return np.array(divmod(label % 2**64, 2**32), np.uint32)


def _number_of(periods: Periods, code: AnyArray) -> Numbers:
    """Return how many periods came before this one, which for a new one is all of them."""
    xp = namespace(periods, code)
    is_own = (periods.codes[:, 0] == code[0]) & (periods.codes[:, 1] == code[1])
    place = (is_own * np.arange(REMEMBERED, dtype=np.int32)).max()
    age = (periods.num_seen - 1 - place) % REMEMBERED
    return xp.where(is_own.any(), periods.num_seen - 1 - age, periods.num_seen)


def _is_closed(periods: PyTree, code: AnyArray, num_open: int) -> AnyArray:
    return _number_of(periods, code) < periods.num_seen - num_open


def _run(function: Callable[..., PyTree], scale: Scale, *arrays: PyTree) -> PyTree:
    """Call a function of float64 sums: in NumPy if the arrays are on the host."""
    if is_on_host(arrays):
        return function(scale, *jax.device_get(arrays))
    return _in_jax(function, scale, arrays)


@kernel("function", "scale")
def _in_jax(function: Callable[..., PyTree], scale: Scale, arrays: PyTree) -> PyTree:
    return in_float64(partial(function, scale))(*arrays)


def _table(periods: Periods, num_cells: int) -> AnyArray:
    return join(periods.parts).reshape(-1, num_cells, 3)


def _past(table: AnyArray, totals: AnyArray) -> AnyArray:
    """Return the sums that lie in no open period. What is only the rounding of the others is 0."""
    plain = totals - table[1:].sum(0)
    return (
        namespace(table).where(abs(plain) < 1e-12 * namespace(table).abs(totals), 0, plain)
        + table[0]
    )


def _level(scale: Scale, by_period: AnyArray) -> AnyArray:
    xp, (top, is_signed, num_arms) = namespace(by_period), scale
    sums = Sums(*xp.moveaxis(by_period.reshape(len(by_period), -1, num_arms, 3), -1, 0))
    return xp.stack(levels.levelled(sums, top, is_signed), -1).reshape(-1, 3)


def _levelled(scale: Scale, periods: Periods, parts: AnyArray) -> AnyArray:
    xp, table = namespace(parts), _table(periods, parts.shape[1])
    by_period = xp.concatenate([_past(table, join(parts))[None], table[1:]])
    if xp is np:  # most of a ring is usually empty
        by_period = by_period[: 1 + periods.num_seen]
    return split(_level(scale, by_period))


def _recorded(
    scale: Scale, periods: Periods, code: AnyArray, before: AnyArray, after: AnyArray
) -> Periods:
    """Credit a period with a change in the totals. A new one takes the place of the oldest."""
    xp, num_cells = namespace(before), before.shape[1]
    parts = periods.parts.reshape(2, -1, num_cells, 3)
    num_open, number = parts.shape[1] - 1, _number_of(periods, code)
    is_new, place = number == periods.num_seen, 1 + number % num_open
    own, changes = join(parts[:, place]), join(parts[:, 0])
    closes = is_new & (number >= num_open)
    if xp is not np or closes:
        past = _past(_table(periods, num_cells), join(before))
        changes += xp.where(closes, _level(scale, xp.stack([past, own])) - past - own, 0)
    own = xp.where(is_new, 0, own) + (join(after) - join(before))
    parts = _with_entry(parts.swapaxes(0, 1), place, split(own))
    parts = _with_entry(parts, 0, split(changes)).swapaxes(0, 1)
    codes = _with_entry(periods.codes, number % REMEMBERED, code)
    return Periods(parts.reshape(2, -1, 3), codes, periods.num_seen + is_new.astype(np.int32))


def _with_entry(array: AnyArray, place: Numbers, entry: AnyArray) -> AnyArray:
    if isinstance(array, jax.Array):
        return array.at[place].set(entry)
    changed = array.copy("K")
    changed[place] = entry
    return changed
