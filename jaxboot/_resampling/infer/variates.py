"""The random numbers of calibration, read from one fixed table.

Drawing a gamma variate for each resample of each group would cost more than many a bootstrap. So
each variable's law is tabulated once, at evenly spaced levels in a shuffled order, and an entry
reads a run of it from the place that its seed gives. NumPy and JAX read the same numbers, and
entries with one seed, such as the columns of one table, share them.
"""

import functools
from enum import IntEnum

import jax.numpy as jnp
import numpy as np

from jaxboot._core.types import AnyArray, Numbers, namespace
from jaxboot._resampling.infer.distributions import normal_quantile

LAP = 2**13
_ODD = 5063  # near the golden section of a lap, so that its multiples lie far apart


class Variable(IntEnum):
    """The rows of the table. Each is independent of the others."""

    LONG_WEIGHT = 0  # Gamma(1/2)
    SHORT_WEIGHT = 1
    NORMAL = 2
    EXPONENTIAL = 3
    SPARE_NORMAL = 4
    UNIFORM = 5


@functools.cache
def _table() -> np.ndarray:
    """Return each row twice over, so that a run which wraps round is one slice."""
    uniform = (np.arange(LAP) + 0.5) / LAP
    lower = np.asarray(normal_quantile(uniform[: LAP // 2]))
    normal = np.concatenate([lower, -lower[::-1]])
    rows = [normal**2 / 2, normal**2 / 2, normal, -np.log(uniform), normal, uniform]
    return np.tile(np.random.default_rng(0).permuted(rows, axis=1), 2).astype(np.float32)


@functools.cache
def _runs() -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(_table(), LAP, axis=1)


def seeds_of(stream: AnyArray, numbers: np.ndarray) -> AnyArray:
    """Give a seed to each of the groups that have these numbers."""
    first = (stream[0] % np.uint32(LAP)).astype(np.int32)
    return first + (numbers * _ODD % LAP).astype(np.int32)


def _place(variable: Variable, seeds: AnyArray, lap: Numbers) -> AnyArray:
    """Each lap pairs the variables, and the groups, in a new way."""
    lap = lap % LAP
    return (seeds * (2 * lap + 1) + lap * _ODD * (int(variable) + 1)) % LAP


def variates(variable: Variable, seeds: AnyArray, resamples: range) -> AnyArray:
    """Return a row for each seed, and a column for each resample. Those must begin with a lap."""
    xp, length = namespace(seeds), min(len(resamples), LAP)
    laps = np.arange(resamples.start // LAP, -(-resamples.stop // LAP), dtype=np.int32)
    starts = _place(variable, seeds[:, None], laps[None])
    values: AnyArray
    if xp is np:
        values = _runs()[variable, starts, :length]
    else:
        places = starts[..., None] + jnp.arange(length, dtype=np.int32)[None, None]
        values = jnp.asarray(_table()[variable]).at[places].get(mode="promise_in_bounds")
    return values.reshape(len(seeds), -1)[:, : len(resamples)]
