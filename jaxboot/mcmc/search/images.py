"""Modes that a known one suggests: its mirror image between two bounds, and its permutations.

A phase near one bound has more mass near the other, and a mixture's components can swap roles. An
*image* of a position has either one coordinate negated, which mirrors a parameter between its
bounds, or two entries of its arrays swapped. Each such map is its own inverse, so it serves as a
Metropolis proposal, and chains move to an image as far as its density deserves.

Positions are flat columns of unbounded coordinates, with axes (coordinate, chain). A simplex of k
shares has k - 1 stick-breaking logits there, and must be expanded before its shares can be swapped.

Warm-up visits the images each time that it sorts the chains into modes, and so finds modes that no
chain climbed. ``density.layout.shapes`` are the shapes of a position's arrays, and
``density.simplexes`` says which of those are simplexes.
"""

import itertools
import math
from functools import partial

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat_times
from jaxboot._core.types import AnyArray, Count, Shape, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.scatter import uniforms
from jaxboot.mcmc.target.density import Density

_LONGEST_AXIS = 8  # longer ones are seldom of exchangeable components
_SWEEPS = 2  # the images that each chain tries in one visit
_NUDGE = 1e-6  # the width of a jitter, lest a noisy density be evaluated twice at one point


def visit_images(density: Density, stream: AnyArray, chains: State) -> State:
    """Let each chain propose a few of its images at random, and accept them by Metropolis' rule.

    A coordinate ``is_stretched`` if its parameter is constrained, and a *plain* space has no
    bounds. ``stream`` is the key of the random numbers. A *noisy* density's value may be a random
    estimate.
    """
    xp = namespace(chains)
    space = density.space
    num_chains = len(chains.log_density)
    swaps = _swaps(_shapes_with_all_shares(density))
    if space.is_plain and not len(swaps) and not density.is_stretched.any():
        return chains
    # In a model, any constrained site may lie between two bounds.
    has_mirror = xp.asarray(density.is_stretched & ~space.discrete)
    num_images = has_mirror.sum() + len(swaps)

    def sweep(number: Count, chains: State) -> State:
        """Propose one image for each chain, and accept or reject it."""
        # These uniform numbers choose the image, decide on it, and jitter it.
        pick, luck, nudge = uniforms(stream, number, (3, num_chains), chains.position)
        # The images are numbered with the swaps first, and then the mirrors.
        image = xp.floor(pick * num_images).astype(np.int32)
        mirror_number = has_mirror.cumsum()[:, None] - 1
        is_mirrored = has_mirror[:, None] & (mirror_number == image[None] - len(swaps))
        moved = xp.where(is_mirrored, -chains.position, chains.position)
        if len(swaps):
            order = xp.take(swaps, image, 0, mode="clip").T
            swapped = xp.take_along_axis(_with_all_shares(density, moved), order, 0)
            moved = xp.where(image < len(swaps), _with_logits(density, swapped), moved)
        if density.noisy:
            moved = moved + _NUDGE * (nudge[None] - 0.5)
        # A density in plain Python skips its evaluations if there is no image at all.
        proposal = State(moved, density.evaluate(moved, image < num_images))
        gain = proposal.log_density - chains.log_density
        accepts = (gain > xp.log(luck)) & (proposal.log_density < np.inf)
        return jax.tree.map(partial(xp.where, accepts), proposal, chains)

    return repeat_times(_SWEEPS, sweep, chains, traced=xp is not np)


def _shapes_with_all_shares(density: Density) -> list[Shape]:
    """Return the shape of each array of a position, once a simplex has an entry for every share.

    In these shapes a mixture's k weights line up with its k means, so that they swap together.
    """
    pairs = zip(density.layout.shapes, density.simplexes, strict=True)
    return [(*shape[:-1], shape[-1] + 1) if is_simplex else shape for shape, is_simplex in pairs]


def _swaps(shapes: list[Shape]) -> np.ndarray:
    """Return the permutations of a flat position that swap two components, one in each row.

    Arrays that have an axis of the same length, such as a mixture's means and its weights, are
    taken to share their components, and swap together.
    """
    lengths = {length for shape in shapes for length in shape if 1 < length <= _LONGEST_AXIS}
    permutations = []
    for length in sorted(lengths):
        for first, second in itertools.combinations(range(length), 2):
            swap = np.arange(length)
            swap[[first, second]] = second, first
            permutations.append(_flat_permutation(shapes, swap))
    size = sum(math.prod(shape) for shape in shapes)
    return np.array(permutations, np.int32).reshape(-1, size)


def _flat_permutation(shapes: list[Shape], order: np.ndarray) -> np.ndarray:
    """Return the flat indices that put each array's first axis of that length in ``order``.

    That length is ``len(order)``. An array with no such axis stays as it is.
    """
    parts = []
    start = 0
    for shape in shapes:
        places = start + np.arange(math.prod(shape)).reshape(shape)
        if len(order) in shape:
            places = places.take(order, axis=shape.index(len(order)))
        parts.append(places.ravel())
        start += math.prod(shape)
    return np.concatenate(parts)


def _by_array(columns: AnyArray, shapes: list[Shape]) -> list[AnyArray]:
    """Split flat columns into arrays of these shapes, each with the chains on a last axis.

    This lets a simplex be converted along its own axis, which is then the second last.
    """
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = namespace(columns).split(columns, ends[:-1])
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _joined(arrays: list[AnyArray]) -> AnyArray:
    """Flatten and stack arrays into a column for each chain, undoing ``_by_array``."""
    return namespace(arrays).concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def _with_all_shares(density: Density, columns: AnyArray) -> AnyArray:
    """Replace each simplex's logits, in NumPyro's stick-breaking form, by its log shares."""
    xp = namespace(columns)
    arrays = _by_array(columns, list(density.layout.shapes))
    for index in np.flatnonzero(density.simplexes):
        log_odds = arrays[index] - _offsets(arrays[index])
        log_left = -xp.logaddexp(0, log_odds).cumsum(-2)  # of the stick, after each break
        arrays[index] = xp.concatenate([log_left + log_odds, log_left[..., -1:, :]], -2)
    return _joined(arrays)


def _with_logits(density: Density, columns: AnyArray) -> AnyArray:
    """Turn each simplex's log shares back into logits, undoing ``_with_all_shares``."""
    xp = namespace(columns)
    arrays = _by_array(columns, _shapes_with_all_shares(density))
    for index in np.flatnonzero(density.simplexes):
        log_shares = arrays[index]
        log_tail_sums = xp.flip(xp.logaddexp.accumulate(xp.flip(log_shares, -2), axis=-2), -2)
        log_odds = log_shares[..., :-1, :] - log_tail_sums[..., 1:, :]
        arrays[index] = log_odds + _offsets(log_odds)
    return _joined(arrays)


def _offsets(logits: AnyArray) -> AnyArray:
    """Return NumPyro's shift of each stick-breaking logit, with which zeros give equal shares.

    ``logits`` has axes (..., break, chain), and the result broadcasts against it.
    """
    return np.log(np.arange(logits.shape[-2], 0, -1)).astype(logits.dtype)[:, None]
