"""How much work a call does: a first attempt, and more of whatever its verdict lacks."""

from typing import NamedTuple

from jaxboot._core.types import AnyArray, OptionalArray
from jaxboot.mcmc._moves import Move
from jaxboot.mcmc.output.verdict import GROWTH, Sizes
from jaxboot.mcmc.warmup.schedule import settling_steps

_LEAST_GROWTH = 1.5  # an attempt that is hardly longer than the last would only try its luck again
_HOPELESS = None, "ran_off", "blurred", "unfinished_search"


class Plan(NamedTuple):
    """What the user asked for, with the defaults filled in."""

    stream: AnyArray
    positions: AnyArray  # (size, chains)
    scatter: bool
    moves: tuple[Move, ...]
    factor: OptionalArray  # of a fixed covariance
    acceptance: AnyArray
    num_warmup: int
    num_samples: int
    thin: int
    effort: float
    may_warm_up_more: bool  # which it may not if the user chose those sizes
    may_thin_more: bool

    @property
    def most_steps(self) -> float:
        """Of each chain, in all attempts together."""
        return self.effort * (self.num_warmup + self.num_samples * self.thin)


class Attempt(NamedTuple):
    """One round of warm-up and sampling. A later one goes on from where the last one ended."""

    num_warmup: int
    thin: int
    climbs: bool = True  # whether its warm-up begins with the search for modes
    warms_up: bool = True
    spent: float = 0.0  # steps of each chain, in the attempts before it

    def sizes(self, plan: Plan) -> Sizes:
        return Sizes(self.num_warmup, settling_steps(self.num_warmup), self.thin, plan.effort)


def with_more_search(plan: Plan, last: Attempt, spent: float) -> Attempt | None:
    """Repeat a warm-up that found some mode only once. ``spent`` includes that warm-up."""
    fits = spent + last.num_warmup + plan.num_samples * last.thin <= plan.most_steps
    return last._replace(climbs=True, spent=spent) if fits else None


def with_more_steps(plan: Plan, last: Attempt, spent: float, cause: str | None) -> Attempt | None:
    """Lengthen what a failed verdict lacks, as far as the effort and the user's sizes allow."""
    has_jumps = any(move.is_jump for move in plan.moves)
    # If more warm-up has not mended these, they lie in the target's shape.
    is_lasting = cause in ("stuck", "heavy_tails") and not last.climbs
    if cause in _HOPELESS or is_lasting or (cause == "modes_apart" and not has_jumps):
        return None
    warms_up = plan.may_warm_up_more and cause != "too_few_draws"
    if not warms_up and not plan.may_thin_more:
        return None
    sampling = plan.num_samples * last.thin
    growing = warms_up * last.num_warmup + plan.may_thin_more * sampling
    left = plan.most_steps - spent - (not plan.may_thin_more) * sampling
    growth = min(GROWTH, left / growing)
    thin = int(growth * last.thin) if plan.may_thin_more else last.thin
    if growth < _LEAST_GROWTH or (not warms_up and thin == last.thin):
        return None
    num_warmup = int(growth * last.num_warmup) if warms_up else last.num_warmup
    return Attempt(num_warmup, thin, False, warms_up, spent)
