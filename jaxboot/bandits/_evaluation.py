"""What another policy would have earned on logged decisions."""

import numpy as np

from jaxboot import stats
from jaxboot._core.arrays import as_numbers, check_row_order
from jaxboot._core.mode import Mode, home_of
from jaxboot._core.options import as_probabilities, check_positive
from jaxboot._core.report import Summary, warn
from jaxboot._core.residence import together
from jaxboot._core.settings import entry_point, entry_points
from jaxboot._core.trees import Tree
from jaxboot._core.types import AnyArray, Data, as_float, is_traced, namespace
from jaxboot._resampling import Result, bootstrap
from jaxboot.random import Key

_MIN_EFFECTIVE_SIZE = 100


@entry_points
class Evaluation(Tree):
    """Two estimates of a policy's mean reward, each a bootstrap ``Result``."""

    ips: Result
    """Inverse propensity scoring, which is unbiased."""
    self_normalised: Result
    """Slightly biased, and usually far less variable."""
    effective_sample_size: AnyArray
    mean_weight: AnyArray
    """Of target over propensity. It is 1, up to chance, if both are right."""
    _weights_fit: AnyArray

    @property
    def reliable(self) -> AnyArray:
        """Whether the effective sample size is at least 100, and the mean weight is near 1."""
        return (self.effective_sample_size >= _MIN_EFFECTIVE_SIZE) & self._weights_fit

    def summary(self, level: float = 0.95) -> Summary:
        """Both estimates with their intervals."""
        ips, normalised = self.ips.summary(level), self.self_normalised.summary(level)
        columns = {name: np.append(ips[name], normalised[name]) for name in ips.columns}
        title = f"Off-policy value; {100 * level:g}% intervals"
        notes = [self._note(), *dict.fromkeys([*ips.notes, *normalised.notes])]
        return Summary(title, ["ips", "self_normalised"], columns, notes, columns["standard_error"])

    def __repr__(self) -> str:
        return (
            repr(self.summary())
            if self.ips._is_one
            else "<Off-policy evaluation; traced or batched>"
        )

    def _note(self) -> str:
        note = f"The effective sample size is {self.effective_sample_size:,.1f}"
        if not self.effective_sample_size >= _MIN_EFFECTIVE_SIZE:
            return (
                f"{note}, too small to trust the estimates or intervals. Log with a higher floor."
            )
        if not self._weights_fit:
            return (
                f"{note}, but the weights average {self.mean_weight:.2f}, not 1. Either target is "
                "not each logged arm's probability, or the log lacks arms that the target chooses."
            )
        return f"{note}."


@entry_point
def evaluate(
    key: Key,
    rewards: Data,
    propensities: Data,
    target: Data,
    num_resamples: int = 10_000,
    **options: Data,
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
    mode = Mode.of(rewards, propensities, target, home=home_of(rewards, propensities, target))
    given = {"rewards": rewards, "propensities": propensities, "target": target}
    check_row_order(given | options)
    values = as_float(as_numbers("rewards", rewards, may_stay=True))
    logged = as_float(as_probabilities("propensities", propensities, may_stay=True))
    wanted = as_float(as_probabilities("target", target, may_stay=True))
    if values.ndim != 1 or not {logged.shape, wanted.shape} <= {(), values.shape}:
        raise ValueError(
            "rewards needs one entry a decision, and propensities and target the same or one "
            f"number, but their shapes are {values.shape}, {logged.shape} and {wanted.shape}."
        )
    values, logged, wanted = together((values, logged, wanted))
    check_positive("propensities", logged)
    xp = namespace(values, logged, wanted)
    valid = (logged > 0) & (logged <= 1) & (wanted >= 0) & (wanted <= 1)
    weights = xp.broadcast_to(xp.where(valid, wanted / logged, np.nan), values.shape)
    if not is_traced(weights) and not weights.any():
        raise ValueError("The target policy would have made none of the logged decisions.")
    # Rows whose missing rewards are omitted must not count here either.
    frequencies = options.get("frequencies")
    rows = ~xp.isnan(values) * (
        1.0 if frequencies is None else as_numbers("frequencies", frequencies)
    )
    mean, mean_square = ((rows * weights**power).sum() / rows.sum() for power in (1, 2))
    fits = abs(mean - 1) < 0.05 + 5 * xp.sqrt(abs(mean_square - mean**2) / rows.sum())
    columns = weights * values, weights, rows.sum() * mean**2 / mean_square, mean, fits
    earned, weights, size, mean, fits = mode.deliver(columns)
    evaluation = Evaluation(
        bootstrap(key, earned, stats.mean, num_resamples, **options),
        bootstrap(key, (earned, weights), stats.ratio, num_resamples, **options),
        size,
        mean,
        fits,
    )
    if mode.eager and not evaluation.reliable:
        warn(evaluation._note())
    return evaluation
