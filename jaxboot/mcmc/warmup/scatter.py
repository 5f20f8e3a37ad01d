"""Where the chains start, and where some start again to look for a mode that none has reached."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import Space
from jaxboot.mcmc.warmup.clusters import Clusters, find_clusters
from jaxboot.random import Address, Purpose

_TRIES = 12
_MOST_PROBES = 2**14
_BLIND_PROBES = 2**10  # for each chain, which is about as many as its steps of warm-up
_SURPRISE = 0.02  # what the error of a peak's place and height cannot explain
_NUDGE = 0.2  # of the way from a probe to a peak


def _scattered(
    space: Space, stream: AnyArray, starts: AnyArray, attempt: Count, width: Numbers = 2.0
) -> AnyArray:
    """Up to ``width`` from the starts, or at the full width anywhere between two bounds."""
    xp, (size, count), dtype = namespace(starts), starts.shape, starts.dtype
    address = Address(stream, np.arange(count)[None], np.arange(ceil_div(size, 4))[:, None])
    words = (address.words_on_host if xp is np else address.words)(Purpose.SIMPLE, attempt)
    uniform = ((xp.concatenate(words)[:size] >> 9).astype(dtype) + 0.5) / 2**23
    moved = starts + xp.asarray(width, dtype) * (2 * uniform - 1)
    if space.is_plain:
        return moved
    return xp.where(space.is_boxed[:, None] & (width == 2), xp.log(uniform / (1 - uniform)), moved)


def disperse(
    density: Density, stream: AnyArray, starts: AnyArray, scatter: bool
) -> tuple[State, AnyArray]:
    """Scatter all chains but the first, ever less widely until each lands on a finite density.

    This also returns the log density before scattering.
    """
    xp, chain = namespace(starts), np.arange(starts.shape[1])

    def land(carry: tuple[Count, State, AnyArray]) -> tuple[Count, State, AnyArray]:
        attempt, state, waiting = carry
        moved = _scattered(density.space, stream, starts, attempt, 2 * 0.25**attempt)
        new = State(moved, density.evaluate(moved, waiting))
        lands = waiting & xp.isfinite(new.log_density)
        return attempt + 1, jax.tree.map(partial(xp.where, lands), new, state), waiting & ~lands

    state = start = State(starts, density.evaluate(starts, (chain == 0) | (not scatter)))
    if scatter:
        carry: tuple[Count, State, AnyArray] = 0, start, chain > 0
        state = repeat(lambda c: (c[0] < _TRIES) & c[2].any(), land, carry, xp is not np)[1]
    finite = xp.isfinite(state.log_density)
    return state.of_chains(xp.where(finite, chain, finite.argmax())), start.log_density


class _Probes(NamedTuple):
    batches: Count
    best: State  # for each column, the most surprising probe that it has held
    surprise: AnyArray
    informative: Flag  # whether the known modes explain most probes, so that others stand out


def send_scouts(density: Density, run: Run, origin: AnyArray, noise: AnyArray) -> Run:
    """Restart up to a quarter of the chains, at probes that lie above every known mode's slope.

    In ten dimensions a narrow mode may draw in one start in 10,000, too few for the chains to hit.
    On a rugged target, such as a periodogram, no slope is known, so the highest probes are taken.
    """
    xp, (size, count) = namespace(run), origin.shape
    clusters = find_clusters(density, run, noise)
    starts = xp.tile(origin, 4 if count <= 1024 else 1)
    # A basin's share of the scatter falls by about half with each dimension.
    batches = min(count * 2 ** min(size - 2, 8), _MOST_PROBES) / starts.shape[1]

    rugged, values = clusters.is_rugged(density), run.state.log_density
    blind_batches = (
        count * (_BLIND_PROBES // 16 if density.on_host else _BLIND_PROBES) / starts.shape[1]
    )
    known, usual_height = clusters._replace(count=clusters.count * ~rugged), xp.median(values)

    def goes_on(probes: _Probes) -> AnyArray:
        several = (clusters.count > 1) | (probes.surprise > 5 * _SURPRISE).any()
        most = xp.where(rugged, blind_batches, xp.where(several, 4, 1) * batches)
        return probes.informative & (probes.batches < most)

    def probe(probes: _Probes) -> _Probes:
        points = _scattered(density.space, run.stream, starts, _TRIES + probes.batches)
        new = State(points, density.evaluate(points, width=count))
        height = xp.where(xp.isfinite(new.log_density), new.log_density - usual_height, -1)
        surprise = xp.where(rugged, height, _surprise(density, run.state, known, new))
        keep = partial(xp.where, surprise > probes.surprise)
        best, most = jax.tree.map(keep, (new, surprise), (probes.best, probes.surprise))
        explained = (abs(surprise) < 5 * _SURPRISE).mean()
        return _Probes(probes.batches + 1, best, most, rugged | (explained > 0.5))

    none = xp.full(starts.shape[1], -1, values.dtype)
    probes = repeat(goes_on, probe, _Probes(0, State(starts, none), none, np.True_), xp is not np)

    # Scouts come from the largest cluster or the lowest peaks, and step gently to keep their slope.
    company = xp.append(clusters.members().sum(1), 0)[clusters.labels]
    place = xp.argsort(xp.argsort(xp.where(rugged, values, -company), stable=True))
    chosen = xp.argsort(-probes.surprise)[place]
    goes = (place < count // 4) & (probes.surprise[chosen] > _SURPRISE) & probes.informative
    state = jax.tree.map(partial(xp.where, goes), probes.best.of_chains(chosen), run.state)
    gentle = 0.1 * xp.exp(xp.log(run.moves.scale).mean())
    return run._replace(state=state).with_moves(scale=xp.where(goes, gentle, run.moves.scale))


def _surprise(density: Density, chains: State, clusters: Clusters, probes: State) -> AnyArray:
    """How much higher each probe is than the known modes explain, as a share of its depth.

    Part of the way to its peak, a Gaussian of any covariance has made up a known share of the
    difference in height. A probe on the slope of another mode has less to gain.
    """
    xp, (positions, values), (points, heights) = namespace(chains), chains, probes
    size = len(positions)

    def compare(carry: tuple[Count, AnyArray]) -> tuple[Count, AnyArray]:
        index, least = carry
        near = (clusters.labels == index) & (values >= values[clusters.leaders[index]] - 10 - size)
        number = near.sum().astype(positions.dtype)
        centre = xp.where(near[None], positions, 0).sum(1, keepdims=True) / number
        peak = xp.where(near, values, 0).sum() / number + size / 2 * (1 - 1 / number)
        gain = density.evaluate(points + _NUDGE * (centre - points), width=len(values)) - heights
        depth = (peak - heights).clip(0)
        surprise = (depth - gain / (1 - (1 - _NUDGE) ** 2)) / (depth + 10 + size)
        return index + 1, xp.fmin(least, surprise.astype(least.dtype))

    start = 0, xp.full_like(heights, np.inf)
    least = repeat(lambda carry: carry[0] < clusters.count, compare, start, xp is not np)[1]
    return xp.where(xp.isfinite(least), least, -1)
