"""Running totals that keep 48 bits whether or not JAX's x64 mode is on.

A total is stored as two float32 numbers along a first axis, and worked on as their float64 sum, for
which that mode is briefly turned on. Float32 alone stops counting at 2**24.

A bandit's state is such totals: a few sums of rewards for each arm. An update's *rows* each hold an
arm and a reward, and the policy's ``increments`` gives the (index of a sum, amount) pairs that
rewards add.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.types import AnyArray, SameArray

Increments = list[tuple[AnyArray, AnyArray]]  # which of its arm's sums a row adds to, and how much

_ROWS_IN_CACHE = 2**13  # NumPy takes so many rows at a time, so that its temporaries stay in cache


def join_totals(parts: SameArray) -> SameArray:
    """Return the float64 totals that the two parts stand for. In JAX, x64 mode must be on.

    Whatever fits, adds to or decays a state's totals reads them through this.
    """
    return cast(SameArray, parts[0].astype(np.float64) + parts[1].astype(np.float64))


def split_totals(totals: SameArray) -> SameArray:
    """Return float64 totals as two float32 parts: their rounded value, and the remainder.

    A state stores this form, which ``jit`` does not narrow as it would a float64 array.
    """
    if isinstance(totals, np.ndarray):
        rounded = totals.astype(np.float32)
        return cast(SameArray, np.array([rounded, totals - rounded], np.float32))
    # A GPU would optimise away a cast to float32 and back.
    high = lax.reduce_precision(totals.reshape(1, -1), exponent_bits=8, mantissa_bits=23)
    # A CPU vectorises a selection, but not a concatenation.
    parts = jnp.where(np.array([[True], [False]]), high, totals.reshape(1, -1) - high)
    return cast(SameArray, parts.astype(jnp.float32).reshape(2, *totals.shape))


def add_up_on_host(
    increments: Callable[[Any], Increments],
    arms: AnyArray,
    rewards: AnyArray,
    frequencies: AnyArray,
    shape: tuple[int, int],
) -> np.ndarray:
    """Return what some rows add to each arm's sums, as a NumPy array of ``shape`` (arms, sums).

    ``increments`` is the policy's hook. ``frequencies`` weights the rows, and may be None.

    An update outside ``jit`` adds the result to the state's totals.
    """
    sums = np.zeros(math.prod(shape))
    for start in range(0, len(arms), _ROWS_IN_CACHE):
        # NumPy is ten times as quick with a scalar as with an array of one.
        rows = slice(start, start + _ROWS_IN_CACHE) if len(arms) > 1 else 0
        arm_starts = arms[rows] * shape[1]
        for column, amount in increments(rewards[rows]):
            weighted = amount if frequencies is None else amount * frequencies[rows]
            np.add.at(sums, arm_starts + column, weighted)
    return sums.reshape(shape)


def add_up_in_jax(
    increments: Callable[[Any], Increments],
    arms: AnyArray,
    rewards: AnyArray,
    frequencies: AnyArray,
    shape: tuple[int, int],
) -> Array:
    """Do as ``add_up_on_host`` does, in JAX. A row whose arm lies past the last is dropped.

    Rows may have a second axis, of independent bandits, which becomes the result's last. All go
    into one flat scatter, which is faster than a batch of them.

    It serves a compiled update, which marks the rows to skip in that way, and a simulation, which
    runs many bandits at once.
    """
    # The bandits are numbered along the last axis of the flat sums, and there may be just one.
    bandits = np.arange(math.prod(arms.shape[1:]), dtype=np.int32).reshape(1, *arms.shape[1:])
    sums = jnp.zeros(math.prod(shape) * bandits.size, jnp.float64)
    for column, amount in increments(rewards):
        places = (arms * shape[1] + column) * bandits.size + bandits
        weighted = amount if frequencies is None else amount * frequencies
        values = jnp.broadcast_to(weighted, places.shape)
        sums = sums.at[places.ravel()].add(values.ravel(), wrap_negative_indices=False)
    return sums.reshape(shape + arms.shape[1:])
