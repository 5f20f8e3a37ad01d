"""Probes for a mode that no chain has reached, on a target whose modes are smooth.

In ten dimensions a narrow mode may draw in one start in 10,000, too few for the chains to hit. But
a single point shows whether it lies on the slope of a known mode, so many can be tried. A *probe*
is such a point, scattered as the chains' starts were. Its *surprise* measures how much higher it is
than Gaussian slopes around the known modes explain. Positions have axes (coordinate, chain).

Warm-up probes once the chains have climbed, and restarts some of them at the best probes.
``chains`` holds their positions and log densities. A *cluster* is the chains of one known mode, and
its *leader* is the highest of them. ``stream`` is the key of the random numbers.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.hardware import current_hardware, repeat_at_most
from jaxboot._core.execution.loops import repeat_while
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.clusters import Clusters
from jaxboot.mcmc.search.scatter import scattered
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import wrap_angles

_MOST_PROBES = 2**14  # at a thoroughness of 1, while only one mode is known
_MORE_IF_SEVERAL = 4  # times the probes, since one other mode makes a third likelier
_SURPRISE = 0.02  # more than the error of a peak's place and height can explain
_SURE_SURPRISE = 0.1  # a probe beyond this is taken to be unexplained by the known modes
_NUDGE = 0.2  # the fraction of the way to a peak at which a probe's slope is measured
# Chains within so much log density of their leader, and 1 more a dimension, locate its peak.
_NEAR_THE_PEAK = 10


class _Probes(NamedTuple):
    """The progress of the probing, which keeps one probe for each column of a batch."""

    batches: Count  # how many have been tried
    best: State  # for each column, the most surprising probe that it has held
    surprise: AnyArray  # of those probes
    informative: Flag  # whether the known modes explain most probes, so that others stand out


def probe(
    density: Density,
    stream: AnyArray,
    chains: State,
    clusters: Clusters,
    origin: AnyArray,
    thoroughness: Numbers,
) -> tuple[State, AnyArray]:
    """Return the most surprising probes, one for each chain, and whether each is worth a chain.

    The probes come in falling order of surprise. They are scattered around the columns of
    ``origin``, ``thoroughness`` multiplies their number, and ``clusters`` holds the known modes.
    """
    xp = namespace(chains)
    size, num_chains = origin.shape
    # A basin's share of the scatter falls by about half with each dimension.
    num_probes = min(num_chains * 2 ** min(size - 2, 8), _MOST_PROBES)
    if xp is not np and current_hardware().waits_at_branches:
        # A GPU waits for the host at each turn of a loop, so its batches are large.
        copies = max(int(num_probes) // num_chains, 1)
    else:
        copies = 4 if num_chains <= 1024 else 1
    starts = xp.tile(origin, copies)
    num_batches = thoroughness * num_probes / starts.shape[1]

    def goes_on(probes: _Probes) -> AnyArray:
        """Tell whether to try another batch. Several modes, known or suspected, call for more."""
        has_several_modes = (clusters.count > 1) | (probes.surprise > _SURE_SURPRISE).any()
        most_batches = xp.where(has_several_modes, _MORE_IF_SEVERAL, 1) * num_batches
        return probes.informative & (probes.batches < most_batches)

    def try_batch(probes: _Probes) -> _Probes:
        """Scatter a new batch, and keep the more surprising probe in each column."""
        points = scattered(density.space, stream, starts, probes.batches)
        new = State(points, density.evaluate(points, width=num_chains))
        surprise = _surprise(density, chains, clusters, new)
        keep = partial(xp.where, surprise > probes.surprise)
        best, greatest = jax.tree.map(keep, (new, surprise), (probes.best, probes.surprise))
        share_explained = (xp.abs(surprise) < _SURE_SURPRISE).mean()
        return _Probes(probes.batches + 1, best, greatest, informative=share_explained > 0.5)

    unset = xp.full(starts.shape[1], -1, chains.log_density.dtype)
    none_yet = _Probes(batches=0, best=State(starts, unset), surprise=unset, informative=np.True_)
    probes = repeat_while(goes_on, try_batch, none_yet, xp is not np)
    order = xp.argsort(-probes.surprise)[:num_chains]
    return probes.best.of_chains(order), (probes.surprise[order] > _SURPRISE) & probes.informative


def _surprise(density: Density, chains: State, clusters: Clusters, probes: State) -> AnyArray:
    """Return how much higher each probe is than the known modes explain, as a share of its depth.

    A probe's depth is how far its log density lies below a peak. A fraction f of the way to that
    peak, a Gaussian of any covariance has made up 1 - (1 - f)**2 of the depth. A probe on the slope
    of another mode gains less. The mode that explains a probe best counts, and a probe whose
    surprise is not finite gets -1.
    """
    xp = namespace(chains)
    positions, values = chains
    points, heights = probes
    size = len(positions)
    angles = density.space.angles_in_a_column

    def compare_with_mode(carry: tuple[Count, AnyArray]) -> tuple[Count, AnyArray]:
        """Lower each probe's least surprise so far to that under the next known mode."""
        index, least = carry
        leader = clusters.leaders[index]
        is_near = (clusters.labels == index) & (values >= values[leader] - _NEAR_THE_PEAK - size)
        num_near = is_near.sum().astype(positions.dtype)
        # Angles are averaged as offsets from the leader, the short way round.
        anchor = positions[:, leader][:, None]
        offsets = xp.where(is_near[None], wrap_angles(positions - anchor, angles), 0)
        centre = anchor + offsets.sum(1, keepdims=True) / num_near
        way = wrap_angles(centre - points, angles)
        # Draws of a Gaussian lie size / 2 below its peak on average, and their mean 1 / n as far.
        peak = xp.where(is_near, values, 0).sum() / num_near + size / 2 * (1 - 1 / num_near)

        gain = density.evaluate(points + _NUDGE * way, width=len(values)) - heights
        depth = (peak - heights).clip(0)
        gaussian_depth = gain / (1 - (1 - _NUDGE) ** 2)
        # The added terms keep a probe near the peak, of almost no depth, from seeming surprising.
        surprise = (depth - gaussian_depth) / (depth + _NEAR_THE_PEAK + size)
        return index + 1, xp.fmin(least, surprise.astype(least.dtype))

    def modes_remain(carry: tuple[Count, AnyArray]) -> AnyArray:
        index, _ = carry
        return index < clusters.count

    start = 0, xp.full_like(heights, np.inf)
    room = len(clusters.leaders)
    # This is a while loop over the known modes, of which there are at most ``room``.
    _, least = repeat_at_most(room, modes_remain, compare_with_mode, start, xp is not np)
    return xp.where(xp.isfinite(least), least, -1)
