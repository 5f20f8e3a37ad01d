from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, assert_frequencies, assert_standard_error, compilations, rewrite

import jaxboot as jb

RNG = np.random.default_rng(0)
# Rising levels give each chunk another centre and scale, and the first has no 1 in the last column.
X = np.column_stack(
    [1e7 + np.sort(RNG.lognormal(size=700)), RNG.normal(size=700), np.arange(700) > 500]
)
Y = RNG.gamma(2, size=700) + X[:, 1] ** 2
CUTS = [0, 1, 1, 203, 450, 700]


def streamed(accumulator, data, cuts=CUTS, first_row=0, ids=None):
    state = accumulator.init(0, first_row)
    for start, stop in pairwise(cuts):
        chunk = tuple(array[start:stop] for array in data)
        state = accumulator.update(state, chunk, ids=None if ids is None else ids[start:stop])
    return state


def assert_same(result, expected):
    np.testing.assert_allclose(result.estimate, expected.estimate, 1e-8)
    errors = np.abs(result.replicates - expected.replicates) / expected.standard_error
    assert errors.max() < 1e-3


@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (np.mean, (X[:, 0],)),
        (partial(np.std, ddof=1), (X,)),
        (jb.stats.covariance, (X, Y)),
        (jb.stats.correlation, (Y, X)),
        (jb.stats.ratio, (X, Y)),
        (jb.stats.ols, (np.column_stack([np.ones(700), X[:, 0] - 9.999e6, X[:, 1:]]), Y)),
    ],
)
def test_any_cut_and_any_merge_give_the_replicates_in_memory(statistic, data):
    accumulator = jb.Accumulator(statistic, 50)
    expected = jb.bayesian_bootstrap(0, data, statistic, 50)
    assert_same(accumulator.result(streamed(accumulator, data)), expected)
    shards = [
        streamed(accumulator, data, cuts, cuts[0]) for cuts in ([451, 700], [0, 205], [205, 451])
    ]
    assert_same(accumulator.result(accumulator.merge(*shards)), expected)


def test_a_chunk_longer_than_one_call():
    x, accumulator = RNG.normal(size=600_001), jb.Accumulator(num_resamples=20)
    result = accumulator.result(accumulator.update(accumulator.init(0), x))
    assert_same(result, jb.bayesian_bootstrap(0, x, num_resamples=20))


def test_the_classical_form_has_poisson_weights_and_says_so():
    accumulator = jb.Accumulator(num_resamples=200_000, bayesian=False)
    totals = accumulator.update(accumulator.init(0), [1.0]).opened()[1].sums[1:, 0, -1].astype(int)
    assert_frequencies(np.bincount(totals, minlength=14), stats.poisson(1).pmf(np.arange(14)))
    accumulator = jb.Accumulator(num_resamples=20_000, bayesian=False)
    result = accumulator.result(streamed(accumulator, (Y,)))
    assert_standard_error(result, Y.std() / np.sqrt(700))
    assert "Poisson" in str(result.summary())
    with pytest.raises(ValueError, match="streamed"):
        result.interval(method="bca")


@pytest.mark.parametrize("edge", [2**32, 2**34])
def test_rows_past_two_to_the_32(edge):
    accumulator = jb.Accumulator(num_resamples=50)
    first = edge - 301
    state = streamed(accumulator, (Y,), first_row=first)
    assert (state.num_rows, state.next_row) == (700, first + 700)
    assert_same(
        accumulator.result(state), accumulator.result(streamed(accumulator, (Y,), [0, 700], first))
    )
    wrapped, late = (
        accumulator.result(streamed(accumulator, (Y,), first_row=row)) for row in (0, edge)
    )
    assert np.abs(wrapped.replicates - late.replicates).min() > 0


@pytest.mark.parametrize(
    "label", [lambda n: n << 32, lambda n: n.astype(str)], ids=["64-bit", "string"]
)
def test_rows_of_one_id_share_a_weight_in_any_order_and_on_any_shard(label):
    accumulator, users = jb.Accumulator(num_resamples=20_000), np.arange(700) % 35
    y, order = Y + users, RNG.permutation(700)
    result = accumulator.result(streamed(accumulator, (y,), ids=label(users)))
    assert_standard_error(result, y.reshape(20, 35).mean(0).std() / np.sqrt(36))
    shards = [
        streamed(accumulator, (y[order],), cuts, ids=label(users[order]))
        for cuts in (CUTS[:4], CUTS[3:])
    ]
    assert_same(accumulator.result(accumulator.merge(*shards)), result)
    with pytest.raises(ValueError, match="overlap"):
        accumulator.merge(*shards, shards[1])


def test_omitted_rows_weigh_nothing():
    accumulator = jb.Accumulator(num_resamples=50, nan_policy="omit")
    present = np.arange(700) % 9 > 0
    result = accumulator.result(streamed(accumulator, (np.where(present, Y, np.nan),)))
    assert_same(result, jb.bayesian_bootstrap(0, Y, num_resamples=50, sample_weights=present))
    assert result.num_omitted == 78


def test_ragged_chunks_compile_nothing():
    accumulator = jb.Accumulator(num_resamples=50)
    streamed(accumulator, (Y,), [0, 9])
    with compilations() as compiled:
        streamed(accumulator, (Y,), [0, 30, 131, 140])
    assert not compiled


def test_mismatched_and_overlapping_shards_are_refused():
    accumulator = jb.Accumulator(num_resamples=50)
    table = pd.DataFrame({"a": Y[:9], "b": Y[9:18]})
    state = accumulator.update(accumulator.init(0), table)
    refusals = {
        "overlap": lambda: accumulator.merge(
            state, accumulator.update(accumulator.init(0, 8), table)
        ),
        "different keys": lambda: accumulator.merge(state, accumulator.init(1, 9)),
        "columns differ": lambda: accumulator.update(state, table[["b", "a"]]),
        "every chunk": lambda: accumulator.update(state, table, ids=np.arange(9)),
        "num_resamples": lambda: jb.Accumulator(num_resamples=51).merge(state),
        "missing": lambda: accumulator.update(state, table * np.nan),
        "weighted sums": lambda: jb.Accumulator(np.median),
    }
    for cause, attempt in refusals.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            attempt()


def test_save_load_and_go_on(tmp_path):
    accumulator, path = jb.Accumulator(jb.stats.correlation, 50), tmp_path / "state.npz"
    for cuts in [0], [0, 450]:
        accumulator.save(path, streamed(accumulator, (X, Y), cuts))
        state = accumulator.update(accumulator.load(path), (X[cuts[-1] :], Y[cuts[-1] :]))
        expected = accumulator.result(streamed(accumulator, (X, Y), [*cuts, 700]))
        np.testing.assert_array_equal(accumulator.result(state).replicates, expected.replicates)
    with pytest.raises(ValueError, match="kind Accumulator"):
        jb.bandits.Thompson(2).load(path)


def test_a_format_1_file_opens_whole():
    accumulator = jb.Accumulator(jb.stats.var, 50)
    state = accumulator.load(ROOT / "tests" / "fixtures" / "format_1_accumulator.npz")
    result = accumulator.result(accumulator.update(state, np.arange(100, 150)))
    assert_same(result, jb.bayesian_bootstrap(0, np.arange(150), np.var, 50))


def test_a_regressor_that_the_first_chunk_never_shows():
    data = np.column_stack([np.ones(700), (np.arange(700) >= 450) * 1e5 * Y[::-1]]), Y
    accumulator = jb.Accumulator(jb.stats.ols, 50)
    result = accumulator.result(streamed(accumulator, data, [0, 450, 700]))
    assert_same(result, jb.bayesian_bootstrap(0, data, jb.stats.ols, 50))


@pytest.mark.parametrize(
    "damage",
    [
        {"part_4": np.zeros((50, 1, 2))},
        {"part_4": np.full((51, 1, 2), np.nan)},
        {"part_2": np.zeros(3)},
        {"part_0": None},
        {f"part_{i}": None for i in range(5)},
        {"stream": None},
        {"stream": np.zeros(2, np.uint32)},
        {"fields": "{}"},
        {"fields": "{"},
    ],
)
def test_a_damaged_state_is_refused(damage, tmp_path):
    accumulator, path = jb.Accumulator(num_resamples=50), tmp_path / "state.npz"
    accumulator.save(path, streamed(accumulator, (Y,)))
    rewrite(path, **damage)
    with pytest.raises(ValueError, match="damaged"):
        accumulator.load(path)


@pytest.mark.parametrize("columns", [slice(None), 1, slice(1, 2)])
def test_a_total_with_gaps_holds_the_number_of_rows_fixed_alone_or_in_a_table(columns):
    x = np.column_stack([100 + Y, np.where(np.arange(700) % 5, 100 + Y, np.nan)])[:, columns]
    accumulator = jb.Accumulator(jb.stats.total, 5000, bayesian=False, nan_policy="omit")
    traced = jax.jit(accumulator.update)(accumulator.init(0, like=x), x)
    for result in (
        accumulator.result(streamed(accumulator, (x,))),
        accumulator.result(traced),
        jb.bootstrap(0, x, jb.stats.total, 5000, nan_policy="omit"),
    ):
        np.testing.assert_allclose(result.estimate, np.nansum(x, 0), 1e-6)
        np.testing.assert_array_equal(result.num_omitted, np.isnan(x).sum(0))
        assert_standard_error(result, np.nan_to_num(x).std(0) * 700**0.5)
        assert np.all(np.ptp(result.interval(), axis=0) < 4.2 * result.standard_error)


def test_a_survey_total_omits_a_row_with_neither_value_nor_weight():
    y, weights = [1.0, 2, np.nan, 4], [10.0, 20, np.nan, 5]
    total = partial(jb.bootstrap, 0, statistic=jb.stats.total, nan_policy="omit")
    assert total(y, sample_weights=weights).estimate == pytest.approx(70)
    groups = total(y * 2, sample_weights=weights * 2, by=np.arange(8) // 4)
    np.testing.assert_allclose(groups.estimate, 70)
    for data in np.append(y, [np.nan] * 3 + [1]), np.c_[[*y, np.nan, np.nan, np.nan, 1], 1 + Y[:8]]:
        with pytest.warns(jb.ReliabilityWarning, match="NaN"):
            lacking = total(data, by=np.arange(8) // 4)
        np.testing.assert_allclose(lacking.estimate.reshape(2, -1)[:, 0], [7, np.nan])


def test_traced_data_takes_a_concrete_mask_and_groups():
    accumulator = jb.Accumulator(num_resamples=50, num_groups=2)
    options = {"where": np.arange(10) < 8, "by": np.arange(10) % 2}
    state = jax.jit(lambda x: accumulator.update(accumulator.init(0), x, **options))(Y[:10])
    np.testing.assert_allclose(
        accumulator.result(state).estimate, Y[:8].reshape(4, 2).mean(0), 1e-6
    )


def test_labels_that_are_numpy_numbers_can_be_saved(tmp_path):
    accumulator = jb.Accumulator(num_resamples=50)
    state = accumulator.update(accumulator.init(0), Y[:6], by=list(np.arange(6) % 2))
    accumulator.save(tmp_path / "state", state)
    assert accumulator.result(accumulator.load(tmp_path / "state")).groups == [0, 1]


@pytest.mark.parametrize("effect", ["difference", "lift"])
def test_streamed_groups_that_share_their_ids_are_compared_as_pairs(effect):
    rng, users, arms = np.random.default_rng(0), np.arange(400) // 2, np.arange(400) % 2
    y = rng.normal(100, 10, 200)[users] + rng.normal(0.1 * arms, 0.1)
    expected = jb.bayesian_bootstrap(0, y, by=arms, clusters=users).against(0, effect=effect)
    accumulator = jb.Accumulator(num_resamples=10_000)
    result = accumulator.result(accumulator.update(accumulator.init(0), y, ids=users, by=arms))

    def interval(result):
        return result.against(0, effect=effect).interval()

    for found in interval(result), jax.jit(interval)(result):
        np.testing.assert_allclose(
            found, expected.interval(), atol=0.2 * expected.standard_error[0]
        )


def test_a_streamed_metric_of_one_row_is_nan_and_cannot_win():
    table, arms = np.random.default_rng(0).normal(size=(300, 2)), np.arange(300) // 100
    table[200:, 1] = np.nan
    table[200, 1] = 9
    accumulator = jb.Accumulator(nan_policy="omit")
    with pytest.warns(jb.ReliabilityWarning, match="a column has under 2 rows.*NaN: 2"):
        result = accumulator.result(accumulator.update(accumulator.init(0), table, by=arms))
    np.testing.assert_array_equal(np.isnan(result.estimate), [[0, 0], [0, 0], [0, 1]])
    assert result.best().probability[:2, 1].sum() == pytest.approx(1)
