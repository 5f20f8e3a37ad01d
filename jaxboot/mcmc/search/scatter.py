"""Where the chains start."""

from functools import partial

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, Numbers, Shape, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN, Space
from jaxboot.random import Address, Purpose

WIDTH = 2.0  # of the scatter, on either side of a start
NUM_TRIES = 12


def uniforms(stream: AnyArray, number: Count, shape: Shape, like: AnyArray) -> AnyArray:
    """Return a table of uniform numbers, of the type and the library of ``like``."""
    xp, (rows, columns) = namespace(like), shape
    address = Address(stream, np.arange(columns)[None], np.arange(ceil_div(rows, 4))[:, None])
    words = (address.words_on_host if xp is np else address.words)(Purpose.SIMPLE, number)
    return ((xp.concatenate(words)[:rows] >> 9).astype(like.dtype) + 0.5) / 2**23


def logit(shares: AnyArray) -> AnyArray:
    return namespace(shares).log(shares / (1 - shares))


def scattered(
    space: Space, stream: AnyArray, starts: AnyArray, number: Count, width: Numbers = WIDTH
) -> AnyArray:
    """Move up to ``width`` from the starts, or at the full width anywhere between two bounds."""
    xp, uniform = namespace(starts), uniforms(stream, number, starts.shape, starts)
    moved = starts + xp.asarray(width, starts.dtype) * (2 * uniform - 1)
    if space.is_plain:
        return moved
    anywhere = xp.where(space.is_angle[:, None], TURN * (uniform - 0.5), logit(uniform))
    return xp.where(space.is_boxed[:, None] & (width == WIDTH), anywhere, moved)


def disperse(
    density: Density, stream: AnyArray, starts: AnyArray, scatter: bool
) -> tuple[State, AnyArray]:
    """Scatter all chains but the first, ever less widely until each lands on a finite density.

    While no chain at all has a finite density, they are scattered ever more widely instead. This
    also returns the log density before scattering.
    """
    xp, chain = namespace(starts), np.arange(starts.shape[1])

    def land(carry: tuple[Count, State, AnyArray]) -> tuple[Count, State, AnyArray]:
        attempt, state, waiting = carry
        growth = xp.where(
            xp.isfinite(state.log_density).any() | density.starts_where_asked, 0.25, 2
        )
        moved = scattered(density.space, stream, starts, attempt, WIDTH * growth**attempt)
        new = State(moved, density.evaluate(moved, waiting))
        lands = waiting & xp.isfinite(new.log_density)
        return attempt + 1, jax.tree.map(partial(xp.where, lands), new, state), waiting & ~lands

    state = start = State(starts, density.evaluate(starts, (chain == 0) | (not scatter)))
    if scatter:
        first = start._replace(log_density=xp.where(chain == 0, start.log_density, -np.inf))
        carry: tuple[Count, State, AnyArray] = 0, first, chain > 0
        state = repeat(lambda c: (c[0] < NUM_TRIES) & c[2].any(), land, carry, xp is not np)[1]
    landed = xp.isfinite(state.log_density)
    return state.of_chains(xp.where(landed, chain, landed.argmax())), start.log_density
