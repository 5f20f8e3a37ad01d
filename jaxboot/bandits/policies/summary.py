"""A table of the arms' posteriors, and the expected loss on which a test may stop."""

from collections.abc import Sequence

import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.printing import Summary
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Data, is_traced, namespace
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State

_VALUES_AT_ONCE = 2**22


def num_draws(policy: RewardModel) -> int:
    return min(max(2**28 >> (policy.num_arms * policy.draw_cost()).bit_length(), 128), 2**14)


def _in_parts(draws: AnyArray) -> Sequence[AnyArray]:
    """NumPy takes some arms at a time, so that its temporary arrays stay small."""
    if namespace(draws) is not np:
        return [draws]
    return np.array_split(draws, ceil_div(draws.size, _VALUES_AT_ONCE))


def expected_loss(policy: RewardModel, state: State, draws: AnyArray) -> AnyArray:
    """Tell how far each arm falls short of the best of the others, when those are seen hopefully.

    ``draws`` has axes (view, arm, draw). The first view is the posterior's own.
    """
    xp, (_, scale) = namespace(draws), policy.origin_and_scale()
    hopes = draws[-1] if len(draws) == 1 else xp.maximum(draws[0], draws[1])
    best = hopes.max(0, keepdims=True)
    is_best = hopes == best
    second = hopes.max(0, keepdims=True, where=~is_best, initial=-np.inf)
    second = xp.where(is_best.sum(0, keepdims=True) > 1, best, second)
    losses = [
        xp.maximum(xp.where(leads, second, best) - own, 0).mean(1, dtype=_float_of(own))
        for own, leads in zip(_in_parts(draws[0]), _in_parts(is_best), strict=True)
    ]
    return xp.where(_knows_scale(policy, state), scale * xp.concatenate(losses), np.inf)


def _float_of(values: AnyArray) -> type | None:
    return float if namespace(values) is np else None


def _knows_scale(policy: RewardModel, state: State) -> AnyArray:
    totals = state._totals if is_traced(state._totals) else np.asarray(state._totals)
    return namespace(totals).asarray(policy._knows_scale(totals[0]))


def summarise(
    policy: RewardModel, state: State, draws: AnyArray, group: Data, levels: tuple[float, float]
) -> Summary:
    xp, (origin, scale) = namespace(draws), policy.origin_and_scale()
    best = draws[0].max(0, keepdims=True)
    shares = 1 / ((draws[0] == best).sum(0, keepdims=True) * draws.shape[-1])
    parts = []
    for some in _in_parts(draws[0]):
        values = origin + scale * xp.asarray(some, _float_of(some))
        if xp is np:
            low, high = np.quantile(values, levels, axis=1)
        else:
            low, high = defined_quantiles(values.T, xp.asarray(levels)[:, None])
        chances = ((some == best) * shares).sum(1)
        parts.append(xp.stack([values.mean(1), low, high, chances, values.std(1)]))
    mean, low, high, chances, sd = xp.concatenate(parts, axis=1)

    knows_scale, counts = _knows_scale(policy, state), xp.asarray(state.counts)
    table = {"count": counts if group is None else counts[xp.asarray(group).astype(int)]}
    for name, column in ("mean", mean), ("low", low), ("high", high):
        table[name] = xp.where(knows_scale, column, np.nan)
    table |= {"probability_best": chances, "expected_loss": expected_loss(policy, state, draws)}
    level = "" if is_traced(levels) else f"; {100 * (levels[1] - levels[0]):.6g}% intervals"
    title = f"{type(policy).__name__} posterior of each arm{level}"
    labels = [str(arm) if policy._names else f"arm {arm}" for arm in policy.arms]
    notes = []
    if not is_traced(state.num_rejected) and state.num_rejected:
        notes.append(f"Rejected rows: {int(state.num_rejected):,}.")
    if not is_traced(knows_scale) and not knows_scale:
        notes.append("No arm has earned anything yet, so the size of a reward is unknown.")
    return Summary(title, labels, table, notes, sd)
