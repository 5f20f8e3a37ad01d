"""The bootstrap of rows that arrive in chunks, or on several machines."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxboot import _archive, stats
from jaxboot._backend import is_eager, kernel
from jaxboot._inputs import (
    FLOAT64,
    as_float,
    check_choice,
    check_flag,
    check_row_order,
    check_size,
    whole_number,
)
from jaxboot._resampling import parts
from jaxboot._resampling.data import Source, named_parts, read_data
from jaxboot._resampling.finishing import make_result
from jaxboot._resampling.labels import id_codes, read_labels
from jaxboot._resampling.result import Result
from jaxboot._resampling.statistics import BuiltIn, as_built_in
from jaxboot._tiling import ceil_div
from jaxboot.random._threefry import Key, stream_of
from jaxboot.stats._base import Moment

_TERMS_A_CALL = 2**18

_by_position: Callable[..., Any] = kernel("count", "bayesian")(parts.sums_by_position)
_by_id: Callable[..., Any] = kernel("count", "bayesian")(parts.sums_by_id)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulated:
    """What an ``Accumulator`` has seen. Its size does not grow with the rows."""

    owner: dict[str, Any]
    stream: np.ndarray
    next_row: int
    spans: tuple[tuple[int, int], ...] = ()  # the row numbers seen, when those key the weights
    origins: tuple[str, ...] = ()  # a digest of each shard's first chunk, when ids do
    column_shapes: tuple[tuple[int, ...], ...] | None = None
    column_names: tuple[str, ...] | None = None
    num_omitted: int = 0
    part: parts.Part | None = None

    @property
    def num_rows(self) -> int:
        return 0 if self.part is None else int(self.part.sums[0, -1])


class Accumulator:
    """Bootstraps a moment statistic of data that does not fit in memory. It runs outside ``jit``.

    The Bayesian form gives the replicates of ``bayesian_bootstrap``, however the rows were cut.
    The classical form uses independent Poisson(1) counts in place of multinomial ones.

    Args:
        statistic: One of mean, var, std, covariance, correlation, ratio and ols.
        nan_policy: ``"raise"``, or ``"omit"``. An omitted row keeps its row number.

    >>> accumulator = jb.Accumulator(jb.stats.mean, num_resamples=200)
    >>> state = accumulator.init(0)
    >>> for chunk in np.split(np.arange(1000), 10):
    ...     state = accumulator.update(state, chunk)
    >>> float(accumulator.result(state).estimate)
    499.5
    """

    def __init__(
        self,
        statistic: Callable[..., Any] = stats.mean,
        num_resamples: int = 1000,
        bayesian: bool = True,
        *,
        nan_policy: str = "raise",
    ) -> None:
        moment = as_built_in(statistic)
        if not isinstance(moment, Moment):
            raise TypeError(
                "Only a function of weighted sums can be streamed: mean, var, std, covariance, "
                "correlation, ratio or ols."
            )
        check_flag("bayesian", bayesian)
        check_choice("nan_policy", nan_policy, ("raise", "omit"))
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
        self, state: Accumulated, chunk: Any, *, ids: Any = None, first_row: int | None = None
    ) -> Accumulated:
        """Add a chunk of rows, given as ``bootstrap`` takes its data.

        Args:
            ids: A unit for each row, as integers of up to 64 bits or strings. All rows of a unit
                share a weight, in any order and on any shard. Give them always or never.
            first_row: Without ids, this chunk's place among all rows; by default after the last.
        """
        _require_eager(chunk, ids)
        self._check(state)
        arrays, keep, source = read_data("chunk", chunk, self.nan_policy, allow_empty=True)
        check_row_order(named_parts(chunk, "chunk") | {"ids": ids})
        BuiltIn(self.statistic).check(arrays, None)
        size, shapes = len(arrays[0]), tuple(array.shape[1:] for array in arrays)
        if size == 0:
            return state
        seen = Accumulated(
            self._owner, state.stream, state.next_row, (), (), shapes, source.column_names
        )
        if ids is None:
            first = state.next_row if first_row is None else _row_number(first_row)
            seen = dataclasses.replace(seen, spans=((first, first + size),), next_row=first + size)
            places: Any = first
        else:
            places = id_codes(read_labels("ids", ids, size))
            if not state.origins:
                seen = dataclasses.replace(seen, origins=(_digest(places, *arrays),))
        merged = self._joined(state, seen)
        num_omitted = merged.num_omitted + source.num_omitted
        part = self._add(merged.part, self._parts(state.stream, arrays, places, keep))
        return dataclasses.replace(
            merged, next_row=seen.next_row, part=part, num_omitted=num_omitted
        )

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
        with jax.enable_x64(True):
            draws = parts.finish(
                self.statistic, self._term_shapes(state), state.part, self.bayesian
            )
        return make_result(
            draws, Source(state.column_names, None, FLOAT64, state.num_omitted), self.bayesian
        )

    def save(self, path: _archive.PathLike, state: Accumulated) -> None:
        """Write the state to ``path``. If that fails, any file already there is left whole."""
        self._check(state)
        fields = {name: getattr(state, name) for name in _PLAIN_FIELDS}
        arrays = {f"part_{i}": array for i, array in enumerate(jax.tree.leaves(state.part))}
        _archive.save(
            path, self._owner, {"stream": state.stream, "fields": json.dumps(fields), **arrays}
        )

    def load(self, path: _archive.PathLike) -> Accumulated:
        """Read a state that an accumulator with the same settings saved."""
        arrays = _archive.load(path, self._owner)
        fields = {
            name: _as_tuples(value) for name, value in json.loads(str(arrays["fields"])).items()
        }
        state = Accumulated(self._owner, arrays["stream"], **fields)
        if "part_0" not in arrays:
            return state
        structure: Any = jax.tree.structure(
            parts.Part(self.statistic.frame_of_part(*_example(state)), 0)
        )
        leaves = [arrays[f"part_{i}"] for i in range(structure.num_leaves)]
        return dataclasses.replace(state, part=structure.unflatten(leaves))

    def _check(self, state: Accumulated) -> None:
        if not isinstance(state, Accumulated):
            raise TypeError(f"state must come from init(), not be {type(state).__name__}.")
        _archive.check_owner("The state", state.owner, self._owner)

    def _term_shapes(self, state: Accumulated) -> tuple[tuple[int, ...], ...]:
        assert state.part is not None
        return tuple(
            term.shape[1:] for term in self.statistic.terms(state.part.frame, *_example(state))
        )

    def _joined(self, a: Accumulated, b: Accumulated) -> Accumulated:
        if not np.array_equal(a.stream, b.stream):
            raise ValueError("These shards were made with different keys. Give them all one key.")
        for name in "column_shapes", "column_names":
            ours, theirs = getattr(a, name), getattr(b, name)
            if ours and theirs and ours != theirs:
                raise ValueError(f"The columns differ from the earlier ones: {theirs}, not {ours}.")
        if (a.spans or b.spans) and (a.origins or b.origins):
            raise ValueError("Give ids with every chunk of every shard, or with none.")
        if set(a.origins) & set(b.origins):
            raise ValueError("Two of these shards began with the same chunk, so they overlap.")
        return dataclasses.replace(
            a,
            next_row=max(a.next_row, b.next_row),
            spans=_join_spans(a.spans + b.spans),
            origins=a.origins + b.origins,
            column_shapes=a.column_shapes or b.column_shapes,
            column_names=a.column_names or b.column_names,
            num_omitted=a.num_omitted + b.num_omitted,
            part=self._add(a.part, [] if b.part is None else [(b.part, self._term_shapes(b))]),
        )

    def _add(
        self, total: parts.Part | None, more: Iterable[tuple[parts.Part, Any]]
    ) -> parts.Part | None:
        for part, shapes in more:
            if total is not None:
                # The frame of the larger side is the one that suits most rows.
                small, large = sorted([total, part], key=lambda side: side.sums[0, -1])
                sums = large.sums + parts.rebased(self.statistic, shapes, small, large.frame)
                part = parts.Part(large.frame, sums)
            total = part
        return total

    def _parts(
        self, stream: np.ndarray, arrays: tuple[Any, ...], places: Any, keep: np.ndarray | None
    ) -> Iterable[tuple[parts.Part, Any]]:
        """``places`` is the number of the first row, or each row's id."""
        step = max(_TERMS_A_CALL // sum(array[0].size for array in arrays), 1024) - 4
        for start in range(0, len(arrays[0]), step):
            rows = slice(start, start + step)
            piece = [as_float(array[rows]) for array in arrays]
            present = np.ones(len(piece[0]), bool) if keep is None else keep[rows]
            if not present.any():
                continue
            piece = piece if keep is None else [array[present] for array in piece]
            frame = self.statistic.frame_of_part(*piece)
            terms = self.statistic.terms(frame, *piece)
            table = parts.table_of(terms)
            check_size(
                "The sums", self.num_resamples * table.shape[1], 2**28, "Lower num_resamples."
            )
            where = places + start if isinstance(places, int) else places[rows]
            sums = self._sums(stream, table, where, present)
            own = np.append(table.sum(0), len(table))
            yield parts.Part(frame, np.vstack([own, sums])), tuple(term.shape[1:] for term in terms)

    def _sums(
        self, stream: np.ndarray, table: np.ndarray, where: Any, present: np.ndarray
    ) -> np.ndarray:
        gaps = not present.all()
        if gaps:  # the kernel's own total would count the omitted rows
            table = np.column_stack([table, np.ones(len(table))])
        # Rows share a hash in fours, so a piece is placed where its first row falls among them.
        skip = where % 4 if isinstance(where, int) else 0
        stop, dtype = skip + len(present), parts.kernel_dtype(self.statistic)
        padded = np.zeros((_padded_size(stop), table.shape[1]), dtype)
        padded[skip:stop][present if gaps else slice(None)] = table
        options = self.num_resamples, self.bayesian
        with jax.enable_x64(dtype == FLOAT64):
            if isinstance(where, int):
                sums = _by_position(stream, padded, (skip, stop), _words([where // 4])[0], *options)
            else:
                sums = _by_id(stream, padded, stop, _words(np.resize(where, len(padded))), *options)
        return np.asarray(sums)[:, : -1 if gaps else None]


_PLAIN_FIELDS = "next_row", "spans", "origins", "column_shapes", "column_names", "num_omitted"


def _require_eager(*values: Any) -> None:
    if not is_eager(values):
        raise TypeError("An Accumulator keeps float64 sums on the host, so call it outside jit.")


def _row_number(value: Any) -> int:
    return whole_number("first_row", value, least=0, most=2**62)


def _padded_size(size: int) -> int:
    """Four sizes to a doubling, so that ragged chunks share a few compilations."""
    unit = max(1 << max(size.bit_length() - 3, 0), 256)
    return unit * ceil_div(size, unit)


def _words(values: Any) -> np.ndarray:
    return np.asarray(values, "<u8").view("<u4").reshape(-1, 2)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.blake2b(
        b"".join(array.tobytes() for array in arrays), digest_size=16
    ).hexdigest()


def _example(state: Accumulated) -> list[np.ndarray]:
    return [np.zeros((1, *shape)) for shape in state.column_shapes or ()]


def _as_tuples(value: Any) -> Any:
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
