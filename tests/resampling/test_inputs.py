import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxboot as jb
from jaxboot._core.execution import runner

VALUES = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "empty"),
        ([5], "at least 2 rows"),
        (5.0, "single number"),
        ([1, np.nan, 3], "missing.*first in row 1"),
        ([1, None, 3], "missing"),
        ([1, -np.inf, 3], "infinite"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "masked"),
        (pd.Series([1, pd.NA, 3], dtype="Int64"), "missing"),
        (pd.Series([True, pd.NA, False], dtype="boolean"), "missing"),
        (pl.Series([1, None, 3]), "missing"),
        (["1", "2"], "strings"),
        (pd.DataFrame({"x": [1, 2], "name": ["a", "b"]}), r"data\['name'\].*strings"),
        (pd.DataFrame({"won": [True, False], "spend": [1, np.nan]}), "row 1, column 'spend'"),
        (pl.DataFrame({"x": [1.0, 2.0], "spend": [np.inf, 1]}), "infinite.*row 0, column 'spend'"),
        ({"x": [1, 2], "y": [1, None]}, r"row 1 of data\['y'\]"),
        ([1j, 2], "complex"),
        ([[1, 2], [3]], "unequal lengths"),
        (([1, 2, 3], [1, 2]), "equal lengths"),
        (([1, 2], [3, 4]), "got 2 arrays"),
        ({"x": [1, 2]}, "not a dict"),
    ],
)
def test_bad_data_is_refused_with_the_cause(data, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.bootstrap(0, data)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_resamples": 0}, "num_resamples must be at least"),
        ({"num_resamples": 2.5}, "whole number"),
        ({"num_resamples": 1e12}, "too large"),
        ({"num_resamples": 2e9}, "too large to hold"),
        ({"nan_policy": "drop"}, "nan_policy"),
        ({"dtype": np.float16}, "dtype"),
        ({"statistic": "mean"}, "must be a function"),
        ({"statistic": jb.stats.quantile}, "its level"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.bootstrap(0, VALUES, **options)


def test_a_level_in_percent_is_refused():
    with pytest.raises(ValueError, match=r"write 0\.95"):
        jb.bootstrap(0, VALUES).interval(95)


def test_the_bayesian_bootstrap_shows_a_plain_function_the_weighted_form():
    with pytest.raises(TypeError, match=r"def statistic\(x, weights\)"):
        jb.bayesian_bootstrap(0, VALUES, jnp.max)


@pytest.mark.parametrize(
    "data",
    [
        tuple(VALUES),
        np.array(VALUES, np.uint8),
        np.array(VALUES, np.float16),
        np.array(VALUES, ">f8"),
        np.array(VALUES, object),
        np.repeat(VALUES, 2)[::2],
        np.ma.array(VALUES),
        pd.Series(VALUES, index=range(8, 0, -1), dtype="Int64"),
        pl.Series(VALUES),
    ],
)
@pytest.mark.parametrize("statistic", [np.var, np.median, jnp.ptp])
def test_data_as_users_hold_it_equals_a_clean_array(data, statistic):
    replicates = jb.bootstrap(0, data, statistic, 100).replicates
    assert (type(replicates), replicates.dtype) == (np.ndarray, np.float64)
    clean = jb.bootstrap(0, np.array(VALUES, float), statistic, 100).replicates
    np.testing.assert_array_equal(replicates, clean)


def test_pandas_rows_that_pair_in_two_ways_are_refused():
    x = pd.Series(VALUES)
    with pytest.raises(ValueError, match=r"data\[0\] and data\[1\].*different orders"):
        jb.bootstrap(0, (x, x.sort_values()), jb.stats.correlation)
    with pytest.raises(ValueError, match="data and clusters"):
        jb.bootstrap(0, x, clusters=x[::-1])
    # As with a test split and its predictions, unrelated labels leave only the position.
    assert jb.stats.correlation(x, pd.Series(VALUES, range(4, 12))) == pytest.approx(1)
    by_user = pd.Series(VALUES, pd.MultiIndex.from_product([["a", "b"], range(4)]))
    assert jb.stats.correlation(by_user, x) == pytest.approx(1)


def test_booleans_count_as_zero_and_one():
    hits = np.array(VALUES) > 2
    np.testing.assert_array_equal(
        jb.bootstrap(0, hits).replicates, jb.bootstrap(0, hits * 1.0).replicates
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
def test_jax_arrays_in_give_jax_arrays_out(dtype):
    result = jb.bootstrap(0, jnp.array(VALUES, dtype))
    for array in result.estimate, result.replicates, result.standard_error, *result.interval():
        assert isinstance(array, jax.Array)
        assert array.dtype == jnp.float32
    np.testing.assert_allclose(result.replicates, jb.bootstrap(0, VALUES).replicates, 1e-6)


def test_omitted_rows_are_counted():
    x, y = [*VALUES, np.nan, 1], [*VALUES[::-1], 1, None]
    result = jb.bootstrap(0, (x, y), jb.stats.ratio, nan_policy="omit")
    clean = jb.bootstrap(0, (VALUES, VALUES[::-1]), jb.stats.ratio)
    np.testing.assert_array_equal(result.replicates, clean.replicates)
    assert result.num_omitted == 2
    assert "omitted: 2" in repr(result)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_column_names_label_the_summary(frame):
    result = jb.bootstrap(0, frame({"clicks": VALUES, "spend": np.square(VALUES) / 2}))
    table = result.summary(0.9).to_pandas()
    assert list(table.index) == ["clicks", "spend"]
    np.testing.assert_array_equal(table["low"], result.interval(0.9).low)
    assert "spend" in repr(result)


def test_progress_shows_on_a_terminal_and_not_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr(runner, "SECONDS_BEFORE_SHOWING", 0)
    jb.bootstrap(0, np.arange(1000), num_resamples=600_000)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jb.bootstrap(0, np.arange(1000), num_resamples=600_000)
    assert "resampling" in capsys.readouterr().err


def test_writing_into_a_result_cannot_change_later_intervals():
    result = pickle.loads(pickle.dumps(jb.bootstrap(0, np.column_stack([VALUES, VALUES]))))
    before = np.array(result.interval())
    for array in result.replicates, result.estimate, result.standard_error, result.num_undefined:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    for array in result.acceleration, *result.interval(), *result.summary().columns.values():
        array[0] = 1
    np.testing.assert_array_equal(result.interval(), before)
    with pytest.raises(ValueError, match="read-only"):
        jb.metropolis(0, lambda x: -x * x, 0.0).samples.sort()


def test_a_choice_may_be_in_either_case():
    result = jb.compare(0, VALUES, [*VALUES, None], effect="Ratio", nan_policy="OMIT")
    assert result.estimate == 1
    assert result.p_value(1.5, "Less", "BCa") == result.p_value(1.5, "less", "bca")
    assert result.interval(0.9, "BCa", "Less") == result.interval(0.9, "bca", "less")
    assert jb.weights.Blocks(2, "Moving") == jb.weights.Blocks(2, "moving")


@pytest.mark.parametrize(
    "use",
    [
        lambda p: jb.bandits.evaluate(0, np.arange(200), p, 1.0, 9).ips.estimate,
        lambda p: jb.bandits.evaluate(0, np.arange(200), 1.0, np.full(200, p), 9).ips.estimate,
        lambda p: jb.bandits.Bernoulli([p, 1 - p]).probabilities,
        lambda p: jb.bandits.Thompson(2, floor=p).floor,
        lambda p: jb.random.binomial(0, 9, p),
        lambda p: jb.stats.quantile(p)(VALUES),
    ],
)
def test_a_probability_may_miss_its_range_by_a_rounding(use):
    np.testing.assert_array_equal(use(1.0000001), use(1.0))
    with pytest.raises(ValueError, match=r"\[0, 1\], but holds 1.001"):
        use(1.001)


def test_so_may_a_traced_one():
    assert jax.jit(lambda p: jb.random.binomial(0, 9, p))(1.0000001) == 9
