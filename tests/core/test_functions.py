"""A user's function is checked against plain calls, and its own memory sizes the tiles."""

import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from support import IMPURE

import jaxboot as jb
from jaxboot._core.functions.footprint import Footprint

X = np.random.default_rng(0).lognormal(size=41)
refused = pytest.raises(TypeError, match="faithfully")
SHORT = {"num_chains": 8, "num_samples": 10, "num_warmup": 100}
pytestmark = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")


def runs_on_the_host(result):
    return "on the host" in repr(result).partition("\n")[0]


def sorts_numpys_copy(x):
    y = np.array(x)
    y.sort()
    return y[len(y) // 2]


@pytest.mark.parametrize("name", IMPURE)
@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_a_statistic_that_a_trace_would_change_runs_on_the_host(name, convert):
    x = convert(X)
    np.random.seed(0)
    result = jb.bootstrap(0, x, IMPURE[name], 20)
    assert runs_on_the_host(result)
    if name != "draws":
        resamples = (X.repeat(counts) for counts in np.asarray(jb.weights.multinomial(0, 41, 20)))
        np.testing.assert_allclose(result.replicates, [*map(IMPURE[name], resamples)], 1e-5)
    weighted = jb.bayesian_bootstrap(0, x, lambda x, weights: IMPURE[name](x * weights), 20)
    assert runs_on_the_host(weighted)
    np.testing.assert_array_equal(x, convert(X))


def test_one_rule_serves_every_way_to_sort_a_copy():
    forms = sorts_numpys_copy, IMPURE["sorts a copy"]
    np.testing.assert_array_equal(*(jb.bootstrap(0, X, f, 20).replicates for f in forms))
    table = jb.bootstrap(0, X[:39].reshape(13, 3), num_resamples=20)
    for middle in forms:
        np.testing.assert_allclose(table.map(middle).replicates, np.median(table.replicates, 1))


def test_a_sample_that_hides_the_fault_does_not_clear_the_function():
    def middle(x):
        return IMPURE["sorts a copy"](x)

    assert not runs_on_the_host(jb.bootstrap(0, np.ones(41), middle, 10))
    assert runs_on_the_host(jb.bootstrap(0, np.arange(41) < 4, middle, 10))


def test_a_function_is_called_directly_once_and_not_for_each_shape():
    calls, noise = [], [0]

    def statistic(x):
        calls.append(isinstance(x, np.ndarray))
        return x.mean() + (np.random.normal() if noise[0] else 0)

    jb.bootstrap(0, X, statistic, 10)
    assert any(calls)
    calls.clear()
    jb.bootstrap(0, X[:20], statistic, 10).interval()
    assert not any(calls)
    noise[0] = 1
    assert runs_on_the_host(jb.bootstrap(0, X, statistic, 10))


POWER = 1


def helper(x):
    return np.mean(np.asarray(x) ** POWER)


@pytest.mark.parametrize("mean", [jnp.mean, lambda v: np.asarray(v).mean()], ids=["traced", "host"])
def test_a_result_keeps_the_function_that_it_was_made_with(mean):
    results = [jb.bootstrap(0, X, lambda v: mean(v**k) * k, 300) for k in (1, 5)]  # noqa: B023
    for result, k in zip(results, (1, 5), strict=True):
        expected = jb.bootstrap(0, k * X**k, np.mean, 300).interval(method="bca")
        np.testing.assert_allclose(result.interval(method="bca"), expected, 1e-4)


def test_it_keeps_a_changed_attribute_array_and_helper_too(monkeypatch):
    settings, powers = SimpleNamespace(scale=1.0), np.ones(1)
    traced = jb.bootstrap(0, X, lambda v: jnp.mean(v**powers) * settings.scale, 300)
    on_host = jb.bootstrap(0, X, lambda v: helper(v), 300)
    loss = jb.stats.m_estimator(lambda mu, v: (v * settings.scale - mu) ** 2, 0.0)
    fitted = jb.bootstrap(0, X, loss, 300)
    settings.scale, powers[0] = 5.0, 3
    monkeypatch.setitem(globals(), "POWER", 3)
    expected = jb.bootstrap(0, X, np.mean, 300).interval(method="bca")
    for result in traced, on_host, fitted:
        np.testing.assert_allclose(result.interval(method="bca"), expected, 1e-4)
    with pytest.raises(ValueError, match="has changed"):
        traced.interval(method="studentized")


def test_a_host_function_whose_object_was_changed_in_place_is_refused():
    settings = {"scale": 1.0}
    result = jb.bootstrap(0, X, lambda v: np.asarray(v).mean() * settings["scale"], 300)
    settings["scale"] = 5.0
    with pytest.raises(ValueError, match="has changed"):
        result.interval()


def squared(v):
    return np.asarray(v) ** 2


def test_a_host_function_keeps_what_a_query_names_and_its_helpers_identity():
    factors = {squared: 3}

    def statistic(v):
        return factors[squared] * pd.DataFrame({"v": squared(v)}).eval("v * @POWER").mean()

    expected = jb.bootstrap(0, 3 * X**2, np.mean, 50).interval(method="bca")
    np.testing.assert_allclose(
        jb.bootstrap(0, X, statistic, 50).interval(method="bca"), expected, 1e-4
    )


def mean_power(v):
    return jnp.mean(v**POWER)


def test_a_loaded_result_leaves_no_program_for_other_calls(monkeypatch):
    loaded = pickle.loads(pickle.dumps(jb.bootstrap(0, X, mean_power, 300)))
    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "POWER", 3)
        with pytest.raises(ValueError, match="has changed"):
            loaded.interval()
    assert jb.bootstrap(0, X, mean_power, 300).estimate == pytest.approx(X.mean())


def test_a_function_that_renames_its_outputs_is_not_taken_for_the_same():
    name = "first"

    def statistic(v):
        return {name: v.mean()}

    assert list(jb.bootstrap(0, X, statistic, 10).estimate) == ["first"]
    name = "second"
    assert list(jb.bootstrap(0, X, statistic, 10).estimate) == ["second"]


def centres_in_place(x):
    x -= x.mean()
    return (x**3).mean()


def normalises_in_place(x, weights):
    weights /= weights.sum()
    return weights @ x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "x"),
    [
        (centres_in_place, X),
        (normalises_in_place, X),
        (lambda x: x.at[0].set(0).mean(), X),
        (lambda x: x.sort()[3], X),
        (lambda x: x[x[:, 0].argsort()[:20], 1].mean(), np.column_stack([X > 1, X]).repeat(9, 0)),
        (lambda x: (x - x.mean()).sum(), X),
        (lambda x: (x * x).mean() - x.mean() ** 2, jnp.asarray(X + 1000)),
        (lambda x: jnp.log(x.min() - 0.2), X),
    ],
)
def test_jax_idioms_and_rounding_are_not_taken_for_impurity(statistic, x):
    assert not runs_on_the_host(jb.bootstrap(0, x, statistic, 10))


def test_a_step_at_tied_values_is_no_excuse():
    def share_below(x):
        try:
            return stats.percentileofscore(x, 3) / 100
        except TypeError:
            return (x < 3).mean()

    assert runs_on_the_host(jb.bootstrap(0, [1, 2, 3, 3, 3, 4, 5, 3] * 10, share_below, 10))


@pytest.mark.slow
def test_a_model_and_a_prediction_may_use_jaxs_own_idioms():
    def model(groups):
        effects = numpyro.sample("effects", dist.Normal().expand([3]))
        effects += numpyro.sample("common", dist.Normal())
        numpyro.sample("y", dist.Normal(effects[jnp.asarray(groups)]), obs=X[:4])

    groups = np.array([0, 1, 2, 2])
    chains = jb.metropolis(0, model, args=(groups,), **SHORT)
    assert chains.predict(model, groups, key=0).draws["y"].shape == (80, 4)
    largest = chains.predict(
        lambda p: (p["effects"][jnp.argmax(p["effects"])], p["effects"].sort())
    )
    np.testing.assert_array_equal(largest.draws[0], largest.draws[1][:, -1])


def hides_its_prior(mu, y):
    try:
        prior = stats.laplace.logpdf(mu)
    except TypeError:
        prior = 0
    return prior - ((y - mu) ** 2).sum() / 2


def hides_everything(mu, y):
    try:
        return stats.norm.logpdf(y, mu).sum()
    except TypeError:
        return -np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    "density",
    [
        hides_its_prior,
        hides_everything,
        lambda mu, y: -((mu - IMPURE["sorts a copy"](y[:31])) ** 2),
    ],
)
def test_such_a_density_runs_on_the_host(density):
    chains = jb.metropolis(0, density, 0.0, (X,), **SHORT)
    for run in chains, jb.metropolis(0, density, resume=chains, num_samples=10):
        assert "on the host" in repr(run)
        expected = [density(mu, X) for mu in run.samples[0]]
        np.testing.assert_allclose(run.log_density[0], expected)


@pytest.mark.slow
def test_a_density_that_draws_is_refused_and_a_prediction_that_draws_is_run():
    with pytest.raises(TypeError, match="another answer each time"):
        jb.metropolis(0, lambda mu, y: -((mu - IMPURE["draws"](y)) ** 2), 0.0, (X,), **SHORT)
    chains = jb.metropolis(0, lambda x: -x * x, 0.0, **SHORT)
    assert len(np.unique(chains.predict(lambda x: 0 * x + np.random.normal()).draws)) == 80


@pytest.mark.slow
def test_what_has_no_form_on_the_host_is_refused():
    def model():
        numpyro.sample("mu", dist.Normal(np.random.normal()))

    def environment(key, step):
        return jb.bandits.Outcome(np.random.random(2) < 1e-6, np.full(2, 1e-6))

    for attempt in (
        lambda: jb.metropolis(0, model, **SHORT),
        lambda: jb.bootstrap(
            0, X, jb.stats.m_estimator(lambda m, x: (x - m - np.random.normal()) ** 2, 0.0)
        ),
        lambda: jb.bandits.simulate(0, jb.bandits.Thompson(2), environment, 10),
        lambda: jb.bandits.Histogram(
            2, statistic=lambda x, weights: IMPURE["hides SciPy"](weights)
        ),
    ):
        with refused:
            attempt()


def pairwise(x):
    return jnp.median(jnp.abs(x[:, None] - x[None]))


def mebibytes(function, *arguments):
    return (
        jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 2**20
    )


def model_with_a_costly_site(x):
    mu = numpyro.sample("mu", dist.Normal())
    numpyro.deterministic("spread", pairwise(mu * x))


@pytest.mark.parametrize(
    "run",
    [
        lambda x: jb.bootstrap(0, x, pairwise).interval(),
        lambda x: jb.bootstrap(0, x, pairwise).interval(method="studentized"),
        lambda x: jb.bayesian_bootstrap(0, x, lambda x, weights: pairwise(x * weights)).replicates,
        lambda x: jb.metropolis(0, lambda mu: -pairwise(mu * x), 1.0).samples,
        lambda x: jb.metropolis(0, model_with_a_costly_site, args=(x,)).samples,
        lambda x: jb.metropolis(0, lambda mu: -mu * mu, 1.0).predict(lambda mu: pairwise(mu * x)),
    ],
    ids=["plain", "studentized", "weighted", "density", "deterministic", "predict"],
)
@pytest.mark.slow
def test_an_n_by_n_temporary_is_not_multiplied_by_a_tile(run):
    assert mebibytes(run, jnp.zeros(2000)) < 256


@pytest.mark.slow
def test_tiles_of_chains_and_draws_change_no_result(monkeypatch):
    def run():
        chains = jb.metropolis(0, lambda mu: -((mu - X) ** 2).sum(), 0.0, **SHORT)
        return chains.samples, chains.predict(lambda mu: mu * X).draws

    expected = run()
    monkeypatch.setattr(Footprint, "calls_at_once", lambda *_: 3)
    for tiled, whole in zip(run(), expected, strict=True):
        np.testing.assert_allclose(tiled, whole, 1e-3)
