"""Scans along the coordinates in which a density is rugged, as it is in an unknown period.

There no slope leads to the best peak. So the peaks along each coordinate are counted, and it is
scanned with so many points for each peak that the best cannot be missed. That count is also the
evidence that the search is finished.

A line is measured by a *share* from 0 to 1. Towards a bound it runs on a logarithmic scale, since
short periods crowd there.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, Numbers, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.scatter import logit, uniforms
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN

_SPACINGS = 4.0 ** -np.arange(2, 11)  # of the three points that test for a turn, as shares
_TESTS_OF_A_SPACING, _TESTS_IF_COSTLY = 192, 24  # for each coordinate
_MOST_TESTS_A_CHAIN = 4  # of each spacing, which bounds the cost in many dimensions
_FEWEST_TURNS = 3  # fewer may come by chance from a spacing that is far too fine
# A turn must be so deep in log density, or it may be rounding or a solver's error far from the fit.
_LEAST_TURN, _LEAST_SHARE_OF_THE_DEPTH = 0.3, 0.01
FEW_PEAKS = 8  # which the chains find by themselves
_POINTS_A_PEAK = 1024
_STRETCH, _END = 3, 0.005  # with these, a line ends within e**-16 of a bound
_CHAINS_A_STRETCH = 4  # so that a quarter of the chains can take the best of each stretch
_POLISHING_STEPS = 200  # end each scan, so that the peaks' heights can be compared
_POLISHES_EVERY, _FINEST_POLISH = 4, 1e-4
_BASES = 8  # the best peaks of one coordinate, from which the next is scanned


class Scan(NamedTuple):
    """The progress of the scans. Each column searches one stretch of the line."""

    ends: AnyArray  # for each coordinate, the step at which its scan is over
    step: Count
    columns: State
    found: State  # the best point of each stretch, best first

    @classmethod
    def none(cls, chains: State) -> "Scan":
        count = len(chains.log_density) // _CHAINS_A_STRETCH
        ends = np.zeros(len(chains.position), np.int32)
        return cls(ends, np.int32(0), chains, chains.of_chains(slice(count)))

    @property
    def goes_on(self) -> AnyArray:
        return self.step < self.ends[-1]


def _on_the_line(density: Density, origin: AnyArray, shares: AnyArray) -> AnyArray:
    """Return what each coordinate is at these shares of its line, a share for each column."""
    xp, space = namespace(shares, origin), density.space
    spread = logit(_END + (1 - 2 * _END) * shares)[None]
    is_boxed = np.False_ if space.is_plain else space.is_boxed
    is_wide = xp.asarray(density.is_stretched | is_boxed)[:, None]
    centre = xp.where(
        xp.asarray(is_boxed)[..., None] | (is_wide & (not density.starts_where_asked)),
        0,
        origin[:, :1],
    )
    line = centre + xp.where(is_wide, _STRETCH * spread, spread)
    return xp.where(space.is_angle[:, None], TURN * (shares[None] - 0.5), line)


def count_peaks(
    density: Density, stream: AnyArray, chains: State, origin: AnyArray, noise: AnyArray
) -> AnyArray:
    """Estimate the number of turning points along each coordinate, on lines through the chains.

    Of three points a small share apart, the middle one is a turn with a chance of that share times
    the number. A coarser spacing misses some, and a finer one finds them too shallow.
    """
    xp, space, (size, count) = namespace(chains), density.space, chains.position.shape
    is_tested = xp.asarray(~space.discrete)
    if density.on_host:  # which may raise, or hang, far from its start
        is_tested &= not space.is_plain and space.is_boxed
    if xp is np and not is_tested.any():
        return np.zeros(size)
    tests = _TESTS_IF_COSTLY if density.is_costly else _TESTS_OF_A_SPACING
    copies = len(_SPACINGS) * min(ceil_div(tests * size, count), _MOST_TESTS_A_CHAIN)
    bases, values = (xp.tile(array, copies) for array in chains)
    column = np.arange(count * copies)
    coordinate, level = column % size, column * len(_SPACINGS) // len(column)
    spacing = _SPACINGS[level].astype(bases.dtype)
    middle = spacing + (1 - 2 * spacing) * uniforms(stream, 0, (1, len(column)), bases)[0]

    is_own = np.arange(size)[:, None] == coordinate[None]
    lines = [_on_the_line(density, origin, middle + side * spacing) for side in (-1, 0, 1)]
    points = xp.concatenate([xp.where(is_own, line, bases) for line in lines], 1)
    wanted = xp.tile(is_tested[coordinate], 3)
    left, centre, right = density.evaluate(points, wanted, count).reshape(3, -1)
    least = _LEAST_TURN + _LEAST_SHARE_OF_THE_DEPTH * abs(values - centre) + 6 * noise
    least += 16 * np.finfo(values.dtype).eps * abs(centre)
    depth = xp.maximum(centre - xp.maximum(left, right), xp.minimum(left, right) - centre)
    is_turn = (depth > least) & xp.isfinite(left + centre + right) & is_tested[coordinate]

    by_level = partial(xp.reshape, shape=(size, len(_SPACINGS), -1))
    turns, tried = by_level(is_own & is_turn[None]).sum(2), by_level(is_own).sum(2)
    return (
        xp.where(turns >= _FEWEST_TURNS, turns / xp.maximum(tried, 1), 0) / _SPACINGS[None]
    ).max(1)


def plan(chains: State, peaks: AnyArray, most: Numbers) -> tuple[Scan, AnyArray]:
    """Return scans of at most so many points, and how many times that many the peaks call for."""
    xp, count = namespace(chains), len(chains.log_density)
    points = xp.where(peaks >= FEW_PEAKS, _POINTS_A_PEAK * peaks, 0)
    shortfall = points.sum() / most
    steps = xp.ceil(points / xp.maximum(shortfall, 1) / count) + _POLISHING_STEPS * (points > 0)
    return Scan.none(chains)._replace(ends=steps.cumsum().astype(np.int32)), shortfall


def scan_on(density: Density, stream: AnyArray, origin: AnyArray, scan: Scan, most: int) -> Scan:
    """Take up to ``most`` steps of the scan of one coordinate."""
    xp, (size, count) = namespace(scan), scan.columns.position.shape
    coordinate, stretches = (scan.ends <= scan.step).sum(), len(scan.found.log_density)
    end, stretch = scan.ends[coordinate], np.arange(count) % stretches
    numbers, start = np.arange(size)[:, None], xp.where(scan.ends <= scan.step, scan.ends, 0).max()

    def step(carry: tuple[Count, State]) -> tuple[Count, State]:
        """Try another point of the stretch, or else a step of any length in any coordinate."""
        number, (positions, _) = carry
        place, pick, length, sign = uniforms(stream, number + 1, (4, count), positions)
        line = _on_the_line(density, origin, (stretch.astype(place.dtype) + place) / stretches)
        shift = xp.where(sign < 0.5, 1, -1).astype(place.dtype) * _FINEST_POLISH**length
        polished = xp.where(
            numbers == xp.floor(size * pick)[None], positions + shift[None], positions
        )
        polishes = ((number - start) % _POLISHES_EVERY == 1) | (number >= end - _POLISHING_STEPS)
        moved = xp.where(polishes, polished, xp.where(numbers == coordinate, line, positions))
        new = State(moved, density.evaluate(moved))
        is_better = (new.log_density > carry[1].log_density) & (new.log_density < np.inf)
        return number + 1, jax.tree.map(partial(xp.where, is_better), new, carry[1])

    # A column forgets its base's height, or it might never leave it for its own stretch.
    begins = scan.step == start
    columns = scan.columns._replace(log_density=xp.where(begins, -np.inf, scan.columns.log_density))
    stop = xp.minimum(end, scan.step + most)
    number, columns = repeat(
        lambda carry: carry[0] < stop, step, (scan.step, columns), xp is not np
    )
    ended = _with_winners(scan, columns, is_first=(scan.ends > 0).argmax() == coordinate)
    going = scan._replace(columns=columns)
    return jax.tree.map(partial(xp.where, number == end), ended, going)._replace(step=number)


def _with_winners(scan: Scan, columns: State, is_first: AnyArray) -> Scan:
    """Keep the best of each stretch, in place of the worse half of what earlier scans found."""
    xp, stretches = namespace(columns), len(scan.found.log_density)
    heights = columns.log_density[: stretches * _CHAINS_A_STRETCH].reshape(-1, stretches)
    winners = heights.argmax(0) * stretches + np.arange(stretches)
    new = columns.of_chains(winners[xp.argsort(-heights.max(0))])
    both = jax.tree.map(lambda *each: xp.concatenate(each, -1), new, scan.found)
    place, half = np.arange(stretches), ceil_div(stretches, 2)
    found = both.of_chains(xp.where(is_first | (place < half), place, stretches + place - half))
    found = found.of_chains(xp.argsort(-found.log_density))
    # Each stretch gets several bases, the very best among them.
    layer, column = np.divmod(np.arange(len(columns.log_density)), stretches)
    bases = np.where(layer == 0, 0, (layer + column) % min(_BASES, stretches))
    return scan._replace(columns=found.of_chains(bases), found=found)
