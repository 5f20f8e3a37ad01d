"""The coverage of the default interval on problems drawn at random, which no rule was tuned to."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

import jaxboot as jb
from benchmarks.problems import Problem, comparing, coverage, our_intervals, samples, using

SEED, NUM_PROBLEMS, RESAMPLES = 2027, 200, 1999
MOST_DATA_SETS, FEWEST_DATA_SETS, ROWS = 2000, 500, 10**7
ROWS_A_CLUSTER, NUM_STRATA = 4, 2


class Law(NamedTuple):
    """A value is 0, or with the chance ``share`` comes from ``family``."""

    name: str
    family: object
    share: float = 1

    def __call__(self, rng, shape):
        values = np.zeros(shape)
        is_event = rng.random(shape) < self.share
        values[is_event] = self.family.rvs(is_event.sum(), random_state=rng)
        return values

    @property
    def mean(self):
        return self.share * self.family.mean()

    @property
    def std(self):
        return math.sqrt(self.share * self.family.moment(2) - self.mean**2)


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def random_law(rng, may_be_discrete):
    sigma, shape, df = rng.uniform(0.25, 1.5), log_uniform(rng, 0.5, 8), rng.uniform(5, 12)
    rate, share = log_uniform(rng, 0.1, 10), log_uniform(rng, 0.01, 0.5)
    laws = [
        Law("normal", stats.norm(10)),
        Law("uniform", stats.uniform(1)),
        Law(f"Student's t({df:.0f})", stats.t(df, 10)),
        Law(f"gamma({shape:.1f})", stats.gamma(shape)),
        Law(f"lognormal({sigma:.2f})", stats.lognorm(sigma)),
        Law(f"Poisson({rate:.2f})", stats.poisson(rate)),
        Law(f"clicks at {share:.1%}", stats.randint(1, 2), share),
        Law(f"{share:.1%} buying lognormal({sigma:.2f})", stats.lognorm(sigma), share),
    ]
    return laws[rng.integers(len(laws) if may_be_discrete else 5)]


def with_design(design, law, units):
    """Return a law of rows, their number and the options, for so many independent units.

    The rows of a cluster repeat its value, and the strata lie 5 apart, so the truth is the law's.
    """
    if design == "clusters":
        rows = ROWS_A_CLUSTER * units

        def repeated(rng, shape):
            return law(rng, (shape[0], units)).repeat(ROWS_A_CLUSTER, 1)

        return repeated, rows, {"clusters": np.arange(rows) // ROWS_A_CLUSTER}
    if design == "strata":
        strata = np.arange(units) % NUM_STRATA
        offsets = 5 * (strata - strata.mean())
        return lambda rng, shape: law(rng, shape) + offsets, units, {"strata": strata}
    return law, units, {}


@np.errstate(divide="ignore")  # SciPy works out a kurtosis of the click, which has none
def random_problem(rng):
    """Return its description, the problem, and whether the bootstrap is the Bayesian one."""
    name = str(
        rng.choice(["mean", "difference", "lift", "std", "quantile"], p=[0.3, 0.3, 0.1, 0.1, 0.2])
    )
    law, size = random_law(rng, name != "quantile"), round(log_uniform(rng, 5, 50_000))
    designs = ["rows", "rows", "clusters"] + ["strata"] * (name in ("mean", "difference"))
    design, bayesian = str(rng.choice(designs)), bool(rng.integers(2))
    rows_law, rows, options = with_design(design, law, size)
    sizes = f"{size:,}"
    if name in ("difference", "lift"):
        other = max(round(size * rng.choice([1, 1, 0.5, 0.1])), 5)
        gain = 1 if name == "difference" and design == "strata" else rng.choice([1, 1.2])
        other_law, other_rows, others = with_design(design, law, other)
        draw = samples((rows_law, rows), (lambda *args: gain * other_law(*args), other_rows))
        run = comparing(effect=name, **{key: (options[key], others[key]) for key in options})
        truth = (gain - 1) * (law.mean if name == "difference" else 1)
        problem, sizes = Problem(draw, truth, run), f"{size:,} against {other:,}"
    else:
        level = float(rng.choice([0.25, 0.5, 0.9, 0.99]))
        statistic, truth = {
            "mean": (jb.stats.mean, law.mean),
            "std": (jb.stats.std, law.std),
            "quantile": (jb.stats.quantile(level), law.family.ppf(level)),
        }[name]
        problem = Problem(samples((rows_law, rows)), truth, using(statistic, **options))
        if name == "quantile":  # one long column is drawn far faster than several
            name = f"{level:g} quantile"
            problem = problem._replace(columns=1 if rows > 100 else 50)
    units = {"rows": "rows", "clusters": "clusters", "strata": "rows in strata"}[design]
    kind = "Bayesian" if bayesian else "classical"
    return f"{name} of {law.name}, {sizes} {units}, {kind}", problem, bayesian


def measured(number):
    """Return one problem's coverage and description. An undefined interval claims nothing."""
    rng = np.random.default_rng([SEED, number])
    description, problem, bayesian = random_problem(rng)
    size = sum(x.shape[1] for x in problem.draw(rng, 1))
    count = min(max(ROWS // size, FEWEST_DATA_SETS), MOST_DATA_SETS) // 50 * 50
    (ends,) = our_intervals(problem, problem.draw(rng, count), bayesian, resamples=RESAMPLES)
    return coverage(ends[:, ~np.isnan(ends).any((0, 2))], problem.truth), description


def report(found):
    found = sorted(found)
    shares = np.array([share for share, _ in found])
    levels = 0, 5, 25, 50, 75, 95, 100
    spread = ", ".join(f"{level}%: {np.percentile(shares, level):.1f}" for level in levels)
    print(f"\nThe coverage of {len(found)} random problems, by percentile: {spread}")
    print(f"Under 93: {(shares < 93).sum()}. Over 98.5: {(shares > 98.5).sum()}. The five worst:")
    for share, description in found[:5]:
        print(f"- {share:.1f}: {description}")


def main():
    report(map(measured, range(NUM_PROBLEMS)))
