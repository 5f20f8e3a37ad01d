"""The modes that the draws fell in, with their weights and centres.

Warm-up fits a mixture to the target, and each draw belongs to its most probable component. A curved
mode may take several components, so those with no valley between them are merged. There are at most
as many modes as the mixture has ``room`` for components.

The user sees the outcome as ``Chains.modes``, and one of the *verdict's* checks of convergence is
that the chains agree on the weights. The *evidence* is the estimate of the density's integral.
``size`` is the number of coordinates.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, PyTree, is_traced, namespace
from jaxboot.mcmc.output.circles import Circles
from jaxboot.mcmc.warmup.mixture import Mixture, dense_product

_SHALLOWEST_VALLEY = 0.5  # in log density; a smaller dip does not separate two modes
_LEAST_BORDER = 0.005  # with which two components touch, as a share of the lighter one's draws
_BATCHES = 64  # the fewest from which a Monte Carlo error is estimated, if the draws allow
_NUMBERS_VISITED = 2**21  # longer runs are thinned to about this many numbers


class Modes(Tree):
    """The target's modes, heaviest first. ``len`` counts them, and ``modes[0]`` is the first.

    Under ``jit`` there are always as many as the mixture can hold, and the spare ones weigh 0.
    """

    weight: AnyArray
    """The share of the draws in each."""
    standard_error: AnyArray
    """The Monte Carlo error of that share."""
    centre: PyTree
    """The mean of each one's draws, shaped as the samples with one leading axis."""

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, index: int | slice) -> "Modes":
        range(len(self))[index]  # JAX would clamp an index, and a loop would never end
        return jax.tree.map(lambda array: array[index], self)


class Visits(NamedTuple):
    """Some of the draws, spread evenly over the run, as the sampler holds them.

    The modes, the evidence and some of the verdict's checks use these, which bounds their cost.
    """

    positions: AnyArray  # (draw, size, chain)
    log_density: AnyArray  # (draw, chain)
    modes: AnyArray  # (draw, chain), each named by its highest component

    @classmethod
    def of(cls, positions: AnyArray, log_density: AnyArray, mixture: Mixture) -> "Visits":
        """Thin the draws, and find the mode of each one that is left.

        This is done once after sampling, for the verdict and for ``Chains.modes``.
        """
        kept = slice(None, None, visit_stride(positions.shape))
        positions = positions[kept]
        values = log_density[kept]
        xp = namespace(values)
        if mixture.room == 1:
            return cls(positions, values, xp.zeros(values.shape, np.int8))
        # These are the chances that each draw came from each component.
        shares = xp.exp(mixture.log_shares(as_columns(positions)))
        modes = _peak_above(shares, values.ravel())[shares.argmax(0)]
        return cls(positions, values, modes.reshape(values.shape).astype(np.int8))

    def in_each(self, room: int) -> AnyArray:
        """Return whether each draw is in each mode, with axes (draw, mode, chain).

        The mean of this indicator is a mode's weight, and its mixing shows whether chains cross.
        """
        return self.modes[:, None] == np.arange(room, dtype=np.int8)[None, :, None]


def visit_stride(shape: tuple[int, ...]) -> int:
    """Return the thinning that makes ``Visits`` of draws of this shape, leaving at least four.

    ``Chains`` keeps only the visits' modes, and finds the same draws again by this.
    """
    length, size, chains = shape
    return max(min(length * chains * size // _NUMBERS_VISITED, length // 4), 1)


def as_columns(positions: AnyArray) -> AnyArray:
    """Lay positions with axes (draw, size, chain) side by side, as (size, draw * chain).

    The mixture takes points in that form, whichever chain or step they came from.
    """
    return positions.transpose(1, 0, 2).reshape(positions.shape[1], -1)


def _peak_above(shares: AnyArray, log_density: AnyArray) -> AnyArray:
    """Return, for each component, the highest one that it reaches without crossing a valley.

    ``shares`` holds the chance that each draw came from each component, with axes (component,
    draw). A component's height is the mean log density of its draws. Two touch if draws lie on
    their border, and the pass between them is as high as those draws are.
    """
    xp = namespace(shares)
    values = log_density - log_density.mean()
    tiny = 1e-30
    sizes = shares.sum(1)
    heights = xp.where(sizes > 1, (shares * values[None]).sum(1) / (sizes + tiny), -np.inf)

    near = 4 * shares * shares  # the product of two is 1 halfway between them
    # This matrix product counts, softly, the draws on the border of each two components.
    border = dense_product(near, near.T)
    border_heights = dense_product(near * values[None], near.T) / (border + tiny)
    touch = border > _LEAST_BORDER * xp.minimum(sizes[None], sizes[:, None])
    passes = xp.where(touch, border_heights, -np.inf)
    passes = xp.where(np.eye(len(sizes), dtype=bool), np.inf, passes)

    # A route is as high as its lowest pass. Each round doubles the length of the routes tried.
    for _ in range(len(sizes).bit_length()):
        passes = xp.minimum(passes[:, :, None], passes[None]).max(1)
    reached = passes >= heights[:, None] - _SHALLOWEST_VALLEY
    return xp.where(reached, heights[None], -np.inf).argmax(1)


def batch_means(values: AnyArray) -> AnyArray:
    """Average values with axes (draw, ..., chain) into nearly independent means, as (..., batch).

    Each chain is one batch, or is cut into several if the chains are few. Successive draws are
    correlated, so the errors of the modes' weights and of the evidence come from the spread of
    these.
    """
    length = len(values)
    parts = min(ceil_div(_BATCHES, values.shape[-1]), length)
    means = values[length % parts :].reshape(parts, -1, *values.shape[1:]).mean(1)
    return namespace(values).moveaxis(means, 0, -1).reshape(*values.shape[1:-1], -1)


def describe_modes(visits: Visits, samples: PyTree, room: int, circles: Circles) -> Modes:
    """Return each mode's share of the visits, the error of that by batch means, and its centre.

    ``samples`` are the user's parameters at those visits, with leading axes (chain, draw).
    ``circles`` gives circular means to the periodic ones.
    """
    xp = namespace(visits, samples)
    inside = xp.asarray(visits.in_each(room)).astype(float)
    counts = inside.sum((0, 2))
    batches = batch_means(inside)
    error = batches.std(-1) / max(batches.shape[-1] - 1, 1) ** 0.5
    weights = inside.transpose(1, 2, 0).reshape(room, -1) / counts.clip(1)[:, None]

    def mean(leaf: AnyArray) -> AnyArray:
        rows = leaf.reshape(weights.shape[1], -1).astype(weights.dtype)
        return dense_product(weights, rows).reshape(room, *leaf.shape[2:])

    order = xp.argsort(-counts, stable=True)
    # Empty modes are dropped, unless a trace needs a fixed shape.
    order = order if is_traced(order) else order[: int((counts > 0).sum())]
    modes = Modes(counts / counts.sum(), error, circles.means(samples, mean))
    return jax.tree.map(lambda array: array[order], modes)
