"""Statistics that JAX cannot trace."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats
from sklearn import metrics

import jaxboot as jb

RNG = np.random.default_rng(0)
X, Y = RNG.lognormal(size=(2, 60))
FRAME = pd.DataFrame(
    {"x": X, "y": Y, "kind": np.tile(["a", "b", "c"], 20)}, index=RNG.permutation(60)
)


def assert_same(found, expected):
    np.testing.assert_allclose(found.replicates, expected.replicates, 1e-5)
    np.testing.assert_allclose(found.interval(), expected.interval(), 1e-4)


@pytest.mark.parametrize(
    "design", [{}, {"clusters": np.arange(60) // 3}, {"blocks": 4}, {"strata": X > 1}]
)
def test_a_plain_function_gets_the_resamples_that_a_traced_one_would(design):
    on_host = jb.bootstrap(0, X, lambda x: np.log(x).mean(), 300, **design)
    assert_same(on_host, jb.bootstrap(0, X, log_mean, 300, **design))
    assert "on the host" in str(on_host.summary())


def log_mean(x):
    return jnp.log(x).mean()


@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
def test_sample_weight_makes_scikit_learns_metrics_weighted(resample):
    users = np.arange(60) ** 2 // 200
    found = resample(0, (X, Y), metrics.mean_absolute_error, 200, clusters=users)
    assert_same(found, resample(0, abs(X - Y), np.mean, 200, clusters=users))


def test_a_function_that_writes_into_its_argument_spoils_nothing():
    def sorts(x, weights):
        value = np.average(x, weights=weights)
        x.sort()
        weights[:] = 0
        return value

    np.testing.assert_allclose(
        *(jb.bootstrap(0, X, f, 50).replicates for f in (sorts, np.mean)), 1e-5
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_only_under_the_wrapper_does_a_frame_stay_one(convert):
    def mean_of_b(frame):
        assert type(frame) is type(table)
        return np.asarray(frame["x"])[np.asarray(frame["kind"]) == "b"].mean()

    table = convert(FRAME)
    expected = jb.bootstrap(0, (X, FRAME.kind.to_numpy() == "b"), lambda x, b: x[b].mean(), 100)
    assert_same(jb.bootstrap(0, table, jb.on_host(mean_of_b), 100), expected)
    for data in table, convert(FRAME[["x", "y"]]):
        with pytest.raises((TypeError, IndexError), match=r"jb\.on_host"):
            jb.bootstrap(0, data, lambda frame: frame["x"].mean())


@pytest.mark.slow
def test_a_formula_keeps_its_labels_by_group_and_with_gaps():
    @jb.on_host
    def fit(frame):
        return smf.ols("y ~ x", frame).fit().params

    frame = FRAME.assign(x=FRAME.x.mask(np.arange(60) == 0))
    with pytest.raises(ValueError, match="missing values"):
        jb.bootstrap(0, frame, fit)
    result = jb.bootstrap(0, frame, fit, 40, by=frame.kind, nan_policy="omit")
    assert result.summary(method="normal").labels[:2] == ["a: Intercept", "a: x"]
    np.testing.assert_allclose(
        result.estimate, frame.dropna().groupby("kind").apply(fit, include_groups=False)
    )


def test_its_own_exception_arrives_and_what_cannot_be_done_is_refused():
    def fragile(x):
        return 1 // int(np.unique(x).size == 60)

    with pytest.raises(ZeroDivisionError):
        jb.bootstrap(0, X, fragile)
    with pytest.raises(ValueError, match=r"shapes .* on a resample"):
        jb.bootstrap(0, X, np.unique)
    result = jb.compare(0, X, Y, jb.on_host(np.mean), num_resamples=50)
    with pytest.raises(ValueError, match="no permutation test"):
        result.p_value(method="permutation")
    with pytest.raises(ValueError, match="cannot use a mesh"):
        jb.bootstrap(0, X, jb.on_host(np.mean), mesh=jax.make_mesh((1,), ("a",)))


@pytest.mark.slow
def test_under_jit_it_needs_the_wrapper():
    def run(statistic, x):
        return jb.bootstrap(0, (x, Y), statistic, 100).interval()

    metric = metrics.mean_absolute_error
    np.testing.assert_allclose(
        jax.jit(run, static_argnums=0)(jb.on_host(metric), X), run(metric, X), 1e-3
    )
    with pytest.raises(TypeError, match=r"jb\.on_host"):
        jax.jit(run, static_argnums=0)(lambda x, y: np.log(x).mean(), X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_a_class_that_was_not_drawn_does_not_count_in_a_macro_average():
    truth = np.append([3, 3], np.arange(58) % 3)
    pair = truth, np.where(np.arange(60) % 5 == 2, (truth + 1) % 3, truth)
    macro = partial(metrics.f1_score, average="macro")
    expected = jb.bootstrap(0, pair, lambda a, b: macro(a, b), 60).replicates
    np.testing.assert_allclose(jb.bootstrap(0, pair, macro, 60).replicates, expected)
    traced = jax.jit(lambda pair: jb.bootstrap(0, pair, jb.on_host(macro, like=0.0), 60).replicates)
    np.testing.assert_allclose(traced(pair), expected, rtol=1e-5)

    # These need every class, the first to run and the second to keep its shape.
    chances = np.random.default_rng(0).dirichlet(np.ones(4), 60)
    assert jb.bootstrap(0, (truth, chances), metrics.log_loss, 60).num_undefined == 0
    assert jb.bootstrap(0, (truth, truth), metrics.confusion_matrix, 60).estimate.shape == (4, 4)


@pytest.mark.parametrize(
    ("statistic", "fields"),
    [
        (stats.pearsonr, ["statistic", "pvalue"]),
        (
            stats.linregress,
            ["slope", "intercept", "rvalue", "pvalue", "stderr", "intercept_stderr"],
        ),
    ],
)
def test_a_result_of_scipy_gives_its_numeric_fields_by_name(statistic, fields):
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    result = jb.bootstrap(0, (x, x / 5 + y), statistic, 20)
    assert result.summary(method="percentile").labels == fields
    counts = np.asarray(jb.weights.multinomial(0, 40, 1))[0]
    first = statistic(x.repeat(counts), (x / 5 + y).repeat(counts))
    for field in fields:
        assert getattr(result.estimate, field) == pytest.approx(
            getattr(statistic(x, x / 5 + y), field)
        )
        assert result.replicates[field][0] == pytest.approx(getattr(first, field))
    traced = jax.jit(lambda y: jb.bootstrap(0, (x, y), jb.on_host(statistic), 20).replicates)
    np.testing.assert_allclose(
        traced(x / 5 + y)[fields[0]], result.replicates[fields[0]], atol=1e-5
    )


def test_an_optimiser_s_result_loses_its_message():
    x = np.random.default_rng(0).normal(size=30)

    def centre(x):
        return optimize.minimize_scalar(lambda m: np.sum((x - m) ** 2))

    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        result = jb.bootstrap(0, x, centre, 20)
    assert "message" not in result.estimate
    np.testing.assert_allclose(
        result.replicates.x, jb.bootstrap(0, x, np.mean, 20).replicates, atol=1e-6
    )
