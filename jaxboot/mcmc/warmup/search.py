"""Giving each mode a component of the mixture, and a share of the chains."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.clusters import find_clusters
from jaxboot.mcmc.warmup.mixture import Components, Mixture, centred, dense_product

_SHARE_WITHOUT_A_HOME = 0.25
_MIN_FINDERS = 4


class Search(NamedTuple):
    """What one regrouping leaves for the next."""

    housed: AnyArray  # for each chain, whether the mixture has room for its mode
    mass: AnyArray  # the log mass around each chain
    noise: AnyArray  # the standard deviation of a noisy density's errors
    rugged: Flag  # whether the chains first climbed far more peaks than the mixture holds

    @classmethod
    def new(cls, chains: int, dtype: np.dtype) -> "Search":
        mass = np.full(chains, -np.inf, dtype)
        return cls(np.ones(chains, bool), mass, np.zeros((), dtype), np.False_)


def log_mass(run: Run) -> AnyArray:
    """Density alone would slight a wide mode. A chain's step measures the volume around it."""
    moves, (positions, values) = run.moves, run.state
    volume = len(positions) * namespace(run).log(moves.scale)
    return values + (volume + moves.mixture.components.log_volume[moves.labels]).astype(
        values.dtype
    )


def regroup(density: Density, run: Run, search: Search, later: Count) -> tuple[Run, Search]:
    """Give each mode a component and some chains. ``later`` counts the regroupings to come."""
    xp, room, (size, count) = namespace(run), run.moves.mixture.room, run.state.position.shape
    values, mass, margin = run.state.log_density, log_mass(run), 10 + size + 3 * search.noise
    clusters = find_clusters(density, run, search.noise)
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
    top, gains = masses[:room].max(), mass - search.mass
    hope = 2 * later * xp.where(housed, typical(gains)[labels], gains).clip(0, 1e30)
    standing = xp.where(housed, masses[labels], mass) + hope.astype(mass.dtype) - top
    # Among needles, a step measures how far a fit has got, so there a mode's height counts too.
    is_first = (search.mass == -np.inf).all()
    search = search._replace(rugged=search.rugged | (is_first & clusters.is_rugged(density)))
    heights = xp.where(
        sizes > 0, middle - xp.where(sizes > 0, middle, -np.inf)[:room].max(), -np.inf
    )
    standing = xp.where(search.rugged & housed, xp.maximum(standing, heights[labels]), standing)
    matters = standing >= -(4 + size / 2)
    kept = ~lags & xp.where(housed | (later > 0), standing >= -margin, matters)

    # Among many peaks, one that so few chains reached suggests others as high that none did.
    # Only the first regrouping can tell, since it makes copies of the chains.
    seldom_found = ((heights >= -2) & (sizes < _MIN_FINDERS)).any()
    run = run._replace(crowded=run.crowded | (is_first & search.rugged & seldom_found))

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
    return _reseated(run, mixture, sources, labels, search)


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
    run: Run, mixture: Mixture, sources: AnyArray, labels: AnyArray, search: Search
) -> tuple[Run, Search]:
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
    return run._replace(state=state, moves=moves), search._replace(housed=housed, mass=mass)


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
    is_elsewhere = several & ((shift * shift).sum(1, keepdims=True) > 25 + 4 * size)
    centre = old.centre + dense_product(old.factor, xp.where(is_elsewhere, 1, 1 - ratio) * shift)
    return Components(centre, old.factor * ratio.mT, old.whitener / ratio)
