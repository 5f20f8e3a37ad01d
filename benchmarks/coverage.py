"""How often the default 95% interval of both bootstraps covers the truth, beside its peers."""

import warnings

import jax
import numpy as np
from scipy import stats

import jaxboot as jb
from benchmarks import random_problems
from benchmarks.problems import MEANS, OTHERS, RESAMPLES, coverage, our_intervals

DATA_SETS = 4000
# Long data gets fewer data sets, so that they hold this many rows in all. So does SciPy, whose
# jackknife takes the square of the rows. It is left out where it would have too few.
ROWS, SCIPYS_ROWS, FEWEST = 10**8, 10**6, 400


def scipys_intervals(problem, data, rng):
    def one(*arrays):
        options = {"paired": problem.paired, "n_resamples": RESAMPLES, "batch": 100, "rng": rng}
        return stats.bootstrap(arrays, problem.theirs, **options).confidence_interval

    count = SCIPYS_ROWS // sum(x.shape[1] for x in data)
    if problem.theirs is None or count < FEWEST:
        return None
    return np.array([*map(one, *(x[:count] for x in data))]).T[..., None]


def cell(ends, truth):
    if ends is None:
        return "-"
    widths = ends[1] - ends[0]
    return f"{coverage(ends, truth):.1f}; {widths[~np.isnan(widths)].mean():.3g}".replace(
        "inf", "∞"
    )


def row(name, problem):
    rng = np.random.default_rng(0)
    size = sum(x.shape[1] for x in problem.draw(rng, 1))
    data = problem.draw(rng, min(DATA_SETS, ROWS // size))
    default, bca = our_intervals(problem, data, methods=(None, "bca"))
    posterior = our_intervals(problem, data, bayesian=True)[0] if problem.has_posterior else None
    with warnings.catch_warnings(action="ignore"):  # a sample of all zeros is degenerate
        scipys = scipys_intervals(problem, data, rng)
        classical = problem.classical and np.array(problem.classical(*data))[..., None]
    cells = (cell(ends, problem.truth) for ends in (default, posterior, bca, scipys, classical))
    return f"| {name} | {' | '.join(cells)} |"


def power(rng):
    """Of an A/B test on normal data, where the t test's is 80%."""
    data = [rng.normal(shift, 1, (DATA_SETS, 200)) for shift in (0, 0.28)]
    problem = MEANS["Normal, 200 against 200"]
    default, bca = our_intervals(problem, data, methods=(None, "bca"))
    (posterior,) = our_intervals(problem, data, bayesian=True)
    return [100 - coverage(ends, 0) for ends in (default, posterior, bca)]


def of_each(function, data):
    keys = jax.random.split(jax.random.key(0), len(data))
    return jax.jit(lambda *inputs: jax.lax.map(lambda own: function(*own), inputs))(keys, data)


def ranks_held(rng, count, resample=jb.bootstrap, gap=0.002):
    """Tell how often the intervals hold all the true ranks, and how often each model's own.

    Ten models answer 500 questions of differing difficulty, each ``gap`` better than the next.
    """
    chances = rng.uniform(0.3, 0.9, (count, 500, 1)) - gap * np.arange(10)
    luck = np.where(
        rng.random(chances.shape) < 0.7, *(rng.random((count, 500, k)) for k in (1, 10))
    )

    def ends(key, scores):
        return resample(key, scores, num_resamples=RESAMPLES).ranks().interval()

    low, high = of_each(ends, 1.0 * (luck < chances))
    holds = (low <= np.arange(1, 11)) & (np.arange(1, 11) <= high)
    return 100 * holds.all(1).mean(), 100 * holds.mean()


def false_rejections(rng, count):
    """Tell how often an A/A test rejects any of 20 skewed metrics, correlated at about 0.7."""
    logarithms = 0.7**0.5 * rng.normal(size=(count, 2, 200, 1))
    logarithms = logarithms + 0.3**0.5 * rng.normal(size=(count, 2, 200, 20))
    adjustments = None, "holm", "max", "fdr"

    def least_p_values(key, arms):
        result = jb.compare(key, arms[0], arms[1], num_resamples=RESAMPLES)
        return [result.p_value(adjust=adjust).min() for adjust in adjustments]

    least = of_each(least_p_values, np.exp(logarithms / 2))
    return {adjust: 100 * np.mean(p < 0.05) for adjust, p in zip(adjustments, least, strict=True)}


def tables():
    for problems in MEANS, OTHERS:
        print("\n| Data | Classical bootstrap | Bayesian | BCa | SciPy | Classical answer |")
        print("|---" + "|--:" * 5 + "|")
        for name, problem in problems.items():
            print(row(name, problem), flush=True)


def decisions():
    rng = np.random.default_rng(0)
    print(
        "\nPower, 200 against 200: {:.1f} classical, {:.1f} Bayesian, {:.1f} BCa".format(
            *power(rng)
        )
    )
    for resample in jb.bootstrap, jb.bayesian_bootstrap:
        for gap in 0.0001, 0.01:
            held = "all {:.1f}, each {:.1f}".format(*ranks_held(rng, 1000, resample, gap))
            print(f"True ranks held by {resample.__name__}, gaps of {gap}: {held}", flush=True)
    rates = [f"{adjust} {rate:.1f}" for adjust, rate in false_rejections(rng, DATA_SETS).items()]
    print(f"Any of 20 metrics rejected, by adjustment: {', '.join(rates)}")


def main():
    tables()
    decisions()
    random_problems.main()
