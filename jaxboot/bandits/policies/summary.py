"""A table of the arms' posteriors."""

import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.printing import Summary
from jaxboot.bandits.policies import totals
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State

_VALUES_AT_ONCE = 2**22


def num_draws(policy: RewardModel) -> int:
    return min(max(2**28 >> (policy.num_arms * policy.draw_cost()).bit_length(), 128), 2**14)


def summarise(
    policy: RewardModel,
    state: State,
    draws: np.ndarray,
    group: int | None,
    levels: tuple[float, float],
) -> Summary:
    best, (origin, scale) = draws.max(0), policy.origin_and_scale()
    shares = 1 / ((draws == best).sum(0) * draws.shape[1])
    parts = []
    for some in np.array_split(draws, ceil_div(draws.size, _VALUES_AT_ONCE)):
        values = origin + scale * some.astype(float)
        loss = scale * (best - some).mean(1, dtype=float)
        low, high = np.quantile(values, levels, axis=1)
        parts.append([values.mean(1), low, high, (some == best) @ shares, loss, values.std(1)])
    *columns, sd = np.concatenate(parts, axis=1)
    names = "mean", "low", "high", "probability_best", "expected_loss"
    level = 100 * (levels[1] - levels[0])
    title = f"{type(policy).__name__} posterior of each arm; {level:.6g}% intervals"
    labels = [str(arm) if policy._names else f"arm {arm}" for arm in policy.arms]
    counts = state.counts if group is None else state.counts[int(group)]
    table = {"count": counts} | dict(zip(names, columns, strict=True))
    notes = [f"Rejected rows: {int(state.num_rejected):,}."] * bool(state.num_rejected)
    if not policy._knows_scale(totals.join(np.asarray(state._totals))):
        table |= {name: np.full_like(sd, np.nan) for name in ("mean", "low", "high")}
        table["expected_loss"] = np.full_like(sd, np.inf)
        notes.append("No arm has earned anything yet, so the size of a reward is unknown.")
    return Summary(title, labels, table, notes, sd)
