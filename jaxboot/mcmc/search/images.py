"""Modes that a known one suggests: its image across a box, and its permutations.

A phase near one bound has more mass near the other, and a mixture's components can swap roles. Each
such image is a Metropolis proposal of its own inverse, so chains move there as far as it deserves.
"""

import itertools
import math
from functools import partial

import jax
import numpy as np

from jaxboot._core.types import AnyArray, Count, Shape, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.scatter import uniforms
from jaxboot.mcmc.target.density import Density

_LONGEST_AXIS = 8  # longer ones are seldom of exchangeable components
_SWEEPS = 2
_NUDGE = 1e-6


def visit_images(density: Density, stream: AnyArray, chains: State) -> State:
    """Let each chain try a few of its images."""
    xp, space, count = namespace(chains), density.space, len(chains.log_density)
    swaps = _swaps(_shapes_with_all_shares(density))
    if space.is_plain and not len(swaps) and not density.is_stretched.any():
        return chains
    # In a model, any constrained site may lie between two bounds.
    has_mirror = xp.asarray(density.is_stretched & (space.is_plain or ~space.discrete))
    num_images = has_mirror.sum() + len(swaps)

    def sweep(number: Count, chains: State) -> State:
        pick, luck, nudge = uniforms(stream, number, (3, count), chains.position)
        image = xp.floor(pick * num_images).astype(np.int32)
        is_mirrored = has_mirror[:, None] & (
            has_mirror.cumsum()[:, None] - 1 == image[None] - len(swaps)
        )
        moved = xp.where(is_mirrored, -chains.position, chains.position)
        if len(swaps):
            order = xp.take(swaps, image, 0, mode="clip").T
            swapped = xp.take_along_axis(_with_all_shares(density, moved), order, 0)
            moved = xp.where(image < len(swaps), _with_logits(density, swapped), moved)
        if density.noisy:  # which is never evaluated twice at one point
            moved = moved + _NUDGE * (nudge[None] - 0.5)
        new = State(moved, density.evaluate(moved, image < num_images))
        accepts = (new.log_density - chains.log_density > xp.log(luck)) & (new.log_density < np.inf)
        return jax.tree.map(partial(xp.where, accepts), new, chains)

    if xp is not np:
        return jax.lax.fori_loop(0, _SWEEPS, sweep, chains)
    for number in range(_SWEEPS):
        chains = sweep(number, chains)
    return chains


def _shapes_with_all_shares(density: Density) -> list[Shape]:
    pairs = zip(density.layout.shapes, density.simplexes, strict=True)
    return [(*shape[:-1], shape[-1] + 1) if is_simplex else shape for shape, is_simplex in pairs]


def _swaps(shapes: list[Shape]) -> np.ndarray:
    """Return an order of all numbers for each swap of two entries, along all axes of one length."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    lengths = {length for shape in shapes for length in shape if 1 < length <= _LONGEST_AXIS}
    orders = []
    for length in sorted(lengths):
        for first, second in itertools.combinations(range(length), 2):
            swap = np.arange(length)
            swap[[first, second]] = second, first
            parts = []
            for start, shape in zip(starts, shapes, strict=False):
                places = start + np.arange(math.prod(shape)).reshape(shape)
                parts.append(places.take(swap, shape.index(length)) if length in shape else places)
            orders.append(np.concatenate([part.ravel() for part in parts]))
    return np.array(orders, np.int32).reshape(-1, starts[-1])


def _by_array(columns: AnyArray, shapes: list[Shape]) -> list[AnyArray]:
    parts = namespace(columns).split(columns, np.cumsum([*map(math.prod, shapes)])[:-1])
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _joined(arrays: list[AnyArray]) -> AnyArray:
    return namespace(arrays).concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def _with_all_shares(density: Density, columns: AnyArray) -> AnyArray:
    """Replace each simplex's logits, in NumPyro's stick-breaking form, by its log shares."""
    xp, arrays = namespace(columns), _by_array(columns, [*density.layout.shapes])
    for index in np.flatnonzero(density.simplexes):
        logits = arrays[index] - _offsets(arrays[index])
        left = -xp.logaddexp(0, logits).cumsum(-2)
        arrays[index] = xp.concatenate([left + logits, left[..., -1:, :]], -2)
    return _joined(arrays)


def _with_logits(density: Density, columns: AnyArray) -> AnyArray:
    xp, arrays = namespace(columns), _by_array(columns, _shapes_with_all_shares(density))
    for index in np.flatnonzero(density.simplexes):
        log_shares = arrays[index]
        from_the_end = xp.flip(xp.logaddexp.accumulate(xp.flip(log_shares, -2), axis=-2), -2)
        logits = log_shares[..., :-1, :] - from_the_end[..., 1:, :]
        arrays[index] = logits + _offsets(logits)
    return _joined(arrays)


def _offsets(logits: AnyArray) -> AnyArray:
    """With these, logits of 0 give equal shares."""
    return np.log(np.arange(logits.shape[-2], 0, -1)).astype(logits.dtype)[:, None]
