"""Probes for a mode that no chain has reached, on a target whose modes are smooth.

In ten dimensions a narrow mode may draw in one start in 10,000, too few for the chains to hit. But
a single point shows whether it lies on the slope of a known mode, so many can be tried.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.hardware import current_hardware, repeat_at_most
from jaxboot._core.execution.loops import repeat
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.clusters import Clusters
from jaxboot.mcmc.search.scatter import scattered
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import wrapped

_MOST_PROBES = 2**14
_MORE_IF_SEVERAL = 4  # times the probes, since one other mode makes a third likelier
_SURPRISE = 0.02  # what the error of a peak's place and height cannot explain
_SURE_SURPRISE = 0.1
_NUDGE = 0.2  # of the way from a probe to a peak
_NEAR_THE_PEAK = 10  # in log density, and one more for each dimension


class _Probes(NamedTuple):
    batches: Count
    best: State  # for each column, the most surprising probe that it has held
    surprise: AnyArray
    informative: Flag  # whether the known modes explain most probes, so that others stand out


def probe(
    density: Density,
    stream: AnyArray,
    chains: State,
    clusters: Clusters,
    origin: AnyArray,
    thoroughness: Numbers,
) -> tuple[State, AnyArray]:
    """Return the most surprising probes in order, and whether each is worth a chain."""
    xp, (size, count) = namespace(chains), origin.shape
    # A basin's share of the scatter falls by about half with each dimension.
    wanted = min(count * 2 ** min(size - 2, 8), _MOST_PROBES)
    waits = xp is not np and current_hardware().waits_at_branches
    starts = xp.tile(origin, max(int(wanted) // count, 1) if waits else 4 if count <= 1024 else 1)
    batches = thoroughness * wanted / starts.shape[1]

    def goes_on(probes: _Probes) -> AnyArray:
        several = (clusters.count > 1) | (probes.surprise > _SURE_SURPRISE).any()
        most = xp.where(several, _MORE_IF_SEVERAL, 1) * batches
        return probes.informative & (probes.batches < most)

    def batch(probes: _Probes) -> _Probes:
        points = scattered(density.space, stream, starts, probes.batches)
        new = State(points, density.evaluate(points, width=count))
        surprise = _surprise(density, chains, clusters, new)
        keep = partial(xp.where, surprise > probes.surprise)
        best, most = jax.tree.map(keep, (new, surprise), (probes.best, probes.surprise))
        explained = (xp.abs(surprise) < _SURE_SURPRISE).mean()
        return _Probes(probes.batches + 1, best, most, explained > 0.5)

    none = xp.full(starts.shape[1], -1, chains.log_density.dtype)
    probes = repeat(goes_on, batch, _Probes(0, State(starts, none), none, np.True_), xp is not np)
    order = xp.argsort(-probes.surprise)[:count]
    return probes.best.of_chains(order), (probes.surprise[order] > _SURPRISE) & probes.informative


def _surprise(density: Density, chains: State, clusters: Clusters, probes: State) -> AnyArray:
    """How much higher each probe is than the known modes explain, as a share of its depth.

    Part of the way to its peak, a Gaussian of any covariance has made up a known share of the
    difference in height. A probe on the slope of another mode has less to gain.
    """
    xp, (positions, values), (points, heights) = namespace(chains), chains, probes
    size = len(positions)

    def compare(carry: tuple[Count, AnyArray]) -> tuple[Count, AnyArray]:
        index, least = carry
        near = (clusters.labels == index) & (
            values >= values[clusters.leaders[index]] - _NEAR_THE_PEAK - size
        )
        number = near.sum().astype(positions.dtype)
        leader, angles = (
            positions[:, clusters.leaders[index]][:, None],
            density.space.angles_in_a_column,
        )
        offsets = xp.where(near[None], wrapped(positions - leader, angles), 0)
        way = wrapped(leader + offsets.sum(1, keepdims=True) / number - points, angles)
        peak = xp.where(near, values, 0).sum() / number + size / 2 * (1 - 1 / number)
        gain = density.evaluate(points + _NUDGE * way, width=len(values)) - heights
        depth = (peak - heights).clip(0)
        surprise = (depth - gain / (1 - (1 - _NUDGE) ** 2)) / (depth + _NEAR_THE_PEAK + size)
        return index + 1, xp.fmin(least, surprise.astype(least.dtype))

    start = 0, xp.full_like(heights, np.inf)
    least = repeat_at_most(
        len(clusters.leaders), lambda carry: carry[0] < clusters.count, compare, start, xp is not np
    )[1]
    return xp.where(xp.isfinite(least), least, -1)
