"""A quick run of the rows of ``python -m benchmarks coverage``."""

import numpy as np
import pytest

from benchmarks.coverage import MEANS, OTHERS, coverage, our_intervals

pytestmark = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
DATA_SETS = 1500
AIMS = {
    "Normal, n = 8": 94,
    "Lognormal, n = 20": 90,
    "Lognormal, n = 200": 94,
    "Normal, 6 against 6": 94,
    "Normal, 3 against 47 with a third of the spread": 91,
    "Revenue, 1,000 against 1,000": 93.5,
    "Clicks at 2%, 2,000 against 100": 95,
    "Ratio to a control 2 standard errors from 0": 95,
    "12 clusters": 94,
    "A band over 20 metrics, 5 clusters": 90,
    "25 strata of 2 clusters": 94,
    "AR(1) autocorrelation, n = 1,000, blocks of 10": 85,
}


def percentages(problem, methods):
    data = problem.draw(np.random.default_rng(1), DATA_SETS)
    return [coverage(ends, problem.truth) for ends in our_intervals(problem, data, methods, 499)]


@pytest.mark.slow
@pytest.mark.parametrize("name", AIMS)
def test_the_default_covers(name):
    error = np.sqrt(AIMS[name] * (100 - AIMS[name]) / DATA_SETS)
    assert percentages(MEANS[name], [None])[0] > AIMS[name] - 3 * error


@pytest.mark.slow
def test_beyond_the_mean_the_default_is_closer_to_95_than_bca():
    small = [problem for name, problem in OTHERS.items() if "200" not in name]
    default, bca = np.transpose([percentages(problem, [None, "bca"]) for problem in small])
    assert (default > bca - 1).all()
    assert abs(default - 95).mean() < abs(bca - 95).mean()
