"""A quick run of ``python -m benchmarks coverage``, with each figure bounded from both sides."""

import jax
import numpy as np
import pytest
from support import Z

import jaxboot as jb
from benchmarks.coverage import false_rejections, ranks_held
from benchmarks.problems import MEANS, OTHERS, coverage, our_intervals

pytestmark = pytest.mark.slow
DATA_SETS, MOST = 1500, 98.5
# The longest rows would add minutes, and differ from shorter ones only in their size.
PROBLEMS = {
    name: problem
    for name, problem in (MEANS | OTHERS).items()
    if not any(size in name for size in ("5,000", "50,000", "n = 500"))
    and not (name in OTHERS and "200" in name)
}


def error(percent, count=DATA_SETS):
    return np.sqrt(percent * (100 - percent) / count)


@pytest.mark.parametrize(
    ("name", "bayesian"),
    [
        (name, kind)
        for name, own in PROBLEMS.items()
        for kind in (False, True)[: 1 + own.has_posterior]
    ],
)
def test_the_default_covers_neither_too_little_nor_too_much(name, bayesian):
    problem = PROBLEMS[name]
    data = problem.draw(np.random.default_rng(1), DATA_SETS)
    (ends,) = our_intervals(problem, data, bayesian, resamples=999)
    most = MOST
    if problem.classical:
        most = max(most, coverage(np.array(problem.classical(*data))[..., None], problem.truth))
    found = coverage(ends, problem.truth)
    assert problem.least - 3 * error(problem.least) < found < most + 3 * error(most)


def test_sparse_revenue_is_not_much_wider_than_welchs_interval():
    problem = MEANS["Revenue, 1,000 against 1,000"]
    data = problem.draw(np.random.default_rng(2), 500)
    (ends,) = our_intervals(problem, data, resamples=999)
    assert 1 < np.ptp(ends, axis=0).mean() / np.ptp(problem.classical(*data), axis=0).mean() < 1.4


def test_ranks_hold_the_truth_and_are_not_vacuous():
    rng = np.random.default_rng(3)
    assert 93 - 3 * error(93, 400) < ranks_held(rng, 400, gap=1e-4)[0] < 100
    scores = rng.normal(np.arange(10) / 2, size=(500, 10))
    np.testing.assert_array_equal(
        jb.bootstrap(0, scores).ranks().interval(), [range(10, 0, -1)] * 2
    )


def test_adjusted_p_values_hold_their_error_rate():
    rates = false_rejections(np.random.default_rng(4), 1000)
    assert rates[None] > 20
    assert rates["holm"] <= rates["fdr"] < 5 + Z * error(5, 1000)
    assert rates["holm"] < rates["max"] == pytest.approx(5, abs=3 * error(5, 1000))


def test_a_one_sided_permutation_test_of_a_small_noisy_group_is_not_liberal():
    def p_value(inputs):
        key, noisy, quiet = inputs
        result = jb.compare(key, quiet, noisy, num_resamples=499)
        return result.p_value(alternative="greater", method="permutation")

    rng, keys = np.random.default_rng(5), jax.random.split(jax.random.key(0), 4000)
    p_values = jax.lax.map(
        p_value, (keys, rng.normal(0, 5, (4000, 10)), rng.normal(size=(4000, 90)))
    )
    assert 3 < 100 * np.mean(p_values <= 0.05) < 7.5
