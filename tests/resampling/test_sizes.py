"""In an eager call a size is an argument: it compiles nothing, and its padding is never seen."""

import os
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import compilations, finish, start

import jaxboot as jb
from jaxboot._core import quantiles
from jaxboot._core.execution import capacity
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
slow = pytest.mark.slow


def job(name, n):
    """The data, the statistic and the design. Clusters, strata and levels all vary with n."""
    rng, rows = np.random.default_rng(n), np.arange(n)
    x, table = rng.lognormal(size=n), rng.normal(size=(n, 3))
    return {
        "mean": (x, jb.stats.mean, {}),
        "std": (x, jb.stats.std, {}),
        "metrics": (table, jb.stats.mean, {}),
        "quantiles": (x, jb.stats.quantile([0.5, 1 / n]), {}),
        "medians": (table, jb.stats.quantile(0.5 + 1 / (4 * n)), {}),
        "trimmed": (x, jb.stats.trimmed_mean(0.1), {}),
        "auc": ((rows % 2, x), jb.stats.auc, {}),
        "ols": ((table, x), jb.stats.ols, {}),
        "logistic": ((table, rows % 2), jb.stats.logistic, {}),
        "clusters": ((x, 1 + x), jb.stats.ratio, {"clusters": rows // 3}),
        "clustered median": (x, jb.stats.median, {"clusters": rows // 3}),
        "strata": (x, jb.stats.mean, {"strata": rows // 4}),
        "frequencies": (x, jb.stats.mean, {"frequencies": 20 + rows % 5, "strata": rows % 2}),
        "weights": (x, jb.stats.median, {"sample_weights": x}),
        "blocks": (x, jb.stats.mean, {"blocks": 3}),
        "stationary": (x, jb.stats.mean, {"blocks": jb.weights.Blocks(3, "stationary")}),
    }[name]


QUICK = "mean", "metrics", "quantiles", "strata"
OTHERS = "std", "medians", "trimmed", "auc", "ols", "logistic", "clusters", "clustered median"
each_job = pytest.mark.parametrize(
    ("name", "resample"),
    [
        *((name, f) for name in QUICK for f in (jb.bootstrap, jb.bayesian_bootstrap)),
        *(
            pytest.param(name, f, marks=slow)
            for name in (*OTHERS, "frequencies", "weights")
            for f in (jb.bootstrap, jb.bayesian_bootstrap)
        ),
        *(pytest.param(name, jb.bootstrap, marks=slow) for name in ("blocks", "stationary")),
    ],
)


def compiled_after_the_first(run, *calls):
    run(*calls[0])
    with compilations() as compiled:
        for call in calls[1:]:
            run(*call)
    return len(compiled)


@pytest.mark.slow
@each_job
def test_a_new_size_compiles_nothing(name, resample):
    def run(n, count):
        data, statistic, design = job(name, n)
        result = resample(n, data, statistic, count, **design)
        result.summary(), result.simultaneous_interval()
        if resample is jb.bootstrap and "blocks" not in design:
            result.interval(method="studentized"), result.p_value()

    assert compiled_after_the_first(run, (300, 1000), (333, 77), (382, 2500)) == 0


def test_nor_does_it_for_comparisons_streams_logs_or_jax_arrays():
    def run(n, count):
        x = np.random.default_rng(n).lognormal(size=n)
        jb.compare(0, x, x[: n // 2], num_resamples=count).interval()
        jb.bandits.evaluate(0, x, 0.5, 0.5, count).summary()
        result = jb.bootstrap(0, jax.device_put(x.astype(np.float32)), num_resamples=count)
        result.interval(), result.replicates, result.standard_error
        accumulator = jb.Accumulator(jb.stats.var, count)
        for ids in None, np.arange(n) // 2:
            accumulator.result(accumulator.update(accumulator.init(0), x, ids=ids)).interval()

    assert compiled_after_the_first(run, (300, 1000), (777, 600), (1000, 2500)) == 0


def test_a_default_call_compiles_one_program_and_a_function_one_for_each_shape():
    x = np.random.default_rng(0).normal(size=100)
    jax.clear_caches()
    with compilations() as compiled:
        jb.bootstrap(0, x).interval()
    assert len(compiled) == 1

    def run(n, count):
        jb.bootstrap(0, x[:n], jnp.ptp, count).interval()

    assert compiled_after_the_first(run, (50, 100), (60, 100), (60, 7000), (50, 33)) == 1


def assert_eager_equals_traced(resample, data, statistic, design):
    def run(data):
        result = resample(0, data, statistic, 37, **design)
        return result.estimate, result.replicates

    # In float64 the two must agree closely, whatever the order of their sums.
    with jax.enable_x64(True):
        for eager, traced in zip(run(data), jax.jit(run)(data), strict=True):
            np.testing.assert_allclose(eager, traced, 1e-8, 1e-9)
            assert not np.isnan(eager).all()


@pytest.mark.slow
@each_job
def test_nan_padding_changes_nothing_on_either_side_of_a_capacity(name, resample, monkeypatch):
    monkeypatch.setattr(capacity, "PADDING", np.nan)
    for n in 64, 65:
        assert_eager_equals_traced(resample, *job(name, n))


EDGES = {
    (jb.bootstrap, "mean"): (6, 12, 2**12, 2**16 - 1, 2**20),
    (jb.bayesian_bootstrap, "mean"): (8, 2**16, 2**20),
    (jb.bootstrap, "metrics"): (12, 16, 2**8, 2**10, 2**12, 2**14, 2**15),
    (jb.bayesian_bootstrap, "metrics"): (8, 2**8, 2**10, 2**16),
    (jb.bootstrap, "quantiles"): (2**16,),
    (jb.bootstrap, "strata"): (2**12, 5 * 2**10),
}


@slow
@pytest.mark.parametrize(("resample", "name"), EDGES)
def test_so_at_every_other_capacity(resample, name, monkeypatch):
    monkeypatch.setattr(capacity, "PADDING", np.nan)
    for edge in EDGES[resample, name]:
        for n in edge, edge + 1:
            assert_eager_equals_traced(resample, *job(name, n))


def growth_in_mib(statistic, sizes):
    x, peaks = np.random.default_rng(0).lognormal(size=max(sizes)), []
    for n in sizes:
        jb.bootstrap(0, x[:n], statistic, 200).interval()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
    return np.array(peaks) - peaks[0]


def check_memory():
    assert growth_in_mib(np.mean, range(30, 7030, 7))[-1] < 200
    # Each program of a user's function holds about 7 MiB, until it is dropped.
    growth = growth_in_mib(lambda x: abs(x).mean(), range(30, 130))
    assert growth[-1] - growth[49] < 100


@slow
@pytest.mark.exhaustive
def test_memory_stays_flat_over_many_sizes():
    finish(start("resampling.test_sizes", "check_memory()"))


def test_a_run_takes_every_core_that_it_may_use(monkeypatch):
    x = np.random.default_rng(0).normal(size=1000)
    expected = jb.bootstrap(0, x, num_resamples=50_001).replicates
    for cores in 1, 7:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        assert Runner(Mode(True), "").num_lanes == cores
        np.testing.assert_array_equal(jb.bootstrap(0, x, num_resamples=50_001).replicates, expected)


@pytest.mark.parametrize("pattern", ["random", "sorted", "tied", "in step with the sample"])
def test_quantiles_of_many_replicates_are_numpys(pattern):
    x, levels = np.random.default_rng(0).normal(size=100_000), np.array([0, 0.025, 0.5, 1])
    x = {"sorted": np.sort(x), "tied": x.round(), "random": x}.get(
        pattern, x + 9 * (np.arange(len(x)) % 13 == 0)
    )
    np.testing.assert_allclose(
        quantiles.defined_quantiles(x[:, None], levels[:, None])[:, 0], np.quantile(x, levels)
    )
