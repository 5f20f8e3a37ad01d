"""Whether a run can be trusted. It takes one pass over the draws, and works under ``jit``.

A bounded score stands in for the ranks of the published diagnostics, which would need a sort.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboot._core.printing import some_of
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._sampling import Tally
from jaxboot.mcmc.output.modes import Visits
from jaxboot.mcmc.warmup.schedule import superchain_size

_MIN_ESS = 400
_SIGMAS = 4.5  # what chance may explain, with many parameters tested at once
_LONG_STALL = 300
_FAR = 8  # interquartile ranges from the median, beyond which a Cauchy has 4% of its mass
_WEIGHT_THAT_MATTERS = 0.005


class Verdict(NamedTuple):
    """Which checks failed. The first five have an entry for each parameter, then the density."""

    chains_differ: AnyArray
    remembers_start: AnyArray
    drifts: AnyArray
    too_few_draws: AnyArray
    heavy_tails: AnyArray
    num_stuck: AnyArray
    blurred: AnyArray
    modes_apart: AnyArray
    crowded: AnyArray

    @property
    def converged(self) -> AnyArray:
        failed = self.chains_differ | self.remembers_start | self.drifts | self.too_few_draws
        failed = (failed | self.heavy_tails).any(-1) | (self.num_stuck > 0)
        return ~(failed | self.blurred | self.modes_apart | self.crowded)

    def problems(self, names: Sequence[str], room: int) -> list[str]:
        def where(failed: AnyArray) -> str:
            return some_of([*names, "the log density"], failed)

        findings = [
            (self.blurred, "Rounding blurs the log density or the position. Use float64."),
            (
                self.crowded,
                f"There are more modes than the {room} that the mixture holds, and some that "
                "matter may be missing. Order any parameters that can swap roles, narrow the "
                "bounds, or raise num_chains.",
            ),
            (
                self.modes_apart,
                "The chains seldom cross between the modes, so their weights are unknown. Raise "
                "num_warmup and thin, and keep the jumps.",
            ),
            (
                self.num_stuck,
                f"Stuck chains: {int(self.num_stuck)}. Raise num_warmup; if they remain, the "
                "target may have a funnel, and needs to be reparameterised.",
            ),
            (
                self.chains_differ,
                f"The chains disagree about {where(self.chains_differ)}. Raise num_warmup and "
                "thin; if they still do, reparameterise the target.",
            ),
            (
                self.remembers_start,
                f"The chains still depend on their starts in {where(self.remembers_start)}. Raise "
                "num_warmup.",
            ),
            (
                self.drifts,
                f"The draws of {where(self.drifts)} are still drifting. Raise num_warmup.",
            ),
            (
                self.heavy_tails,
                f"The tails of {where(self.heavy_tails)} are too heavy for these steps, and come "
                "out too thin. Raise num_warmup and thin, or better, sample a transform with "
                "lighter tails, such as the logarithm that bounds= takes.",
            ),
            (
                self.too_few_draws,
                f"There are under {_MIN_ESS} effective draws of {where(self.too_few_draws)}. "
                "Raise num_samples, thin or num_chains.",
            ),
        ]
        return [message for failed, message in findings if np.any(failed)]


def judge(
    draws: AnyArray,
    discrete: np.ndarray,
    visits: Visits,
    run: Run,
    tally: Tally,
    steps: int,
    settling_steps: AnyArray,
    blurred: AnyArray,
) -> Verdict:
    """``draws`` has shape (draw, quantity, chain), and the log density as its last quantity.

    NumPy's array is overwritten.
    """
    # A chain's mean may stray as far as memory of a quarter of the settling time explains.
    allowed = 0.02 + settling_steps / (2 * steps)
    scores = _scores(draws)
    heavy = _lingers_far_out(scores, 0.015 + settling_steps / (10 * steps))
    *failed, too_few, variance = _failures(scores.clip(-3, 3), allowed)
    # A flat log density or a certain whole number is fine, but a real that never varies is not.
    is_real = np.append(~discrete, False)
    failed += [too_few | (is_real & ~(variance > 0)), heavy & is_real]
    apart: Flag = np.False_
    room = run.moves.mixture.room
    if room > 1:
        inside = visits.in_each(room).astype(draws.dtype)
        differ, remember, drift, _, _ = _failures(inside, allowed)
        weight = inside.mean((0, 2))
        matters = (weight > _WEIGHT_THAT_MATTERS) & (weight < 1 - _WEIGHT_THAT_MATTERS)
        apart = ((differ | remember | drift) & matters).any()
    return Verdict._make([*failed, _count_stuck(tally, steps), blurred, apart, run.crowded])


def _failures(scores: AnyArray, allowed: AnyArray) -> list[Numbers]:
    """The first four fields of a verdict, and the variance of the scores."""
    xp, (length, quantities, chains) = namespace(scores), scores.shape
    pieces = min(2 * -(-64 // chains), length - length % 2) or 1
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
    steady = (xp.abs(change.mean(-1)) <= 0.05 * xp.sqrt(variance) + _SIGMAS * noise) | (chains < 64)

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
    return between <= chance * within / size + 0.005 * variance


def _count_stuck(tally: Tally, steps: int) -> AnyArray:
    """Chains that stood still for far longer than the others' acceptance rate explains."""
    accepted = (tally.walks_accepted + tally.jumps_accepted).astype(np.float32).mean() / steps
    explained = namespace(accepted).where(accepted > 0, 25 / accepted, 0)
    stall = tally.longest_stall
    return ((stall >= min(steps, _LONG_STALL)) & (stall > explained)).sum(dtype=np.int32)
