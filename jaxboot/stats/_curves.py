"""The ROC AUC and the average precision of many resamples at once.

A ``Tile`` holds the weight of every row in each of a batch of resamples. The bootstrap calls these
functions once for each tile and each column of scores. Both statistics are running sums over the
rows in the order of their scores.

The sorted rows are cut into *blocks* of ``BLOCK``. Each block is summed on its own, in float32,
which holds a block's counts exactly. ``rows_of_blocks`` steps through all blocks at once, and
yields the weights of each one's first row, then of its second, and so on. The blocks are then
joined in the type of the data, by ``run_starts``, the sum over all earlier blocks. Sums by block
have the shape (blocks, resamples).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware, stored, with_shortcut
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.tiles import add_up, take
from jaxboot._core.grouping import run_starts
from jaxboot._core.types import AnyArray
from jaxboot.stats._tile import BLOCK, Tile, in_blocks


class Ranking(NamedTuple):
    """Rows sorted by score. Those that tie with a row fill places ``num_below:num_up_to``."""

    labels: AnyArray  # 1 for a positive and 0 for a negative, in sorted order
    order: AnyArray  # the row of the data at each place
    num_below: AnyArray  # how many rows sort strictly before this one
    num_up_to: AnyArray  # how many sort before it or tie with it, itself included


def roc_areas(tile: Tile, ranking: Ranking) -> Array:
    """Return each resample's area under the ROC curve, for scores in rising order.

    The area is the weighted share of (negative, positive) pairs in which the positive sorts later.
    It is averaged over the order as it is and with each tie reversed, so that a tied pair counts as
    half.
    """
    places = lax.iota(jnp.int32, len(ranking.order))
    ties_reversed = ranking.num_below + ranking.num_up_to - 1 - places

    def area_in(rows: Array) -> Array:
        return _concordant_share(tile, take(ranking.order, rows), take(ranking.labels, rows))

    orders = jnp.stack([places, ties_reversed])
    if current_hardware().waits_at_branches:  # as a GPU does, so it always computes both
        return jax.vmap(area_in)(orders).mean(0)

    # A CPU branches cheaply, so it skips the second order unless a positive ties with a negative.
    classes_tie = (ranking.labels != take(ranking.labels, ranking.num_below)).any()

    def next_area(previous: Array, order: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, is_needed = order
        # This is a conditional: an order that is not needed takes the area of the one before.
        area = with_shortcut(is_needed, lambda: area_in(rows), lambda: previous)
        return area, area

    zeros = jnp.zeros(tile.num_resamples, ranking.labels.dtype)
    _, both_areas = scan(next_area, zeros, (orders, jnp.array([True, classes_tie])))
    return both_areas.mean(0)


def _concordant_share(tile: Tile, order: Array, labels: Array) -> Array:
    """Return the weighted share of (negative, positive) pairs in which the positive is later.

    ``order`` lists the rows, and ``labels`` are theirs in that order. Each resample has a share.
    """
    sorted_tile = tile.in_order(order)
    block_labels = in_blocks(labels).astype(jnp.float32)

    def within_blocks() -> Array:
        negatives = pairs = jnp.float32(0)
        for weights, label in sorted_tile.rows_of_blocks(block_labels):
            positives = weights.astype(jnp.float32) * label
            pairs += positives * negatives
            negatives += weights.astype(jnp.float32) - positives
        # XLA gives a fused loop one output on a CPU, so the two sums travel as one complex number.
        return lax.complex(pairs, negatives)

    # ``stored`` runs the function and writes its result to memory, so that XLA computes it once.
    pairs_and_negatives = stored(within_blocks)
    negatives = pairs_and_negatives.imag.astype(labels.dtype)
    # ``block_sums`` adds up weight times value, which for labels is the positives' weight.
    positives = sorted_tile.block_sums(block_labels).astype(labels.dtype)
    pairs_within = pairs_and_negatives.real.astype(labels.dtype)
    # A block's positives also come after the negatives of all earlier blocks.
    pairs = pairs_within + positives * run_starts(negatives)
    return pairs.sum(0) / (positives.sum(0) * negatives.sum(0))


def average_precisions(tile: Tile, ranking: Ranking) -> Array:
    """Return each resample's average precision, for scores in falling order.

    It is the weighted mean, over the positives, of the precision when all rows with at least that
    score are predicted positive. *Hits* is the weight of the positives so far, and *predicted* that
    of all rows so far. Tied rows share one precision, so a positive is *pending* until the last row
    of its tie, where it is credited with hits / predicted.
    """
    sorted_tile = tile.in_order(ranking.order)
    dtype = ranking.labels.dtype
    places = lax.iota(jnp.int32, len(ranking.order))
    labels = in_blocks(ranking.labels).astype(jnp.float32)
    ends_tie = in_blocks(ranking.num_up_to == places + 1)
    tie_ends_in_block = in_blocks((ranking.num_up_to - 1) // BLOCK == places // BLOCK)

    # Find the three running sums at the start of each block.
    hits = sorted_tile.block_sums(labels).astype(dtype)
    hits_before = run_starts(hits)
    up_to_last_end = hits_before + sorted_tile.block_sums(labels * tie_ends_in_block).astype(dtype)
    # A block in which no tie ends credits nothing, and keeps the figure of the block before it.
    credited = lax.cummax(jnp.where(ends_tie.any(1, keepdims=True), up_to_last_end, 0))
    pending_before = hits_before - jnp.pad(credited[:-1], ((1, 0), (0, 0)))
    # ``block_totals`` adds up the weights alone.
    predicted_before = run_starts(sorted_tile.block_totals(dtype))
    starts = stored(
        lambda: [x.astype(jnp.float32) for x in (hits_before, predicted_before, pending_before)]
    )

    def within_blocks() -> Array:
        hits_so_far, predicted, pending = starts
        credits = []
        for weights, label, is_end in sorted_tile.rows_of_blocks(labels, ends_tie):
            predicted += weights.astype(jnp.float32)
            hits_so_far += weights.astype(jnp.float32) * label
            pending += weights.astype(jnp.float32) * label
            due = jnp.where(is_end, pending, 0)
            credits.append(due * hits_so_far / jnp.where(predicted > 0, predicted, 1))
            pending = jnp.where(is_end, 0, pending)
        return add_up(credits)

    return stored(within_blocks).astype(dtype).sum(0) / hits.sum(0)
