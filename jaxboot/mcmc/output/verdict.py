"""Whether a run can be trusted. It takes one pass over the draws, and works under ``jit``.

A bounded score stands in for the ranks of the published diagnostics, which would need a sort.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxboot._core.printing import some_of
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._sampling import Tally
from jaxboot.mcmc.output.modes import Visits
from jaxboot.mcmc.warmup.stages import superchain_size

_MIN_ESS = 400
_SIGMAS = 4.5  # what chance may explain, with many parameters tested at once
_LEAST_DIFFERENCE = 0.02  # a share of the variance that may always lie between the chains
_LEAST_DRIFT = 0.05  # in standard deviations
_LEAST_MEMORY = 0.005  # a share of the variance that may always lie between the superchains
_MANY_CHAINS = 64  # with fewer, their own spread is too rough a measure of chance
_BOUND_OF_A_SCORE = 3  # interquartile ranges
_LONG_STALL, _STALL_OVER_THE_USUAL = 300, 25  # in steps, and in mean waits for an acceptance
_STALLED_SHARE = 0.003  # of all steps; less cannot move a quantile that anyone reports
_FAR = 8  # interquartile ranges from the median, beyond which a Cauchy has 4% of its mass
_LEAST_LINGERING = 0.015  # what chance gives in the hundred draws that are looked at
_WEIGHT_THAT_MATTERS = 0.005
_NEAR_OVERFLOW = 0.45  # of the logarithm of the largest float; a square overflows at a half
_SHARE_THAT_RAN_OFF = 0.001
GROWTH = 3  # of the warm-up and the thinning, from one attempt to the next
_FUNNEL = (
    "A longer run has not freed them, so the target has a funnel. Write its effects as a scale "
    "times standard normals, or in NumPyro wrap the model: numpyro.handlers.reparam(model, "
    '{"effects": numpyro.infer.reparam.LocScaleReparam(0)}).'
)


class Sizes(NamedTuple):
    """The work behind some draws."""

    num_warmup: Numbers
    settling_steps: Numbers
    thin: Numbers
    effort: Numbers


class Verdict(NamedTuple):
    """Which checks failed, in the order in which each would explain those after it.

    A check of the draws has an entry for each parameter, and a last one for the log density.
    """

    ran_off: AnyArray
    blurred: AnyArray
    unfinished_search: AnyArray
    modes_apart: AnyArray
    heavy_tails: AnyArray
    stuck: AnyArray
    chains_differ: AnyArray
    remembers_start: AnyArray
    drifts: AnyArray
    too_few_draws: AnyArray
    num_stuck: AnyArray

    @property
    def converged(self) -> Numbers:
        batch = np.shape(self.num_stuck)
        return ~reduce(operator.or_, (failed.reshape(*batch, -1).any(-1) for failed in self[:-1]))

    @property
    def cause(self) -> str | None:
        """The name of the first check that failed."""
        checks = zip(self._fields, self[:-1], strict=False)
        return next((name for name, failed in checks if np.any(failed)), None)

    def explanation(self, names: Sequence[str], sizes: Sizes, run: Run) -> str:
        """Give the cause of a failure, and the call that should mend it."""
        failed = np.asarray(getattr(self, cause := str(self.cause)))
        where = some_of([*names, "the log density"], failed) if failed.ndim else ""
        warmup, thin = GROWTH * max(int(sizes.num_warmup), 1000), GROWTH * int(sizes.thin)
        longer = f"Raise the run's length: jb.metropolis(..., num_warmup={warmup}, thin={thin})."
        effort = math.ceil(max(float(run.shortfall), 1) * 1.25 * float(sizes.effort))
        jumps = "" if run.moves.jumps else ", without jumps"
        or_wider = " If it truly lies there, use float64." * (
            run.state.position.dtype != np.float64
        )
        return {
            "ran_off": f"{where} ran off to the limit of the numbers, and needs a proper prior "
            f"that keeps it away.{or_wider}",
            "blurred": "Rounding blurs the log density or the position. Use float64: "
            'jb.metropolis(..., dtype="float64"), which under jit needs x64 mode.',
            "unfinished_search": "The search for modes is not finished, and some that matter may "
            "be missing. Raise the effort, or narrow the bounds: "
            f"jb.metropolis(..., effort={effort}).",
            "modes_apart": f"The chains seldom cross between the modes{jumps}, so their weights "
            "are unknown. "
            + (longer if run.moves.jumps else "Keep them: jb.metropolis(..., jumps=True)."),
            "heavy_tails": f"The tails of {where} are too heavy for these steps, and come out too "
            f"thin. The logarithm that bounds= takes has lighter ones. {longer}",
            "stuck": f"Stuck chains: {int(self.num_stuck)}. "
            + (_FUNNEL if sizes.thin > 1 else longer),
            "chains_differ": f"The chains disagree about {where}. {longer}",
            "remembers_start": f"The chains still depend on their starts in {where}. {longer}",
            "drifts": f"The draws of {where} are still drifting. {longer}",
            "too_few_draws": f"There are under {_MIN_ESS} effective draws of {where}. Raise the "
            f"thinning: jb.metropolis(..., thin={thin}).",
        }[cause]


def has_run_off(positions: AnyArray, is_stretched: AnyArray) -> AnyArray:
    """Tell, for draws with axes (draw, size, chain), which numbers come close to overflowing.

    Under an improper prior the chains wander until rounding stops them, and then they all agree.
    """
    xp, limit = (
        namespace(positions, is_stretched),
        _NEAR_OVERFLOW * math.log(np.finfo(positions.dtype).max),
    )
    limits = xp.where(is_stretched, limit, math.exp(limit)).astype(positions.dtype)
    return (abs(positions) > limits[None, :, None]).mean((0, 2)) > _SHARE_THAT_RAN_OFF


def judge(
    draws: AnyArray,
    discrete: np.ndarray,
    visits: Visits,
    run: Run,
    tally: Tally,
    steps: int,
    settling_steps: AnyArray,
    blurred: AnyArray,
    ran_off: AnyArray,
) -> Verdict:
    """``draws`` has shape (draw, quantity, chain), and the log density as its last quantity.

    NumPy's array is overwritten.
    """
    # A chain's mean may stray as far as memory of a quarter of the settling time explains.
    allowed = _LEAST_DIFFERENCE + settling_steps / (2 * steps)
    scores = _scores(draws)
    heavy = _lingers_far_out(scores, _LEAST_LINGERING + settling_steps / (10 * steps))
    *failed, too_few, variance = _failures(
        scores.clip(-_BOUND_OF_A_SCORE, _BOUND_OF_A_SCORE), allowed
    )
    # A flat log density or a certain whole number is fine, but a real that never varies is not.
    is_real = np.append(~discrete, False)
    too_few |= is_real & ~(variance > 0)
    apart: Flag = np.False_
    room = run.moves.mixture.room
    if room > 1:
        inside = visits.in_each(room).astype(draws.dtype)
        differ, remember, drift, _, _ = _failures(inside, allowed)
        weight = inside.mean((0, 2))
        matters = (weight > _WEIGHT_THAT_MATTERS) & (weight < 1 - _WEIGHT_THAT_MATTERS)
        apart = ((differ | remember | drift) & matters).any()
    xp, stalls = namespace(draws), _unexplained_stalls(tally, steps)
    stuck, num_stuck = stalls.mean() > _STALLED_SHARE * steps, (stalls > 0).sum(dtype=np.int32)
    of_the_run = (
        xp.append(ran_off, False),
        blurred,
        xp.asarray(run.shortfall > 1),
        xp.asarray(apart),
    )
    return Verdict._make([*of_the_run, heavy & is_real, stuck, *failed, too_few, num_stuck])


def _failures(scores: AnyArray, allowed: AnyArray) -> list[Numbers]:
    """Return the last four checks of a verdict, and the variance of the scores."""
    xp, (length, quantities, chains) = namespace(scores), scores.shape
    pieces = min(2 * -(-_MANY_CHAINS // chains), length - length % 2) or 1
    scores = scores[length % pieces :].reshape(pieces, -1, quantities, chains)

    # The distance from the middle shows what the signed score cannot: a wrong width.
    means = xp.stack([scores.mean(1), xp.abs(scores).mean(1)]).transpose(0, 2, 1, 3)
    overall = means.mean((2, 3))
    variance = (scores * scores).mean(1).mean((0, 2))[None] - overall**2
    halves = means.reshape(2, quantities, min(pieces, 2), -1, chains).mean(3)

    between = halves.var((2, 3))
    agree = between <= allowed * (variance - between)
    agree |= length < 4
    enough = means.var((2, 3)) * _MIN_ESS <= variance * pieces * chains

    change = halves[:, :, -1] - halves[:, :, 0]
    noise = change.std(-1) / chains**0.5
    steady = (xp.abs(change.mean(-1)) <= _LEAST_DRIFT * xp.sqrt(variance) + _SIGMAS * noise) | (
        chains < _MANY_CHAINS
    )

    forgot = _forgot_start(halves.mean(2), variance)
    return [*(~passed.all(0) for passed in (agree, forgot, steady, enough)), variance[0]]


def _scores(draws: AnyArray) -> AnyArray:
    """Departures from the median in units of the interquartile range, in place."""
    xp, (length, _, chains) = namespace(draws), draws.shape
    some = np.arange(min(256, length * chains))
    table = draws[some * length // len(some), :, some * 1_000_003 % chains]
    low, middle, high = defined_quantiles(table, xp.array([[0.25], [0.5], [0.75]], draws.dtype))
    draws -= middle[None, :, None]
    draws *= 1 / xp.where(high > low, high - low, 1)[None, :, None]
    return draws


def _lingers_far_out(scores: AnyArray, allowed: AnyArray) -> AnyArray:
    """Whether much of the mass lies far out, where chains stay for long.

    A walk takes four times as long to go twice as far, so it has then missed what lies beyond.
    """
    length, quantities, chains = scores.shape
    if length < 200:
        return np.zeros(quantities, bool)
    some = scores[np.linspace(0, length - 1, 200).astype(int)]
    halves = (abs(some) > _FAR).reshape(2, 100, quantities, chains).sum(1) / 100
    share = halves.mean((0, 2))
    # A light tail, such as a wide prior's beside a narrow posterior, soon ends.
    goes_on = (abs(some) > 3 * _FAR).mean((0, 2)) > share / 20
    return (share > 0.01) & goes_on & (halves.var((0, 2)) > allowed * share * (1 - share))


def _forgot_start(chain_means: AnyArray, variance: AnyArray) -> AnyArray:
    """The nested R-hat's test: superchains differ no more than their own chains explain."""
    size = superchain_size(chain_means.shape[-1])
    count = chain_means.shape[-1] // size
    if size == 1:
        return np.ones(variance.shape, bool)
    grouped = chain_means[..., : count * size].reshape(*variance.shape, count, size)
    between, within = grouped.mean(-1).var(-1, ddof=1), grouped.var(-1, ddof=1).mean(-1)
    chance = np.exp(_SIGMAS * (2 / (count - 1) + 2 / (count * (size - 1))) ** 0.5).item()
    return between <= chance * within / size + _LEAST_MEMORY * variance


def _unexplained_stalls(tally: Tally, steps: int) -> AnyArray:
    """Return each chain's longest stall if the acceptance rate cannot explain it, or else 0."""
    accepted = (tally.walks_accepted + tally.jumps_accepted).astype(np.float32).mean() / steps
    explained = namespace(accepted).where(accepted > 0, _STALL_OVER_THE_USUAL / accepted, 0)
    stall = tally.longest_stall
    return stall * ((stall >= min(steps, _LONG_STALL)) & (stall > explained))
