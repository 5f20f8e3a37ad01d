"""A table of the arms' posteriors, and the expected loss on which a test may stop.

An arm's *expected loss* is what keeping it for good would lose against the best, on each decision.
It and the table are Monte Carlo estimates from ``draws``, with axes (posterior, arm, draw). The
first posterior is the policy's own. A second, if there is one, is *hopeful*: it allows for rewards
that an arm has not yet shown. Draws are in the policy's internal units, which ``origin_and_scale``
turns into rewards.

A state's ``_totals`` has axes (part, arm, sum), where part 0 is the running sums rounded to
float32. A state may hold several separate bandits, and ``group`` then says which one the draws are
of.
"""

from collections.abc import Sequence
from operator import itemgetter

import jax
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.printing import Summary
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Data, is_traced, namespace
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State

_VALUES_AT_ONCE = 2**22  # bounds the size of NumPy's temporary arrays
_MOST_RANDOM_NUMBERS = 2**28  # behind all the draws, unless that would leave too few
_FEWEST_DRAWS = 128
_MOST_DRAWS = 2**14


def num_draws(policy: RewardModel) -> int:
    """Return how many values to draw for each arm: a power of two, smaller if they are costly.

    A summary of very many arms thus takes bounded time. ``draw_cost`` is about how many random
    numbers one value takes.
    """
    cost = policy.num_arms * policy.draw_cost()
    affordable = _MOST_RANDOM_NUMBERS >> cost.bit_length()
    return min(max(affordable, _FEWEST_DRAWS), _MOST_DRAWS)


def _in_parts(draws: AnyArray) -> Sequence[AnyArray]:
    """Split a NumPy array with axes (arm, draw) into runs of arms. A JAX array stays whole.

    The table and the loss are computed a run at a time, which bounds their temporary arrays.
    """
    if namespace(draws) is not np:
        return [draws]
    return np.array_split(draws, ceil_div(draws.size, _VALUES_AT_ONCE))


def expected_loss(policy: RewardModel, state: State, draws: AnyArray) -> AnyArray:
    """Return for each arm the mean of ``max(best rival - arm, 0)``, in the units of a reward.

    The arm is seen by its own posterior, and each rival by the larger of its own and its hopeful
    draw. The loss is infinite while nothing says how large a reward may be.
    """
    xp = namespace(draws)
    _, scale = policy.origin_and_scale()
    hopes = draws[-1] if len(draws) == 1 else xp.maximum(draws[0], draws[1])
    best = hopes.max(0, keepdims=True)
    is_best = hopes == best
    # The leader's best rival is the runner-up, or in a tie another leader.
    runner_up = hopes.max(0, keepdims=True, where=~is_best, initial=-np.inf)
    runner_up = xp.where(is_best.sum(0, keepdims=True) > 1, best, runner_up)
    losses = []
    for own, leads in zip(_in_parts(draws[0]), _in_parts(is_best), strict=True):
        shortfalls = xp.maximum(xp.where(leads, runner_up, best) - own, 0)
        losses.append(shortfalls.mean(1, dtype=_float_of(own)))
    return xp.where(_knows_scale(policy, state), scale * xp.concatenate(losses), np.inf)


def _float_of(values: AnyArray) -> type | None:
    """Return the dtype to compute in: float64 for NumPy, and for JAX None, which keeps its own.

    The draws are float32, which would lose digits in a long mean or beside a large origin.
    """
    return float if namespace(values) is np else None


def _knows_scale(policy: RewardModel, state: State) -> AnyArray:
    """Tell whether the policy's options or the state's rewards say how large a reward may be.

    If neither does, the draws' scale is arbitrary, so the table hides its means and the loss is
    infinite.
    """
    sums = state._totals, state._shared
    # Of the two float32 parts in which a sum is stored, the first is its rounded value.
    totals, shared = jax.tree.map(itemgetter(0), sums if is_traced(sums) else jax.device_get(sums))
    return namespace(totals).asarray(policy._knows_scale(totals, shared))


def _describe_arms(policy: RewardModel, draws: AnyArray, levels: tuple[float, float]) -> AnyArray:
    """Return five rows: each arm's mean, two quantiles, chance of being best, and sd.

    These fill the summary's table. They come from the policy's own posterior, and all but the
    chance are in the units of a reward.
    """
    xp = namespace(draws)
    origin, scale = policy.origin_and_scale()
    best = draws[0].max(0, keepdims=True)
    # Arms that tie in a draw share it.
    worth_of_a_win = 1 / ((draws[0] == best).sum(0, keepdims=True) * draws.shape[-1])
    parts = []
    for some_arms in _in_parts(draws[0]):
        values = origin + scale * xp.asarray(some_arms, _float_of(some_arms))
        if xp is np:
            low, high = np.quantile(values, levels, axis=1)
        else:
            low, high = defined_quantiles(values.T, xp.asarray(levels)[:, None])
        chances = ((some_arms == best) * worth_of_a_win).sum(1)
        parts.append(xp.stack([values.mean(1), low, high, chances, values.std(1)]))
    return xp.concatenate(parts, axis=1)


def summarise(
    policy: RewardModel, state: State, draws: AnyArray, group: Data, levels: tuple[float, float]
) -> Summary:
    """Return the table of ``Policy.summary``. An interval runs between the quantiles ``levels``."""
    xp = namespace(draws)
    mean, low, high, chances, sd = _describe_arms(policy, draws, levels)
    knows_scale = _knows_scale(policy, state)
    counts = xp.asarray(state.counts)
    table = {
        "count": counts if group is None else counts[xp.asarray(group).astype(int)],
        "mean": xp.where(knows_scale, mean, np.nan),
        "low": xp.where(knows_scale, low, np.nan),
        "high": xp.where(knows_scale, high, np.nan),
        "probability_best": chances,
        "expected_loss": expected_loss(policy, state, draws),
    }
    title = f"{type(policy).__name__} posterior of each arm"
    if not is_traced(levels):
        title += f"; {100 * (levels[1] - levels[0]):.6g}% intervals"
    labels = [str(arm) if policy._names else f"arm {arm}" for arm in policy.arms]
    notes = []
    if not is_traced(state.num_rejected) and state.num_rejected:
        notes.append(f"Rejected rows: {int(state.num_rejected):,}.")
    if not is_traced(knows_scale) and not knows_scale:
        notes.append("No arm has earned anything yet, so the size of a reward is unknown.")
    return Summary(title, labels, table, notes, sd)
