"""How much work a call does: a first attempt, and more of whatever its verdict lacks.

An *attempt* is a warm-up and then sampling. Its *verdict* names the first convergence check that
failed, the ``cause``. The user's ``effort`` bounds all the work, as a multiple of the first
attempt's.

The loop of ``jb.metropolis`` asks this module which attempt to make next. Work is counted in steps
of each chain. A *jump* is a proposal from the mixture that warm-up fits, and is how a chain crosses
between modes. ``GROWTH`` is the greatest factor by which one attempt may be longer than the last.
"""

from typing import NamedTuple

from jaxboot._core.types import AnyArray, OptionalArray
from jaxboot.mcmc._moves import Move
from jaxboot.mcmc.output.verdict import GROWTH, Sizes
from jaxboot.mcmc.warmup.schedule import settling_steps

_LEAST_GROWTH = 1.5  # an attempt that is hardly longer than the last would only try its luck again
# These causes mean draws close to overflow, coarse rounding, and too little search for modes.
_BEYOND_MORE_STEPS = "ran_off", "blurred", "unfinished_search"  # which no longer run mends


class SamplingPlan(NamedTuple):
    """What the user asked for, with the defaults filled in."""

    stream: AnyArray  # the key of all random numbers
    positions: AnyArray  # the starts, with axes (coordinate, chain)
    scatter: bool  # whether the chains spread out from those first
    moves: tuple[Move, ...]
    factor: OptionalArray  # the Cholesky factor of a fixed covariance
    acceptance: AnyArray  # the rate that the step size is tuned to
    num_warmup: int
    num_samples: int
    thin: int
    effort: float
    may_warm_up_more: bool  # false if the user chose num_warmup
    may_thin_more: bool  # false if the user chose thin or num_samples

    @property
    def most_steps(self) -> float:
        """The most steps that each chain may take, in all attempts together."""
        return self.effort * (self.num_warmup + self.num_samples * self.thin)


class Attempt(NamedTuple):
    """One round of warm-up and sampling. A later one goes on from where the last one ended."""

    num_warmup: int
    thin: int
    climbs: bool = True  # whether its warm-up begins with the search for modes
    warms_up: bool = True
    spent: float = 0.0  # steps of each chain, in the attempts before it

    def sizes(self, plan: SamplingPlan) -> Sizes:
        """Return the attempt's lengths, as its verdict needs them.

        The checks allow for the *settling* steps, which end warm-up, and the advice after a failure
        quotes larger values of the other three.
        """
        return Sizes(self.num_warmup, settling_steps(self.num_warmup), self.thin, plan.effort)


def with_more_search(plan: SamplingPlan, last: Attempt, spent: float) -> Attempt | None:
    """Return an attempt that repeats the search for modes, or None if the effort cannot cover it.

    It follows a warm-up that found some mode only once. ``spent`` includes that warm-up. Such a
    mode suggests that others were missed, so the search is repeated before any sampling.
    """
    fits = spent + last.num_warmup + plan.num_samples * last.thin <= plan.most_steps
    return last._replace(climbs=True, spent=spent) if fits else None


def with_more_steps(
    plan: SamplingPlan, last: Attempt, spent: float, cause: str | None
) -> Attempt | None:
    """Return an attempt with more warm-up, more thinning or both, as the failed verdict needs.

    It is None if the last one converged, if more steps cannot help, or if the effort and the user's
    sizes leave too little room. ``spent`` counts each chain's steps so far.
    """
    if cause is None or cause in _BEYOND_MORE_STEPS:
        return None
    # If more warm-up has not mended these, they lie in the target's shape.
    # Only an attempt that was already lengthened by this function has no climb.
    if cause in ("stuck", "heavy_tails") and not last.climbs:
        return None
    # Without jumps, chains that disagree about the modes' weights have no way to cross.
    if cause == "modes_apart" and not any(move.is_jump for move in plan.moves):
        return None
    # Too few effective draws is the last check, so the chains have mixed and need only thinning.
    warms_up = plan.may_warm_up_more and cause != "too_few_draws"
    if not warms_up and not plan.may_thin_more:
        return None

    # Whatever may grow does so by one factor, within the steps that are left for it.
    sampling_steps = plan.num_samples * last.thin
    growing_steps = last.num_warmup if warms_up else 0
    steps_left = plan.most_steps - spent
    if plan.may_thin_more:
        growing_steps += sampling_steps
    else:
        steps_left -= sampling_steps
    growth = min(GROWTH, steps_left / growing_steps)

    thin = int(growth * last.thin) if plan.may_thin_more else last.thin
    if growth < _LEAST_GROWTH or (not warms_up and thin == last.thin):
        return None
    num_warmup = int(growth * last.num_warmup) if warms_up else last.num_warmup
    return Attempt(num_warmup, thin, climbs=False, warms_up=warms_up, spent=spent)
