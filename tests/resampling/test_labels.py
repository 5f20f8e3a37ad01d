"""Labelled inputs meet labelled results by name, and labels keep their own order and kind."""

import datetime
from zoneinfo import ZoneInfo

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxboot as jb

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal([1, 2, 3], size=(120, 3)), columns=["a", "b", "c"])
ARM = pd.Series(np.tile(["x", "y", "z"], 40), name="arm")
SIDE = pd.Series(np.repeat([7, 5], 60), name="side")


def question(bayesian, *data, **options):
    """Return a result, and its answer as a function of a threshold."""
    result = (jb.bayesian_bootstrap if bayesian else jb.bootstrap)(0, *data, **options)
    return result, (lambda x: result.probability(above=x)) if bayesian else result.p_value


@pytest.mark.parametrize("bayesian", [False, True])
def test_a_threshold_is_matched_to_the_columns_by_name(bayesian):
    _, ask = question(bayesian, FRAME)
    values = FRAME.mean() + np.array([0.1, -0.05, 0])
    backwards = values[::-1]
    row = backwards.to_frame().T
    more = pd.concat([pd.Series({"other": 9.0}), backwards])
    for form in backwards, dict(backwards), row, pl.from_pandas(row), pa.table(row), more:
        np.testing.assert_array_equal(ask(form), ask(values.to_numpy()))
    np.testing.assert_array_equal(ask(values.reset_index(drop=True)), ask(values.to_numpy()))
    for wrong in values.rename({"a": "d"}), values[["b"]], {"a": 1, "b": 2}:
        with pytest.raises(ValueError, match=r"is labelled .* needs each of the result's labels"):
            ask(wrong)


@pytest.mark.parametrize("bayesian", [False, True])
def test_a_threshold_is_matched_to_the_groups_by_name(bayesian):
    result, ask = question(bayesian, FRAME, by=ARM)
    table = FRAME.groupby(ARM).mean() + RNG.normal(0, 0.1, (3, 3))
    shuffled = table.iloc[[2, 0, 1], [1, 2, 0]]
    stacked = pd.Series(table.to_numpy().ravel(), result.summary().to_pandas().index)
    for form in shuffled, shuffled.reset_index(), pl.from_pandas(shuffled.reset_index()):
        np.testing.assert_array_equal(ask(form), ask(table.to_numpy()))
    np.testing.assert_array_equal(ask(stacked[::-1]), ask(table.to_numpy()))
    # There are as many groups as columns, so only the labels tell which way a Series runs.
    np.testing.assert_array_equal(ask(shuffled.b), ask(table[["b"] * 3].to_numpy()))
    np.testing.assert_array_equal(ask(shuffled.loc["y"]), ask(table.loc["y"].to_numpy()))
    with pytest.raises(ValueError, match="is labelled"):
        ask(table.rename({"x": "w"}))


def test_a_threshold_is_matched_to_several_columns_of_by_and_after_against():
    result = jb.bootstrap(0, FRAME.a, by=(ARM, SIDE))
    means = FRAME.a.groupby([ARM, SIDE]).mean() + 0.1
    np.testing.assert_array_equal(result.p_value(means[::-1]), result.p_value(means.to_numpy()))
    effects = jb.bootstrap(0, FRAME.a, by=ARM).against("x")
    np.testing.assert_array_equal(effects.p_value({"z": 0.3, "y": 0}), effects.p_value([0, 0.3]))


def test_a_threshold_is_matched_to_a_statistic_s_own_keys():
    result = jb.bootstrap(0, FRAME.a, lambda x: {"p": x.mean(), "q": x.std()}, 500)
    expected = result.p_value(np.array([1.1, 0.9]))
    assert result.p_value({"q": 0.9, "p": 1.1}) == expected
    assert result.p_value(pd.Series({"q": 0.9, "p": 1.1})) == expected
    assert jax.jit(lambda q: result.p_value({"q": q, "p": 1.1}))(0.9)["q"] == pytest.approx(
        expected["q"], abs=0.01
    )
    with pytest.raises(ValueError, match="is labelled"):
        result.p_value({"q": 0.9, "r": 1.1})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("names", [["b", "a"], ["c", "a"]])
def test_paired_tables_that_hold_one_name_at_two_places_are_refused(convert, names):
    pair = convert(FRAME[["a", "b"]]), convert(FRAME[names])
    accumulator = jb.Accumulator(jb.stats.ratio)
    for call in (
        lambda: jb.bootstrap(0, pair, jb.stats.ratio),
        lambda: jb.bayesian_bootstrap(0, pair, jb.stats.correlation, by=ARM),
        lambda: jb.stats.ratio(*pair),
        lambda: accumulator.update(accumulator.init(0), pair),
    ):
        with pytest.raises(ValueError, match="same names in different orders"):
            call()


def test_samples_and_chunks_must_keep_the_order_of_all_their_columns():
    views = FRAME.add_prefix("views_")
    accumulator = jb.Accumulator(jb.stats.ratio, 10)
    for first, second in (
        ((FRAME, views), (FRAME, views.iloc[:, ::-1])),
        ((FRAME.a, FRAME.b), (FRAME.b, FRAME.a)),
    ):
        with pytest.raises(ValueError, match="same names in different orders"):
            jb.compare(0, first, second, jb.stats.ratio)
        state = accumulator.update(accumulator.init(0), first)
        with pytest.raises(ValueError, match="same names in different orders"):
            accumulator.update(state, second)


def test_a_table_that_a_statistic_returns_is_matched_by_its_labels():
    def means(sort):
        statistic = jb.on_host(lambda t: {"all": t.groupby("arm", sort=sort).mean()})
        return jb.bootstrap(0, FRAME.assign(arm=ARM), statistic, 20).replicates["all"]

    np.testing.assert_allclose(means(sort=False), means(sort=True))


SIZES = ["small", "medium", "large"]
WORDS = ["medium", "large", "small"] * 10
ORDERED = pd.Series(pd.Categorical(WORDS, ["tiny", *SIZES], ordered=True))


@pytest.mark.parametrize(
    "by",
    [
        ORDERED,
        ORDERED.array,
        pd.CategoricalIndex(ORDERED),
        ORDERED.to_frame("size"),
        pl.Series(WORDS, dtype=pl.Enum(["tiny", *SIZES])),
        pa.array(ORDERED),
        pa.chunked_array([pa.array(ORDERED[:7]), pa.array(ORDERED[7:])]),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED))),
    ],
    ids=lambda by: type(by).__name__,
)
def test_groups_keep_the_order_of_their_categories(by):
    values = np.array([SIZES.index(word) for word in WORDS]) + RNG.normal(0, 0.01, 30)
    result = jb.bootstrap(0, values, by=by)
    assert list(np.ravel(result.groups)) == SIZES
    np.testing.assert_allclose(result.estimate, [0, 1, 2], atol=0.02)


@pytest.mark.parametrize(
    "convert",
    [pd.Series, pl.from_pandas, pa.array, lambda x: x.astype(pd.ArrowDtype(pa.array(x).type))],
)
def test_zoned_dates_keep_their_zone_and_the_hour_that_repeats(convert):
    berlin = ZoneInfo("Europe/Berlin")
    hours = pd.date_range("2025-10-26 00:00", periods=5, freq="h", tz=berlin)
    result = jb.bootstrap(0, RNG.normal(size=50), by=convert(pd.Series(hours.repeat(10))))
    assert [group.isoformat() for group in result.groups] == [x.isoformat() for x in hours]
    assert len(result.against(hours[0]).summary().to_pandas()) == 4


TEXT = ["b", "a", "c"] * 10
VIEWS = pa.array(TEXT, pa.string_view())
CODED = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2] * 10), VIEWS[:3])


@pytest.mark.parametrize("labels", [VIEWS, CODED, pa.chunked_array([VIEWS[:4], VIEWS[4:]])])
def test_arrow_views_are_strings(labels):
    x = RNG.normal(size=30)
    assert jb.bootstrap(0, x, by=labels).groups == ["a", "b", "c"]
    np.testing.assert_array_equal(
        jb.bootstrap(0, x, clusters=labels).replicates, jb.bootstrap(0, x, clusters=TEXT).replicates
    )
    counted = jb.on_host(lambda table: table["label"].to_pylist().count("a"))
    assert jb.bootstrap(0, pa.table({"label": labels}), counted, 20).estimate == 10


def test_a_null_among_arrow_views_is_a_missing_label():
    labels, x = pa.array([None, *TEXT], pa.string_view()), np.append(np.nan, RNG.normal(size=30))
    with pytest.raises(ValueError, match="missing label in 1 of 31"):
        jb.bootstrap(0, np.nan_to_num(x), strata=labels)
    np.testing.assert_array_equal(
        jb.bootstrap(0, x, strata=labels, nan_policy="omit").replicates,
        jb.bootstrap(0, x[1:], strata=TEXT).replicates,
    )


@pytest.mark.parametrize("convert", [pa.array, pl.from_arrow])
def test_times_are_times_to_the_nanosecond(convert):
    x, noon = RNG.normal(size=30), 12 * 3600 * 10**9
    times = convert(pa.array([noon + 1, 5] * 15, pa.time64("ns")))
    assert jb.bootstrap(0, x, by=times).groups == [datetime.time(0), datetime.time(12)]
    close = convert(pa.array([noon + 1, noon + 2] * 15, pa.time64("ns")))
    np.testing.assert_allclose(jb.bootstrap(0, x, by=close).estimate, x.reshape(-1, 2).mean(0))


@pytest.mark.parametrize("text", ["7", b"7", "007", "7.0"])
def test_ids_as_numbers_and_as_text_are_refused_across_chunks_shards_and_files(text, tmp_path):
    accumulator = jb.Accumulator(num_resamples=10)
    first = accumulator.update(accumulator.init(0), [1.0, 2.0], ids=np.array([7, 8]))
    second = accumulator.update(accumulator.init(0), [3.0, 4.0], ids=[text, "guest"])
    accumulator.save(tmp_path / "state", first)
    for call in (
        lambda: accumulator.update(first, [3.0], ids=[text]),
        lambda: accumulator.update(second, [3.0], ids=[7]),
        lambda: accumulator.update(accumulator.init(0), [3.0, 4.0], ids=[7, text]),
        lambda: accumulator.merge(accumulator.load(tmp_path / "state"), second),
        lambda: jb.bootstrap(0, [1.0, 2.0, 3.0], clusters=[7, text, 8]),
    ):
        with pytest.raises(ValueError, match="numbers and numbers written as text"):
            call()
    assert accumulator.update(first, [3.0], ids=["guest"]).num_rows == 3


def test_floats_in_a_list_are_checked_for_rounding_too():
    with pytest.raises(ValueError, match="rounding may have merged"):
        jb.bootstrap(0, [1.0, 2.0, 3.0], clusters=[2.0**53, 2.0**53 + 1, 5.0])
