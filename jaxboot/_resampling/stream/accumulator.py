"""The bootstrap of rows that arrive in chunks, or on several machines."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot import stats
from jaxboot._core import archive
from jaxboot._core.execution.capacity import padded, room_for, tight_capacity
from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import (
    for_pickle,
    run_on_device,
    run_where_it_lies,
    stays_on_device,
)
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.labels import check_one_spelling, id_codes, read_labels
from jaxboot._core.inputs.options import check_flag, check_size, choice, whole_number
from jaxboot._core.tree import table_of
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Data,
    PyTree,
    Shape,
    UserFunction,
    namespace,
)
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.result.building import make_result
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.data import Source, check_columns_agree, named_parts, read_data
from jaxboot._resampling.sample.missing import filled, present_entries
from jaxboot._resampling.sample.sample import is_prepared_on_device
from jaxboot._resampling.stream import partial_sums
from jaxboot.random import Key, stream_of
from jaxboot.stats import Moment, as_built_in, by_metric, metric_shape
from jaxboot.weights import Dirichlet

_TERMS_A_CALL, _TERMS_A_CALL_ON_A_DEVICE = 2**18, 2**24
_MIN_ROWS_A_CALL = 1024
_FORMAT = 3
# What a file of an earlier format stands for, in the fields that it lacks.
_FIELDS_SINCE = {2: {"by_metric": False}, 3: {"all_columns": [], "id_spellings": []}}


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulated:
    """What an ``Accumulator`` has seen. Its size does not grow with the rows."""

    owner: dict[str, Any]
    stream: np.ndarray
    next_row: int
    spans: tuple[tuple[int, int], ...] = ()  # the row numbers seen, when those key the weights
    origins: tuple[str, ...] = ()  # a digest of each shard's first chunk, when ids do
    column_shapes: tuple[Shape, ...] | None = None
    column_names: tuple[str, ...] | None = None
    num_omitted: PyTree = 0  # rows, or those of each metric as nested tuples
    by_metric: bool = False  # whether gaps have given each metric a total weight of its own
    all_columns: tuple[str, ...] = ()  # as in a ``Source``
    id_spellings: tuple[str, ...] = ()  # whether ids have come as numbers, or as numerals
    part: partial_sums.Part | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"part": for_pickle(self.part)}

    @property
    def num_rows(self) -> int:
        return 0 if self.part is None else int(run_where_it_lies(_total, self.part.sums))


@entry_points
class Accumulator:
    """Bootstraps a moment statistic of data that does not fit in memory. It runs outside ``jit``.

    The Bayesian form gives the replicates of ``bayesian_bootstrap``, however the rows were cut.
    The classical form uses independent Poisson(1) counts in place of multinomial ones.

    Args:
        statistic: One of mean, var, std, covariance, correlation, ratio and ols, or any other
            ``jb.stats.Moment``.
        nan_policy: ``"raise"``, or ``"omit"`` as in ``bootstrap``. An omitted row keeps its
            row number.

    >>> accumulator = jb.Accumulator(jb.stats.mean, num_resamples=200)
    >>> state = accumulator.init(0)
    >>> for chunk in np.split(np.arange(1000), 10):
    ...     state = accumulator.update(state, chunk)
    >>> float(accumulator.result(state).estimate)
    499.5
    """

    def __init__(
        self,
        statistic: UserFunction = stats.mean,
        num_resamples: int = 1000,
        bayesian: bool = True,
        *,
        nan_policy: str = "raise",
    ) -> None:
        moment = as_built_in(statistic)
        if not isinstance(moment, Moment):
            raise TypeError(
                "Only a function of weighted sums can be streamed: mean, var, std, covariance, "
                "correlation, ratio, ols or a jb.stats.Moment."
            )
        check_flag("bayesian", bayesian)
        nan_policy = choice("nan_policy", nan_policy, ("raise", "omit"))
        self.statistic, self.bayesian, self.nan_policy = moment, bool(bayesian), nan_policy
        self.num_resamples = whole_number("num_resamples", num_resamples, most=2**28)
        self._owner = {
            "kind": "Accumulator",
            "statistic": moment.name,
            "num_resamples": self.num_resamples,
            "bayesian": self.bayesian,
        }

    def init(self, key: Key, first_row: int = 0) -> Accumulated:
        """An empty state. Shards share a key, and each starts at its own ``first_row``."""
        _require_eager(key)
        return Accumulated(self._owner, np.asarray(stream_of(key)), _row_number(first_row))

    def update(
        self, state: Accumulated, chunk: Data, *, ids: Data = None, first_row: int | None = None
    ) -> Accumulated:
        """Add a chunk of rows, given as ``bootstrap`` takes its data.

        Args:
            ids: A unit for each row, as integers of up to 64 bits or strings. All rows of a unit
                share a weight, in any order and on any shard. Give them always or never.
            first_row: Without ids, this chunk's place among all rows; by default after the last.
        """
        _require_eager(chunk, ids)
        self._check(state)
        arrays, keep, source = read_data(
            "chunk",
            chunk,
            self.nan_policy == "omit",
            self.statistic.columnwise,
            {},
            allow_empty=True,
        )
        check_row_order(named_parts(chunk, "chunk") | {"ids": ids})
        if not is_prepared_on_device(self.statistic, arrays):
            arrays = jax.device_get(arrays)
            self.statistic.check(*arrays)
        size, shapes = len(arrays[0]), tuple(array.shape[1:] for array in arrays)
        if size == 0:
            return state
        longest = max(self.num_resamples, min(size, _MIN_ROWS_A_CALL))
        advice = "Lower num_resamples, or take fewer columns."
        check_size("The sums", longest * self.statistic._num_terms(*arrays), 2**28, advice)
        seen = Accumulated(
            self._owner,
            state.stream,
            state.next_row,
            column_shapes=shapes,
            column_names=source.column_names,
            all_columns=source.all_columns,
        )
        if ids is None:
            first = state.next_row if first_row is None else _row_number(first_row)
            seen = dataclasses.replace(seen, spans=((first, first + size),), next_row=first + size)
            places: Any = first
        else:
            places, kept = np.zeros(size, np.uint64), slice(None) if keep is None else keep
            places[kept], spellings = id_codes(np.asarray(read_labels("ids", ids, size))[kept])
            seen = dataclasses.replace(seen, id_spellings=tuple(spellings))
            if not state.origins:
                seen = dataclasses.replace(seen, origins=(_digest(places, *arrays),))
        present, num_omitted = None, source.num_omitted
        if keep is not None and self.statistic.columnwise:
            present = present_entries(arrays)
            num_omitted = size - present.sum(0)
        ragged = present is not None and not present[keep].all()
        seen = dataclasses.replace(seen, num_omitted=num_omitted, by_metric=ragged)
        merged = self._joined(state, seen)
        if merged.by_metric:
            arrays = jax.device_get(arrays)
            present = present_entries(arrays) if present is None else present
            arrays = *map(filled, arrays), present
        part = merged.part
        with Mode(True, home=source.home).on_its_device():
            for more in self._parts(merged, arrays, places, keep):
                part = self._sum(merged, part, more)
        return dataclasses.replace(merged, next_row=seen.next_row, part=part)

    def merge(self, *states: Accumulated) -> Accumulated:
        """Pool shards. Other keys, other columns and rows seen twice are refused."""
        if not states:
            raise TypeError("merge needs at least one state.")
        self._check(merged := states[0])
        for state in states[1:]:
            self._check(state)
            merged = self._joined(merged, state)
        return merged

    def result(self, state: Accumulated) -> Result:
        """The bootstrap of all rows so far."""
        self._check(state)
        if state.part is None or state.num_rows < 2:
            raise ValueError(f"Resampling needs at least 2 rows, but there are {state.num_rows}.")
        shapes = self._term_shapes(state)
        draws = partial_sums.finish(
            self._moment(state), shapes, state.part, self.bayesian, Mode(True)
        )
        omitted = np.array(state.num_omitted)
        if self.nan_policy == "omit" and self.statistic.columnwise:
            omitted = omitted + np.zeros(metric_shape(_example(state)), int)
        source = Source(
            state.column_names, None, FLOAT64, omitted if omitted.ndim else int(omitted)
        )
        counts = partial_sums.num_units(state.part, shapes, state.by_metric, bool(state.origins))
        traits = partial_sums.traits_of(self.statistic, _example(state), draws, counts)
        return make_result(draws, source, self.bayesian, state.stream, streamed=traits)

    def save(self, path: archive.PathLike, state: Accumulated) -> None:
        """Write the state to ``path``. If that fails, any file already there is left whole."""
        self._check(state)
        fields = {name: getattr(state, name) for name in _PLAIN_FIELDS}
        arrays = {
            f"part_{i}": array
            for i, array in enumerate(jax.tree.leaves(jax.device_get(state.part)))
        }
        arrays |= {"stream": state.stream, "fields": json.dumps(fields)}
        self._restore(arrays, _FORMAT)  # a state that could not be loaded must not replace one
        archive.save(path, _FORMAT, self._owner, arrays)

    def load(self, path: archive.PathLike) -> Accumulated:
        """Read a state that an accumulator with the same settings saved."""
        arrays = archive.load(path, _FORMAT, self._owner)
        with archive.refusing_damage(path):
            return self._restore(arrays, int(arrays["format"]))

    def _restore(self, arrays: dict[str, Any], version: int) -> Accumulated:
        fields = json.loads(str(arrays["fields"]))
        for later in range(version + 1, _FORMAT + 1):
            fields |= _FIELDS_SINCE[later]
        state = Accumulated(
            self._owner, arrays["stream"], **{n: _as_tuples(fields[n]) for n in _PLAIN_FIELDS}
        )
        archive.check_array("stream", state.stream, "u", (4,))
        _row_number(state.next_row)
        _join_spans(state.spans)
        if not any(name.startswith("part_") for name in arrays):
            if state.column_shapes and not np.any(state.num_omitted):
                raise KeyError("part_0")
            return state
        example = _example(state)
        leaves, structure = jax.tree.flatten(
            partial_sums.Part(self.statistic._frame_of_part(*example), 0)
        )
        saved = [arrays[f"part_{i}"] for i in range(len(leaves))]
        metrics = metric_shape(example) if self.statistic.columnwise else ()
        archive.check_array("num_omitted", state.num_omitted, "i", (), metrics)
        for i, leaf in enumerate(leaves[:-1]):
            shapes = [np.shape(leaf), metrics][: 1 + state.by_metric]
            archive.check_array(f"part_{i}", saved[i], "f", *shapes)
        state = dataclasses.replace(state, part=jax.tree.unflatten(structure, saved))
        width = 1 + sum(map(math.prod, self._term_shapes(state)))
        archive.check_array("The sums", saved[-1], "f", (1 + self.num_resamples, width))
        return state

    def _check(self, state: Accumulated) -> None:
        if not isinstance(state, Accumulated):
            raise TypeError(f"state must come from init(), not be {type(state).__name__}.")
        archive.check_owner("The state", state.owner, self._owner)

    def _moment(self, state: Accumulated) -> Moment:
        return by_metric(self.statistic) if state.by_metric else self.statistic

    def _term_shapes(self, state: Accumulated) -> tuple[Shape, ...]:
        example = _example(state)
        if state.by_metric:
            example.append(present_entries(example))
        return self._moment(state)._term_shapes(*example)

    def _joined(self, a: Accumulated, b: Accumulated) -> Accumulated:
        if not np.array_equal(a.stream, b.stream):
            raise ValueError("These shards were made with different keys. Give them all one key.")
        for name in "column_shapes", "column_names":
            ours, theirs = getattr(a, name), getattr(b, name)
            if ours and theirs and ours != theirs:
                raise ValueError(f"The columns differ from the earlier ones: {theirs}, not {ours}.")
        check_columns_agree("These rows and the earlier ones", b.all_columns, a.all_columns)
        spellings = tuple(sorted({*a.id_spellings, *b.id_spellings}))
        check_one_spelling("ids", spellings)
        if (a.spans or b.spans) and (a.origins or b.origins):
            raise ValueError("Give ids with every chunk of every shard, or with none.")
        if set(a.origins) & set(b.origins):
            raise ValueError("Two of these shards began with the same chunk, so they overlap.")
        joined = dataclasses.replace(
            a,
            next_row=max(a.next_row, b.next_row),
            spans=_join_spans(a.spans + b.spans),
            origins=a.origins + b.origins,
            column_shapes=a.column_shapes or b.column_shapes,
            column_names=a.column_names or b.column_names,
            num_omitted=_as_tuples(np.add(a.num_omitted, b.num_omitted).tolist()),
            by_metric=a.by_metric or b.by_metric,
            all_columns=a.all_columns or b.all_columns,
            id_spellings=spellings,
        )
        both = (
            partial_sums.with_metric_totals(self._term_shapes(side), jax.device_get(side.part))
            if side.part is not None and side.by_metric != joined.by_metric
            else side.part
            for side in (a, b)
        )
        return dataclasses.replace(joined, part=self._sum(joined, *both))

    def _sum(self, state: Accumulated, a: PyTree, b: PyTree) -> partial_sums.Part | None:
        if a is None or b is None:
            return b if a is None else a
        moment, shapes = self._moment(state), self._term_shapes(state)
        return run_where_it_lies(partial_sums.add, moment, shapes, a, b, state.by_metric)

    def _parts(
        self,
        state: Accumulated,
        arrays: tuple[AnyArray, ...],
        places: int | np.ndarray,
        keep: np.ndarray | None,
    ) -> Iterable[partial_sums.Part]:
        """``places`` is the number of the first row, or each row's id."""
        moment = self._moment(state)
        resident = stays_on_device(arrays)
        most = _TERMS_A_CALL_ON_A_DEVICE if resident else _TERMS_A_CALL
        step = max(most // sum(array[0].size for array in arrays), _MIN_ROWS_A_CALL)
        # A regression has far more terms than columns.
        step = min(step, max(2**24 // moment._num_terms(*arrays), _MIN_ROWS_A_CALL)) - 4
        for start in range(0, len(arrays[0]), step):
            rows = slice(start, start + step)
            where = places + start if isinstance(places, int) else places[rows]
            if resident:
                yield self._part_on_device(
                    state, arrays, start, min(step, len(arrays[0]) - start), where
                )
                continue
            piece = [array[rows].astype(FLOAT64, copy=False) for array in arrays]
            present = np.ones(len(piece[0]), bool) if keep is None else keep[rows]
            if not present.any():
                continue
            piece = piece if keep is None else [array[present] for array in piece]
            frame = moment._frame_of_part(*piece)
            table = table_of(moment._terms_of(frame, *piece))
            own = np.append(table.sum(0), len(table))
            sums = self._sums(state, table, where, present, step)
            yield partial_sums.Part(frame, run_where_it_lies(_under, own, sums))

    def _part_on_device(
        self,
        state: Accumulated,
        arrays: tuple[AnyArray, ...],
        start: int,
        length: int,
        where: int | np.ndarray,
    ) -> partial_sums.Part:
        moment = self.statistic._in_kernel()
        keys, skip = _keys_of(where)
        options = state.stream, self.num_resamples, self.bayesian, partial_sums.kernel_dtype(moment)
        part, is_finite = run_on_device(
            _part_of_rows, moment, arrays, np.int32(start), length, (*options, keys, skip)
        )
        if not is_finite:
            moment.check(*jax.device_get(arrays))
        return part

    def _sums(
        self,
        state: Accumulated,
        table: AnyArray,
        where: int | np.ndarray,
        present: np.ndarray,
        longest: int,
    ) -> AnyArray:
        gaps = not present.all()
        if gaps:  # the kernel's own total would count the omitted rows
            table = np.column_stack([table, np.ones(len(table))])
        keys, skip = _keys_of(where)
        mode = Mode(True, partial_sums.kernel_dtype(self._moment(state)))
        stop, width, hardware = int(skip) + len(present), table.shape[1], mode.hardware
        # A piece is never longer than this, so one capacity serves all chunks.
        capacity = longest + 4 if hardware.stops_early else tight_capacity(stop, 2**26)
        terms = room_for((capacity, width), mode.dtype, stop)
        terms[skip:stop][present if gaps else slice(None)] = table
        rows, replicator = Dirichlet(size=stop)._padded(capacity, hardware), partial_sums.ByPosition
        if not isinstance(where, int):
            replicator, keys = partial_sums.ById, padded(keys, capacity)
        weighing = replicator(rows, terms, self.bayesian, keys, skip)
        return replicate(weighing, state.stream, self.num_resamples, mode, np.ones(width + 1))


def _keys_of(where: int | np.ndarray) -> tuple[AnyArray, np.int32]:
    """Return the ``keys`` and ``skip`` of rows with these ids, or that start at this number."""
    if isinstance(where, int):
        return _words([where // 4])[0], np.int32(where % 4)
    return _words(where), np.int32(0)


def _part_of_rows(
    moment: Moment, arrays: tuple[AnyArray, ...], start: AnyArray, length: int, options: PyTree
) -> tuple[partial_sums.Part, AnyArray]:
    rows = [jax.lax.dynamic_slice_in_dim(array, start, length) for array in arrays]
    part = partial_sums.part_in_a_trace(moment, rows, *options)
    return part, jnp.isfinite(part.sums[0]).all()


def _under(own: AnyArray, sums: AnyArray) -> AnyArray:
    """Put the resamples' sums under the data's own, less any total that counts omitted rows."""
    return namespace(sums).vstack([own, sums[:, : len(own)]])


def _total(sums: AnyArray) -> AnyArray:
    return sums[0, -1]


_PLAIN_FIELDS = (
    "next_row",
    "spans",
    "origins",
    "column_shapes",
    "column_names",
    "num_omitted",
    "by_metric",
    "all_columns",
    "id_spellings",
)


def _require_eager(*values: Data) -> None:
    if not runs_now(values):
        raise TypeError("An Accumulator keeps float64 sums between calls, so call it outside jit.")


def _row_number(value: PyTree) -> int:
    return whole_number("first_row", value, least=0, most=2**62)


def _words(values: Data) -> np.ndarray:
    return np.asarray(values, "<u8").view("<u4").reshape(-1, 2)


def _digest(*arrays: AnyArray) -> str:
    return hashlib.blake2b(
        b"".join(array.tobytes() for array in arrays), digest_size=16
    ).hexdigest()


def _example(state: Accumulated) -> list[np.ndarray]:
    return [np.ones((1, *shape)) for shape in state.column_shapes or ()]


def _as_tuples(value: PyTree) -> PyTree:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _join_spans(spans: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start < joined[-1][1]:
            raise ValueError(
                f"Row {start:,} was seen twice, so the rows overlap. Give each shard its own "
                "first_row, or key the weights by ids."
            )
        joined.append((joined.pop()[0] if joined and start == joined[-1][1] else start, stop))
    return tuple(joined)
