"""Sorting the chains into modes.

Two chains are in one mode unless the density dips between them (Ursem's hill-valley test, 1999).
They fit one component of the proposal's mixture if the log density is also concave there. Neither
test depends on scales or correlations, which are not yet known.

A *cluster* is a set of chains that fit one component, and its *leader* is the chain against which
the others were tested. There are at most as many clusters as the mixture has *room* for components.
A chain that joins none is *homeless*.

Warm-up uses the clusters to tell which modes are known, and to give each a component and a share of
the chains. A ``Run`` holds the chains' positions, with axes (coordinate, chain), their log
densities and the mixture.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.execution.hardware import repeat_at_most
from jaxboot._core.types import AnyArray, Count, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import wrap_angles

# The density is tested at these fractions of the way from a chain to a leader.
_STOPS = np.array([0.2, 0.5, 0.8], np.float32)
_TOLERANCE = 1.5  # in log density; with less, the ripples on one hill would count as modes
_NOISE_SIGMAS = 3  # standard deviations of a noisy density's error, which add to that tolerance
# A mode is split only for so large a share and number of chains. Fewer could not fit a component.
_SHARE_TO_SPLIT = 0.04
_FEWEST_TO_SPLIT = 4
_HOMELESS_IF_RUGGED = 0.25  # a target is rugged if more than this share of the chains is homeless


class Clusters(NamedTuple):
    """Which chains belong together. Only the first ``count`` clusters are in use."""

    labels: AnyArray  # each chain's cluster, or ``len(leaders)`` if it is homeless
    sag: AnyArray  # how far the log density falls below the chord from each chain to its leader
    leaders: AnyArray  # the index of each cluster's leading chain
    count: Count

    def members(self) -> AnyArray:
        """Return whether each chain is in each cluster, with axes (cluster, chain).

        Warm-up sums over this to count a cluster's chains. A homeless chain is in none.
        """
        return self.labels[None] == np.arange(len(self.leaders))[:, None]

    def is_rugged(self, density: Density) -> AnyArray:
        """Tell whether the chains have climbed many more peaks than the mixture has room for.

        Warm-up then scans along the coordinates for the best peaks, since climbing will not find
        them. A target with discrete parameters never counts, since their own move crosses the
        valleys between their values.
        """
        homeless = (self.labels == len(self.leaders)).mean()
        return (homeless > _HOMELESS_IF_RUGGED) & ~density.space.discrete.any()


def find_clusters(density: Density, run: Run, noise: AnyArray) -> Clusters:
    """Cluster the chains greedily: each leader is the highest chain that fits no earlier one.

    ``noise`` is the standard deviation of the error in a noisy log density, and otherwise 0.
    """
    xp = namespace(run)
    room = run.moves.mixture.room
    values = run.state.log_density
    tolerance = _TOLERANCE + _NOISE_SIGMAS * noise

    def candidates(clusters: Clusters) -> AnyArray:
        """Mark the chains that may lead next. A new mode comes before a split of a known one."""
        is_homeless = clusters.labels == room
        is_past_a_bend = clusters.sag > tolerance
        are_many = is_past_a_bend.sum() >= max(_SHARE_TO_SPLIT * len(values), _FEWEST_TO_SPLIT)
        # ``refresh`` is set if a proposal from the mixture redraws only part of a position. Such
        # proposals follow a bend, and serve only a target with one component.
        may_split = run.moves.refresh is None
        return xp.where(is_homeless.any(), is_homeless, is_past_a_bend & are_many & may_split)

    def add_cluster(clusters: Clusters) -> Clusters:
        """Choose the next leader, and give it the unsettled chains that fit it better."""
        leader = xp.where(candidates(clusters), values, -np.inf).argmax().astype(np.int32)
        tested = clusters.sag > tolerance
        dips, sag = _hill_valley_test(density, run.state, leader, tested, tolerance)
        joins = tested & ~dips & (sag < clusters.sag)
        return Clusters(
            labels=xp.where(joins, clusters.count, clusters.labels),
            sag=xp.where(joins, sag, clusters.sag),
            leaders=xp.where(xp.arange(room) == clusters.count, leader, clusters.leaders),
            count=clusters.count + 1,
        )

    def goes_on(clusters: Clusters) -> AnyArray:
        return (clusters.count < room) & candidates(clusters).any()

    all_homeless = Clusters(
        labels=xp.full(len(values), room, np.int32),
        sag=xp.full_like(values, np.inf),
        leaders=xp.zeros(room, np.int32),
        count=xp.int32(0),
    )
    return repeat_at_most(room, goes_on, add_cluster, all_homeless, traced=xp is not np)


def _hill_valley_test(
    density: Density, chains: State, leader: AnyArray, tested: AnyArray, tolerance: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Evaluate the density on the straight line from each ``tested`` chain to the chain ``leader``.

    Return, for each chain, whether the log density dips more than ``tolerance`` below both ends,
    and its greatest sag below the chord between them. The sag is at most 0 where it is concave.
    """
    xp = namespace(chains, leader)
    positions, values = chains
    summit = positions[:, leader][:, None]
    peak = values[leader]
    differs = (positions != summit).any(0)

    # Angles go the short way round.
    way = wrap_angles(summit - positions, density.space.angles_in_a_column)
    points = xp.concatenate([positions + stop * way for stop in _STOPS.tolist()], 1)
    wanted = xp.tile(tested & differs, len(_STOPS))
    # One stop of every chain is evaluated at a time, and points not wanted may be skipped.
    between = density.evaluate(points, wanted, len(values)).reshape(len(_STOPS), -1)
    # A hole in the support is a valley too, but nothing lies between two copies of one point.
    between = xp.where(differs[None], xp.where(between < np.inf, between, -np.inf), np.inf)

    rounding = 8 * xp.finfo(values.dtype).eps * abs(values)
    dips = between.min(0) < xp.minimum(values, peak) - tolerance - rounding
    chord = values[None] + xp.asarray(_STOPS)[:, None] * (peak - values)[None]
    sag = (chord - between).max(0) - rounding
    return dips, xp.where(differs, sag, 0)
