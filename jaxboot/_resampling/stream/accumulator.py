"""The bootstrap of rows that arrive in batches, in a JAX loop or on several machines.

A resample gives each row a random weight, which is a hash of the key, the resample and the row's
number or id. A moment statistic is a function of weighted sums, and sums add up across batches. So
a state keeps only the sums of each resample, and never the rows.

A state has a *schema*, which describes the columns and groups, a *ledger* of the rows that it has
seen, and a *part*, which holds the sums and the *frame* (centre and scale) that they were taken in.
A *term* is one of the values that a row adds to the sums, such as x or x². A *shard* is a state
that sees some of the rows, and is later merged with the others.

A state stores each 64-bit number as a pair of 32-bit *words*, since JAX would narrow it. Its
``stream`` is the words of the random key, and has more than one axis only in a batch of states from
``vmap``.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxboot import stats
from jaxboot._core import archive
from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.execution.wide import as_words
from jaxboot._core.inputs.classes import listed_classes
from jaxboot._core.inputs.options import check_flag, check_size, one_of, whole_number
from jaxboot._core.printing import require_one
from jaxboot._core.types import AnyArray, Count, Data, UserFunction, is_traced
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.groups import Groups
from jaxboot._resampling.stream import saving, tallies
from jaxboot._resampling.stream.finishing import result_of
from jaxboot._resampling.stream.ledger import Ledger
from jaxboot._resampling.stream.partial_sums import Part, kernel_dtype
from jaxboot._resampling.stream.reading import read_batch, schema_like
from jaxboot._resampling.stream.state import Accumulated, Schema, merge_states
from jaxboot._resampling.stream.updating import MIN_ROWS_A_CALL, updated, varying_like
from jaxboot._resampling.stream.weighing import Resamples
from jaxboot.random import Key, stream_of
from jaxboot.stats import Moment, as_built_in, has_classes, metric_shape, of_coded_classes
from jaxboot.weights import words_of_ids

_MOST_SUMS = 2**28  # the most numbers that a state's sums may hold: 2 GiB in float64


@entry_points
class Accumulator:
    """Bootstraps a moment statistic a batch at a time, eagerly or in your own ``scan``.

    The Bayesian form gives the replicates of ``bayesian_bootstrap``, however the rows were cut.
    The classical form uses independent Poisson(1) counts in place of multinomial ones.

    Args:
        statistic: One of mean, total, var, std, covariance, correlation, ratio, ols, precision,
            recall and f1, or any other ``jb.stats.Moment``.
        num_groups: With it, ``by`` holds whole numbers from 0 to ``num_groups - 1``, and may be
            traced.
        nan_policy: ``"raise"``, or ``"omit"`` as in ``bootstrap``. An omitted row keeps its
            row number.

    >>> accumulator, batches = jb.Accumulator(num_resamples=200), np.arange(1000).reshape(10, 100)
    >>> state = accumulator.init(0, like=batches[0])
    >>> state, _ = jax.lax.scan(lambda s, x: (accumulator.update(s, x), None), state, batches)
    >>> float(accumulator.result(state).estimate)
    499.5
    """

    def __init__(
        self,
        statistic: UserFunction = stats.mean,
        num_resamples: int = 1000,
        bayesian: bool = True,
        *,
        num_groups: int | None = None,
        nan_policy: str = "raise",
    ) -> None:
        moment: Any = as_built_in(statistic)
        if not isinstance(moment, Moment):
            raise TypeError(
                "Only a function of weighted sums can be streamed: mean, total, var, std, "
                "covariance, correlation, ratio, ols, precision, recall, f1 or a jb.stats.Moment."
            )
        check_flag("bayesian", bayesian)
        self.statistic = moment
        self.bayesian = bool(bayesian)
        self.nan_policy = one_of("nan_policy", nan_policy, ("raise", "omit"))
        self.num_resamples = whole_number("num_resamples", num_resamples, most=_MOST_SUMS)
        if num_groups is not None:
            num_groups = whole_number(
                "num_groups", num_groups, most=_MOST_SUMS // self.num_resamples
            )
        self.num_groups = num_groups

        # This form is the one that is summed. It takes class labels that are already coded.
        self._moment: Any = moment
        classes = None
        if has_classes(moment):
            if (given := moment.classes) is None:  # type: ignore[attr-defined]
                raise TypeError(
                    "A batch may lack some classes, so an Accumulator must be told them, as in "
                    f"functools.partial(jb.stats.{moment.name}, average='macro', classes=10)."
                )
            self._moment = of_coded_classes(moment, listed_classes(given))
            classes = repr(listed_classes(given))
        # A state or a file is accepted only if it was made with these same settings.
        self._owner: dict[str, Hashable] = {
            "kind": "Accumulator",
            "statistic": self._moment.name,
            "num_resamples": self.num_resamples,
            "bayesian": self.bayesian,
            "num_groups": self.num_groups,
            "classes": classes,
        }

    def init(self, key: Key, first_row: Count = 0, *, like: Data = None) -> Accumulated:
        """Return a state that has seen no rows.

        Args:
            first_row: Shards share a key, and each starts at a row number of its own. Inside
                ``shard_map`` they need none.
            like: A batch, or its shapes. It fixes the state's, as the carry of a ``scan`` needs.
        """
        state = self._blank(key, first_row)
        if like is None:
            return state
        omits = self.nan_policy == "omit"
        schema = schema_like(self.statistic, like, omits)._replace(groups=state.schema.groups)
        self._check_size(schema, 0)
        # The frame of a made-up row gives the right shapes. The first real batch replaces it.
        frame = schema.moment(self._moment)._frame_of_part(*schema.arguments())
        sums = np.zeros(schema.shape_of_sums(self._moment, self.num_resamples))
        counts = np.zeros(tallies.shape_of(self._moment, schema.example, schema.num_groups))
        # ``by_metric`` means that each column omits its own missing values, and so counts them.
        num_omitted = np.zeros(metric_shape(schema.example) if schema.by_metric else ())
        seen = Ledger.blank()._replace(num_omitted=num_omitted)
        # ``holding`` stores the ledger and the part as words. The first row is then put back.
        shaped = state._replace(schema=schema).holding(seen, Part(frame, sums, counts))
        shaped = shaped.going_on_from(state._ledger.next_row)
        # Inside ``shard_map``, a carry must vary between shards from the start, as ``like`` does.
        return varying_like(shaped, [x for x in jax.tree.leaves(like) if is_traced(x)])

    def update(
        self,
        state: Accumulated,
        chunk: Data,
        *,
        where: Data = None,
        ids: Data = None,
        by: Data = None,
        first_row: Count = None,
    ) -> Accumulated:
        """Add a batch of rows, given as ``bootstrap`` takes its data.

        Args:
            where: Which rows are real. The others are padding, and may hold anything.
            ids: A unit for each row, as integers of up to 64 bits or strings. All rows of a unit
                share a weight, in any order and on any shard. Give them always or never.
            by: A group for each row, as in ``bootstrap``. Give it always or never.
            first_row: Without ids, this chunk's place among all rows; by default after the last.
        """
        self._check(state)
        # ``require_one`` refuses a batch of states, with a message that names the method.
        require_one("update", state.stream.ndim == 1)
        if by is None and self.num_groups is not None:
            raise TypeError("This Accumulator has num_groups, so each batch needs by=.")
        if ids is not None and self._moment._switches.is_total:  # a sum, and not an average
            raise TypeError(
                "A total needs the number of units, and a stream of ids cannot count them."
            )
        batch = read_batch(
            self.statistic,
            chunk,
            where=where,
            ids=ids,
            by=by,
            num_groups=self.num_groups,
            omits=self.nan_policy == "omit",
            by_metric=state.schema.by_metric,
        )
        if batch is None:
            return state
        self._check_size(state.schema.joined(batch.schema), len(batch.rows.arrays[0]))
        dtype = kernel_dtype(batch.schema.moment(self._moment), has_groups=by is not None)
        resamples = Resamples(
            state.stream, self.num_resamples, self.bayesian, dtype, batch.schema.num_groups
        )
        first = None if first_row is None else _row_number(first_row)
        return updated(self._moment, state, batch, resamples, first)

    def merge(self, *states: Accumulated, axis_name: Hashable = None) -> Accumulated:
        """Pool shards. Other keys, other columns and rows seen twice are refused.

        Args:
            axis_name: Inside ``shard_map`` or ``vmap``, also pool along that axis, or tuple of
                axes. It takes one collective, and leaves the whole state on every device.
        """
        if not states:
            raise TypeError("merge needs at least one state.")
        for state in states:
            self._check(state)
            require_one("merge", state.stream.ndim == 1)
        add = functools.partial(merge_states, self._moment)
        whole = functools.reduce(add, states)
        if axis_name is None:
            return whole
        shards = _gathered(whole, axis_name)
        first = jax.tree.map(lambda leaf: leaf[0], shards)
        others = jax.tree.map(lambda leaf: leaf[1:], shards)
        if len(shards.stream) == 1:
            return first
        pooled, _ = scan(lambda so_far, shard: (add(so_far, shard), None), first, others)
        return pooled

    def result(self, state: Accumulated) -> Result:
        """Return the bootstrap of all the rows so far."""
        self._check(state)
        if state.stream.ndim > 1:
            return jax.vmap(self.result)(state)
        omits = self.nan_policy == "omit"
        return result_of(self._moment, state, self.bayesian, omits, Mode.of(state))

    def save(self, path: archive.PathLike, state: Accumulated) -> None:
        """Write the state to ``path``. If that fails, any file already there is left whole."""
        self._check(state)
        require_one("save", runs_now(state) and state.stream.ndim == 1)
        members = saving.members_of(state)
        self._restored(members, saving.FORMAT)  # what could not be loaded must not replace a file
        archive.save(path, saving.FORMAT, self._owner, members)

    def load(self, path: archive.PathLike) -> Accumulated:
        """Read a state that an accumulator with the same settings saved."""
        members = archive.load(path, saving.FORMAT, self._owner)
        with archive.refusing_damage(path):
            return self._restored(members, int(members["format"]))

    def _restored(self, members: dict[str, Any], version: int) -> Accumulated:
        """Return the state that a file's arrays describe, given the version of its format.

        ``load`` returns it, and ``save`` tries it first, to see that the file could be read again.
        """
        return saving.restore_state(
            self._blank(0, 0), self._moment, self.num_resamples, members, version
        )

    def _blank(self, key: Key, first_row: Count) -> Accumulated:
        """Return a state with no sums, whose schema knows only the groups of ``num_groups``.

        ``init`` starts from it, and ``load`` fills it in. A traced ``first_row`` is taken to be
        each shard's own, and the state notes that, so that updates inside ``shard_map`` do not
        number the shards' rows for them. ``as_words`` and ``stream_of`` give the ledger and the key
        as words.
        """
        groups = None
        if self.num_groups is not None:
            keys = tuple((number,) for number in range(self.num_groups))
            groups = Groups(keys, columns=(None,), is_single=True)
        stream = stream_of(key)
        seen = jax.tree.map(lambda values: as_words(values, np.int64), Ledger.blank())
        return Accumulated(
            stream if is_traced(stream) else np.asarray(stream),
            seen._replace(next_row=_row_number(first_row)),
            None,
            tuple(self._owner.items()),
            Schema(groups=groups),
            is_traced(first_row),
        )

    def _check(self, state: Accumulated) -> None:
        """Refuse anything but a state that an accumulator with these settings made.

        Sums of another statistic, or under other weights, could have the same shape and would give
        wrong results in silence.
        """
        if not isinstance(state, Accumulated):
            raise TypeError(f"state must come from init(), not be {type(state).__name__}.")
        archive.check_owner("The state", dict(state.owner), self._owner)

    def _check_size(self, schema: Schema, num_rows: int) -> None:
        """Refuse sums, or the terms of the shortest piece of a batch, that would be too large.

        A clear error then comes before memory runs out. ``num_rows`` is the length of the batch,
        which an eager update sums in pieces of about ``MIN_ROWS_A_CALL`` rows or more. Both tables
        have a column for each number in one row's terms, so only the longer is checked.
        """
        longest = max(self.num_resamples * schema.num_groups, min(num_rows, MIN_ROWS_A_CALL))
        size = longest * sum(map(math.prod, schema.term_shapes(self._moment)))
        check_size("The sums", size, _MOST_SUMS, "Lower num_resamples, or take fewer columns.")


def _row_number(value: Count) -> AnyArray:
    """Return a row's 64-bit number as a pair of 32-bit words, the low one first.

    This reads the user's ``first_row`` into the form in which the ledger holds it.
    """
    if is_traced(value):
        # A traced integer is split as an id is. The spelling that comes with it is dropped.
        return words_of_ids(value)[0]
    return as_words(whole_number("first_row", value, least=0, most=saving.LAST_ROW), np.int64)


def _gathered(state: Accumulated, axis_name: Hashable) -> Accumulated:
    """Stack the states of all shards along a new first axis, in one collective.

    A state is all 32-bit words. Each shard puts its words in its own row of a table of zeros, and
    the tables are summed. JAX knows that a sum is the same on every device, which it does not know
    of a gather. So the state that ``merge`` pools from them may leave a ``shard_map`` as
    replicated.
    """
    words, unflatten = ravel_pytree(state)
    is_own = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    words_of_all = lax.psum(is_own[:, None] * words[None], axis_name)
    return jax.vmap(unflatten)(words_of_all)
