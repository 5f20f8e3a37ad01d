"""Which rows a stream has seen, so that none is counted twice, and what has gone wrong in a trace.

An eager call refuses a fault at once. A trace cannot, so there the ledger notes it, and the result
is NaN or is refused when it is asked for.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.inputs.labels import check_one_spelling
from jaxboot._core.inputs.options import require
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace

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
    """Each array holds 64-bit integers. Under a trace none changes its shape."""

    next_row: Numbers
    # Each is a first row number, an end, and how many numbers between them are taken. That is all
    # of them, unless shards took turns.
    spans: Numbers
    origins: Numbers  # with ids, two words that digest each shard's first chunk; else zeros
    spellings: Numbers  # whether ids have come in each of the ``SPELLINGS``
    num_omitted: Numbers  # rows, or those of each metric
    faults: Numbers  # whether each of the ``FAULTS`` has been met

    @classmethod
    def blank(cls, next_row: Count = 0) -> "Ledger":
        shapes = (1, 3), (1, 2), len(SPELLINGS), (), len(FAULTS)
        return cls(next_row, *(np.zeros(shape, np.int64) for shape in shapes))

    @property
    def has_ids(self) -> Flag:
        return self.origins.any()

    def requiring(self, **conditions: Flag) -> "Ledger":
        """Refuse, or under a trace note, each of the named faults whose condition does not hold."""
        faults = self.faults
        for name, holds in conditions.items():
            is_named = np.array([name == fault for fault in FAULTS])
            faults = faults | (is_named * (1 - require(holds, FAULTS[name])))
        return self._replace(faults=faults)

    def check(self) -> None:
        """Refuse a concrete ledger that has noted a fault."""
        self.requiring(**dict(zip(FAULTS, self.faults == 0, strict=True)))


def joined(a: Ledger, b: Ledger) -> Ledger:
    """Return the ledger of the rows of both."""
    xp, spellings = namespace(a, b), a.spellings | b.spellings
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
    next_row, num_omitted = xp.maximum(a.next_row, b.next_row), a.num_omitted + b.num_omitted
    return Ledger(next_row, spans, origins, spellings, num_omitted, a.faults | b.faults).requiring(
        ids=~(counts.any() & origins.any()),
        spellings=~spellings.all(),
        origins=~is_repeated,
        spans=(counts <= ends - firsts).all(),
    )


def _hull(spans: AnyArray) -> AnyArray:
    """Return one span for all of these. If it has more rows than numbers, some rows repeat."""
    xp, (firsts, ends, counts) = namespace(spans), spans.T
    end = xp.where(counts > 0, ends, 0).max()
    return xp.stack([xp.where(counts > 0, firsts, end).min(), end, counts.sum()])


def disjoint_spans(spans: AnyArray) -> np.ndarray:
    """Join the concrete spans that touch, and refuse any that must share a row."""
    disjoint: list[list[int]] = []
    for first, end, count in sorted(spans[spans[:, 2] != 0].tolist()):
        if not disjoint or first > disjoint[-1][1]:
            disjoint.append([first, end, count])
            continue
        start, stop, earlier = disjoint.pop()
        if earlier + count > max(stop, end) - start:
            raise ValueError(FAULTS["spans"].replace("Some rows were", f"Row {first:,} was"))
        disjoint.append([start, max(stop, end), earlier + count])
    return np.array(disjoint or [[0, 0, 0]], np.int64)
