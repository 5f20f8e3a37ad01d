"""The areas under both curves for a whole tile of resamples.

Each block of sorted rows is summed up on its own, in float32, which holds a block's counts exactly.
The blocks are then joined in the type of the data.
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
    """Rows in the order of their scores, with the span of the scores that tie with each."""

    labels: AnyArray
    order: AnyArray
    num_below: AnyArray
    num_up_to: AnyArray


def areas(tile: Tile, ranking: Ranking) -> Array:
    """Average the order as it is and with each tie reversed, so that a tied pair counts as half."""
    places = lax.iota(jnp.int32, len(ranking.order))
    mirrored = ranking.num_below + ranking.num_up_to - 1 - places

    def wins_in(rows: Array) -> Array:
        return _wins(tile, take(ranking.order, rows), take(ranking.labels, rows))

    orders = jnp.stack([places, mirrored])
    if current_hardware().waits_at_branches:
        return jax.vmap(wins_in)(orders).mean(0)
    classes_tie = (ranking.labels != take(ranking.labels, ranking.num_below)).any()

    def turn(earlier: Array, order: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, is_needed = order
        return (with_shortcut(is_needed, lambda: wins_in(rows), lambda: earlier),) * 2

    zeros = jnp.zeros(tile.num_resamples, ranking.labels.dtype)
    return scan(turn, zeros, (orders, jnp.array([True, classes_tie])))[1].mean(0)


def _wins(tile: Tile, order: Array, labels: Array) -> Array:
    """Give the share of the pairs of a negative and a positive in which the positive is later."""
    own, classes = tile.in_order(order), in_blocks(labels).astype(jnp.float32)

    def within_blocks() -> Array:
        negatives = wins = jnp.float32(0)
        for weights, label in own.rows_of_blocks(classes):
            positives = weights.astype(jnp.float32) * label
            wins += positives * negatives
            negatives += weights.astype(jnp.float32) - positives
        return lax.complex(wins, negatives)  # as one output, so that one fusion makes both

    both = stored(within_blocks)
    negatives = both.imag.astype(labels.dtype)
    positives = own.block_sums(classes).astype(labels.dtype)
    wins = both.real.astype(labels.dtype) + positives * run_starts(negatives)
    return wins.sum(0) / (positives.sum(0) * negatives.sum(0))


def average_precisions(tile: Tile, ranking: Ranking) -> Array:
    """Credit the positives of each tie, which wait for its end, with the precision there."""
    own, dtype = tile.in_order(ranking.order), ranking.labels.dtype
    rows = lax.iota(jnp.int32, len(ranking.order))
    labels = in_blocks(ranking.labels).astype(jnp.float32)
    ends_tie = in_blocks(ranking.num_up_to == rows + 1)
    ends_in_its_block = in_blocks((ranking.num_up_to - 1) // BLOCK == rows // BLOCK)

    hits = own.block_sums(labels).astype(dtype)
    hits_before = run_starts(hits)
    credited = hits_before + own.block_sums(labels * ends_in_its_block).astype(dtype)
    credited = lax.cummax(jnp.where(ends_tie.any(1, keepdims=True), credited, 0))
    waiting_before = hits_before - jnp.pad(credited[:-1], ((1, 0), (0, 0)))
    called_before = run_starts(own.block_totals(dtype))
    starts = stored(
        lambda: [x.astype(jnp.float32) for x in (hits_before, called_before, waiting_before)]
    )

    def within_blocks() -> Array:
        found, called, waiting = starts
        credits = []
        for weights, label, is_end in own.rows_of_blocks(labels, ends_tie):
            called += weights.astype(jnp.float32)
            found += weights.astype(jnp.float32) * label
            waiting += weights.astype(jnp.float32) * label
            credits.append(jnp.where(is_end, waiting, 0) * found / jnp.where(called > 0, called, 1))
            waiting = jnp.where(is_end, 0, waiting)
        return add_up(credits)

    return stored(within_blocks).astype(dtype).sum(0) / hits.sum(0)
