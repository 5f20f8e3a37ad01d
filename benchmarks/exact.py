"""The classical 95% intervals, for data sets in rows. Each returns its two ends."""

import numpy as np
from scipy import stats


def student(x):
    return stats.ttest_1samp(x, 0, axis=1).confidence_interval()


def welch(control, treatment):
    return stats.ttest_ind(treatment, control, axis=1, equal_var=False).confidence_interval()


def _binomial(events, trials):
    low = stats.beta.ppf(0.025, events, trials - events + 1)
    high = stats.beta.ppf(0.975, events + 1, trials - events)
    return np.nan_to_num(low, nan=0), np.nan_to_num(high, nan=1)


def clopper_pearson(x):
    return _binomial(x.sum(1), x.shape[1])


def mcnemar(a, b):
    """It leaves out 0 just when McNemar's exact test rejects."""
    wins, disagreements = (b > a).sum(1), (b != a).sum(1)
    return [
        (2 * share - 1) * disagreements / a.shape[1] for share in _binomial(wins, disagreements)
    ]


def fisher(control, treatment):
    """For rare events, it leaves out 0 about when Fisher's exact test rejects."""
    events = control.sum(1) + treatment.sum(1)
    sizes, shares = (control.shape[1], treatment.shape[1]), _binomial(treatment.sum(1), events)
    return [events * (share / sizes[1] - (1 - share) / sizes[0]) for share in shares]


def order_statistics(level, x):
    below = stats.binom(x.shape[1], level)
    ordered = np.pad(np.sort(x), [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    return ordered[:, int(below.ppf(0.025))], ordered[:, int(below.ppf(0.975)) + 1]
