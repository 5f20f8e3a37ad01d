"""The chains' starting points, scattered at random around the start that the user gave.

Overdispersed starts let different chains climb different modes. Positions are in the sampler's
unbounded coordinates, with axes (coordinate, chain). A *stream* is the key of the hash that gives
all random numbers, and a *boxed* parameter has two finite bounds.

The search for modes draws its own random points by the same functions.
"""

from functools import partial

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat_while
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, Numbers, Shape, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN, Space
from jaxboot.random import Address, Purpose

_WIDTH = 2.0  # how far the scatter reaches on either side of a start
_MOST_TRIES = 12  # for a chain to land where the density is finite
_NARROWING = 0.25  # the factor on the width from one try to the next
_WIDENING = 2  # the same, while no point with a finite density is known
_WORDS_A_HASH = 4


def uniforms(stream: AnyArray, number: Count, shape: Shape, like: AnyArray) -> AnyArray:
    """Return the stream's ``number``-th table of uniform numbers, strictly between 0 and 1.

    The table has the dtype of ``like``, and is NumPy's or JAX's as that is. The search for modes
    runs in NumPy when eager and in JAX when traced, and this gives both the same numbers. The ends
    are left out so that a logarithm or a logit is finite.
    """
    xp = namespace(like)
    rows, columns = shape
    hashes = np.arange(ceil_div(rows, _WORDS_A_HASH))
    # The hash gives four random 32-bit words at each address, and each fills a row.
    address = Address(stream, np.arange(columns)[None], hashes[:, None])
    draw_words = address.words_on_host if xp is np else address.words
    words = xp.concatenate(draw_words(Purpose.SIMPLE, number))[:rows]
    # With 23 bits, the middle of each cell is exact in float32.
    return ((words >> 9).astype(like.dtype) + 0.5) / 2**23


def logit(shares: AnyArray) -> AnyArray:
    """Return the log odds, which is the coordinate of a point so far across between two bounds.

    It turns a uniform number into a coordinate whose parameter is uniform between its bounds.
    """
    return namespace(shares).log(shares / (1 - shares))


def scattered(
    space: Space, stream: AnyArray, starts: AnyArray, number: Count, width: Numbers = _WIDTH
) -> AnyArray:
    """Return the ``number``-th set of points that are uniform within ``width`` of the starts.

    At the default width, a boxed parameter ignores its start and is uniform between its bounds. The
    chains' starts are such a set, and so is each batch of the points that probe for more modes.
    """
    xp = namespace(starts)
    uniform = uniforms(stream, number, starts.shape, starts)
    nearby = starts + xp.asarray(width, starts.dtype) * (2 * uniform - 1)
    if space.is_plain:  # nothing is bounded
        return nearby
    # An angle's coordinate runs over a full circle, ``TURN``, and any other boxed one is a logit.
    anywhere = xp.where(space.is_angle[:, None], TURN * (uniform - 0.5), logit(uniform))
    return xp.where(space.is_boxed[:, None] & (width == _WIDTH), anywhere, nearby)


def disperse(
    density: Density, stream: AnyArray, starts: AnyArray, scatter: bool
) -> tuple[State, AnyArray]:
    """Return the chains' first state, and the log density at ``starts``.

    With ``scatter``, all chains but the first are scattered, ever less widely until each lands on a
    finite density, and only the first start is sure to be evaluated. While no chain has a finite
    density, and the start was not the user's choice, they are scattered ever more widely instead.
    A chain that never lands becomes a copy of the first that did.
    """
    xp = namespace(starts)
    chain = np.arange(starts.shape[1])

    def goes_on(carry: tuple[Count, State, AnyArray]) -> AnyArray:
        attempt, _, waiting = carry
        return (attempt < _MOST_TRIES) & waiting.any()

    def try_to_land(carry: tuple[Count, State, AnyArray]) -> tuple[Count, State, AnyArray]:
        """Scatter the chains that are still waiting, and keep those whose density is finite."""
        attempt, state, waiting = carry
        stays_near = xp.isfinite(state.log_density).any() | density.starts_where_asked
        growth = xp.where(stays_near, _NARROWING, _WIDENING)
        points = scattered(density.space, stream, starts, attempt, _WIDTH * growth**attempt)
        tried = State(points, density.evaluate(points, waiting))
        lands = waiting & xp.isfinite(tried.log_density)
        return attempt + 1, jax.tree.map(partial(xp.where, lands), tried, state), waiting & ~lands

    # The second argument marks the columns whose values are wanted. Others may be skipped.
    at_starts = density.evaluate(starts, (chain == 0) | (not scatter))
    state = State(starts, at_starts)
    if scatter:
        only_the_first = State(starts, xp.where(chain == 0, at_starts, -np.inf))
        carry: tuple[Count, State, AnyArray] = 0, only_the_first, chain > 0
        _, state, _ = repeat_while(goes_on, try_to_land, carry, xp is not np)
    landed = xp.isfinite(state.log_density)
    return state.of_chains(xp.where(landed, chain, landed.argmax())), at_starts
