"""What the benchmark runs: public calls, as functions of a key and one array."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxboot as jb
from jaxboot._core.types import PyTree


class Workload(NamedTuple):
    name: str
    size: str
    work: float  # in the units that the name's rows are ordered by
    data: np.ndarray
    run: Callable[[Array, Array], Array]
    # Back ends agree if this digest of the output does, to within the tolerance.
    digest: Callable[[np.ndarray], np.ndarray]
    tolerance: float
    by_the_book: Callable[[Array, Array], Array] | None = None
    numpy: Callable[[], Any] | None = None
    eager_from: str | None = None  # where the data of an eager call lies: "host" or "device"


# The baselines hold whole matrices, or take minutes, so larger sizes go without them.
_MAX_BASELINE_WEIGHTS = 10**8
_rng = np.random.default_rng(0)


def _ends(output: np.ndarray) -> np.ndarray:
    return np.concatenate([output[:100], output[-100:]])


def numpy_bayesian_means(x: np.ndarray, count: int, chunk: int) -> np.ndarray:
    means = []
    for start in range(0, count, chunk):
        weights = _rng.standard_exponential((min(chunk, count - start), len(x)), np.float32)
        means.append(weights @ x.astype(np.float32) / weights.sum(1))
    return np.concatenate(means)


def _numpy_classical_means(x: np.ndarray, count: int, chunk: int) -> np.ndarray:
    shapes = ((min(chunk, count - start), len(x)) for start in range(0, count, chunk))
    return np.concatenate([x[_rng.integers(len(x), size=shape)].mean(1) for shape in shapes])


def _book_bayesian_means(count: int, key: Array, x: Array) -> Array:
    weights = jax.random.exponential(key, (count, len(x)))
    return weights @ x / weights.sum(1)


def _book_classical_means(count: int, key: Array, x: Array) -> Array:
    return x[jax.random.randint(key, (count, len(x)), 0, len(x))].mean(1)


def _book_counts(count: int, key: Array, x: Array) -> Array:
    """``jax.random.multinomial`` is far slower than this, and in JAX 0.12 takes minutes."""
    indices = jax.random.randint(key, (count, len(x)), 0, len(x))
    return jax.vmap(partial(jnp.bincount, length=len(x)))(indices)


def bootstraps(n: int, count: int) -> Iterator[Workload]:
    def run(resample: Any, key: Array, x: Array) -> Array:
        return resample(key, x, num_resamples=count).replicates

    x = np.random.default_rng(n).normal(size=n).astype(np.float32)
    kinds: list[tuple[Any, ...]] = [
        ("Bayesian mean", jb.bayesian_bootstrap, _book_bayesian_means, numpy_bayesian_means),
        ("classical mean", jb.bootstrap, _book_classical_means, _numpy_classical_means),
    ]
    for name, resample, book, numpy in kinds:
        baselines = partial(book, count), partial(numpy, x, count, max(2**18 // n, 1))
        workload = Workload(
            name, f"n={n:,} x {count:,}", n * count, x, partial(run, resample), _ends, 1e-5
        )
        small = n * count <= _MAX_BASELINE_WEIGHTS
        yield workload._replace(by_the_book=baselines[0], numpy=baselines[1]) if small else workload


def whole_calls(n: int, count: int) -> Iterator[Workload]:
    """A classical mean: eagerly with its default interval, and under ``jit`` in float64."""

    def interval(key: Array, x: Array) -> Any:
        return jb.bootstrap(key, x, num_resamples=count).interval()

    def replicates(key: Array, x: Array) -> Array:
        return jb.bootstrap(key, x, num_resamples=count).replicates

    x, size = np.random.default_rng(n).normal(size=n), f"n={n:,} x {count:,}"
    for place in "host", "device":
        about = f"eager, {place} data", size, n * count, x.astype(np.float32)
        yield Workload(*about, interval, np.asarray, 0.01 / n**0.5, eager_from=place)
    yield Workload("float64 mean", size, n * count, x, replicates, _ends, 1e-12)


def matrices(count: int, n: int = 1000) -> Iterator[Workload]:
    size, ones = f"n={n:,} x {count:,}", np.ones(n, np.float32)
    small = n * count <= _MAX_BASELINE_WEIGHTS // 100
    yield Workload(
        "Dirichlet matrix", size, n * count, ones,
        lambda key, _: jb.weights.dirichlet(key, n, count), _ends, 1e-7,
        (lambda key, alpha: jax.random.dirichlet(key, alpha, (count,))) if small else None,
        partial(_rng.dirichlet, ones, count) if small else None,
    )  # fmt: skip
    yield Workload(
        "multinomial matrix", size, n * count, ones,
        lambda key, _: jb.weights.multinomial(key, n, count), _ends, 0,
        partial(_book_counts, count) if small else None,
        partial(_rng.multinomial, n, np.full(n, 1 / n), count) if small else None,
    )  # fmt: skip


def _regression(beta: Array, table: Array) -> Array:
    return -0.5 * jnp.sum((table[:, 0] - table[:, 1:] @ beta) ** 2) - 0.5 * beta @ beta


def metropolis(chains: int) -> Workload:
    """1,000 steps of warm-up and 1,000 of sampling, on a regression with 5 coefficients."""

    def run(key: Array, table: Array) -> Array:
        return jb.metropolis(
            key, _regression, jnp.zeros(5), (table,), chains, 50, 1000, thin=20
        ).samples

    table = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)
    # Rounding sends chains apart, so only their means can agree. The posterior's sd is about 0.1.
    tolerance = 0.2 / np.sqrt(chains)
    return Workload(
        "Metropolis", f"{chains:,} chains", chains, table, run, lambda s: s.mean((0, 1)), tolerance
    )


def numpy_decisions(wins: np.ndarray, losses: np.ndarray, count: int) -> np.ndarray:
    return _rng.beta(wins + 1, losses + 1, (count, len(wins))).argmax(1)


def numpy_simulation(means: np.ndarray, horizon: int, count: int) -> np.ndarray:
    alpha, beta = np.ones((2, count, len(means)))
    rows, regret = np.arange(count), np.zeros(count)
    for _ in range(horizon):
        arms = _rng.beta(alpha, beta).argmax(1)
        clicks = _rng.random(count) < means[arms]
        alpha[rows, arms] += clicks
        beta[rows, arms] += ~clicks
        regret += means.max() - means[arms]
    return regret


def serving(count: int) -> Workload:
    """An update with 1,000 rewards of 10 arms, and then decisions with propensities."""
    policy, arms = jb.bandits.Thompson(10), np.arange(1000) % 10
    clicks = (np.random.default_rng(0).random(1000) < 0.1).astype(np.float32)
    wins = np.bincount(arms, clicks)

    def run(key: Array, clicks: Array) -> Array:
        decision = policy.choose(key, policy.update(policy.init(), arms, clicks), count)
        return jnp.column_stack(decision)  # type: ignore[arg-type]

    def book(key: Array, clicks: Array) -> Array:
        wins = jax.ops.segment_sum(clicks, arms, 10)
        return jax.random.beta(key, wins + 1, 101 - wins, (count, 10)).argmax(1)

    baselines = (book, partial(numpy_decisions, wins, 100 - wins, count)) if count <= 10**5 else ()
    size = f"{count:,} decisions"
    return Workload(
        "bandit serving", size, count, clicks, run, lambda d: d.mean(0), 0.03, *baselines
    )


def simulation(count: int, horizon: int = 100) -> Workload:
    means = np.linspace(0.1, 0.5, 10, dtype=np.float32)

    def run(key: Array, means: Array) -> PyTree:
        world = jb.bandits.Bernoulli(means)
        return jb.bandits.simulate(
            key, jb.bandits.Thompson(10), world, horizon, count, record=1
        ).regret

    numpy = partial(numpy_simulation, means, horizon, count) if count <= 10**4 else None
    size = f"{count:,} x {horizon} steps"
    return Workload("bandit simulation", size, count, means, run, np.mean, 0.1, None, numpy)


def all_workloads(quick: bool) -> list[Workload]:
    grid = [(100, 1000), (1000, 10**4), (1000, 10**6)]
    if not quick:
        grid += [
            (10, 10**6),
            (10, 10**7),
            (1000, 10**5),
            (1000, 10**7),
            (10**5, 10**3),
            (10**5, 10**5),
        ]
    workloads = [workload for n, count in grid for workload in bootstraps(n, count)]
    sizes = [(1000, 10**4)] + ([] if quick else [(1000, 10**6), (10**6, 10**4)])
    workloads += [workload for n, count in sizes for workload in whole_calls(n, count)]
    workloads += [
        workload for count in ([1000] if quick else [1000, 10**5]) for workload in matrices(count)
    ]
    workloads += map(metropolis, [1, 1024] if quick else [1, 64, 1024, 8192, 65_536])
    workloads += map(serving, [10**4] if quick else [100, 10**5, 10**7])
    workloads += map(simulation, [1000] if quick else [100, 10**4, 10**5])
    names = list(dict.fromkeys(workload.name for workload in workloads))
    return sorted(workloads, key=lambda workload: (names.index(workload.name), workload.work))
