"""What another policy would have earned on logged decisions."""

from typing import NamedTuple

import jax
import numpy as np

from jaxboot import stats
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import (
    run_on_device,
    stays_on_device,
)
from jaxboot._core.execution.settings import entry_point, entry_points
from jaxboot._core.inputs.alignment import check_column_order, check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import as_probabilities, check_positive, require
from jaxboot._core.printing import Summary, warn
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Data, Numbers, PyTree, as_float, namespace
from jaxboot._resampling import Result, bootstrap
from jaxboot.random import Key

_MIN_EFFECTIVE_SIZE = 100
_MIN_EFFECTIVE_REWARDS = 10
_ESTIMATES = "ips", "self_normalised", "doubly_robust"
# A policy that learns decides how much more data an arm gets from how well it has done, as a trial
# does that may stop early. Pocock's (1977) bound for ten looks is so many times that for one.
_FOR_MANY_LOOKS = 1.3
_STRETCHES, _SURE_DRIFT = 16, 5  # by chance, the F ratio of 16 stretches passes 5 once in 10⁹ logs
_NEAR_THE_LARGEST = 0.8


class _Checks(NamedTuple):
    expected_size: AnyArray  # at most the effective sample size that the propensities foretell
    rewards_seen: AnyArray  # the effective number of rewards that are not the usual one
    weights_fit: AnyArray


@entry_points
class Evaluation(Tree):
    """Estimates of a policy's mean reward, each a bootstrap ``Result``."""

    ips: Result
    """Inverse propensity scoring, which is unbiased."""
    self_normalised: Result
    """Slightly biased, and usually far less variable."""
    doubly_robust: Result | None
    """Given ``predictions``: unbiased whatever they are, and less variable if they are good."""
    effective_sample_size: AnyArray
    mean_weight: AnyArray
    """Of target over propensity. It is 1, up to chance, if both are right."""
    _checks: _Checks

    @property
    def reliable(self) -> AnyArray:
        """Whether the log holds enough of the target's choices, and of their rewards."""
        expected, rewards, fit = self._checks
        enough = (self.effective_sample_size >= _MIN_EFFECTIVE_SIZE) & (
            expected >= _MIN_EFFECTIVE_SIZE
        )
        return enough & (rewards >= _MIN_EFFECTIVE_REWARDS) & fit

    def summary(self, level: float = 0.95) -> Summary:
        """The estimates with their intervals, and any reason to doubt them."""
        results = {name: getattr(self, name) for name in _ESTIMATES}
        tables = {name: x.summary(level) for name, x in results.items() if x is not None}
        columns = {
            c: np.concatenate([t[c] for t in tables.values()]) for c in tables["ips"].columns
        }
        title = f"Off-policy value; {100 * level:g}% intervals"
        notes = [self._note(), *dict.fromkeys(note for t in tables.values() for note in t.notes)]
        return Summary(title, list(tables), columns, notes, columns["standard_error"])

    def __repr__(self) -> str:
        return (
            repr(self.summary())
            if self.ips._is_one
            else "<Off-policy evaluation; traced or batched>"
        )

    def _note(self) -> str:
        note = f"The effective sample size is {self.effective_sample_size:,.1f}"
        expected, rewards, fit = self._checks
        if not self.effective_sample_size >= _MIN_EFFECTIVE_SIZE:
            return (
                f"{note}, too small to trust the estimates or intervals. Log with a higher floor."
            )
        if not fit:
            return (
                f"{note}, but the weights average {self.mean_weight:.2f}, not 1. Either target is "
                "not each logged arm's probability, or the log lacks arms that the target chooses."
            )
        if not expected >= _MIN_EFFECTIVE_SIZE:
            return (
                f"{note}, but the log was often all but sure of an arm that the target would not "
                "always choose, so the intervals are too narrow. Log with a higher floor."
            )
        if not rewards >= _MIN_EFFECTIVE_REWARDS:
            return (
                f"{note}, but the estimates rest on only {rewards:.0f} clicks or other unusual "
                "rewards, too few to trust the intervals. Log more decisions."
            )
        return f"{note}."


@entry_point
def evaluate(
    key: Key,
    rewards: Data,
    propensities: Data,
    target: Data,
    num_resamples: int = 10_000,
    *,
    predictions: tuple[Data, Data] | None = None,
    **options: Data,
) -> Evaluation:
    """Estimate a target policy's mean reward from another policy's log.

    The estimators are those of Horvitz and Thompson (1952), Hájek (1971), and Dudík, Langford and
    Li (2011). For slates give a row for each, and the value is that of a whole slate, provided
    that a reward depends only on its own arm and position.

    Args:
        rewards: Of the logged decisions, in the order in which they were made.
        propensities: The probability with which each logged arm was chosen.
        target: The target policy's probability of that same arm: one number, or one for each.
        predictions: A model's expected reward of each logged arm, and of the target's choice in
            that decision; of a slate, at each position. Fit the model to other data.
        options: For ``jb.bootstrap``, such as ``clusters=``.

    Returns:
        The estimates, and whether they are ``reliable``. An eager call warns if they are not.

    >>> arms = np.tile([0, 1], 500)
    >>> result = jb.bandits.evaluate(0, rewards=arms, propensities=0.5, target=0.1 + 0.8 * arms)
    >>> round(float(result.self_normalised.estimate), 6)
    0.9
    """
    if predictions is not None and not (
        isinstance(predictions, tuple | list) and len(predictions) == 2
    ):
        raise TypeError("predictions must be a pair: (of the logged arm, of the target's choice).")
    guesses = {f"predictions[{i}]": x for i, x in enumerate(predictions or ())}
    given = {"rewards": rewards, "propensities": propensities, "target": target} | guesses
    mode = Mode.of(given, home=home_of(given))
    check_row_order(given | options)
    check_column_order(given)
    columns = {name: as_numbers(name, x, may_stay=True) for name, x in given.items()}
    shapes = {name: x.shape for name, x in columns.items()}
    if len(shapes["rewards"]) not in (1, 2) or not set(shapes.values()) <= {(), shapes["rewards"]}:
        raise ValueError(
            "rewards needs one entry a decision or a row a slate, and the others the same or one "
            f"number, but the shapes are {shapes}."
        )
    if len(shapes["rewards"]) == 2 and shapes.get("predictions[1]") == ():
        raise ValueError(
            "One number in predictions[1] may be of a whole slate or of each position. Give one "
            "for each position, shaped as rewards."
        )
    frequencies = options.get("frequencies")
    frequencies = 1.0 if frequencies is None else as_numbers("frequencies", frequencies)
    if stays_on_device(columns):
        terms, is_usable = run_on_device(_terms, columns, frequencies, x64=jax.enable_x64.value)
        columns = columns if is_usable else jax.device_get(columns)
    if not stays_on_device(columns):
        terms, _ = _terms(columns, frequencies)
    earned, weights, corrected, widening, *diagnosis = mode.deliver(terms)

    def estimate(data: PyTree, statistic: stats.Statistic) -> Result:
        result = bootstrap(key, data, statistic, num_resamples, **options)
        if mode.eager and widening == 1:
            return result
        return result._widened(widening, mode.xp)

    evaluation = Evaluation(
        estimate(earned, stats.mean),
        estimate((earned, weights), stats.ratio),
        estimate(corrected, stats.mean) if guesses else None,
        *diagnosis,
    )
    if mode.eager and not evaluation.reliable:
        warn(evaluation._note())
    return evaluation


def _widening(logged: AnyArray, weights: AnyArray) -> AnyArray:
    """Return how much wider than a fixed policy's the intervals of this log must be.

    A policy has learnt if its propensities drift from one stretch of the rows to the next. Weights
    that a floor holds at their largest can no longer answer to the rewards, and need no allowance.
    """
    xp, length = namespace(logged, weights), len(logged) // _STRETCHES
    if length < _STRETCHES:
        return xp.ones((), weights.dtype)
    stretches = logged[: length * _STRETCHES].mean(1).reshape(_STRETCHES, length)
    between, within = length * stretches.mean(1).var(ddof=1), stretches.var(1).mean()
    is_free = weights < _NEAR_THE_LARGEST * weights.max()
    free_share = xp.where(is_free, weights**2, 0).sum() / (weights**2).sum()
    return 1 + (_FOR_MANY_LOOKS - 1) * xp.where(between > _SURE_DRIFT * within, free_share, 0)


def _terms(columns: dict[str, AnyArray], frequencies: Numbers) -> tuple[tuple, AnyArray]:
    """Return each decision's terms and the checks, and whether the probabilities are usable."""
    columns = columns | {
        name: as_probabilities(name, columns[name]) for name in ("propensities", "target")
    }
    xp, shape = namespace(columns), columns["rewards"].shape
    if len(shape) == 2:  # a place that neither policy can fill is sure to earn nothing
        is_empty = (columns["propensities"] == 0) & (columns["target"] == 0)
        columns = {
            name: xp.where(is_empty, name in ("propensities", "target"), x)
            for name, x in columns.items()
        }
    check_positive("propensities", columns["propensities"])
    names = "rewards", "propensities", "target", "predictions[0]", "predictions[1]"
    values, logged, wanted, *guessed = (
        xp.broadcast_to(as_float(columns[name]), shape).reshape(shape[0], -1)
        for name in names[: len(columns)]
    )
    valid = (logged > 0) & (logged <= 1) & (wanted >= 0) & (wanted <= 1)
    weights = xp.where(valid, wanted / logged, np.nan)
    overlaps = require(
        weights.any(), "The target policy would have made none of the logged decisions."
    )
    # Rows whose missing rewards are omitted must not count in the checks either.
    rows = ~xp.isnan(values).any(1) * frequencies
    earned = (weights * values).sum(1)
    corrected = (guessed[1] + weights * (values - guessed[0])).sum(1) if guessed else None
    diagnosis = _diagnose(rows[:, None], values, logged, wanted, weights)
    widening = _widening(logged, weights)
    return (earned, weights.mean(1), corrected, widening, *diagnosis), valid.all() & overlaps


@np.errstate(divide="ignore", invalid="ignore")
def _diagnose(
    rows: AnyArray, rewards: AnyArray, logged: AnyArray, wanted: AnyArray, weights: AnyArray
) -> tuple[AnyArray, AnyArray, _Checks]:
    """The effective sample size, the mean weight, and the other checks."""
    xp, count = namespace(rows, rewards, weights), rows.sum() * rewards.shape[1]

    def average(terms: AnyArray) -> AnyArray:
        return xp.where(rows > 0, rows * terms, 0).sum() / count

    def effective(terms: AnyArray) -> AnyArray:
        return xp.nan_to_num(count * average(terms) ** 2 / average(terms**2))

    mean = average(weights)
    fit = abs(mean - 1) < 0.02 + 3 * xp.sqrt(abs(average(weights**2) - mean**2) / count)
    # A log shows its rare huge weights only by luck. But whatever the target gives to the arms that
    # were not chosen had to come from what the log gave them, which bounds the mean squared weight.
    others = xp.where(wanted < 1, (1 - wanted) ** 2 / xp.maximum(1 - logged, 1 / count), 0)
    counts = (rows > 0) & (weights > 0)
    least, most = xp.where(counts, rewards, np.inf).min(), xp.where(counts, rewards, -np.inf).max()
    seen = xp.minimum(effective(weights * (rewards - least)), effective(weights * (most - rewards)))
    return effective(weights), mean, _Checks(count / average(wanted * weights + others), seen, fit)
