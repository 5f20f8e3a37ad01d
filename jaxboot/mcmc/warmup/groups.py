"""Giving each mode a component of the mixture, and a share of the chains."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.search.clusters import find_clusters
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.mixture import Components, Mixture, centred, dense_product

_SHARE_WITHOUT_A_HOME = 0.25  # of the chains, at most, in modes that the mixture has no room for
# In log mass, for no dimensions. Each dimension makes a step's measure of a volume less certain.
_FAR_BEHIND, _NEGLIGIBLE = 10, 4
_HOPE = 2  # a mode may gain this many times as fast as it has, or a slow climber would be lost
_FAR_FROM_ITS_FIT = 5  # standard deviations


class Groups(NamedTuple):
    """What one regrouping leaves for the next."""

    housed: AnyArray  # for each chain, whether the mixture has room for its mode
    mass: AnyArray  # the log mass around each chain
    finders: AnyArray  # how many chains had reached each one's mode by themselves; 0 until known
    noise: AnyArray  # the standard deviation of a noisy density's errors
    rugged: Flag  # whether there are far more peaks than the mixture holds

    @classmethod
    def new(cls, chains: int, dtype: np.dtype) -> "Groups":
        mass, finders = np.full(chains, -np.inf, dtype), np.zeros(chains, np.int32)
        return cls(np.ones(chains, bool), mass, finders, np.zeros((), dtype), np.False_)


def margin_of(size: int, noise: AnyArray) -> AnyArray:
    """Return how far a log density or a log mass must lag to be of no account."""
    return _FAR_BEHIND + size + 3 * noise


def log_mass(run: Run) -> AnyArray:
    """Density alone would slight a wide mode. A chain's step measures the volume around it."""
    moves, (positions, values) = run.moves, run.state
    volume = len(positions) * namespace(run).log(moves.scale)
    return values + (volume + moves.mixture.components.log_volume[moves.labels]).astype(
        values.dtype
    )


def regroup(density: Density, run: Run, groups: Groups, later: Count) -> tuple[Run, Groups]:
    """Give each mode a component and some chains. ``later`` counts the regroupings to come."""
    xp, room, (size, count) = namespace(run), run.moves.mixture.room, run.state.position.shape
    values, mass, margin = run.state.log_density, log_mass(run), margin_of(size, groups.noise)
    clusters = find_clusters(density, run, groups.noise)
    labels, housed = clusters.labels, clusters.labels < room

    # A cluster is judged by its better half, and the rest restart from that if they lag far behind.
    order, starts, sizes = _sorted_by_cluster(labels, values, room + 1)
    middle = values[order[xp.minimum(starts + (sizes - 1).clip(0) // 2, count - 1)]]
    better = (labels[None] == xp.arange(room + 1)[:, None]) & (values[None] >= middle[:, None])

    def typical(quantity: AnyArray) -> AnyArray:
        total = xp.where(better, quantity[None], 0).sum(1)
        return total / better.sum(1).clip(1).astype(total.dtype)

    masses = xp.where(sizes > 0, middle + typical(mass - values), -np.inf)
    lags = housed & (values < middle[labels] - margin) & (mass < masses[labels] - margin)

    # A mode of no weight is given up, unless it is gaining fast enough to matter by the end.
    top, gains = masses[:room].max(), mass - groups.mass
    hope = _HOPE * later * xp.where(housed, typical(gains)[labels], gains).clip(0, 1e30)
    standing = xp.where(housed, masses[labels], mass) + hope.astype(mass.dtype) - top
    # Among needles, a step measures how far a fit has got, so there a mode's height counts too.
    heights = xp.where(
        sizes > 0, middle - xp.where(sizes > 0, middle, -np.inf)[:room].max(), -np.inf
    )
    standing = xp.where(groups.rugged & housed, xp.maximum(standing, heights[labels]), standing)
    matters = standing >= -(_NEGLIGIBLE + size / 2)
    kept = ~lags & xp.where(housed | (later > 0), standing >= -margin, matters)

    # Only the first regrouping can count a mode's finders, since it makes copies of the chains.
    counted = xp.where(housed, clusters.members() * groups.finders[None], 0).max(1)
    finders = xp.where(groups.finders.any(), xp.append(counted, 1), sizes)[labels]
    groups = groups._replace(finders=finders.astype(np.int32))

    def has_any(chosen: AnyArray) -> Numbers:
        return (chosen[None] & clusters.members()).any(1)

    alive = has_any(kept)
    by_mass = xp.exp(xp.where(alive, masses[:room] - top, -np.inf))
    even = has_any(kept & (matters | (later > 0))).astype(by_mass.dtype)
    shares = (by_mass / by_mass.sum() + even / even.sum()) / 2
    # The components that are in use come first.
    rank = xp.argsort(~alive, stable=True)
    labels = xp.where(kept, xp.append(xp.argsort(rank), room)[labels], room + 1)
    sources, labels = _share_out(labels, values, shares[rank], even[rank] > 0)

    parents = run.moves.labels[clusters.leaders[rank]]
    old = run.moves.mixture
    inherited = jax.tree.map(lambda array: array[parents], old.components)
    mixture = Mixture(inherited, shares[rank].astype(old.weight.dtype), alive.sum(dtype=np.int32))
    return _reseated(run, mixture, sources, labels, groups)


def _sorted_by_cluster(labels: AnyArray, values: AnyArray, count: int) -> tuple[AnyArray, ...]:
    """The chains by cluster and best first, with where each cluster starts, and its size."""
    xp = namespace(labels, values)
    sizes = (labels[None] == xp.arange(count)[:, None]).sum(1, dtype=np.int32)
    return xp.lexsort((-values, labels)), sizes.cumsum() - sizes, sizes


def _share_out(
    labels: AnyArray, values: AnyArray, shares: AnyArray, needs_one: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """For each chain, the one that it goes on from, and its cluster."""
    xp, count, room = namespace(labels, values), len(labels), len(shares)
    order, starts, sizes = _sorted_by_cluster(labels, values, room + 1)
    homeless = xp.minimum(sizes[room], max(int(_SHARE_WITHOUT_A_HOME * count), 1))
    spare = count - homeless - needs_one.sum()
    bounds = xp.round(shares.cumsum() / shares.sum() * spare).astype(np.int32)
    ends = xp.append(needs_one.cumsum() + bounds, count)
    firsts, chain = xp.append(0, ends[:-1]), xp.arange(count)
    own = (chain[None] >= ends[:, None]).sum(0, dtype=np.int32)
    # Evenly through a cluster's members, so that with as many places as members each has its own.
    part = (chain - firsts[own] + 0.5) / (ends - firsts)[own]
    return order[starts[own] + xp.minimum(part * sizes[own], sizes[own] - 1).astype(np.int32)], own


def _reseated(
    run: Run, mixture: Mixture, sources: AnyArray, labels: AnyArray, groups: Groups
) -> tuple[Run, Groups]:
    """A chain keeps the volume of its step, whatever becomes of its component."""
    xp, size, housed = namespace(run), len(run.state.position), labels < mixture.room
    state, mass = jax.tree.map(lambda array: array[..., sources], (run.state, log_mass(run)))
    old_volume = run.moves.mixture.components.log_volume[run.moves.labels[sources]]
    members = (labels[None] == xp.arange(mixture.room)[:, None]).astype(old_volume.dtype)
    labels = xp.where(housed, labels, 0)

    def scale_under(mixture: Mixture) -> AnyArray:
        change = (old_volume - mixture.components.log_volume[labels]) / size
        return run.moves.scale[sources] * (xp.exp(change) if run.moves.tunes else 1)

    narrow = partial(_narrowed, state.position, scale_under(mixture), mixture.count > 1)
    mixture = mixture.with_components(mixture.map(narrow, members))
    moves = run.moves._replace(mixture=mixture, labels=labels, scale=scale_under(mixture))
    return run._replace(state=state, moves=moves), groups._replace(
        housed=housed, mass=mass, finders=groups.finders[sources]
    )


def _narrowed(
    positions: AnyArray, scale: AnyArray, several: AnyArray, old: Components, members: AnyArray
) -> Components:
    """Drawn in around its chains, where it is far wider than both their spread and their steps.

    A refit can only halve a width, and a new mode may be narrower by many powers of ten.
    """
    xp, size = namespace(positions, old), len(positions)
    shift, white, weights = centred(old, positions, members)
    step = xp.exp((weights * xp.log(scale)[None, None]).sum(2, keepdims=True))
    variance = (white * white * weights).sum(2, keepdims=True) + size * step**2
    ratio = xp.sqrt((4 * variance).clip(1e-12, 1))
    is_elsewhere = several & (
        (shift * shift).sum(1, keepdims=True) > _FAR_FROM_ITS_FIT**2 + 4 * size
    )
    centre = old.centre + dense_product(old.factor, xp.where(is_elsewhere, 1, 1 - ratio) * shift)
    return Components(centre, old.factor * ratio.mT, old.whitener / ratio, old.is_angle)
