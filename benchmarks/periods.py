"""Searches for an unknown period, against a grid and beside two nested samplers."""

import time
import warnings

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

import jaxboot as jb

NUM_POINTS, NUM_SEARCHES = 40, 50
LOW = {"amplitude": 0, "jitter": 0.05, "offset": -5, "period": 1.2, "phase": 0}
HIGH = {"amplitude": 10, "jitter": 5, "offset": 5, "period": 1000, "phase": 2 * np.pi}
START = {"amplitude": 1.0, "jitter": 1.0, "offset": 0.0, "period": 50.0, "phase": 3.0}


def observations(seed, period=None, phase=None):
    """A sinusoid of 1.2 to 4 times the noise, seen at random times over 100 to 1,000 days."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, 10 ** rng.uniform(2, 3), NUM_POINTS))
    drawn = 2 * 100 ** rng.random(), rng.uniform(0, 2 * np.pi)
    angles = 2 * np.pi * times / (period or drawn[0]) + (drawn[1] if phase is None else phase)
    return times, rng.uniform(1.2, 4) * np.sin(angles) + rng.normal(rng.normal(), 1, NUM_POINTS)


def log_likelihood(p, times, y, xp=jnp):
    curve = p["offset"] + p["amplitude"] * xp.sin(2 * np.pi * times / p["period"] + p["phase"])
    return -xp.sum((y - curve) ** 2) / (2 * p["jitter"] ** 2) - len(y) * xp.log(p["jitter"])


def weighted_truth(times, y, seed=0):
    """Return points and their weights, by importance sampling on a fine grid of frequencies.

    Given the period, the model is a linear regression, whose own posterior is the proposal.
    """
    rng, slowest, fastest = np.random.default_rng(seed), 1 / HIGH["period"], 1 / LOW["period"]
    edges = np.union1d(
        np.linspace(slowest, fastest, 100 * int(times[-1])), np.geomspace(slowest, 0.1, 5000)
    )
    angles = np.pi * (edges[1:] + edges[:-1])[:, None] * times
    basis = np.stack([np.sin(angles), np.cos(angles), np.ones_like(angles)], 1)
    precision = basis @ basis.mT + np.eye(3) / 50
    fit = np.linalg.solve(precision, (basis @ y)[..., None])
    residual, df = y @ y - (fit[..., 0] * (basis @ y)).sum(1), len(y) - 4
    root = np.linalg.cholesky(np.linalg.inv(precision))
    log_volume = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
    log_widths = np.log(-np.diff(1 / edges))
    log_chances = log_widths + log_volume - df / 2 * np.log(residual)
    log_chances -= logsumexp(log_chances)

    cell = rng.choice(len(angles), 400_000, p=np.exp(log_chances))
    jitter = np.sqrt(residual[cell] / rng.chisquare(df, len(cell)))
    normal = rng.normal(size=(len(cell), 3, 1))
    sine, cosine, offset = (fit[cell] + jitter[:, None, None] * (root[cell] @ normal))[..., 0].T
    points = {
        "amplitude": np.hypot(sine, cosine),
        "jitter": jitter,
        "offset": offset,
        "period": 2 / (edges[cell] + edges[cell + 1]),
        "phase": np.arctan2(cosine, sine) % (2 * np.pi),
    }
    # What is left of the likelihood is the ridge, and a flat prior on the amplitude is 1 / it.
    weights = np.exp((sine**2 + cosine**2 + offset**2) / (100 * jitter**2)) / points["amplitude"]
    for name, values in points.items():
        weights *= (LOW[name] < values) & (values < HIGH[name])
    return points, weights / weights.sum()


def distance(draws, truth):
    """Return the largest gap between two distribution functions, over all five parameters."""
    points, weights = truth
    gaps = []
    for name, values in points.items():
        order, own = values.argsort(), np.sort(np.ravel(draws[name]))
        # The grid's cells make steps in the period, so it is compared between two of them.
        ends = np.flatnonzero(np.diff(values[order]))[:: 1 if name == "period" else 200]
        marks = (values[order][ends] + values[order][ends + 1]) / 2
        gaps.append(abs(weights[order].cumsum()[ends] - own.searchsorted(marks) / len(own)).max())
    return max(gaps)


def by_jaxboot(seed, data, **options):
    with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
        return jb.metropolis(seed, log_likelihood, START, data, bounds=(LOW, HIGH), **options)


def _nested_problem(data):
    low, high = (np.array(list(side.values())) for side in (LOW, HIGH))
    return (
        lambda row: log_likelihood(dict(zip(LOW, row, strict=True)), *data, np),
        lambda cube: low + (high - low) * cube,
    )


def by_dynesty(seed, data):
    import dynesty

    rng = np.random.default_rng(seed)
    # Its default, uniform sampling stalls here for minutes, and warns to use this instead.
    options = {"sample": "rwalk", "bootstrap": 0, "periodic": [4], "rstate": rng}
    sampler = dynesty.NestedSampler(*_nested_problem(data), 5, 1000, **options)
    sampler.run_nested(print_progress=False)
    return dict(zip(LOW, sampler.results.samples_equal(rng).T, strict=True))


def by_nautilus(seed, data):
    import nautilus

    likelihood, prior = _nested_problem(data)
    sampler = nautilus.Sampler(prior, likelihood, 5, periodic=np.array([4]), seed=seed)
    sampler.run(timeout=200)  # at which it gives what it has
    return dict(zip(LOW, sampler.posterior(equal_weight=True)[0].T, strict=True))


def searches(seeds, **options):
    rows = []
    for seed in seeds:
        data, began = observations(seed), time.perf_counter()
        chains = by_jaxboot(seed, data, **options)
        seconds = time.perf_counter() - began
        rows.append((chains.converged, distance(chains.samples, weighted_truth(*data)), seconds))
    return np.transpose(rows)


def main(num_raced=2):
    print("| | Converged and right | Converged and wrong | Not converged | Median seconds |")
    print("|---|--:|--:|--:|--:|")
    for name, periodic in ("By default", False), ("With `periodic=`", "phase"):
        converged, gaps, seconds = searches(range(100, 100 + NUM_SEARCHES), periodic=periodic)
        counts = converged @ (gaps < 0.05), converged @ (gaps >= 0.05), (1 - converged).sum()
        print(f"| {name} | {' | '.join(f'{x:.0f}' for x in counts)} | {np.median(seconds):.2f} |")
    print("\n| Search | Sampler | Seconds | Largest error |\n|---|---|--:|--:|")
    for seed in range(100, 100 + num_raced):
        truth = weighted_truth(*(data := observations(seed)))
        for name, sample in (
            ("jaxboot", lambda *inputs: by_jaxboot(*inputs, periodic="phase").samples),
            ("dynesty", by_dynesty),
            ("nautilus", by_nautilus),
        ):
            began, draws = time.perf_counter(), sample(seed, data)
            seconds = time.perf_counter() - began
            print(f"| {seed} | {name} | {seconds:.1f} | {distance(draws, truth):.3f} |", flush=True)
