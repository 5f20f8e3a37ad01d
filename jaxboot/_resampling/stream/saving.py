"""An accumulator's state as the named arrays of a file. docs/scaling.md gives the format.

An accumulator bootstraps rows that arrive in batches. Its state holds their weighted sums for each
resample, and is saved so that a later process can go on from it or merge it. A *shard* is one of
several states that are to be merged.

A file's *members* are ``stream``, which holds the random key; ``fields``, which holds the schema
(the columns and groups) and the ledger (the rows seen) as JSON; and ``part_0``, ``part_1`` and so
on. Those are the leaves of the frame (the centre and scale of the data), the weighted sums, and
last the tallies of rows and outcomes.

The ledger's *spans* are runs of row numbers, as (first, end, count). With ids it has *origins*
instead, which are digests of each shard's first batch, and *spellings*, which say whether ids came
as numbers or as text. Empty spans and origins, which only keep a trace's shapes, are not saved.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxboot._core import archive
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.types import PyTree
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.stream import tallies
from jaxboot._resampling.stream.ledger import SPELLINGS, Ledger, disjoint_spans
from jaxboot._resampling.stream.partial_sums import Part, totals_of
from jaxboot._resampling.stream.state import Accumulated, Schema
from jaxboot.stats import Moment, metric_shape

FORMAT = 5
LAST_ROW = 2**62  # the largest ``first_row``, which leaves an int64 room to count on from it
# What a file of an earlier format stands for, in the fields that it lacks.
_FIELDS_SINCE: dict[int, dict[str, Any]] = {
    2: {"by_metric": False},
    3: {"all_columns": [], "id_spellings": []},
    4: {"groups": None},
}


def members_of(state: Accumulated) -> dict[str, Any]:
    """Return the members of the file of a concrete state. A state with a fault is refused.

    ``Accumulator.save`` writes them. A fault is an invalid input that a trace noted and could not
    refuse. ``opened`` gives the ledger and the sums as 64-bit arrays.
    """
    seen, part = jax.device_get(state).opened()
    seen.check()
    groups = state.schema.groups
    fields = state.schema._asdict() | {
        "groups": None if groups is None else (groups.keys, groups.columns, groups.is_single),
        "next_row": int(seen.next_row),
        "spans": seen.spans[seen.spans[:, 2] > 0].tolist(),
        "origins": [words.astype("<i8").tobytes().hex() for words in seen.origins if words.any()],
        "id_spellings": np.compress(seen.spellings, SPELLINGS).tolist(),
        "num_omitted": seen.num_omitted.tolist(),
    }
    members = {f"part_{i}": array for i, array in enumerate(jax.tree.leaves(part))}
    return members | {
        "stream": np.asarray(state.stream),
        "fields": json.dumps(fields, default=_plain_label),
    }


def _plain_label(label: object) -> object:
    """Return a NumPy number as Python's, or refuse a group's label that JSON cannot hold.

    ``json.dumps`` calls it on any such object, and its own message would not mention ``by=``.
    """
    if isinstance(label, np.generic) and label.dtype.kind in "biuf":
        return label.item()
    raise TypeError(f"A file holds labels of by= that are text or numbers, and not {label!r}.")


def restore_state(
    blank: Accumulated, statistic: Moment, count: int, members: Mapping[str, Any], version: int
) -> Accumulated:
    """Fill in a ``blank`` state from a file's members, and check each of them.

    ``count`` is the number of resamples, and ``version`` the format that the file was saved in.
    This is the inverse of ``members_of``, for ``Accumulator.load``, which reports any error from
    here as a damaged file. The sums have axes (1 + resample, group, term), where a term is a value
    that is summed, such as x². ``holding`` stores them and the ledger in the state.
    """
    fields = json.loads(str(members["fields"]))
    for later in range(version + 1, FORMAT + 1):
        fields |= _FIELDS_SINCE.get(later, {})
    schema = Schema._make(_as_tuples(fields[name]) for name in Schema._fields)
    if schema.groups:
        schema = schema._replace(groups=Groups(*schema.groups))
    archive.check_array("stream", members["stream"], "u", (4,))
    state = blank._replace(stream=members["stream"], schema=schema)
    seen = _ledger_of(fields)
    if not any(name.startswith("part_") for name in members):
        # A state that has read rows lacks sums only if it omitted every one of them.
        # Its ``column_shapes`` are None until it has read some.
        if schema.column_shapes and not np.any(seen.num_omitted):
            raise KeyError("part_0")
        return state.holding(seen, None)

    # The frame of a made-up row shows how many leaves the saved one has, and their shapes.
    frame, structure = jax.tree.flatten(statistic._frame_of_part(*schema.example))
    *saved, sums = (members[f"part_{i}"] for i in range(len(frame) + 1))
    # A columnwise statistic treats each column, or metric, apart. If the metrics have missing
    # values of their own (``by_metric``), each has its own frame and count of omitted rows.
    metrics = metric_shape(schema.example) if statistic.columnwise else ()
    archive.check_array("num_omitted", seen.num_omitted, "i", (), metrics)
    for i, leaf in enumerate(frame):
        shapes = [np.shape(leaf), metrics] if schema.by_metric else [np.shape(leaf)]
        archive.check_array(f"part_{i}", saved[i], "f", *shapes)
    if version < 4:  # these formats have no axis of groups
        sums = sums[:, None]
    archive.check_array("The sums", sums, "f", schema.shape_of_sums(statistic, count))
    shape = tallies.shape_of(statistic, schema.example, schema.num_groups)
    if version < 5:
        num_rows = totals_of(schema.moment(statistic), schema.term_shapes(statistic), sums[0])
        counts = tallies.of_unknown_rows(num_rows, shape)
    else:
        counts = members[f"part_{len(frame) + 1}"]
    archive.check_array("The tallies", counts, "f", shape)
    return state.holding(seen, Part(jax.tree.unflatten(structure, saved), sums, counts))


def _ledger_of(fields: Mapping[str, Any]) -> Ledger:
    """Return the ledger that a file's JSON fields describe.

    With it, a loaded state goes on from the right row, and still refuses rows that it has seen. It
    has no faults, since a state with one is never saved.
    """
    # Before format 4 a span had no count, as all its numbers were taken.
    spans = [[*span, span[1] - span[0]][:3] for span in fields["spans"]]
    origins = [np.frombuffer(bytes.fromhex(digest), "<i8") for digest in fields["origins"]]
    next_row = whole_number("next_row", fields["next_row"], 0, 2 * LAST_ROW - 1)
    return Ledger.blank(next_row)._replace(
        spans=disjoint_spans(np.array(spans, np.int64).reshape(-1, 3)),
        origins=np.stack(origins or [np.zeros(2, np.int64)]),
        spellings=np.isin(SPELLINGS, fields["id_spellings"]),
        num_omitted=np.array(fields["num_omitted"]),
    )


def _as_tuples(value: PyTree) -> PyTree:
    """Turn JSON's nested lists back into tuples, since a schema must be hashable."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
