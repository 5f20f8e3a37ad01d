"""How a batch joins a state: its rows get their numbers, and their sums are added.

This is the work of ``Accumulator.update``, which bootstraps rows that arrive in batches. Its
statistic is a ``Moment``: a function of the weighted sums of a few *terms* of each row, such as x
and x². A row's number, or its id, keys its random weight in each resample. ``part_of`` takes those
sums, in a compiled *kernel*. They have axes (1 + resample, group, term), with the data's own first.
With their *frame*, the centre and scale that were taken out of the data, they make a *part*.

The batch is first made into a state of its own, which is then merged with the earlier one. Besides
its part, a state has a *schema* of its columns and groups, and a *ledger*, which records the rows
seen and any invalid input that a trace could not refuse. With ids, the ledger keeps a *digest* of
the first batch. A *shard*, one of several states that see different rows, is thus caught if it is
merged twice. A state stores each 64-bit number as a pair of 32-bit *words*, and ``holding`` puts a
ledger and a part into it in that form.

A batch's first ``facts.length`` rows are *real*, and a trace has padding after them.
``rows.is_kept`` is false for a real row that is omitted for its missing values, and may be None if
there is none.

Inside ``shard_map`` the shards take turns at the row numbers, so that their weights are those of
the whole batch, and no two rows share one.
"""

import math
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.loops import varying_as
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import (
    brought_back,
    run_on_device,
    run_where_it_lies,
    stays_on_device,
)
from jaxboot._core.execution.wide import from_words, run_wide
from jaxboot._core.types import AnyArray, Count, Flag, OptionalArray, PyTree, namespace
from jaxboot._resampling.stream import partial_sums
from jaxboot._resampling.stream.ledger import Ledger
from jaxboot._resampling.stream.partial_sums import Part
from jaxboot._resampling.stream.reading import Batch, BatchFacts, digest_of
from jaxboot._resampling.stream.state import Accumulated, merge_states
from jaxboot._resampling.stream.weighing import ROWS_A_HASH, BatchRows, Resamples, part_of
from jaxboot.stats import Moment

# An eager batch is summed in pieces, which bounds the memory that it takes. A piece holds at most
# so many values of the data, and so many of the statistic's terms, but has a least number of rows.
_VALUES_A_CALL = 2**18
_VALUES_A_CALL_ON_A_DEVICE = 2**24
_TERMS_A_CALL = 2**24
MIN_ROWS_A_CALL = 1024


class _Turn(NamedTuple):
    """Where a batch comes among all the rows, and which shard of how many it is."""

    first_row: AnyArray  # as a pair of words
    follows_ids: Flag  # whether the state has had a batch with ids, and so has its digest
    shard: Count = 0
    num_shards: int = 1


def updated(
    statistic: Moment, state: Accumulated, batch: Batch, resamples: Resamples, first: OptionalArray
) -> Accumulated:
    """Return the state with the rows of ``batch`` added.

    ``first`` is the number of the batch's first row as a pair of words, if the user gave one.
    ``resamples`` holds the random key, the number of resamples and the kind of weights.
    """
    blank = state._replace(schema=batch.schema, _part=None)
    if axes := _sharded_axes(batch.rows):
        state = _once_only(state, axes)
    # ``brought_back`` makes NumPy's arrays of concrete ones, and leaves tracers as they are.
    earlier = brought_back(state._ledger)
    first_row = earlier.next_row if first is None else first
    turn = _Turn(first_row, follows_ids=earlier.has_ids)
    # Shards take turns, unless the user has given each its own first row, here or in ``init``.
    if axes and first is None and not state.has_own_numbers:
        turn = turn._replace(shard=lax.axis_index(axes), num_shards=lax.axis_size(axes))
    if runs_now(state, batch.rows, turn):  # the call is eager
        with Mode(True, home=batch.home).on_its_device():
            new = _on_the_host(statistic, blank, batch.rows, batch.facts, resamples, turn)
    else:
        # ``run_wide`` traces the function with x64 on, whatever the user's setting.
        new = run_wide(_in_a_trace, statistic, blank, batch.rows, batch.facts, resamples, turn)
    both = merge_states(statistic, state, new)
    # A merge keeps the larger next row, but an update goes on from the end of its own batch.
    return varying_like(both.going_on_from(new._ledger.next_row), batch.rows)


def varying_like(state: Accumulated, batch: PyTree) -> Accumulated:
    """Declare all of a state to differ between the shards of a ``shard_map`` as the batch does.

    The carry of a user's ``scan`` must keep its type, and that includes the axes along which it
    varies. So ``init`` and ``update`` both return their states through this.
    """
    for array in jax.tree.leaves(batch):
        state = varying_as(state, jax.tree.map(lambda _, array=array: array, state))
    return state


def _varying_axes(tree: PyTree) -> set[str]:
    """Return the axes of a ``shard_map`` along which JAX says that any leaf varies.

    They tell an update whether the shards hold different rows or states, or copies of the same.
    """
    axes: set[str] = set()
    for leaf in jax.tree.leaves(tree):
        axes.update(jax.typeof(leaf).manual_axis_type.varying)
    return axes


def _sharded_axes(rows: BatchRows) -> tuple[str, ...]:
    """Return the axes of an enclosing ``shard_map`` along which the rows differ between shards.

    With ``check_vma=False`` JAX does not track that, and all the axes are returned. The shards
    along these axes must number their rows apart.
    """
    manual = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    # A shard's index always varies, so if JAX denies that, it is not tracking.
    if not manual or not _varying_axes(lax.axis_index(manual)):
        return manual
    return tuple(axis for axis in manual if axis in _varying_axes(rows))


def _once_only(state: Accumulated, axes: tuple[str, ...]) -> Accumulated:
    """Leave the earlier rows of a replicated state to the first shard, so that they count once.

    Each shard would otherwise carry a copy of them, and merging the shards would add up the copies.
    The others' ledgers and sums become zeros. A state that already varies along ``axes`` is
    unchanged.
    """
    copied = _varying_axes(lax.axis_index(axes)) - _varying_axes(state)
    if not copied or state._part is None:
        return state
    is_first = lax.axis_index(tuple(sorted(copied))) == 0
    counted = state._ledger, state._part.sums, state._part.tallies
    seen, sums, tallies = jax.tree.map(lambda words: words * is_first, counted)
    seen = seen._replace(next_row=state._ledger.next_row)  # every shard goes on from there
    return state._replace(_ledger=seen, _part=Part(state._part.frame, sums, tallies))


def _ledger_of(rows: BatchRows, facts: BatchFacts, turn: _Turn) -> tuple[Ledger, Count]:
    """Return the ledger of a batch alone, but for any digest, and the number of its first row.

    Numbered rows are recorded as a *span*, (first, end, count), by which a merge sees whether two
    states share a row. Rows with ids take no numbers.
    """
    start = from_words(turn.first_row, np.int64)
    seen = Ledger.blank(start)._replace(num_omitted=facts.num_omitted, spellings=facts.spellings)
    # ``requiring`` raises the named fault if its flag is false or, under a trace, notes it.
    seen = seen.requiring(values=facts.is_valid)
    if rows.ids is not None:
        return seen, start
    # Shards cannot know how many real rows the others have, so each keeps numbers for its padding.
    count = facts.length if turn.num_shards == 1 else len(rows.arrays[0])
    first = start + turn.shard * count
    # Adding 0 * first gives the count the same type as the two ends.
    span = namespace(first, count).stack([first, first + count, 0 * first + count])
    return seen._replace(next_row=start + turn.num_shards * count, spans=span[None]), first


def _in_a_trace(
    statistic: Moment,
    blank: Accumulated,
    rows: BatchRows,
    facts: BatchFacts,
    resamples: Resamples,
    turn: _Turn,
) -> Accumulated:
    """Return the state of a traced batch alone, filled into ``blank``. This needs x64 to be on.

    ``updated`` merges it into the earlier state. A trace cannot raise an error, so invalid values
    and groups are noted in the ledger.
    """
    length = facts.length
    seen, first = _ledger_of(rows, facts, turn)
    # ``moment`` wraps the statistic if each column has gaps of its own. A trace ignores ``room``.
    part = part_of(blank.schema.moment(statistic), rows, resamples, first, length, room=0)
    are_finite = _are_finite(rows, rows.are_counted(length))
    seen = seen.requiring(values=are_finite & jnp.isfinite(part.sums[0]).all())
    if rows.groups is not None:
        is_real = jnp.arange(len(rows.groups)) < length
        # Reading has turned each label that is out of range into -1.
        seen = seen.requiring(groups=((rows.groups >= 0) | ~is_real).all())
    if rows.ids is not None:
        # The weighted sums depend on every id and value, and so serve as a digest. Each group has
        # its own multiplier, so that the grouping shows. The 1 keeps ids of 0 from giving zeros.
        by_group = part.sums.sum((0, 2))
        checksum = by_group @ (1.0 + jnp.arange(len(by_group)))
        checksum += sum(jnp.sum(leaf) for leaf in jax.tree.leaves(part.frame))
        digest = jnp.append(checksum.view(np.int64), 1 + rows.ids.sum(dtype=np.int64))
        # Only the first batch that has any rows leaves its digest. Zeros stand for none.
        origins = digest[None] * (length > 0) * ~turn.follows_ids
        seen = seen._replace(origins=origins)  # the ledger's name for its digests
    return blank.holding(seen, part)


def _are_finite(rows: BatchRows, is_kept: AnyArray) -> Flag:
    """Tell whether every value is finite in the rows that ``is_kept`` marks.

    A trace notes a fault otherwise. Padding and omitted rows may hold anything, and are not marked.
    """
    by_row = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in rows.arrays]
    return (jnp.stack(by_row) | ~is_kept).all()


def _on_the_host(
    statistic: Moment,
    blank: Accumulated,
    rows: BatchRows,
    facts: BatchFacts,
    resamples: Resamples,
    turn: _Turn,
) -> Accumulated:
    """Return the state of a concrete batch alone, which is summed a piece at a time.

    This is the eager counterpart of ``_in_a_trace``, and raises its errors at once. A large batch
    that lies on an accelerator is summed there, and any other is prepared in NumPy.
    """
    schema = blank.schema
    seen, first = _ledger_of(rows, facts, turn)
    if rows.ids is not None and not turn.follows_ids:
        seen = seen._replace(origins=digest_of(rows, schema)[None])

    moment = schema.moment(statistic)
    is_on_device = stays_on_device(rows.arrays)
    step = _rows_a_piece(moment, rows, is_on_device)
    whole = None
    for start in range(0, facts.length, step):
        length = min(step, facts.length - start)
        if is_on_device:
            # ``_in_kernel`` blanks the options for which a program should not compile anew.
            arguments = moment._in_kernel(), rows, resamples, first, np.int64(start), length
            part, is_finite = run_on_device(_part_on_a_device, *arguments)
            if not is_finite:  # let the statistic's own check say what is wrong
                moment.check(*jax.device_get(rows.arrays))
        else:
            piece = jax.tree.map(itemgetter(slice(start, start + step)), rows)
            if piece.is_kept is not None and not piece.is_kept.any():
                continue
            part = part_of(moment, piece, resamples, first + start, length, step)
        if whole is not None:
            shapes = schema.term_shapes(statistic)
            # This is a plain call, or one compiled program if the sums are on an accelerator.
            part = run_where_it_lies(partial_sums.add, moment, shapes, whole, part)
        whole = part
    return run_where_it_lies(Accumulated.holding, blank, seen, whole)


def _rows_a_piece(moment: Moment, rows: BatchRows, is_on_device: bool) -> int:
    """Return how many rows of an eager batch are summed in one call of the kernel.

    The limits on a piece's values and terms keep the memory of a long batch bounded.
    """
    most_values = _VALUES_A_CALL_ON_A_DEVICE if is_on_device else _VALUES_A_CALL
    values_a_row = sum(math.prod(array.shape[1:]) for array in rows.arrays)
    terms_a_row = moment._num_terms(*rows.arrays)  # a regression has far more terms than values
    capacity = max(min(most_values // values_a_row, _TERMS_A_CALL // terms_a_row), MIN_ROWS_A_CALL)
    # The kernel pads a piece in front, to start where a hash that several rows share does.
    return capacity - ROWS_A_HASH


def _part_on_a_device(
    moment: Moment,
    rows: BatchRows,
    resamples: Resamples,
    first: AnyArray,
    start: AnyArray,
    length: int,
) -> tuple[Part, Flag]:
    """Return the sums of ``length`` rows from ``start``, and whether the data's own are finite.

    ``first`` is the number of the first row of the whole batch. This is one piece of an eager batch
    that lies on an accelerator. It is compiled and cannot raise, so the caller reads the flag. As
    it is traced, ``part_of`` needs no ``room`` to pad to.
    """
    piece = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, length), rows)
    part = part_of(moment, piece, resamples, first + start, length, room=0)
    return part, jnp.isfinite(part.sums[0]).all()
