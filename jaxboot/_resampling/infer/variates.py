"""The random numbers of calibration, read from one fixed table.

Calibration corrects bootstrap replicates for a small or skewed sample, and the default interval
reads the corrected draws. It adds the random weight of an unseen unit, a row that the sample might
have held, on either side of the estimate, and multiplies by a random scale that gives Student's
law.

Drawing a gamma variate for each resample of each group would cost more than many a bootstrap. So
each variable's law is tabulated once, at evenly spaced levels in a shuffled order. Each number of
the statistic reads a run of it, from the place that its seed gives. NumPy and JAX read the same
values, and numbers with one seed, such as the columns of one table, share them.

A lap is a run of resamples as long as the table. More resamples than that take further laps, each
from a new place.
"""

import functools
from enum import IntEnum

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Numbers, namespace
from jaxboot._resampling.infer.distributions import normal_quantile

LAP = 2**13  # the length of each of the table's rows
_ODD = 5063  # near the golden section of a lap, so that its multiples lie far apart


class Variable(IntEnum):
    """The rows of the table. Each is independent of the others."""

    LONG_WEIGHT = 0  # Gamma(1/2), the weight of the unseen unit on a sample's longer side
    SHORT_WEIGHT = 1  # the same, on the other side
    NORMAL = 2  # this and the next make Student's scale
    EXPONENTIAL = 3
    SPARE_NORMAL = 4  # for the error of a denominator
    UNIFORM = 5  # for the share of a doubtful bias


@functools.cache
def _table() -> np.ndarray:
    """Return the table of variates, with a row for each ``Variable``.

    Each row is there twice over, so that a run which wraps round is one slice.
    """
    uniform = (np.arange(LAP) + 0.5) / LAP
    lower = np.asarray(normal_quantile(uniform[: LAP // 2]))
    normal = np.concatenate([lower, -lower[::-1]])
    gamma = normal**2 / 2  # with a shape of 1/2
    rows = [gamma, gamma, normal, -np.log(uniform), normal, uniform]
    shuffled = np.random.default_rng(0).permuted(rows, axis=1)
    return np.tile(shuffled, 2).astype(np.float32)


@functools.cache
def _runs() -> np.ndarray:
    """Return a view of every lap in the table, with axes (variable, start, resample).

    NumPy can then copy a whole lap by its start, with no index for each resample.
    """
    return np.lib.stride_tricks.sliding_window_view(_table(), LAP, axis=1)


def seeds_of(stream: AnyArray, numbers: np.ndarray) -> AnyArray:
    """Return a seed for each of the groups with these ``numbers``, from the call's key.

    ``stream`` is that key, as 32-bit words. A result keeps the seeds, so that one key always gives
    the same interval, while its groups, those of ``by=``, read from places that lie far apart.
    """
    first = (stream[0] % np.uint32(LAP)).astype(np.int32)
    return first + (numbers * _ODD % LAP).astype(np.int32)


def _place(variable: Variable, seeds: AnyArray, lap: Numbers) -> AnyArray:
    """Return where in a variable's row each seed begins each lap.

    Each lap pairs the variables, and the groups, in a new way. So further laps add new
    combinations, and do not repeat the first. ``seeds`` and ``lap`` broadcast together.
    """
    lap = lap % LAP
    # An odd multiplier has no factor in common with ``LAP``, so distinct seeds stay distinct.
    return (seeds * (2 * lap + 1) + lap * _ODD * (int(variable) + 1)) % LAP


def variates(variable: Variable, seeds: AnyArray, resamples: range) -> AnyArray:
    """Return a variable's values, with axes (seed, resample).

    Calibration calls this wherever it would otherwise draw random numbers. The range of
    ``resamples`` must start at a multiple of ``LAP``.
    """
    xp = namespace(seeds)
    length = min(len(resamples), LAP)
    laps = np.arange(resamples.start // LAP, ceil_div(resamples.stop, LAP), dtype=np.int32)
    starts = _place(variable, seeds[:, None], laps[None])
    values: AnyArray
    if xp is np:
        values = _runs()[variable, starts, :length]
    else:
        places = starts[..., None] + jnp.arange(length, dtype=np.int32)[None, None]
        values = jnp.asarray(_table()[variable]).at[places].get(mode="promise_in_bounds")
    return values.reshape(len(seeds), -1)[:, : len(resamples)]
