"""Off-policy evaluation: what another policy would have earned on logged decisions.

The log holds each decision's reward, and its *propensity*: the probability with which the logging
policy chose that arm. The *target* policy is the one being judged. Each reward gets an importance
*weight*, the target's probability over the propensity, and the weighted estimates are bootstrapped.
A *slate* is a decision that fills several positions, and has a column for each. A *floor* is the
least share of its decisions that the logging policy spread evenly over the arms, which caps the
weights.
"""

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

# An evaluation is not reliable with fewer effective decisions, or fewer effective unusual rewards.
_MIN_EFFECTIVE_SIZE = 100
_MIN_EFFECTIVE_REWARDS = 10
# The mean weight may miss 1 by this slack, plus so many of its standard errors.
_MEAN_WEIGHT_SLACK = 0.02
_MEAN_WEIGHT_ERRORS = 3
_ESTIMATES = "ips", "self_normalised", "doubly_robust"
# A policy that learns decides how much more data an arm gets from how well it has done, as a trial
# does that may stop early. Pocock's (1977) bound for ten looks is this many times that for one.
_FOR_MANY_LOOKS = 1.3
# The log is cut into stretches, whose mean propensities are compared by an F ratio. By chance, that
# of 16 stretches passes 5 once in 10⁹ logs.
_STRETCHES = 16
_SURE_DRIFT = 5
_NEAR_THE_LARGEST = 0.8  # a weight past this share of the largest is taken to be held by a floor


class _Checks(NamedTuple):
    """What ``Evaluation.reliable`` looks at, beside the effective sample size."""

    expected_size: AnyArray  # an upper bound on the effective size that the propensities foretell
    rewards_seen: AnyArray  # the effective number of rewards that are not the usual one
    weights_fit: AnyArray  # whether the weights average 1, up to chance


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
    """Kish's, of the weights: the square of their sum over the sum of their squares."""
    mean_weight: AnyArray
    """Of target over propensity. It is 1, up to chance, if both are right."""
    _checks: _Checks

    @property
    def reliable(self) -> AnyArray:
        """Whether the log holds enough of the target's choices, and of their rewards."""
        checks = self._checks
        return (
            (self.effective_sample_size >= _MIN_EFFECTIVE_SIZE)
            & (checks.expected_size >= _MIN_EFFECTIVE_SIZE)
            & (checks.rewards_seen >= _MIN_EFFECTIVE_REWARDS)
            & checks.weights_fit
        )

    def summary(self, level: float = 0.95) -> Summary:
        """The estimates with their intervals, and any reason to doubt them."""
        tables = {}
        for name in _ESTIMATES:
            result = getattr(self, name)
            if result is not None:
                tables[name] = result.summary(level)
        columns = {}
        for column in tables["ips"].columns:
            columns[column] = np.concatenate([table[column] for table in tables.values()])
        title = f"Off-policy value; {100 * level:g}% intervals"
        distinct_notes = dict.fromkeys(note for table in tables.values() for note in table.notes)
        notes = [self._note(), *distinct_notes]
        return Summary(title, list(tables), columns, notes, columns["standard_error"])

    def __repr__(self) -> str:
        """Show the summary, unless the values are traced or are a batch from ``vmap``."""
        if self.ips._is_single_and_concrete:
            return repr(self.summary())
        return "<Off-policy evaluation; traced or batched>"

    def _note(self) -> str:
        """Say what the effective sample size is, and give the first reason for doubt, if any.

        It is the first note under the summary, and the warning of an evaluation that is not
        reliable.
        """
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
    # The mode says whether the call is eager (outside a trace), and where results must lie.
    mode = Mode.of(given, home=home_of(given))
    # Inputs are paired by position, so labels that would pair them otherwise are refused.
    check_row_order(given | options)
    check_column_order(given)
    columns = {name: as_numbers(name, x, may_stay=True) for name, x in given.items()}
    _check_shapes(columns)
    frequencies = options.get("frequencies")
    frequencies = 1.0 if frequencies is None else as_numbers("frequencies", frequencies)
    if stays_on_device(columns):
        # A large log on an accelerator is prepared there, as one compiled program.
        terms, is_usable = run_on_device(_terms, columns, frequencies, x64=jax.enable_x64.value)
        if not is_usable:  # only on the host can the checks raise their errors
            columns = jax.device_get(columns)
    if not stays_on_device(columns):
        terms, _ = _terms(columns, frequencies)
    # ``deliver`` moves the terms to the device of the user's JAX arrays, if there were any.
    earned, weights, corrected, widening, *diagnosis = mode.deliver(terms)

    def estimate(data: PyTree, statistic: stats.Statistic) -> Result:
        """Bootstrap one estimator, and stretch its intervals by the log's ``_widening``."""
        result = bootstrap(key, data, statistic, num_resamples, **options)
        if mode.eager and widening == 1:
            return result
        # This moves each draw ``widening`` times as far from the estimate.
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


def _check_shapes(columns: dict[str, AnyArray]) -> None:
    """Refuse a column of the log that is neither one number nor shaped as the rewards.

    Broadcasting could otherwise pair a vector of decisions with a slate's positions in silence.
    """
    shapes = {name: column.shape for name, column in columns.items()}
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


def _widening(counts: AnyArray, logged: AnyArray, weights: AnyArray) -> AnyArray:
    """Return how much wider than a fixed policy's the intervals of this log must be.

    A policy has learnt if its propensities, ``logged``, drift from one stretch of the rows to the
    next, by a one-way analysis of variance. Such a policy has let the rewards decide how much data
    each arm gets, as a trial does that may stop at any of many looks, so its intervals get a like
    allowance. Weights that a floor holds at their largest can no longer answer to the rewards, and
    need none. So the allowance is scaled by the other weights' share of the sum of squares. The
    arrays have axes (decision, position), and ``counts`` says how often each row counts. A log of
    few rows shows no drift, whatever their counts, and gets 1.
    """
    xp = namespace(logged, weights)
    length = len(logged) // _STRETCHES
    if length < _STRETCHES:
        return xp.ones((), weights.dtype)
    stretches = logged[: length * _STRETCHES].mean(1).reshape(_STRETCHES, length)
    between = length * stretches.mean(1).var(ddof=1)
    within = stretches.var(1).mean()
    is_free = weights < _NEAR_THE_LARGEST * xp.where(counts > 0, weights, 0).max()
    squares = counts * weights**2
    free_share = xp.where(is_free, squares, 0).sum() / squares.sum()
    return 1 + (_FOR_MANY_LOOKS - 1) * xp.where(between > _SURE_DRIFT * within, free_share, 0)


def _terms(columns: dict[str, AnyArray], frequencies: Numbers) -> tuple[tuple, AnyArray]:
    """Return what the estimators average, and whether the probabilities are usable.

    The first is a tuple. It starts with three arrays that have an entry for each decision: its
    weighted reward, its mean weight, and its doubly robust term, or None with no predictions. Then
    come the ``_widening`` and the three results of ``_diagnose``.

    Unusable probabilities raise an error on the host. Under a trace they only clear the flag, and
    give NaN weights if they are out of range. If ``evaluate`` ran this on an accelerator, it then
    runs it again on the host to raise the error.
    """
    columns = columns | {
        name: as_probabilities(name, columns[name]) for name in ("propensities", "target")
    }
    xp = namespace(columns)
    shape = columns["rewards"].shape
    if len(shape) == 2:
        # A position that neither policy can fill is sure to earn nothing. It gets 1 for both
        # probabilities, and 0 for its reward and predictions.
        is_empty = (columns["propensities"] == 0) & (columns["target"] == 0)
        columns = {
            name: xp.where(is_empty, name in ("propensities", "target"), x)
            for name, x in columns.items()
        }
    check_positive("propensities", columns["propensities"])
    names = "rewards", "propensities", "target", "predictions[0]", "predictions[1]"
    # Each gets the axes (decision, position).
    rewards, logged, wanted, *predictions = (
        xp.broadcast_to(as_float(columns[name]), shape).reshape(shape[0], -1)
        for name in names[: len(columns)]
    )
    valid = (logged > 0) & (logged <= 1) & (wanted >= 0) & (wanted <= 1)
    weights = xp.where(valid, wanted / logged, np.nan)
    overlaps = require(
        weights.any(), "The target policy would have made none of the logged decisions."
    )
    # Rows whose missing rewards are omitted must not count in the checks either.
    row_counts = ~xp.isnan(rewards).any(1) * frequencies
    earned = (weights * rewards).sum(1)
    corrected = None
    if predictions:  # the doubly robust estimator (Dudík, Langford and Li, 2011)
        of_logged_arm, of_target = predictions
        corrected = (of_target + weights * (rewards - of_logged_arm)).sum(1)
    diagnosis = _diagnose(row_counts[:, None], rewards, logged, wanted, weights)
    widening = _widening(row_counts[:, None], logged, weights)
    return (earned, weights.mean(1), corrected, widening, *diagnosis), valid.all() & overlaps


@np.errstate(divide="ignore", invalid="ignore")
def _diagnose(
    row_counts: AnyArray, rewards: AnyArray, logged: AnyArray, wanted: AnyArray, weights: AnyArray
) -> tuple[AnyArray, AnyArray, _Checks]:
    """Return the effective sample size, the mean weight, and the other checks of a log.

    ``row_counts`` is a column that says how often each decision counts. The others have axes
    (decision, position): ``logged`` holds the propensities, and ``wanted`` the target's
    probabilities. ``Evaluation.reliable`` is judged from these.
    """
    xp = namespace(row_counts, rewards, weights)
    count = row_counts.sum() * rewards.shape[1]

    def average(terms: AnyArray) -> AnyArray:
        """Average over all positions of all decisions, each as often as its row counts."""
        return xp.where(row_counts > 0, row_counts * terms, 0).sum() / count

    def effective_size(terms: AnyArray) -> AnyArray:
        """Return Kish's effective sample size, (Σ terms)² / Σ terms²."""
        return xp.nan_to_num(count * average(terms) ** 2 / average(terms**2))

    mean_weight = average(weights)
    standard_error = xp.sqrt(abs(average(weights**2) - mean_weight**2) / count)
    weights_fit = abs(mean_weight - 1) < _MEAN_WEIGHT_SLACK + _MEAN_WEIGHT_ERRORS * standard_error

    # A log shows its rare huge weights only by luck. But whatever the target gives to the arms that
    # were not chosen had to come from what the log gave them. By the Cauchy-Schwarz inequality, a
    # decision's expected squared weight is thus at least t² / p + (1 - t)² / (1 - p), for the
    # target's probability t and the propensity p. The limit on 1 - p keeps that finite.
    of_other_arms = xp.where(wanted < 1, (1 - wanted) ** 2 / xp.maximum(1 - logged, 1 / count), 0)
    expected_size = count / average(wanted * weights + of_other_arms)

    # The usual reward may be the least or the most, as when clicks or misses are rare. The
    # effective size of the weighted distances from it then counts the unusual rewards.
    is_counted = (row_counts > 0) & (weights > 0)
    least = xp.where(is_counted, rewards, np.inf).min()
    most = xp.where(is_counted, rewards, -np.inf).max()
    rewards_seen = xp.minimum(
        effective_size(weights * (rewards - least)), effective_size(weights * (most - rewards))
    )
    return effective_size(weights), mean_weight, _Checks(expected_size, rewards_seen, weights_fit)
