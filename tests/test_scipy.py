import inspect

import numpy as np
import pytest
from scipy import stats
from support import IMPURE, assert_same_law

import jaxboot as jb

RNG = np.random.default_rng(0)
A, B, CUBE = RNG.lognormal(size=30), RNG.lognormal(size=17), RNG.normal(size=(2, 30, 3))


def difference(a, b, axis):
    return np.mean(a, axis=axis) - np.mean(b, axis=axis)


CALLS = {
    "mean": ((A,), np.mean, {}),
    "one-sided": ([list(A)], np.std, {"alternative": "less", "method": "basic", "batch": 500}),
    "axis": ((CUBE,), np.var, {"axis": 1, "confidence_level": 0.8}),
    "two samples": ((A, B), difference, {}),
    "broadcast": ((CUBE[0].T, B), difference, {"axis": -1}),
    "paired": ((A, A[::-1] + A), lambda a, b: (a * b).mean(), {"paired": True}),
    "not vectorized": ((CUBE[0],), lambda x: x.mean() ** 3, {"method": "percentile"}),
    "vector": ((CUBE[0],), lambda x, axis: [x.mean(axis), x.std(axis)], {}),
}


def test_the_signature_is_scipys():
    ours, theirs = (inspect.signature(f).parameters for f in (jb.scipy.bootstrap, stats.bootstrap))
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)


@pytest.mark.parametrize("name", CALLS)
def test_results_match_scipy(name):
    data, statistic, options = CALLS[name]

    def as_array(*samples, **keywords):
        return np.asarray(statistic(*samples, **keywords))

    scipy_statistic = as_array if name == "vector" else statistic
    options = options | ({"vectorized": True} if name == "vector" else {})
    ours = jb.scipy.bootstrap(data, statistic, rng=0, **options)
    theirs = stats.bootstrap(data, scipy_statistic, rng=0, **options)
    assert ours.bootstrap_distribution.shape == theirs.bootstrap_distribution.shape
    assert_same_law(*(r.bootstrap_distribution.reshape(-1, 9999)[-1] for r in (ours, theirs)))
    same = stats.bootstrap(data, scipy_statistic, n_resamples=0, bootstrap_result=ours, **options)
    np.testing.assert_allclose(ours.standard_error, same.standard_error)
    margin = 0.02 * np.max(ours.standard_error)
    np.testing.assert_allclose(ours.confidence_interval, same.confidence_interval, atol=margin)


def test_an_earlier_result_is_reused_and_extended_with_new_resamples():
    first = jb.scipy.bootstrap((A,), np.mean, n_resamples=500, rng=0)
    again = jb.scipy.bootstrap((A,), np.mean, n_resamples=0, bootstrap_result=first)
    np.testing.assert_allclose(again.confidence_interval, first.confidence_interval)
    more = jb.scipy.bootstrap((A,), np.mean, n_resamples=500, bootstrap_result=first, rng=0)
    old, new = np.split(more.bootstrap_distribution, 2)
    np.testing.assert_allclose(old, first.bootstrap_distribution)
    assert abs(np.corrcoef(old, new)[0, 1]) < 0.2


def test_a_generator_is_advanced():
    rng = np.random.default_rng(0)
    a, b = (jb.scipy.bootstrap((A,), np.mean, rng=rng).standard_error for _ in range(2))
    assert a != b
    assert (
        a == jb.scipy.bootstrap((A,), np.mean, random_state=np.random.default_rng(0)).standard_error
    )


@pytest.mark.parametrize(
    ("x", "statistic"), [(A, lambda x: np.percentile(x, 30)), (np.append(A, np.nan), np.nanmean)]
)
def test_what_jax_cannot_run_goes_to_scipy(x, statistic):
    with pytest.warns(jb.scipy.FallbackWarning, match="run by SciPy"):
        ours = jb.scipy.bootstrap((x,), statistic, n_resamples=99, rng=0)
    assert (
        ours.confidence_interval
        == stats.bootstrap((x,), statistic, n_resamples=99, rng=0).confidence_interval
    )


def test_bad_calls_raise_value_errors_as_in_scipy():
    for data, options in (
        ((A[:1],), {}),
        (A, {}),
        ((A, B), {"paired": True}),
        ((A,), {"method": "t"}),
    ):
        with pytest.raises(ValueError):
            jb.scipy.bootstrap(data, np.mean, **options)


@pytest.mark.parametrize("name", IMPURE)
def test_a_statistic_that_a_trace_would_change_gets_scipys_answer(name):
    np.random.seed(0)
    with pytest.warns(jb.scipy.FallbackWarning, match="faithfully"):
        ours = jb.scipy.bootstrap((A.copy(),), IMPURE[name], n_resamples=99)
    np.random.seed(0)
    theirs = stats.bootstrap((A.copy(),), IMPURE[name], n_resamples=99)
    assert ours.confidence_interval == theirs.confidence_interval


@pytest.mark.parametrize("other", [B > 1, (B > 1).astype(np.uint8), B])
def test_a_boolean_sample_beside_another_with_bca(other):
    data = A > 1, other
    ours = jb.scipy.bootstrap(data, difference, rng=0)
    # SciPy counts a tie only if it is one to the last bit.
    estimate, draws = difference(*data, axis=0), ours.bootstrap_distribution
    draws[np.isclose(draws, estimate)] = estimate
    same = stats.bootstrap(data, difference, n_resamples=0, bootstrap_result=ours)
    np.testing.assert_allclose(ours.confidence_interval, same.confidence_interval, atol=0.01)


@pytest.mark.filterwarnings("ignore::jaxboot.scipy.FallbackWarning")
@pytest.mark.parametrize("statistic", [np.mean, lambda x: np.percentile(x, 30)])
def test_seeds_mean_what_they_do_in_scipy(statistic):
    def draws(**seed):
        return jb.scipy.bootstrap((A,), statistic, n_resamples=99, **seed).bootstrap_distribution

    np.random.seed(0)
    expected = draws()
    assert (draws() != expected).any()
    for seed in 0, np.int64(0), np.random.RandomState(0):
        np.testing.assert_array_equal(draws(random_state=seed), expected)
    np.testing.assert_array_equal(draws(rng=0), draws(rng=np.random.default_rng(0)))


@pytest.mark.parametrize(
    "statistic", [np.mean, lambda x: x.max() - x.mean(), lambda x: (x > 1).mean()]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_results_have_scipys_type_and_can_be_written_to(statistic, dtype):
    ours, theirs = (
        run((A.astype(dtype),), statistic, n_resamples=99, method="basic", rng=0)
        for run in (jb.scipy.bootstrap, stats.bootstrap)
    )
    assert ours.bootstrap_distribution.dtype == theirs.bootstrap_distribution.dtype
    assert type(ours.standard_error) is type(theirs.standard_error)
    assert type(ours.confidence_interval.low) is type(theirs.confidence_interval.low)
    ours.bootstrap_distribution.sort()


def test_float32_values_that_tie_with_a_threshold_compare_as_in_scipy():
    data, share = (np.float32([0.1, 0.1, 0.1, 0.2] * 20),), lambda x: (x > 0.1).mean()
    with pytest.warns(jb.scipy.FallbackWarning, match="float64"):
        ours = jb.scipy.bootstrap(data, share, rng=0)
    assert ours.confidence_interval == stats.bootstrap(data, share, rng=0).confidence_interval


def test_scipy_s_warning_of_degenerate_data_can_be_caught():
    for category in stats.DegenerateDataWarning, jb.ReliabilityWarning:
        with pytest.warns(category, match="degenerate"):
            jb.scipy.bootstrap((np.ones(9),), np.mean, rng=0)


@pytest.mark.parametrize("method", ["percentile", "basic"])
@pytest.mark.parametrize("level", [0, 1])
def test_a_confidence_level_of_0_or_1_is_as_in_scipy(level, method):
    result = jb.scipy.bootstrap((A,), np.mean, confidence_level=level, method=method, rng=0)
    ends = np.quantile(result.bootstrap_distribution, [0.5 - level / 2, 0.5 + level / 2])
    expected = ends if method == "percentile" else 2 * A.mean() - ends[::-1]
    np.testing.assert_allclose(result.confidence_interval, expected)
    assert result.bootstrap_distribution.shape == (9999,)
