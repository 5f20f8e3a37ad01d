"""Whether a run can be trusted. It takes one pass over the draws, and works under ``jit``.

The checks follow the split R-hat and effective sample size of Vehtari et al. (2021), and the nested
R-hat of Margossian et al. (2024). A bounded *score* stands in for their ranks, which would need a
sort: it is a draw's distance from the median in interquartile ranges.

Draws have axes (draw, quantity, chain). A *superchain* is a few neighbouring chains that shared a
start when the *settling* steps, the last of warm-up, began. A *stall* is a run of steps in which a
chain did not move. A run's *shortfall* is the search for modes that it needs, over what it had.

``jb.metropolis`` reads the verdict to decide on another *attempt*, which is more warm-up or
sampling within the user's budget, ``effort``. The user reads it as ``converged``. A ``Run`` holds
the chains' last state and their tuned proposals. A *jump* is a proposal from the mixture that
warm-up fitted, and a *walk* is any other.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.printing import list_labels
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Flag, Numbers, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._sampling import Tally
from jaxboot.mcmc.output.modes import Visits
from jaxboot.mcmc.target.numpyro_model import Effect
from jaxboot.mcmc.warmup.stages import superchain_size

_MIN_ESS = 400  # the effective sample size that Vehtari et al. ask for
_SIGMAS = 4.5  # what chance may explain, with many parameters tested at once
_LEAST_DIFFERENCE = 0.02  # a share of the variance that may always lie between the chains
_LEAST_DRIFT = 0.05  # in standard deviations
_LEAST_MEMORY = 0.005  # a share of the variance that may always lie between the superchains
_MANY_CHAINS = 64  # with fewer, their own spread is too rough a measure of chance
_BOUND_OF_A_SCORE = 3  # interquartile ranges
# A stall is unexplained if it lasts so many steps, and so many mean waits for an acceptance.
_LONG_STALL = 300
_STALL_OVER_THE_USUAL = 25
_STALLED_SHARE = 0.003  # of all steps; less cannot move a quantile that anyone reports
_FAR = 8  # interquartile ranges from the median, beyond which a Cauchy has 4% of its mass
_LEAST_LINGERING = 0.015  # what chance gives in the hundred draws that are looked at
_DRAWS_FOR_THE_TAILS = 200  # of each chain, a hundred from each half
_DRAWS_FOR_THE_QUARTILES = 256  # in all
_STRIDE_OVER_CHAINS = 1_000_003  # a prime, so that those draws come from all the chains in turn
_WEIGHT_THAT_MATTERS = 0.005  # the chains may disagree about a lighter mode
_NEAR_OVERFLOW = 0.45  # of the logarithm of the largest float; a square overflows at a half
_SHARE_THAT_RAN_OFF = 0.001  # of the draws, which may be that near to overflow
GROWTH = 3  # of the warm-up and the thinning, from one attempt to the next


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

    ran_off: AnyArray  # draws come close to overflowing
    blurred: AnyArray  # rounding is coarse beside the target's width
    unfinished_search: AnyArray  # the search for modes fell short of what the target calls for
    modes_apart: AnyArray  # the chains disagree about the weights of the modes
    heavy_tails: AnyArray  # chains linger far out in a tail
    stuck: AnyArray  # too many steps were lost in stalls
    chains_differ: AnyArray  # the counterpart of split R-hat
    remembers_start: AnyArray  # the counterpart of nested R-hat
    drifts: AnyArray  # the second half of the run differs from the first
    too_few_draws: AnyArray  # the effective sample size is too small
    num_stuck: AnyArray  # not a check, but the count of chains with an unexplained stall

    @property
    def converged(self) -> Numbers:
        """Whether every check passed, for each run if several are batched."""
        batch = np.shape(self.num_stuck)
        # The last field is a count, and not a check.
        failures = [check.reshape(*batch, -1).any(-1) for check in self[:-1]]
        return ~reduce(operator.or_, failures)

    @property
    def cause(self) -> str | None:
        """The name of the first check that failed.

        It is None if all passed. It decides what the next attempt does, and what advice the user
        gets.
        """
        checks = zip(self._fields, self[:-1], strict=False)
        return next((name for name, failed in checks if np.any(failed)), None)

    def explanation(
        self, names: Sequence[str], sizes: Sizes, run: Run, effects: Sequence[Effect]
    ) -> str:
        """Give the cause of a failure, and the call that should mend it.

        ``names`` are those of the parameters. The advice quotes larger values of the run's
        ``sizes``. ``effects`` are the sites of a NumPyro model whose scale is a parameter too.
        """
        cause = str(self.cause)
        failed = np.asarray(getattr(self, cause))
        where = list_labels([*names, "the log density"], failed) if failed.ndim else ""
        warmup = GROWTH * max(int(sizes.num_warmup), 1000)
        thin = GROWTH * int(sizes.thin)
        longer = f"Raise the run's length: jb.metropolis(..., num_warmup={warmup}, thin={thin})."
        # The advised effort covers the shortfall, with a quarter to spare.
        effort = math.ceil(max(float(run.shortfall), 1) * 1.25 * float(sizes.effort))
        jumps = "" if run.moves.jumps else ", without jumps"
        is_wide = run.state.position.dtype == np.float64
        wider = 'jb.metropolis(..., dtype="float64"), which under jit needs x64 mode.'
        or_wider = "" if is_wide else f" If it truly lies there, use float64: {wider}"
        return {
            "ran_off": f"{where} ran off to the limit of the numbers, and needs a proper prior "
            f"that keeps it away.{or_wider}",
            "blurred": f"Rounding blurs the log density or the position. Use float64: {wider}",
            "unfinished_search": "The search for modes is not finished, and some that matter may "
            "be missing. Raise the effort, or narrow the bounds: "
            f"jb.metropolis(..., effort={effort}).",
            "modes_apart": f"The chains seldom cross between the modes{jumps}, so their weights "
            "are unknown. "
            + (longer if run.moves.jumps else "Keep them: jb.metropolis(..., jumps=True)."),
            "heavy_tails": f"The tails of {where} are too heavy for these steps, and come out too "
            f"thin. The logarithm that bounds= takes has lighter ones. {longer}",
            "stuck": f"Stuck chains: {int(self.num_stuck)}. "
            + (_advice_on_a_funnel(effects, longer) if sizes.thin > 1 else longer),
            "chains_differ": f"The chains disagree about {where}. {longer}",
            "remembers_start": f"The chains still depend on their starts in {where}. {longer}",
            "drifts": f"The draws of {where} are still drifting. {longer}",
            "too_few_draws": f"There are under {_MIN_ESS} effective draws of {where}. Raise the "
            f"thinning: jb.metropolis(..., thin={thin}).",
        }[cause]


def _advice_on_a_funnel(effects: Sequence[Effect], longer: str) -> str:
    """Tell the user how to mend chains that are stuck even though the run was thinned.

    The remedy is the non-centred form (Papaspiliopoulos, Roberts and Sköld, 2007). NumPyro can
    rewrite a model's own ``effects`` in that form. With none, the only call to offer is the advice
    for a ``longer`` run.
    """
    cause = "In so long a run, that suggests a funnel."
    if not effects:
        return f"{cause} Write any effects as their scale times standard normals. {longer}"
    rules = []
    for name, shape_parameters in effects:
        kept = f", shape_params={shape_parameters}" if shape_parameters else ""
        rules.append(f"{name!r}: numpyro.infer.reparam.LocScaleReparam(0{kept})")
    return f"{cause} Wrap the model: numpyro.handlers.reparam(model, {{{', '.join(rules)}}})."


def has_run_off(positions: AnyArray, is_stretched: AnyArray) -> AnyArray:
    """Tell, for draws with axes (draw, size, chain), which numbers come close to overflowing.

    Under an improper prior the chains wander until rounding stops them, and then they all agree.
    A coordinate that ``is_stretched`` is the logarithm of its parameter, so its limit is lower.
    Such a run starts again in float64 if it may, and otherwise fails its verdict.
    """
    xp = namespace(positions, is_stretched)
    log_limit = _NEAR_OVERFLOW * math.log(np.finfo(positions.dtype).max)
    limits = xp.where(is_stretched, log_limit, math.exp(log_limit)).astype(positions.dtype)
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
    """Run every check on the draws from so many ``steps`` of each chain.

    ``draws`` has axes (draw, quantity, chain), with the log density as its last quantity. A NumPy
    array is overwritten. ``discrete`` marks the whole numbers. ``visits`` are an evenly thinned set
    of the draws, with the mode of each, and ``tally`` holds each chain's acceptances and its
    longest stall. ``blurred`` and ``ran_off`` are the results of two checks that the caller has
    made.
    """
    xp = namespace(draws)
    # A chain's mean may stray as far as memory of a quarter of the settling time explains.
    allowed = _LEAST_DIFFERENCE + settling_steps / (2 * steps)
    scores = _scores(draws)
    lingers = _lingers_far_out(scores, _LEAST_LINGERING + settling_steps / (10 * steps))
    mixing = _check_mixing(scores.clip(-_BOUND_OF_A_SCORE, _BOUND_OF_A_SCORE), allowed)
    # A flat log density or a certain whole number is fine, but a real that never varies is not.
    is_real = np.append(~discrete, False)
    never_varies = is_real & ~(mixing.variance > 0)
    apart = _modes_are_apart(visits, run.moves.mixture.room, allowed, draws.dtype)
    stalls = _unexplained_stalls(tally, steps)
    return Verdict(
        ran_off=xp.append(ran_off, False),
        blurred=blurred,
        unfinished_search=xp.asarray(run.shortfall > 1),
        modes_apart=xp.asarray(apart),
        heavy_tails=lingers & is_real,
        stuck=stalls.mean() > _STALLED_SHARE * steps,
        chains_differ=mixing.chains_differ,
        remembers_start=mixing.remembers_start,
        drifts=mixing.drifts,
        too_few_draws=mixing.too_few_draws | never_varies,
        num_stuck=(stalls > 0).sum(dtype=np.int32),
    )


class _Mixing(NamedTuple):
    """Whether each quantity failed each of a verdict's last four checks, and its variance."""

    chains_differ: AnyArray
    remembers_start: Numbers
    drifts: AnyArray
    too_few_draws: AnyArray
    variance: AnyArray


def _modes_are_apart(visits: Visits, room: int, allowed: AnyArray, dtype: np.dtype) -> Flag:
    """Tell whether being in some mode, taken as a quantity of 0 or 1, has failed to mix.

    Chains that seldom cross may each look sound, while the modes' weights are still those of their
    starts. ``allowed`` is as in ``_check_mixing``. ``room`` is the most modes that there can be,
    and ``visits.in_each`` gives the indicators, with axes (draw, mode, chain).
    """
    if room == 1:
        return np.False_
    inside = visits.in_each(room).astype(dtype)
    mixing = _check_mixing(inside, allowed)
    weight = inside.mean((0, 2))
    matters = (weight > _WEIGHT_THAT_MATTERS) & (weight < 1 - _WEIGHT_THAT_MATTERS)
    return ((mixing.chains_differ | mixing.remembers_start | mixing.drifts) & matters).any()


def _check_mixing(scores: AnyArray, allowed: AnyArray) -> _Mixing:
    """Check the mixing of each quantity, from the means of batches of each chain's scores.

    ``allowed`` is the greatest ratio of the variance between half-chains to that within them. Each
    check is made on two forms: the score, and its absolute value, which shows a wrong width.
    """
    xp = namespace(scores)
    length, quantities, chains = scores.shape
    # Each chain is cut into an even number of batches, and more of them if the chains are few.
    batches = max(min(2 * ceil_div(_MANY_CHAINS, chains), length - length % 2), 1)
    batched = scores[length % batches :].reshape(batches, -1, quantities, chains)

    # The means have axes (form, quantity, batch, chain), and the halves (form, quantity, 2, chain).
    means = xp.stack([batched.mean(1), xp.abs(batched).mean(1)]).transpose(0, 2, 1, 3)
    overall = means.mean((2, 3))
    # Both forms have the same mean square.
    variance = (batched * batched).mean(1).mean((0, 2))[None] - overall**2
    halves = means.reshape(2, quantities, min(batches, 2), -1, chains).mean(3)

    between = halves.var((2, 3))
    agree = between <= allowed * (variance - between)
    agree |= length < 4
    # The effective sample size is the variance of a draw over that of the mean of all batches.
    enough = means.var((2, 3)) * _MIN_ESS <= variance * batches * chains

    change = halves[:, :, -1] - halves[:, :, 0]
    standard_error = change.std(-1) / chains**0.5
    most_drift = _LEAST_DRIFT * xp.sqrt(variance) + _SIGMAS * standard_error
    steady = (xp.abs(change.mean(-1)) <= most_drift) | (chains < _MANY_CHAINS)

    forgot = _forgot_start(halves.mean(2), variance)
    return _Mixing(
        chains_differ=~agree.all(0),
        remembers_start=~forgot.all(0),
        drifts=~steady.all(0),
        too_few_draws=~enough.all(0),
        variance=variance[0],
    )


def _scores(draws: AnyArray) -> AnyArray:
    """Return the departures from the median in interquartile ranges, in place if in NumPy.

    The quartiles come from a few draws, spread over the run and the chains. Every quantity then has
    one scale, so that the checks can share their bounds and thresholds.
    """
    xp = namespace(draws)
    length, _, chains = draws.shape
    some = np.arange(min(_DRAWS_FOR_THE_QUARTILES, length * chains))
    table = draws[some * length // len(some), :, some * _STRIDE_OVER_CHAINS % chains]
    low, middle, high = defined_quantiles(table, xp.array([[0.25], [0.5], [0.75]], draws.dtype))
    draws -= middle[None, :, None]
    draws *= 1 / xp.where(high > low, high - low, 1)[None, :, None]
    return draws


def _lingers_far_out(scores: AnyArray, allowed: AnyArray) -> AnyArray:
    """Tell, for each quantity, whether much of its mass lies far out, where chains stay for long.

    A walk takes four times as long to go twice as far, so it has then missed what lies beyond.
    Long stays show as half-chains that differ in their time far out, by more than the ``allowed``
    share of the greatest possible variance.
    """
    length, quantities, chains = scores.shape
    if length < _DRAWS_FOR_THE_TAILS:
        return np.zeros(quantities, bool)
    some = scores[np.linspace(0, length - 1, _DRAWS_FOR_THE_TAILS).astype(int)]
    half = _DRAWS_FOR_THE_TAILS // 2
    far_in_halves = (abs(some) > _FAR).reshape(2, half, quantities, chains).sum(1) / half
    share_far = far_in_halves.mean((0, 2))
    # A light tail, such as a wide prior's beside a narrow posterior, soon ends.
    goes_on = (abs(some) > 3 * _FAR).mean((0, 2)) > share_far / 20
    stays_long = far_in_halves.var((0, 2)) > allowed * share_far * (1 - share_far)
    return (share_far > 0.01) & goes_on & stays_long


def _forgot_start(chain_means: AnyArray, variance: AnyArray) -> AnyArray:
    """Make the nested R-hat's test: that superchains differ no more than their own chains explain.

    ``chain_means`` has the axes of ``variance``, and then one of chains. Chains that shared a start
    stay alike if warm-up was too short, which this detects. The result is true where the test
    passes, and everywhere if the chains are too few to form superchains.
    """
    size = superchain_size(chain_means.shape[-1])
    count = chain_means.shape[-1] // size
    if size == 1:
        return np.ones(variance.shape, bool)
    grouped = chain_means[..., : count * size].reshape(*variance.shape, count, size)
    between = grouped.mean(-1).var(-1, ddof=1)
    within = grouped.var(-1, ddof=1).mean(-1)
    # The log of an F ratio with a and b degrees of freedom has a variance of about 2 / a + 2 / b.
    chance = np.exp(_SIGMAS * (2 / (count - 1) + 2 / (count * (size - 1))) ** 0.5).item()
    return between <= chance * within / size + _LEAST_MEMORY * variance


def _unexplained_stalls(tally: Tally, steps: int) -> AnyArray:
    """Return each chain's longest stall if the acceptance rate cannot explain it, or else 0.

    Such stalls mark chains that are stuck, as in the neck of a funnel. ``steps`` is each chain's
    total.
    """
    # This is the acceptance rate of all chains, so the mean wait for a move is its inverse.
    accepted = (tally.walks_accepted + tally.jumps_accepted).astype(np.float32).mean() / steps
    explained = namespace(accepted).where(accepted > 0, _STALL_OVER_THE_USUAL / accepted, 0)
    stall = tally.longest_stall
    return stall * ((stall >= min(steps, _LONG_STALL)) & (stall > explained))
