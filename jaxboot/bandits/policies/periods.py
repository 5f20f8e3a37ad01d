"""Keeping the sums of each of the latest periods, so that ``period=`` compares arms within them.

The state's totals stay the plain sums of all rewards. Beside them is a ring of the *open* periods'
sums. A decision *levels* those afresh, which is to remove the differences between the periods' base
rates (``levels.py``), so the order in which views and clicks arrive does not matter. When the ring
is full its oldest period *closes*, and is levelled into *the past*: one more period, which also
holds any rows that came with no period.

The ring is a table with axes (slot, cell, sum), where a *cell* is one arm of one *group* (a
separate bandit), and the sums are a count, a total and a sum of squares of rewards. Periods are
numbered as they first appear, and period ``n`` lies in slot ``1 + n % num_open``. Slot 0 holds the
*adjustment*: what levelling the closed periods has changed in their plain sums. A period is
recognised by its *code*, two 32-bit words made from its label. Sums are stored as two float32
*parts* along a first axis.

``Periods`` holds the ring's ``parts``, the count of periods ``num_seen``, and the ``codes``, where
that of period ``n`` is entry ``n % REMEMBERED``. ``Policy`` calls ``learn`` for an update with
``period=``, ``levelled`` before it decides, and ``merge_periods`` to pool states.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.wide import in_float64, integers_as_words
from jaxboot._core.inputs.labels import numbered, read_labels
from jaxboot._core.types import AnyArray, Data, Numbers, PyTree, Shape, is_traced, namespace
from jaxboot.bandits.policies import learning, levels
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.prior import Sums
from jaxboot.bandits.policies.state import Periods, State, is_on_host
from jaxboot.bandits.policies.totals import join_totals, split_totals

REMEMBERED = 4096  # so many codes are kept, lest a closed period be taken for a new one
_NO_PERIOD = 2**31  # both words of a code that is not in use
# The ring has about so many cells over all its slots, within these limits on the open periods.
_CELLS_OF_ALL_OPEN = 2**17
_FEWEST_OPEN = 4
_MOST_OPEN = 512

# The largest reward in the units of the sums, whether any may be negative, and the number of arms.
Scale = tuple[float, bool, int]


def learn(
    policy: RewardModel,
    argument: PolicyArgument,
    state: State,
    feedback: Feedback,
    period: Data,
    shape: Shape,
) -> State:
    """Add feedback to the totals, and to the sums of the periods that ``period`` labels it with.

    ``shape`` is that of the user's ``arms``, before they were flattened. Rows of a closed period
    are an error. Under a trace, or if they replace rewards, they are counted as rejected instead.

    A row of feedback is ignored if its ``where`` is false, and its ``replaces`` is an earlier
    reward that it corrects. ``argument`` is the policy in the form that a compiled update takes.
    """
    scale = _scale_of(policy)
    if state._periods is None:
        state = state._replace(_periods=_empty(policy))
    for label, code, rows in _by_period(feedback, period, shape):
        periods: PyTree = state._periods
        xp = namespace(periods, code, state._totals)
        num_open = _num_open(policy, periods)
        is_closed = _is_closed(periods, code, num_open)
        if rows.replaces is not None:
            is_new = _number_of(periods, code) == periods.num_seen
            if not is_traced(is_new) and is_new:
                raise ValueError(
                    f"replaces= is for rewards that were logged, but the period {label!r} has "
                    "none. Give each the period of its view, in the same form."
                )
            is_closed = is_closed | is_new  # which a trace counts as rejected
        if is_traced(is_closed) or is_closed:
            if rows.replaces is None and not is_traced(is_closed):
                raise ValueError(
                    f"The period {label!r} is closed: this state keeps only the latest "
                    f"{num_open:,} apart. Give rows in the order of their "
                    "periods, or use longer periods."
                )
            wanted = xp.ones(len(rows.arms), bool) if rows.where is None else rows.where
            rejected = (wanted & is_closed).sum(dtype=np.int32)
            state = state._replace(num_rejected=state.num_rejected + rejected)
            rows = rows._replace(where=wanted & ~is_closed)
        learnt = learning.learn(policy, argument, state, rows)
        recorded = _run(_recorded, scale, periods, code, state._totals, learnt._totals)
        state = learnt._replace(_periods=recorded)
    return state


def levelled(policy: RewardModel, state: State) -> AnyArray:
    """Return the totals to decide from: the state's, as if all periods had one base rate.

    A bandit shifts its traffic as it learns, so the plain totals would favour an arm that was shown
    mostly in good periods.
    """
    return _run(_levelled, _scale_of(policy), state._periods, state._totals)


def merge_periods(
    policy: RewardModel, pooled: State, states: tuple[State, ...], base: State | None
) -> State:
    """Return ``pooled``, which is the sum of ``states``, with a ring that merges all of theirs.

    The states have learnt apart, as on several servers. Open periods are matched by their codes. If
    all states began from ``base``, it counts once.
    """
    if is_traced(states, base):
        raise TypeError("States with periods are merged outside jit.")
    terms = [(1, state) for state in states]
    if base is not None:
        terms.append((1 - len(states), base))
    terms = [(factor, state) for factor, state in terms if state._periods is not None]
    rings = [(factor, jax.device_get(state._periods)) for factor, state in terms]
    closed = _closed_codes(policy, [ring for _, ring in rings])
    adjustment, open_sums = _add_rings(policy, rings)
    if base is not None and base._periods is not None and closed & open_sums.keys():
        # Once the base's ring is full, a shard's new period closes one that is open in the base.
        # The others open it too, with no rows, and so close the same one.
        new = _unknown_to(rings[-1][1], open_sums)
        rings = [(factor, _opened(policy, state, new)) for factor, state in terms]
        closed = _closed_codes(policy, [ring for _, ring in rings])
        adjustment, open_sums = _add_rings(policy, rings)
    if closed & open_sums.keys():
        raise ValueError(
            "A period that is open in one of these states has closed in another, so they cannot be "
            "compared within it. Merge the shards in every period, or use longer periods."
        )

    num_open = max(_num_open(policy, ring) for _, ring in rings)
    return _with_new_ring(policy, pooled, num_open, closed, adjustment, open_sums)


def with_room_for(policy: RewardModel, state: State, num_cells: int) -> State:
    """Close the oldest periods, if the ring would be far too large with so many cells.

    ``with_arms`` calls this before a catalogue grows, since every slot grows with it.
    """
    num_open = _default_num_open(num_cells)
    if state._periods is None or _num_open(policy, state._periods) <= 2 * num_open:
        return state
    ring = jax.device_get(state._periods)
    closed = _closed_codes(policy, [ring])
    return _with_new_ring(policy, state, num_open, closed, *_add_rings(policy, [(1, ring)]))


def _with_new_ring(
    policy: RewardModel,
    state: State,
    num_open: int,
    closed: set[tuple],
    adjustment: Numbers,
    open_sums: dict[tuple, AnyArray],
) -> State:
    """Return the state with a ring of ``num_open`` slots, which is rebuilt from these pieces.

    It starts from the past alone, and records each open period as if it had just been learnt.
    """
    periods = _empty(policy, num_open, sorted(closed))
    periods.parts[:, : policy._num_cells] = split_totals(adjustment)
    before = split_totals(join_totals(np.asarray(state._totals)) - sum(open_sums.values()))
    for code, sums in open_sums.items():
        after = split_totals(join_totals(before) + sums)
        words = np.array(code, np.uint32)
        periods = _run(_recorded, _scale_of(policy), periods, words, before, after)
        before = after
    return state._replace(_periods=periods)


def _unknown_to(ring: Periods, codes: Iterable[tuple]) -> list[tuple]:
    """Return those of the codes whose periods this ring has not seen, in their order."""
    return [code for code in codes if _number_of(ring, np.array(code, np.uint32)) == ring.num_seen]


def _opened(policy: RewardModel, state: State, codes: Iterable[tuple]) -> Periods:
    """Return the state's ring after it has opened, with no rows, each period that it lacks."""
    ring, totals = jax.device_get((state._periods, state._totals))
    for code in _unknown_to(ring, codes):
        ring = _run(_recorded, _scale_of(policy), ring, np.array(code, np.uint32), totals, totals)
    return ring


def _closed_codes(policy: RewardModel, rings: list[Periods]) -> set[tuple]:
    """Return the codes of the periods that any of these rings remembers as closed.

    A merge refuses a period that is closed in one state and open in another, and goes on
    remembering the rest, so that their late rows are still refused.
    """
    closed = set()
    for ring in rings:
        oldest_remembered = max(ring.num_seen - REMEMBERED, 0)
        oldest_open = ring.num_seen - _num_open(policy, ring)
        for number in range(oldest_remembered, oldest_open):
            closed.add(tuple(ring.codes[number % REMEMBERED]))
    closed.discard((_NO_PERIOD, _NO_PERIOD))  # of a slot that an earlier merge left empty
    return closed


def _add_rings(
    policy: RewardModel, rings: list[tuple[int, Periods]]
) -> tuple[Numbers, dict[tuple, AnyArray]]:
    """Add up (coefficient, ring) pairs. Return the adjustment, and each open code's sums.

    A merge builds its ring from these, which have axes (cell, sum). A coefficient is 1 for a state,
    and negative for the base that the states would otherwise count several times.
    """
    adjustment: Numbers = 0
    open_sums: dict[tuple, AnyArray] = {}
    for coefficient, ring in rings:
        table = coefficient * _table(ring, policy._num_cells)
        num_open = _num_open(policy, ring)
        adjustment = adjustment + table[0]
        for number in range(max(ring.num_seen - num_open, 0), ring.num_seen):
            code = tuple(ring.codes[number % REMEMBERED])
            open_sums[code] = open_sums.get(code, 0) + table[1 + number % num_open]
    open_sums.pop((_NO_PERIOD, _NO_PERIOD), None)  # of a slot that an earlier merge left empty
    return adjustment, open_sums


def _scale_of(policy: RewardModel) -> Scale:
    """Return what levelling needs to know of the policy, and raise if it takes no periods.

    ``_level`` splits the cells into groups by the number of arms, and hands the rest to the fit,
    which caps means at the largest reward and shifts rewards that may be negative.
    """
    if (scale := policy._scale_for_periods()) is None:
        raise TypeError(
            f"{type(policy).__name__} takes no period=; Thompson does. With contexts or features, "
            "give the period features of its own."
        )
    return *scale, policy.num_arms


def _empty(policy: RewardModel, num_open: int | None = None, closed: PyTree = ()) -> Periods:
    """Return a ring with no sums, which remembers the latest of the ``closed`` codes.

    A state gets one with its first period, and a merge starts from one. By default it holds as many
    open periods as the budget of cells allows.
    """
    cells = policy._num_cells
    # Half of the codes are left for the periods that follow.
    closed = closed[-REMEMBERED // 2 :]
    num_open = num_open or _default_num_open(cells)
    codes = np.full((REMEMBERED, 2), _NO_PERIOD, np.uint32)
    codes[: len(closed)] = np.reshape(closed, (-1, 2))
    # A period is closed by those that follow it, so a ringful of blank ones follows these.
    num_seen = len(closed) + num_open if closed else 0
    parts = np.zeros((2, (1 + num_open) * cells, 3), np.float32)
    return Periods(parts, codes, np.array(num_seen, np.int32))


def _default_num_open(num_cells: int) -> int:
    """Return how many open periods the budget of cells allows."""
    return min(max(_CELLS_OF_ALL_OPEN // num_cells, _FEWEST_OPEN), _MOST_OPEN)


def _num_open(policy: RewardModel, periods: PyTree) -> int:
    """Return how many periods the ring can hold open at once.

    That is every slot but the adjustment's. It is read from the ring's shape, since a loaded or
    merged ring need not have the default size.
    """
    return periods.parts.shape[1] // policy._num_cells - 1


def _by_period(
    feedback: Feedback, period: Data, shape: Shape
) -> Iterator[tuple[Data, AnyArray, Feedback]]:
    """Yield each period's label, code and rows. Whole numbers and dates come in rising order.

    ``period`` is one label, or one for each decision of an update whose arms had this ``shape``. A
    decision gives one row of feedback for each arm that it showed, and its rows lie together.

    ``learn`` records one period at a time, and the order decides which is the oldest, and so closes
    first. A traced period has the label None.
    """
    if is_traced(period):
        yield None, _traced_code(period), feedback
        return
    if not len(feedback.arms):
        return
    if np.ndim(period) == 0:
        label = period.item() if isinstance(period, jax.Array) else period
        labels = read_labels("period", [label], 1)
    else:
        num_decisions = shape[0] if shape else 1
        labels = read_labels("period", period, num_decisions)
    if feedback.where is not None and not is_traced(feedback.where):
        # The label of a decision that is wholly ignored may be anything, and opens no period.
        is_wanted = np.reshape(feedback.where, (len(labels), -1)).any(1)
        if not is_wanted.any():
            return
        wanted_rows = is_wanted.repeat(len(feedback.arms) // len(labels))
        feedback = jax.tree.map(itemgetter(wanted_rows), feedback)
        labels = labels[is_wanted]
    # Distinct labels are numbered as they first appear. A decision's rows all take its number.
    period_of_label, first_places, *_ = numbered("period", labels)
    period_of_row = period_of_label.repeat(len(feedback.arms) // len(labels))
    names = [_plain(labels[place]) for place in first_places]
    order = list(range(len(names)))
    if len(set(map(type, names))) == 1 and not isinstance(names[0], str):
        order.sort(key=names.__getitem__)
    for number in order:
        rows = feedback
        if len(names) > 1:
            rows = jax.tree.map(itemgetter(period_of_row == number), feedback)
        yield names[number], _code_of(names[number]), rows


def _traced_code(period: AnyArray) -> AnyArray:
    """Return the code of a traced integer, which is its high and its low word as an int64.

    It equals what ``_code_of`` gives that number, so a period is the same inside and outside
    ``jit``.
    """
    if np.shape(period) or period.dtype.kind not in "iu":
        raise TypeError("A traced period must be one whole number, for all the rows.")
    return integers_as_words(period)[::-1]


def _plain(label: Data) -> int | datetime | str:
    """Bring a label to one form, in which a day is the same period however it was held.

    Its code is made from this form, so 3.0 matches 3, and a date matches its midnight.
    """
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
    """Return a label's code: a whole number's own two words, or those of a hash of any other.

    A state holds only arrays, so it keeps this in place of the label. The hash is the same in every
    process, which lets saved and merged states agree on their periods.
    """
    if not isinstance(label, int):
        label = int.from_bytes(hashlib.blake2b(str(label).encode(), digest_size=8).digest())
    return np.array(divmod(label % 2**64, 2**32), np.uint32)


def _number_of(periods: Periods, code: AnyArray) -> Numbers:
    """Return the number of the period with this code. A new one gets the next, ``num_seen``.

    The number gives the period's slot in the ring, and tells whether it has closed.
    """
    xp = namespace(periods, code)
    is_own = (periods.codes[:, 0] == code[0]) & (periods.codes[:, 1] == code[1])
    place = (is_own * np.arange(REMEMBERED, dtype=np.int32)).max()
    # The codes wrap round, so the number is recovered from how many periods have come since.
    age = (periods.num_seen - 1 - place) % REMEMBERED
    return xp.where(is_own.any(), periods.num_seen - 1 - age, periods.num_seen)


def _is_closed(periods: PyTree, code: AnyArray, num_open: int) -> AnyArray:
    """Tell whether this period has left the ring, so that no more rows can be added to it.

    Its sums are then folded into the past, so ``learn`` refuses its rows or counts them as
    rejected.
    """
    return _number_of(periods, code) < periods.num_seen - num_open


def _run(function: Callable[..., PyTree], scale: Scale, *arrays: PyTree) -> PyTree:
    """Return ``function(scale, *arrays)`` in float64: by NumPy on the host, or else compiled.

    Levelling and recording are written once for both. NumPy spares a call outside ``jit`` any
    compilation.
    """
    if is_on_host(arrays):
        return function(scale, *jax.device_get(arrays))
    return _in_jax(function, scale, arrays)


@kernel("function", "scale")
def _in_jax(function: Callable[..., PyTree], scale: Scale, arrays: PyTree) -> PyTree:
    """Do the compiled half of ``_run``: one program for each function and scale, with x64 on."""
    return in_float64(partial(function, scale))(*arrays)


def _table(periods: Periods, num_cells: int) -> AnyArray:
    """Return the ring's sums in float64, with axes (slot, cell, sum).

    Levelling and merging work on this form, and not on the stored parts.
    """
    return join_totals(periods.parts).reshape(-1, num_cells, 3)


def _past(table: AnyArray, totals: AnyArray) -> AnyArray:
    """Return the sums of the past: the totals less the open periods', plus the adjustment.

    Levelling treats them as one more period. ``totals`` and the result have axes (cell, sum).
    """
    xp = namespace(table)
    plain = totals - table[1:].sum(0)
    # If all rows lie in open periods the difference is 0, but for the rounding of 48-bit sums.
    is_only_rounding = abs(plain) < 1e-12 * xp.abs(totals)
    return xp.where(is_only_rounding, 0, plain) + table[0]


def _level(scale: Scale, by_period: AnyArray) -> AnyArray:
    """Level sums with axes (period, cell, sum) into one set, with axes (cell, sum).

    The result is each arm's sums as if every period had had the average base rate. Decisions are
    made from it, and a closing period is folded into the past by it.
    """
    xp = namespace(by_period)
    top, is_signed, num_arms = scale
    by_group = by_period.reshape(len(by_period), -1, num_arms, 3)
    sums = Sums(*xp.moveaxis(by_group, -1, 0))
    return xp.stack(levels.levelled(sums, top, is_signed), -1).reshape(-1, 3)


def _levelled(scale: Scale, periods: Periods, parts: AnyArray) -> AnyArray:
    """Level the past and the open periods together. ``parts`` holds the state's plain totals.

    This is the array work of ``levelled``. The result is stored as the totals are, with axes (part,
    cell, sum), so that a policy decides from it in their place.
    """
    xp = namespace(parts)
    table = _table(periods, parts.shape[1])
    by_period = xp.concatenate([_past(table, join_totals(parts))[None], table[1:]])
    if xp is np:  # most of a ring is usually empty
        by_period = by_period[: 1 + periods.num_seen]
    return split_totals(_level(scale, by_period))


def _recorded(
    scale: Scale, periods: Periods, code: AnyArray, before: AnyArray, after: AnyArray
) -> Periods:
    """Return the ring, with the totals' change from ``before`` to ``after`` credited to a period.

    A new period takes the slot of the oldest, which closes if the ring is full.

    An update is first added to the plain totals, and this then keeps the ring in step. Both totals
    have axes (part, cell, sum).
    """
    xp = namespace(before)
    num_cells = before.shape[1]
    parts = periods.parts.reshape(2, -1, num_cells, 3)
    num_open = parts.shape[1] - 1
    number = _number_of(periods, code)
    is_new = number == periods.num_seen
    slot = 1 + number % num_open
    slot_sums = join_totals(parts[:, slot])
    adjustment = join_totals(parts[:, 0])

    closes = is_new & (number >= num_open)
    if xp is not np or closes:  # a trace cannot branch, so it always levels and then selects
        past = _past(_table(periods, num_cells), join_totals(before))
        new_past = _level(scale, xp.stack([past, slot_sums]))
        adjustment += xp.where(closes, new_past - past - slot_sums, 0)
    slot_sums = xp.where(is_new, 0, slot_sums) + (join_totals(after) - join_totals(before))

    by_slot = _with_entry(parts.swapaxes(0, 1), slot, split_totals(slot_sums))
    parts = _with_entry(by_slot, 0, split_totals(adjustment)).swapaxes(0, 1)
    codes = _with_entry(periods.codes, number % REMEMBERED, code)
    return Periods(parts.reshape(2, -1, 3), codes, periods.num_seen + is_new.astype(np.int32))


def _with_entry(array: AnyArray, place: Numbers, entry: AnyArray) -> AnyArray:
    """Return a copy of a NumPy or JAX array, with ``array[place] = entry``.

    ``_recorded`` runs in either library, and must leave the old state's ring as it was.
    """
    if isinstance(array, jax.Array):
        return array.at[place].set(entry)
    changed = array.copy("K")
    changed[place] = entry
    return changed
