"""What the benchmark runs: public calls, as functions of a key and one array.

Small sizes also get two baselines that do the same job. One is "by the book", which means written
in the obvious way with ``jax.random``. The other is in NumPy. Throughout, ``n`` is the number of
rows of data, and ``count`` the number of resamples, a bandit's decisions or simulated runs.
"""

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
    """One kind of work at one size: the call ``run(key, data)``, and its baselines."""

    name: str  # the kind of work
    size: str  # as the table shows it
    work: float  # the size as a number, by which the workloads of one name are ordered and plotted
    data: np.ndarray
    run: Callable[[Array, Array], Array]
    # Back ends agree if this digest of the output does, to within the tolerance.
    digest: Callable[[np.ndarray], np.ndarray]
    tolerance: float
    by_the_book: Callable[[Array, Array], Array] | None = None
    numpy: Callable[[], Any] | None = None
    # None runs the call under jit. Otherwise it is eager, with its data on the "host" or "device".
    eager_from: str | None = None


# The baselines hold whole matrices, or take minutes, so larger sizes go without them.
_MAX_BASELINE_WEIGHTS = 10**8
_MAX_BASELINE_MATRIX = 10**6
_MAX_BASELINE_DECISIONS = 10**5
_MAX_BASELINE_REPLICATIONS = 10**4
_WEIGHTS_A_CHUNK = 2**18  # that NumPy's bootstraps draw at once
_rng = np.random.default_rng(0)


def _ends(output: np.ndarray) -> np.ndarray:
    """Return the first and last hundred rows, as the part of a long output that is compared.

    Devices draw the same random numbers from one key, so these rows are enough to show that they
    agree.
    """
    return np.concatenate([output[:100], output[-100:]])


def numpy_bayesian_means(x: np.ndarray, count: int, chunk: int) -> np.ndarray:
    """Return ``count`` means of ``x`` under flat Dirichlet weights, drawn ``chunk`` at a time.

    This is the NumPy baseline of the Bayesian bootstrap. The chunks bound its memory.
    """
    means = []
    for start in range(0, count, chunk):
        weights = _rng.standard_exponential((min(chunk, count - start), len(x)), np.float32)
        means.append(weights @ x.astype(np.float32) / weights.sum(1))
    return np.concatenate(means)


def _numpy_classical_means(x: np.ndarray, count: int, chunk: int) -> np.ndarray:
    """Return the means of ``count`` resamples of ``x`` with replacement, ``chunk`` at a time.

    This is the NumPy baseline of the classical bootstrap.
    """
    shapes = ((min(chunk, count - start), len(x)) for start in range(0, count, chunk))
    return np.concatenate([x[_rng.integers(len(x), size=shape)].mean(1) for shape in shapes])


def _book_bayesian_means(count: int, key: Array, x: Array) -> Array:
    """Return ``count`` means of ``x`` under flat Dirichlet weights: normalised exponentials."""
    weights = jax.random.exponential(key, (count, len(x)))
    return weights @ x / weights.sum(1)


def _book_classical_means(count: int, key: Array, x: Array) -> Array:
    """Return the means of ``count`` resamples of ``x``, from one matrix of random indices."""
    return x[jax.random.randint(key, (count, len(x)), 0, len(x))].mean(1)


def _book_counts(count: int, key: Array, x: Array) -> Array:
    """Return how often each row occurs in each resample, of shape (count, rows).

    ``jax.random.multinomial`` is far slower than this, and in JAX 0.12 takes minutes.
    """
    indices = jax.random.randint(key, (count, len(x)), 0, len(x))
    return jax.vmap(partial(jnp.bincount, length=len(x)))(indices)


def bootstraps(n: int, count: int) -> Iterator[Workload]:
    """Yield the Bayesian and then the classical bootstrap of the mean of ``n`` normal values."""

    def run(resample: Any, key: Array, x: Array) -> Array:
        return resample(key, x, num_resamples=count).replicates

    x = np.random.default_rng(n).normal(size=n).astype(np.float32)
    is_small = n * count <= _MAX_BASELINE_WEIGHTS
    chunk = max(_WEIGHTS_A_CHUNK // n, 1)
    kinds: list[tuple[Any, ...]] = [
        ("Bayesian mean", jb.bayesian_bootstrap, _book_bayesian_means, numpy_bayesian_means),
        ("classical mean", jb.bootstrap, _book_classical_means, _numpy_classical_means),
    ]
    for name, resample, book, numpy in kinds:
        yield Workload(
            name=name,
            size=f"n={n:,} x {count:,}",
            work=n * count,
            data=x,
            run=partial(run, resample),
            digest=_ends,
            tolerance=1e-5,
            by_the_book=partial(book, count) if is_small else None,
            numpy=partial(numpy, x, count, chunk) if is_small else None,
        )


def whole_calls(n: int, count: int) -> Iterator[Workload]:
    """Yield three classical bootstraps of a mean.

    Two are eager, which means outside ``jit``, and include the default interval, with the data on
    the host and on the device. The third runs under ``jit`` in float64. They time what the plain
    bootstraps leave out: the Python around the compiled code, and double precision.
    """

    def interval(key: Array, x: Array) -> Any:
        return jb.bootstrap(key, x, num_resamples=count).interval()

    def replicates(key: Array, x: Array) -> Array:
        return jb.bootstrap(key, x, num_resamples=count).replicates

    x = np.random.default_rng(n).normal(size=n)
    size = f"n={n:,} x {count:,}"
    for place in "host", "device":
        yield Workload(
            name=f"eager, {place} data",
            size=size,
            work=n * count,
            data=x.astype(np.float32),
            run=interval,
            digest=np.asarray,
            tolerance=0.01 / n**0.5,  # a hundredth of the standard error
            eager_from=place,
        )
    yield Workload(
        name="float64 mean",
        size=size,
        work=n * count,
        data=x,
        run=replicates,
        digest=_ends,
        tolerance=1e-12,
    )


def matrices(count: int, n: int = 1000) -> Iterator[Workload]:
    """Yield the drawing of whole (count, n) matrices of Dirichlet and of multinomial weights."""

    def book_dirichlet(key: Array, alpha: Array) -> Array:
        return jax.random.dirichlet(key, alpha, (count,))

    size = f"n={n:,} x {count:,}"
    ones = np.ones(n, np.float32)
    is_small = n * count <= _MAX_BASELINE_MATRIX
    yield Workload(
        name="Dirichlet matrix",
        size=size,
        work=n * count,
        data=ones,
        run=lambda key, _: jb.weights.dirichlet(key, n, count),
        digest=_ends,
        tolerance=1e-7,
        by_the_book=book_dirichlet if is_small else None,
        numpy=partial(_rng.dirichlet, ones, count) if is_small else None,
    )
    yield Workload(
        name="multinomial matrix",
        size=size,
        work=n * count,
        data=ones,
        run=lambda key, _: jb.weights.multinomial(key, n, count),
        digest=_ends,
        tolerance=0,
        by_the_book=partial(_book_counts, count) if is_small else None,
        numpy=partial(_rng.multinomial, n, np.full(n, 1 / n), count) if is_small else None,
    )


def _regression(beta: Array, table: Array) -> Array:
    """Return the log posterior of a regression of the table's first column on the others.

    The noise and the prior on ``beta`` are standard normal. It is the target on which Metropolis is
    timed.
    """
    return -0.5 * jnp.sum((table[:, 0] - table[:, 1:] @ beta) ** 2) - 0.5 * beta @ beta


def metropolis(chains: int) -> Workload:
    """Return the workload of Metropolis with this many chains, on a regression with 5 coefficients.

    Each chain takes 1,000 steps of warm-up and 1,000 of sampling, of which it keeps 50 draws. The
    samples have the axes (chain, draw, coefficient).
    """

    def run(key: Array, table: Array) -> Array:
        # After the density's arguments come the numbers of chains, draws and warm-up steps.
        return jb.metropolis(
            key, _regression, jnp.zeros(5), (table,), chains, 50, 1000, thin=20
        ).samples

    table = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)
    # Rounding sends chains apart, so only their means can agree. The posterior's sd is about 0.1.
    tolerance = 0.2 / np.sqrt(chains)
    return Workload(
        name="Metropolis",
        size=f"{chains:,} chains",
        work=chains,
        data=table,
        run=run,
        digest=lambda samples: samples.mean((0, 1)),
        tolerance=tolerance,
    )


def numpy_decisions(wins: np.ndarray, losses: np.ndarray, count: int) -> np.ndarray:
    """Choose ``count`` arms by Thompson sampling from Beta posteriors with uniform priors.

    ``wins`` and ``losses`` have an entry for each arm. This is the NumPy baseline of serving.
    """
    return _rng.beta(wins + 1, losses + 1, (count, len(wins))).argmax(1)


def numpy_simulation(means: np.ndarray, horizon: int, count: int) -> np.ndarray:
    """Return the total regret of each of ``count`` runs of Beta-Bernoulli Thompson sampling.

    Each run takes ``horizon`` steps, on arms whose true click rates are ``means``. This is the
    NumPy baseline of the simulation.
    """
    alpha, beta = np.ones((2, count, len(means)))
    rows = np.arange(count)
    regret = np.zeros(count)
    for _ in range(horizon):
        arms = _rng.beta(alpha, beta).argmax(1)
        clicks = _rng.random(count) < means[arms]
        alpha[rows, arms] += clicks
        beta[rows, arms] += ~clicks
        regret += means.max() - means[arms]
    return regret


def serving(count: int) -> Workload:
    """Return the workload of a bandit in service: one update, and then ``count`` decisions.

    The update has 100 rewards for each of 10 arms. The output has a row for each decision, of its
    arm and its propensity, which is the probability of that choice. The baselines give only the
    arms.
    """
    policy = jb.bandits.Thompson(10)
    arms = np.arange(1000) % 10
    clicks = (np.random.default_rng(0).random(1000) < 0.1).astype(np.float32)
    wins = np.bincount(arms, clicks)

    def run(key: Array, clicks: Array) -> Array:
        decision = policy.choose(key, policy.update(policy.init(), arms, clicks), count)
        return jnp.column_stack(decision)  # type: ignore[arg-type]

    def book(key: Array, clicks: Array) -> Array:
        wins = jax.ops.segment_sum(clicks, arms, 10)
        # Each arm has 100 rewards, so under a uniform prior its losses plus 1 are 101 - wins.
        return jax.random.beta(key, wins + 1, 101 - wins, (count, 10)).argmax(1)

    is_small = count <= _MAX_BASELINE_DECISIONS
    return Workload(
        name="bandit serving",
        size=f"{count:,} decisions",
        work=count,
        data=clicks,
        run=run,
        digest=lambda decisions: decisions.mean(0),
        tolerance=0.03,
        by_the_book=book if is_small else None,
        numpy=partial(numpy_decisions, wins, 100 - wins, count) if is_small else None,
    )


def simulation(count: int, horizon: int = 100) -> Workload:
    """Return the workload of ``count`` simulated runs of Thompson sampling on 10 Bernoulli arms.

    Its output is each run's total regret, recorded once, at the end.
    """
    means = np.linspace(0.1, 0.5, 10, dtype=np.float32)

    def run(key: Array, means: Array) -> PyTree:
        world = jb.bandits.Bernoulli(means)
        return jb.bandits.simulate(
            key, jb.bandits.Thompson(10), world, horizon, count, record=1
        ).regret

    is_small = count <= _MAX_BASELINE_REPLICATIONS
    return Workload(
        name="bandit simulation",
        size=f"{count:,} x {horizon} steps",
        work=count,
        data=means,
        run=run,
        digest=np.mean,
        tolerance=0.1,
        numpy=partial(numpy_simulation, means, horizon, count) if is_small else None,
    )


def all_workloads(quick: bool) -> list[Workload]:
    """Return every workload, by kind and then by size. ``quick`` keeps a few sizes of each kind."""
    # The sizes of bootstraps are pairs of rows and resamples.
    bootstrap_sizes = [(100, 1000), (1000, 10**4), (1000, 10**6)]
    whole_call_sizes = [(1000, 10**4)]
    matrix_counts = [1000]
    if not quick:
        bootstrap_sizes += [
            (10, 10**6),
            (10, 10**7),
            (1000, 10**5),
            (1000, 10**7),
            (10**5, 10**3),
            (10**5, 10**5),
        ]
        whole_call_sizes += [(1000, 10**6), (10**6, 10**4)]
        matrix_counts += [10**5]

    workloads: list[Workload] = []
    for n, count in bootstrap_sizes:
        workloads += bootstraps(n, count)
    for n, count in whole_call_sizes:
        workloads += whole_calls(n, count)
    for count in matrix_counts:
        workloads += matrices(count)
    workloads += map(metropolis, [1, 1024] if quick else [1, 64, 1024, 8192, 65_536])
    workloads += map(serving, [10**4] if quick else [100, 10**5, 10**7])
    workloads += map(simulation, [1000] if quick else [100, 10**4, 10**5])
    names = list(dict.fromkeys(workload.name for workload in workloads))
    return sorted(workloads, key=lambda workload: (names.index(workload.name), workload.work))
