"""What another policy would have earned on logged decisions."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxboot import stats
from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray, as_float, as_numbers, check_positive, device_of, namespace
from jaxboot._resampling.api import bootstrap
from jaxboot._resampling.result import Result
from jaxboot._summary import Summary, warn
from jaxboot.bandits._requests import check_values
from jaxboot.random._threefry import Key

_LEAST_EFFECTIVE_SIZE = 100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Two estimates of a policy's mean reward, each a bootstrap ``Result``."""

    ips: Result
    """Inverse propensity scoring, which is unbiased."""
    self_normalised: Result
    """Slightly biased, and usually far less variable."""
    effective_sample_size: AnyArray

    @property
    def reliable(self) -> AnyArray:
        """Whether the effective sample size is at least 100."""
        return self.effective_sample_size >= _LEAST_EFFECTIVE_SIZE

    def summary(self, level: float = 0.95) -> Summary:
        """Both estimates with their intervals."""
        ips, normalised = self.ips.summary(level), self.self_normalised.summary(level)
        columns = {name: np.append(ips[name], normalised[name]) for name in ips.columns}
        title = f"Off-policy value; {100 * level:g}% intervals"
        notes = [self._note(), *dict.fromkeys([*ips.notes, *normalised.notes])]
        return Summary(title, ["ips", "self_normalised"], columns, notes, columns["standard_error"])

    def __repr__(self) -> str:
        single = not is_traced(self) and np.ndim(self.effective_sample_size) == 0
        return repr(self.summary()) if single else "<Off-policy evaluation; traced or batched>"

    def _note(self) -> str:
        size = f"The effective sample size is {self.effective_sample_size:,.1f}"
        doubt = ", too small to trust the estimates or their intervals. Log with a higher floor"
        return f"{size}{'' if self.reliable else doubt}."


def evaluate(
    key: Key,
    rewards: Any,
    propensities: Any,
    target: Any,
    num_resamples: int = 10_000,
    **options: Any,
) -> Evaluation:
    """Estimate a target policy's mean reward from another policy's log.

    Args:
        rewards: Of the logged decisions.
        propensities: The probability with which each logged arm was chosen.
        target: The target policy's probability of that same arm: one number, or one a row.
        options: For ``jb.bootstrap``, such as ``clusters=``.

    >>> arms = np.tile([0, 1], 500)
    >>> result = jb.bandits.evaluate(0, rewards=arms, propensities=0.5, target=0.1 + 0.8 * arms)
    >>> round(float(result.self_normalised.estimate), 6)
    0.9
    """
    device = device_of(rewards, propensities, target)
    given = {"rewards": rewards, "propensities": propensities, "target": target}
    values, logged, wanted = (as_float(as_numbers(name, array)) for name, array in given.items())
    if values.ndim != 1 or not {logged.shape, wanted.shape} <= {(), values.shape}:
        raise ValueError(
            "rewards needs one entry a decision, and propensities and target the same or one "
            f"number, but their shapes are {values.shape}, {logged.shape} and {wanted.shape}."
        )
    check_positive("propensities", logged)
    check_values("propensities", logged, 0, 1)
    check_values("target", wanted, 0, 1)
    xp = namespace(values, logged, wanted)
    valid = (logged > 0) & (logged <= 1) & (wanted >= 0) & (wanted <= 1)
    weights = xp.broadcast_to(xp.where(valid, wanted / logged, np.nan), values.shape)
    if xp is np and not weights.any():
        raise ValueError("The target policy would have made none of the logged decisions.")
    # Rows whose missing rewards are omitted must not count here either.
    counted = xp.where(xp.isnan(values), 0, weights / weights.max())
    columns = weights * values, weights, counted.sum() ** 2 / (counted**2).sum()
    earned, weights, size = columns if device is None else jax.device_put(columns, device)
    evaluation = Evaluation(
        bootstrap(key, earned, stats.mean, num_resamples, **options),
        bootstrap(key, (earned, weights), stats.ratio, num_resamples, **options),
        size,
    )
    if not is_traced(size) and not evaluation.reliable:
        warn(evaluation._note())
    return evaluation
