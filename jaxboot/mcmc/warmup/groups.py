"""Giving each mode a component of the proposal's mixture, and a share of the chains.

Warm-up *regroups* several times. Each time it sorts the chains into *clusters*, one for each mode
or each stretch of a curved one. It gives up the chains that lag and the modes that hold no mass,
and restarts those chains as copies of the others.

The mixture has *room* for only so many components. A chain is *housed* if its cluster has one, and
otherwise *homeless*, with the label ``room``. A target is *rugged* if it has far more peaks than
that. Positions have axes (coordinate, chain), and ``size`` is the number of coordinates.

A ``Run`` holds the chains' state and their ``moves``, in which ``scale`` is each chain's step size
and ``labels`` is its component. A component's ``factor`` is the Cholesky factor of its covariance,
its ``whitener`` is the inverse of that, and its ``log_volume`` is the factor's log determinant. A
cluster's *leader* is the chain around which it formed. ``noise`` is the standard deviation of a log
density that is a random estimate, and otherwise 0.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.search.clusters import Clusters, find_clusters
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.mixture import Components, Mixture, dense_product, whitened_and_centred

_SHARE_WITHOUT_A_HOME = 0.25  # of the chains, at most, in modes that the mixture has no room for
# A mode that lags by the first of these, in log mass, is given up at once. One that lags by the
# second is given up at the last regrouping. Both limits grow with the dimension, which makes a
# step's measure of a volume less certain.
_FAR_BEHIND = 10
_NEGLIGIBLE = 4
_NOISE_SIGMAS = 3  # standard deviations of a noisy density's error, which add to the first limit
_HOPE = 2  # a mode may gain this many times as fast as it has, or a slow climber would be lost
_FAR_FROM_ITS_FIT = 5  # standard deviations, beyond which a component moves right to its chains


class ChainGroups(NamedTuple):
    """What one regrouping leaves for the next."""

    housed: AnyArray  # for each chain, whether the mixture has room for its mode
    mass: AnyArray  # the log mass around each chain
    finders: AnyArray  # how many chains had reached each one's mode by themselves; 0 until known
    noise: AnyArray  # the standard deviation of a noisy density's errors
    rugged: Flag  # whether there are far more peaks than the mixture holds

    @classmethod
    def new(cls, chains: int, dtype: np.dtype) -> "ChainGroups":
        """Return the record of so many chains, before any regrouping.

        Warm-up starts from this, and again once its search has moved some chains.
        """
        return cls(
            housed=np.ones(chains, bool),
            mass=np.full(chains, -np.inf, dtype),
            finders=np.zeros(chains, np.int32),
            noise=np.zeros((), dtype),
            rugged=np.False_,
        )


def margin_of(size: int, noise: AnyArray) -> AnyArray:
    """Return how far a log density or a log mass must lag to be of no account.

    Chains and modes that lag by more are given up. Such chains are also left out of the broad
    component that warm-up fits to cover modes with no room.
    """
    return _FAR_BEHIND + size + _NOISE_SIGMAS * noise


def _log_mass(run: Run) -> AnyArray:
    """Estimate the log mass around each chain, as its density times the volume of its step.

    Density alone would slight a wide mode. A tuned step is about as wide as the mode that it is in.
    Regrouping weighs the modes by this, to share out the chains and to give up those of no weight.
    """
    moves = run.moves
    positions, values = run.state
    log_scale = len(positions) * namespace(run).log(moves.scale)
    log_volume = log_scale + moves.mixture.components.log_volume[moves.labels]
    return values + log_volume.astype(values.dtype)


def regroup(
    density: Density, run: Run, groups: ChainGroups, later: Count
) -> tuple[Run, ChainGroups]:
    """Give each mode a component and some chains. ``later`` counts the regroupings to come.

    Warm-up does this before each few steps of fitting, so that no chain is wasted where there is no
    mass, and each mode has chains enough to fit its component.
    """
    xp = namespace(run)
    old = run.moves.mixture
    room = old.room
    clusters = find_clusters(density, run, groups.noise)
    is_kept, matters, relative_masses = _appraise(run, clusters.labels, groups, later)
    groups = groups._replace(finders=_count_finders(clusters, groups.finders))

    def has_any(chosen: AnyArray) -> Numbers:
        """Tell, for each cluster, whether it holds any of the chosen chains."""
        return (chosen[None] & clusters.members()).any(1)

    # Half of the chains are shared out by mass, and half evenly among the modes that may matter.
    is_alive = has_any(is_kept)
    by_mass = xp.exp(xp.where(is_alive, relative_masses, -np.inf))
    even = has_any(is_kept & (matters | (later > 0))).astype(by_mass.dtype)
    shares = (by_mass / by_mass.sum() + even / even.sum()) / 2

    # The components that are in use come first. Chains that are given up get the label room + 1.
    order = xp.argsort(~is_alive, stable=True)
    renumbered = xp.append(xp.argsort(order), room)[clusters.labels]
    survivors = xp.where(is_kept, renumbered, room + 1)
    sources, labels = _share_out(survivors, run.state.log_density, shares[order], even[order] > 0)

    # Each cluster starts from the component that its leader had.
    parents = run.moves.labels[clusters.leaders[order]]
    inherited = jax.tree.map(lambda array: array[parents], old.components)
    weight = shares[order].astype(old.weight.dtype)
    mixture = Mixture(inherited, weight, is_alive.sum(dtype=np.int32))
    return _reseated(run, mixture, sources, labels, groups)


def _appraise(
    run: Run, labels: AnyArray, groups: ChainGroups, later: Count
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Decide which chains are worth keeping, given the cluster that ``labels`` gives each.

    Returns:
        For each chain, whether it is kept, and whether its mode's mass is more than negligible.
        Then, for each cluster, its log mass less that of the heaviest.
    """
    xp = namespace(run)
    room = run.moves.mixture.room
    size, num_chains = run.state.position.shape
    values = run.state.log_density
    mass = _log_mass(run)
    margin = margin_of(size, groups.noise)
    housed = labels < room

    # A cluster is judged by its better half, and the rest restart from that if they lag far behind.
    order, starts, sizes = _sorted_by_cluster(labels, values, room + 1)
    medians = values[order[xp.minimum(starts + (sizes - 1).clip(0) // 2, num_chains - 1)]]
    is_member = labels[None] == xp.arange(room + 1)[:, None]
    in_better_half = is_member & (values[None] >= medians[:, None])

    def mean_of_better_half(quantity: AnyArray) -> AnyArray:
        total = xp.where(in_better_half, quantity[None], 0).sum(1)
        return total / in_better_half.sum(1).clip(1).astype(total.dtype)

    masses = xp.where(sizes > 0, medians + mean_of_better_half(mass - values), -np.inf)
    lags = housed & (values < medians[labels] - margin) & (mass < masses[labels] - margin)

    # A mode of no weight is given up, unless it is gaining fast enough to matter by the end.
    heaviest = masses[:room].max()
    # At the first regrouping the earlier mass is -inf. The clip keeps that gain finite, so that it
    # gives no hope, and not NaN, if no regrouping is left.
    own_gain = mass - groups.mass
    gain = xp.where(housed, mean_of_better_half(own_gain)[labels], own_gain)
    hope = _HOPE * later * gain.clip(0, 1e30)
    standing = xp.where(housed, masses[labels], mass) + hope.astype(mass.dtype) - heaviest

    # On a rugged target a step's size shows how far a fit has got, so a mode's height counts too.
    highest = xp.where(sizes > 0, medians, -np.inf)[:room].max()
    heights = xp.where(sizes > 0, medians - highest, -np.inf)
    standing = xp.where(groups.rugged & housed, xp.maximum(standing, heights[labels]), standing)

    matters = standing >= -(_NEGLIGIBLE + size / 2)
    is_kept = ~lags & xp.where(housed | (later > 0), standing >= -margin, matters)
    return is_kept, matters, masses[:room] - heaviest


def _count_finders(clusters: Clusters, known: AnyArray) -> AnyArray:
    """Return, for each chain, how many chains had reached its mode independently.

    Only the first regrouping can count them, since it makes copies of the chains. After that a
    cluster takes the largest count that is ``known`` for its members, and a homeless chain takes 1.
    A mode that only one chain found suggests others that none did, and calls for more search.
    """
    xp = namespace(clusters, known)
    room = len(clusters.leaders)
    sizes = _cluster_sizes(clusters.labels, room + 1)
    inherited = xp.where(clusters.labels < room, clusters.members() * known[None], 0).max(1)
    counts = xp.where(known.any(), xp.append(inherited, np.int32(1)), sizes)
    return counts[clusters.labels].astype(np.int32)


def _cluster_sizes(labels: AnyArray, count: int) -> AnyArray:
    """Count the chains that have each of the labels below ``count``.

    These sizes place each cluster among the sorted chains, and show a mode that one chain found.
    """
    return (labels[None] == namespace(labels).arange(count)[:, None]).sum(1, dtype=np.int32)


def _sorted_by_cluster(labels: AnyArray, values: AnyArray, count: int) -> tuple[AnyArray, ...]:
    """Sort the chains by cluster, and within one by falling value.

    Return their indices in that order, where each cluster starts among those, and its size. A
    cluster's median, or its k-th best chain, is then one lookup, with shapes that suit ``jit``.
    """
    sizes = _cluster_sizes(labels, count)
    return namespace(labels, values).lexsort((-values, labels)), sizes.cumsum() - sizes, sizes


def _share_out(
    labels: AnyArray, values: AnyArray, shares: AnyArray, needs_one: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Deal the chains out to the clusters, in proportion to their ``shares``.

    A cluster that ``needs_one`` gets at least one chain, and the homeless keep a bounded number.
    Return, for each new chain, the old chain that it copies and its cluster. The new chains lie in
    order of cluster, with the homeless last.
    """
    xp = namespace(labels, values)
    num_chains = len(labels)
    room = len(shares)
    order, starts, sizes = _sorted_by_cluster(labels, values, room + 1)

    num_homeless = xp.minimum(sizes[room], max(int(_SHARE_WITHOUT_A_HOME * num_chains), 1))
    spare = num_chains - num_homeless - needs_one.sum()
    spare_so_far = xp.round(shares.cumsum() / shares.sum() * spare).astype(np.int32)
    ends = xp.append(needs_one.cumsum() + spare_so_far, num_chains)
    firsts = xp.append(0, ends[:-1])
    chain = xp.arange(num_chains)
    cluster = (chain[None] >= ends[:, None]).sum(0, dtype=np.int32)

    # Copies are taken evenly through the members, so with as many places each has its own.
    fraction = (chain - firsts[cluster] + 0.5) / (ends - firsts)[cluster]
    member = xp.minimum(fraction * sizes[cluster], sizes[cluster] - 1).astype(np.int32)
    return order[starts[cluster] + member], cluster


def _reseated(
    run: Run, mixture: Mixture, sources: AnyArray, labels: AnyArray, groups: ChainGroups
) -> tuple[Run, ChainGroups]:
    """Restart each chain as a copy of its source, in the component of ``mixture`` that it is given.

    The components are drawn in around their new chains. A chain keeps the volume of its step,
    whatever becomes of its component. A homeless chain borrows the shape of the first component.
    """
    xp = namespace(run)
    size = len(run.state.position)
    housed = labels < mixture.room
    state = run.state.of_chains(sources)
    mass = _log_mass(run)[sources]
    old_volume = run.moves.mixture.components.log_volume[run.moves.labels[sources]]
    members = (labels[None] == xp.arange(mixture.room)[:, None]).astype(old_volume.dtype)
    component = xp.where(housed, labels, 0)

    def scale_under(mixture: Mixture) -> AnyArray:
        """Return the step sizes that keep each step's volume under this mixture."""
        change = (old_volume - mixture.components.log_volume[component]) / size
        # ``tunes`` is false if no move uses the step size.
        return run.moves.scale[sources] * (xp.exp(change) if run.moves.tunes else 1)

    narrow = partial(_narrowed, state.position, scale_under(mixture), mixture.count > 1)
    # ``map`` applies ``narrow`` to the components, and a result that is not finite is ignored.
    narrowed = mixture.with_components(mixture.map(narrow, members))
    moves = run.moves._replace(mixture=narrowed, labels=component, scale=scale_under(narrowed))
    groups = groups._replace(housed=housed, mass=mass, finders=groups.finders[sources])
    return run._replace(state=state, moves=moves), groups


def _narrowed(
    positions: AnyArray, scale: AnyArray, several: AnyArray, old: Components, members: AnyArray
) -> Components:
    """Shrink each component along the axes where it is far wider than its chains and their steps.

    Warm-up's running fit can only halve a width at a time, and a new mode may be narrower by many
    powers of ten. The centre moves towards the chains as far as the width shrinks, or all the way
    if there are ``several`` components and its chains are far off. ``members`` has axes (component,
    chain).
    """
    xp = namespace(positions, old)
    size = len(positions)
    # These are the members' whitened mean, their whitened offsets from it, and their weights.
    shift, white, weights = whitened_and_centred(old, positions, members)
    typical_step = xp.exp((weights * xp.log(scale)[None, None]).sum(2, keepdims=True))
    # A tuned step shrinks as 1 / sqrt(size), so the second term is of the order of the mode's
    # variance. It keeps the width from collapsing where the chains are copies of one.
    variance = (white * white * weights).sum(2, keepdims=True) + size * typical_step**2
    # In whitened units the old width is 1, and the new one is at most twice the chains' own.
    ratio = xp.sqrt((4 * variance).clip(1e-12, 1))
    squared_shift = (shift * shift).sum(1, keepdims=True)
    # A typical draw lies at a squared whitened distance of ``size``, so the limit grows with that.
    is_elsewhere = several & (squared_shift > _FAR_FROM_ITS_FIT**2 + 4 * size)
    centre = old.centre + dense_product(old.factor, xp.where(is_elsewhere, 1, 1 - ratio) * shift)
    return Components(centre, old.factor * ratio.mT, old.whitener / ratio, old.is_angle)
