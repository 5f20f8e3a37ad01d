"""Scans along the coordinates in which a density is rugged, as it is in an unknown period.

There no slope leads to the best peak. So the peaks along each coordinate are counted, and it is
scanned with so many points for each peak that the best cannot be missed. That count is also the
evidence that the search is finished.

A *line* is the range over which one coordinate varies while the others stay at a *base* point. It
is measured by a *share* from 0 to 1. Towards a bound it runs on a logarithmic scale, since short
periods crowd there. A scan cuts the line into equal *stretches*. In each, a few *columns* (points
that are evaluated side by side, as chains are) try random shares and keep the highest. To *polish*
a column is to try a small step in any coordinate, and keep it if it climbs.

Warm-up counts the peaks, plans the scans, and takes their steps in batches. It then restarts some
chains at the best points found. A ``State`` is positions, with axes (coordinate, column), and their
log densities. ``origin`` holds the starts around which the chains were scattered, and ``stream`` is
the key of the random numbers.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat_while
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, Numbers, namespace
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.search.scatter import logit, uniforms
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN

# Three points, which are one of these shares apart, test a line for a turning point.
_SPACINGS = 4.0 ** -np.arange(2, 11)
_TESTS_OF_A_SPACING = 192  # for each coordinate
_TESTS_IF_COSTLY = 24  # the same, for a density that is dear to evaluate
_MOST_TESTS_A_CHAIN = 4  # of each spacing, which bounds the cost in many dimensions
_FEWEST_TURNS = 3  # fewer may come by chance from a spacing that is far too fine
# A turn must be so deep in log density, and deeper by a share of its distance from the chain's
# log density. Otherwise it may be rounding, or a solver's error far from the fit.
_LEAST_TURN = 0.3
_LEAST_SHARE_OF_THE_DEPTH = 0.01
_NOISE_SIGMAS = 6  # standard deviations of a noisy density's error, which add to that depth
FEW_PEAKS = 8  # the chains find fewer than this by themselves, with no scan
_POINTS_A_PEAK = 1024  # that a scan tries, for each peak that was counted
# With this scale on its logits, and this share cut off each end, a line ends e**-16 from a bound.
_LOGIT_SCALE = 3
_END = 0.005
_CHAINS_A_STRETCH = 4  # so that a quarter of the chains can take the best of each stretch
_POLISHING_STEPS = 200  # end each scan, so that the peaks' heights can be compared
_POLISHES_EVERY = 4  # before then, one step in so many polishes
_FINEST_POLISH = 1e-4  # the lengths of polishing steps are log-uniform between this and 1
_BASES = 8  # the best peaks of one coordinate, from which the next is scanned


class Scan(NamedTuple):
    """The progress of the scans, which take the rugged coordinates one after another."""

    ends: AnyArray  # for each coordinate, the step at which its scan is over
    step: Count  # the steps taken so far, in all scans
    columns: State  # column i searches stretch i modulo the number of stretches
    found: State  # the best point of each stretch, best first

    @classmethod
    def none(cls, chains: State) -> "Scan":
        """Return scans of no steps, whose columns start where the chains are.

        Warm-up holds this until scans are planned, so that its arrays keep their shapes under
        ``jit``.
        """
        num_stretches = len(chains.log_density) // _CHAINS_A_STRETCH
        ends = np.zeros(len(chains.position), np.int32)
        return cls(ends, np.int32(0), chains, chains.of_chains(slice(num_stretches)))

    @property
    def goes_on(self) -> AnyArray:
        """Whether any steps remain."""
        return self.step < self.ends[-1]


def _on_the_line(density: Density, origin: AnyArray, shares: AnyArray) -> AnyArray:
    """Return what each coordinate is at these shares of its line, with axes (coordinate, share).

    A line is centred on the start, but on 0 for a parameter between two bounds, and for a
    constrained one whose start the user did not choose. An angle's line is its whole circle. The
    count of peaks and the scan both use this, so that they measure the same line.
    """
    xp = namespace(shares, origin)
    space = density.space
    logits = logit(_END + (1 - 2 * _END) * shares)[None]
    # A plain space has no bounds. A boxed number has two, and a stretched one has a coordinate that
    # is a logarithm, or the like of one.
    is_boxed = np.False_ if space.is_plain else space.is_boxed
    is_bounded = xp.asarray(density.is_stretched | is_boxed)[:, None]
    is_at_zero = xp.asarray(is_boxed)[..., None] | (is_bounded & (not density.starts_where_asked))
    centre = xp.where(is_at_zero, 0, origin[:, :1])
    line = centre + xp.where(is_bounded, _LOGIT_SCALE * logits, logits)
    return xp.where(space.is_angle[:, None], TURN * (shares[None] - 0.5), line)


def count_peaks(
    density: Density, stream: AnyArray, chains: State, origin: AnyArray, noise: AnyArray
) -> AnyArray:
    """Estimate the number of turning points along each coordinate, on lines through the chains.

    Of three points a small share apart, the middle one is a turn with a chance of that share times
    the number. A coarser spacing misses some, and a finer one finds them too shallow.
    """
    xp = namespace(chains)
    space = density.space
    size, num_chains = chains.position.shape
    is_tested = xp.asarray(~space.discrete)
    if density.on_host:
        # A density in plain Python may raise, or hang, far from its start. So only its parameters
        # with two bounds are tested.
        is_tested &= False if space.is_plain else space.is_boxed
    if xp is np and not is_tested.any():
        return np.zeros(size)

    # Each test takes a chain as its base, and has a coordinate, a spacing and a random middle.
    tests_wanted = _TESTS_IF_COSTLY if density.is_costly else _TESTS_OF_A_SPACING
    copies = len(_SPACINGS) * min(ceil_div(tests_wanted * size, num_chains), _MOST_TESTS_A_CHAIN)
    bases = xp.tile(chains.position, copies)
    at_bases = xp.tile(chains.log_density, copies)
    test = np.arange(num_chains * copies)
    coordinate = test % size
    spacing = _SPACINGS[test * len(_SPACINGS) // len(test)].astype(bases.dtype)
    middle = spacing + (1 - 2 * spacing) * uniforms(stream, 0, (1, len(test)), bases)[0]

    is_varied = np.arange(size)[:, None] == coordinate[None]
    lines = [_on_the_line(density, origin, middle + side * spacing) for side in (-1, 0, 1)]
    points = xp.concatenate([xp.where(is_varied, line, bases) for line in lines], 1)
    wanted = xp.tile(is_tested[coordinate], 3)
    # The points are evaluated ``num_chains`` at a time, and those not wanted may be skipped.
    triples = density.evaluate(points, wanted, num_chains).reshape(3, -1)
    is_turn = _is_turning_point(triples, at_bases, noise) & is_tested[coordinate]

    by_spacing = size, len(_SPACINGS), -1
    turns = xp.reshape(is_varied & is_turn[None], by_spacing).sum(2)
    tried = xp.reshape(is_varied, by_spacing).sum(2)
    chance_of_a_turn = xp.where(turns >= _FEWEST_TURNS, turns / xp.maximum(tried, 1), 0)
    return (chance_of_a_turn / _SPACINGS[None]).max(1)


def _is_turning_point(triples: AnyArray, at_bases: AnyArray, noise: AnyArray) -> AnyArray:
    """Tell whether the middle of three log densities is clearly above, or below, both others.

    ``triples`` has axes (3, test), and ``noise`` is the standard deviation of the density's error.
    ``at_bases`` is the log density of the chain through which each test's line runs.
    """
    xp = namespace(triples, at_bases)
    left, centre, right = triples
    least = _LEAST_TURN + _LEAST_SHARE_OF_THE_DEPTH * abs(at_bases - centre) + _NOISE_SIGMAS * noise
    # This allows for the rounding of a large log density.
    least += 16 * np.finfo(at_bases.dtype).eps * abs(centre)
    depth = xp.maximum(centre - xp.maximum(left, right), xp.minimum(left, right) - centre)
    return (depth > least) & xp.isfinite(left + centre + right)


def plan(chains: State, peaks: AnyArray, most_points: Numbers) -> tuple[Scan, AnyArray]:
    """Plan a scan of each coordinate that has many ``peaks``, and return it with its shortfall.

    The shortfall is the number of points that the peaks call for, over ``most_points``. If it is
    above 1, every scan is shortened by that factor. ``most_points`` is what the user's option
    ``effort`` allows, and with a shortfall above 1 the sampler reports that it has not converged.
    """
    xp = namespace(chains)
    num_columns = len(chains.log_density)
    points = xp.where(peaks >= FEW_PEAKS, _POINTS_A_PEAK * peaks, 0)
    shortfall = points.sum() / most_points
    searching_steps = xp.ceil(points / xp.maximum(shortfall, 1) / num_columns)
    steps = searching_steps + _POLISHING_STEPS * (points > 0)
    return Scan.none(chains)._replace(ends=steps.cumsum().astype(np.int32)), shortfall


def scan_on(
    density: Density, stream: AnyArray, origin: AnyArray, scan: Scan, most_steps: int
) -> Scan:
    """Take up to ``most_steps`` of the current coordinate's scan, and note its peaks if it ends."""
    xp = namespace(scan)
    size, num_columns = scan.columns.position.shape
    num_stretches = len(scan.found.log_density)
    stretch = np.arange(num_columns) % num_stretches
    rows = np.arange(size)[:, None]

    # A coordinate that needs no scan ends where the one before it does, and so is passed over.
    is_finished = scan.ends <= scan.step
    coordinate = is_finished.sum()
    start = xp.where(is_finished, scan.ends, 0).max()
    end = scan.ends[coordinate]
    stop = xp.minimum(end, scan.step + most_steps)

    def goes_on(carry: tuple[Count, State]) -> AnyArray:
        number, _ = carry
        return number < stop

    def step(carry: tuple[Count, State]) -> tuple[Count, State]:
        """Try another point of each column's stretch, or else polish it, and keep the higher."""
        number, best = carry
        positions = best.position
        # Each step has its own table of uniform numbers, with four for each column.
        place, pick, length, sign = uniforms(stream, number + 1, (4, num_columns), positions)

        shares = (stretch.astype(place.dtype) + place) / num_stretches
        searched = xp.where(rows == coordinate, _on_the_line(density, origin, shares), positions)

        shift = xp.where(sign < 0.5, 1, -1).astype(place.dtype) * _FINEST_POLISH**length
        is_shifted = rows == xp.floor(size * pick)[None]
        polished = xp.where(is_shifted, positions + shift[None], positions)

        polishes = ((number - start) % _POLISHES_EVERY == 1) | (number >= end - _POLISHING_STEPS)
        moved = xp.where(polishes, polished, searched)
        tried = State(moved, density.evaluate(moved))
        is_better = (tried.log_density > best.log_density) & (tried.log_density < np.inf)
        return number + 1, jax.tree.map(partial(xp.where, is_better), tried, best)

    # A column forgets its base's height, or it might never leave it for its own stretch.
    heights = xp.where(scan.step == start, -np.inf, scan.columns.log_density)
    columns = State(scan.columns.position, heights)
    reached, columns = repeat_while(goes_on, step, (scan.step, columns), xp is not np)
    if_ended = _with_winners(scan, columns, is_first=(scan.ends > 0).argmax() == coordinate)
    if_not = scan._replace(columns=columns)
    return jax.tree.map(partial(xp.where, reached == end), if_ended, if_not)._replace(step=reached)


def _with_winners(scan: Scan, columns: State, is_first: AnyArray) -> Scan:
    """End one coordinate's scan: note each stretch's best column, and choose the next bases.

    The first scan keeps all these winners. After a later one, the better half of them takes the
    place of the worse half of what was found before.
    """
    xp = namespace(columns)
    num_stretches = len(scan.found.log_density)
    place = np.arange(num_stretches)
    heights = columns.log_density[: num_stretches * _CHAINS_A_STRETCH].reshape(-1, num_stretches)
    winners = heights.argmax(0) * num_stretches + place
    new = columns.of_chains(winners[xp.argsort(-heights.max(0))])

    new_then_old = jax.tree.map(lambda *arrays: xp.concatenate(arrays, -1), new, scan.found)
    half = ceil_div(num_stretches, 2)
    kept = xp.where(is_first | (place < half), place, num_stretches + place - half)
    found = new_then_old.of_chains(kept)
    found = found.of_chains(xp.argsort(-found.log_density))

    # Each stretch gets several bases, the very best among them.
    layer, stretch = np.divmod(np.arange(len(columns.log_density)), num_stretches)
    bases = np.where(layer == 0, 0, (layer + stretch) % min(_BASES, num_stretches))
    return scan._replace(columns=found.of_chains(bases), found=found)
