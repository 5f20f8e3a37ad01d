"""Which rows a stream has seen, so that none is counted twice, and what has gone wrong in a trace.

An ``Accumulator`` bootstraps rows that arrive in batches, or *chunks*, which together are a
*stream*. Its *state* keeps only their weighted sums and a ledger. A *shard* is a state that sees
some of the rows, and is later merged with the others.

A row's random weight is keyed by its number or by its id. Numbered rows are recorded as *spans* of
numbers, which must not overlap. Ids may repeat, so there the ledger keeps only a digest of the
first chunk of each shard, its *origin*, which catches a shard that is merged twice.

An eager call refuses a *fault* at once. A trace cannot, so there the ledger notes it, and the
result is NaN or is refused when it is asked for.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.inputs.labels import check_one_spelling
from jaxboot._core.inputs.options import require
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace

# An id may come as the number 7 or as the text "7". A stream must keep to one of the two.
SPELLINGS = "number", "numeral"
FAULTS = {
    "values": "A traced batch had a missing, infinite or invalid value outside its padding.",
    "groups": "A traced by= had a label that is not from 0 to num_groups - 1.",
    "keys": "These shards were made with different keys. Give them all one key.",
    "ids": "Give ids with every chunk of every shard, or with none.",
    "spellings": "ids came both as numbers and as numbers written as text.",
    "origins": "Two of these shards began with the same chunk, so they overlap.",
    "spans": "Some rows were seen twice, so the shards overlap. Give each shard its own first_row, "
    "or key the weights by ids.",
}


class Ledger(NamedTuple):
    """The record of the rows that one state has seen.

    Each array holds 64-bit integers. Under a trace none changes its shape.
    """

    next_row: Numbers
    # Each row holds a first row number, an end just past the last, and how many of the numbers
    # between them are taken. That is all of them, unless shards took turns.
    spans: Numbers
    origins: Numbers  # with ids, two words that digest each shard's first chunk; else zeros
    spellings: Numbers  # whether ids have come in each of the ``SPELLINGS``
    num_omitted: Numbers  # the rows left out for missing values, in all or for each column
    faults: Numbers  # whether each of the ``FAULTS`` has been met

    @classmethod
    def blank(cls, next_row: Count = 0) -> "Ledger":
        """Return the ledger of no rows.

        A new state and each batch start from it. It has one empty span and one empty origin, since
        a trace can fill those in but cannot add any.
        """
        return cls(
            next_row,
            spans=np.zeros((1, 3), np.int64),
            origins=np.zeros((1, 2), np.int64),
            spellings=np.zeros(len(SPELLINGS), np.int64),
            num_omitted=np.zeros((), np.int64),
            faults=np.zeros(len(FAULTS), np.int64),
        )

    @property
    def has_ids(self) -> Flag:
        """Whether the rows came with ids, whose first chunk has then left an origin.

        Later chunks then leave none, and intervals count clusters and not rows.
        """
        return self.origins.any()

    def requiring(self, **conditions: Flag) -> "Ledger":
        """Refuse, or under a trace note, each of the named faults whose condition does not hold.

        Each keyword is a key of ``FAULTS``. ``require`` raises on a concrete false, and otherwise
        returns its flag.
        """
        faults = self.faults
        for name, holds in conditions.items():
            is_named = np.array([name == fault for fault in FAULTS])
            has_failed = 1 - require(holds, FAULTS[name])
            faults = faults | (is_named * has_failed)
        return self._replace(faults=faults)

    def check(self) -> None:
        """Refuse a concrete ledger that has noted a fault.

        An eager ``result`` or ``save`` calls this, to raise the error that an earlier trace could
        not.
        """
        self.requiring(**dict(zip(FAULTS, self.faults == 0, strict=True)))


def joined(a: Ledger, b: Ledger) -> Ledger:
    """Return the ledger of the rows of both, and refuse or note any sign that they overlap.

    Eagerly, every span and origin is kept. A trace must keep the shapes of ``a``. So it covers all
    the spans with one, and keeps the origins of ``a`` or, if it has none, the first of ``b``. Every
    update and every merge comes through here.
    """
    xp = namespace(a, b)
    spellings = a.spellings | b.spellings
    spans = xp.concatenate([a.spans, b.spans])
    if xp is np:
        check_one_spelling("ids", np.compress(spellings, SPELLINGS))
        spans = disjoint_spans(spans)
        origins: AnyArray = np.concatenate([a.origins, b.origins])
        origins = origins[origins.any(1)] if origins.any() else a.origins
    else:
        spans = xp.zeros_like(a.spans).at[0].set(_hull(spans))
        origins = xp.where(a.has_ids, a.origins, b.origins[:1])
    is_repeated = (a.origins[:, None] == b.origins[None]).all(-1).any() & a.has_ids
    firsts, ends, counts = spans.T
    next_row = xp.maximum(a.next_row, b.next_row)
    num_omitted = a.num_omitted + b.num_omitted
    both = Ledger(next_row, spans, origins, spellings, num_omitted, a.faults | b.faults)
    return both.requiring(
        ids=~(counts.any() & origins.any()),  # rows have numbers or ids, and never a mixture
        spellings=~spellings.all(),
        origins=~is_repeated,
        spans=(counts <= ends - firsts).all() & _have_room(a.spans, b.spans),
    )


def _have_room(ours: AnyArray, theirs: AnyArray) -> Flag:
    """Tell whether each pair of a span of ours and one of theirs has numbers for all its rows.

    If two spans hold more rows than there are numbers from the start of one to the end of the
    other, some row was counted twice, and ``joined`` has a fault. Both arguments have a row of
    (first, end, count) for each span.
    """
    xp = namespace(ours, theirs)
    first, end, count = ours.T[..., None]
    other_first, other_end, other_count = theirs.T
    room = xp.maximum(end, other_end) - xp.minimum(first, other_first)
    return (count + other_count <= room).all()


def _hull(spans: AnyArray) -> AnyArray:
    """Return one span for all of these. If it has more rows than numbers, some rows repeat.

    A trace keeps it in their place, since its ledger cannot grow. Empty spans are ignored.
    """
    xp = namespace(spans)
    firsts, ends, counts = spans.T
    end = xp.where(counts > 0, ends, 0).max()
    first = xp.where(counts > 0, firsts, end).min()
    return xp.stack([first, end, counts.sum()])


def disjoint_spans(spans: AnyArray) -> np.ndarray:
    """Join the concrete spans that touch, and refuse any that must share a row.

    This keeps a ledger short, since consecutive batches become one span. The spans are rows of
    (first, end, count), and come back sorted.
    """
    disjoint: list[list[int]] = []
    for first, end, count in sorted(spans[spans[:, 2] != 0].tolist()):
        if not disjoint or first > disjoint[-1][1]:
            disjoint.append([first, end, count])
            continue
        earlier_first, earlier_end, earlier_count = disjoint.pop()
        joint_end = max(earlier_end, end)
        joint_count = earlier_count + count
        if joint_count > joint_end - earlier_first:
            raise ValueError(FAULTS["spans"].replace("Some rows were", f"Row {first:,} was"))
        disjoint.append([earlier_first, joint_end, joint_count])
    return np.array(disjoint or [[0, 0, 0]], np.int64)
