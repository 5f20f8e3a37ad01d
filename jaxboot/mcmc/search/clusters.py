"""Sorting the chains into modes.

Two chains are in one mode unless the density dips between them (Ursem's hill-valley test, 1999).
They fit one component if it is also concave there. Neither test depends on scales or correlations,
which are not yet known.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.execution.hardware import repeat_at_most
from jaxboot._core.types import AnyArray, Count, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import wrapped

_STOPS = np.array([0.2, 0.5, 0.8], np.float32)  # of the way from a chain to a leader
_TOLERANCE = 1.5  # in log density; with less, the ripples on one hill would count as modes
_NOISE_SIGMAS = 3
_SHARE_TO_SPLIT, _FEWEST_TO_SPLIT = 0.04, 4  # fewer chains could not fit a component
_HOMELESS_IF_RUGGED = 0.25


class Clusters(NamedTuple):
    labels: AnyArray  # the mixture's room, for a chain across a valley from every leader
    sag: AnyArray  # how far the density falls below the chord from a chain to its leader
    leaders: AnyArray
    count: Count

    def members(self) -> AnyArray:
        return self.labels[None] == np.arange(len(self.leaders))[:, None]

    def is_rugged(self, density: Density) -> AnyArray:
        """Whether the chains have climbed many more peaks than the mixture has room for.

        Valleys between discrete values do not count, since hops cross them.
        """
        homeless = (self.labels == len(self.leaders)).mean()
        return (homeless > _HOMELESS_IF_RUGGED) & ~density.space.discrete.any()


def find_clusters(density: Density, run: Run, noise: AnyArray) -> Clusters:
    """Each leader is the best of the chains that fit no earlier one."""
    xp, room, (positions, values) = namespace(run), run.moves.mixture.room, run.state
    chain, stops = xp.arange(len(values), dtype=np.int32), xp.asarray(_STOPS)[:, None]

    tolerance = _TOLERANCE + _NOISE_SIGMAS * noise

    def candidates(clusters: Clusters) -> AnyArray:
        """A new mode comes before another component for a known one."""
        apart, bent = clusters.labels == room, clusters.sag > tolerance
        many = bent.sum() >= max(_SHARE_TO_SPLIT * len(chain), _FEWEST_TO_SPLIT)
        # Partial jumps follow a bend, and serve only a target with one component.
        return xp.where(apart.any(), apart, bent & many & (run.moves.refresh is None))

    def lead(clusters: Clusters) -> Clusters:
        leader = xp.where(candidates(clusters), values, -np.inf).argmax().astype(np.int32)
        there, peak = positions[:, leader][:, None], values[leader]
        tested, differs = clusters.sag > tolerance, (positions != there).any(0)
        way = wrapped(there - positions, density.space.angles_in_a_column)
        points = xp.concatenate([positions + stop * way for stop in _STOPS.tolist()], 1)
        wanted = xp.tile(tested & differs, len(_STOPS))
        between = density.evaluate(points, wanted, len(chain)).reshape(len(_STOPS), -1)
        between = xp.where(differs[None], xp.where(between < np.inf, between, -np.inf), np.inf)
        # A hole in the support, or values that the density cannot tell apart, is a valley too.
        rounding = 8 * xp.finfo(values.dtype).eps * abs(values)
        dips = between.min(0) < xp.minimum(values, peak) - tolerance - rounding
        sag = (values[None] + stops * (peak - values)[None] - between).max(0) - rounding
        sag = xp.where(differs, sag, 0)
        joins = tested & ~dips & (sag < clusters.sag)
        return Clusters(
            xp.where(joins, clusters.count, clusters.labels),
            xp.where(joins, sag, clusters.sag),
            xp.where(xp.arange(room) == clusters.count, leader, clusters.leaders),
            clusters.count + 1,
        )

    def goes_on(clusters: Clusters) -> AnyArray:
        return (clusters.count < room) & candidates(clusters).any()

    nowhere = xp.full_like(chain, room), xp.full_like(values, np.inf)
    clusters = Clusters(*nowhere, xp.zeros(room, np.int32), xp.int32(0))
    return repeat_at_most(room, goes_on, lead, clusters, traced=xp is not np)
