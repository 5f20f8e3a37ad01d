"""Every way that pandas, polars and Arrow encode a column gives the clean NumPy answer."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from statsmodels.datasets import randhie
from support import assert_standard_error

import jaxboot as jb


def chunked(array):
    return pa.chunked_array([array[:3], array[3:]])


def decimals(values):
    return [None if value is None else Decimal(value) for value in values]


def in_pandas(encode):
    return lambda values: pd.Series(pd.arrays.ArrowExtensionArray(encode(values)))


ARROW = {
    "plain": pa.array,
    "chunked": lambda v: chunked(pa.array(v)),
    "dictionary": lambda v: pa.array(v).dictionary_encode(),
    "chunked dictionary": lambda v: chunked(pa.array(v).dictionary_encode()),
    "null in the dictionary": lambda v: pa.array(v).dictionary_encode("encode"),
    "run ends": lambda v: pc.run_end_encode(pa.array(v)),
    "decimal": lambda v: pa.array(decimals(v), pa.decimal128(30, 2)),
}
ENCODINGS = {
    **{f"Arrow {name}": encode for name, encode in ARROW.items()},
    **{f"pandas on Arrow {n}": in_pandas(e) for n, e in ARROW.items() if n != "run ends"},
    "pandas nullable": lambda v: pd.Series(v, dtype="Int64"),
    "pandas array": lambda v: pd.array(v, dtype="Int64"),
    "pandas index": lambda v: pd.Index(v, dtype="Int64"),
    "pandas object": lambda v: pd.Series(v, dtype=object),
    "pandas categorical": lambda v: pd.Series(v, dtype="Int64").astype("category"),
    "polars": pl.Series,
    "polars chunked": lambda v: pl.concat([pl.Series(v[:3]), pl.Series(v[3:])], rechunk=False),
    "polars 128-bit": lambda v: pl.Series(v, dtype=pl.Int128),
    "polars decimal": lambda v: pl.Series(decimals(v)),
    "masked": lambda v: np.ma.array([x or 0 for x in v], mask=[x is None for x in v]),
}
each_encoding = pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
TABLES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "Arrow": pa.table,
    "batch": pa.record_batch,
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
VALUES = [3, 1, 4, 1, 5, 9, 2, 6]
GAPPY = [3, None, 1, 4, 1, 5, None, 9, 2, 6]


def replicates(data, **options):
    return jb.bootstrap(0, data, num_resamples=20, **options).replicates


@each_encoding
def test_values_and_nulls(encode):
    np.testing.assert_array_equal(replicates(encode(VALUES)), replicates(VALUES))
    np.testing.assert_array_equal(replicates(encode(GAPPY), nan_policy="omit"), replicates(VALUES))
    with pytest.raises(ValueError, match=r"missing.*in 2 of 10 rows"):
        replicates(encode(GAPPY))


@each_encoding
def test_large_ids_stay_distinct_beside_a_null(encode):
    ids = encode([None if value is None else 2**60 + value for value in GAPPY])
    expected = replicates(VALUES, clusters=VALUES)
    np.testing.assert_array_equal(replicates(GAPPY, clusters=ids, nan_policy="omit"), expected)
    with pytest.raises(ValueError, match="missing"):
        replicates(np.arange(10), clusters=ids)

    accumulator = jb.Accumulator(num_resamples=20, nan_policy="omit")
    streamed, clean = (
        accumulator.result(accumulator.update(accumulator.init(0), x, ids=labels)).replicates
        for x, labels in ((GAPPY, ids), (VALUES, 2**60 + np.array(VALUES)))
    )
    np.testing.assert_allclose(streamed, clean, 1e-6)


def test_float_labels_that_may_have_merged_are_refused():
    for labels in 2.0**60 + 256 * np.array(VALUES), np.float32(2**25 + 4 * np.array(VALUES)):
        with pytest.raises(ValueError, match="merged"):
            replicates(VALUES, clusters=labels)


@pytest.mark.parametrize("name", [n for n in ENCODINGS if n.split()[0] in TABLES])
def test_a_table_is_read_a_column_at_a_time(name):
    data = TABLES[name.split()[0]]({"x": ENCODINGS[name](GAPPY), "won": [True, False] * 5})
    result = jb.bootstrap(0, data, num_resamples=20, nan_policy="omit")
    np.testing.assert_allclose(result.estimate, [np.mean(VALUES), 0.5])


DAY = datetime.date(2020, 1, 1)
NOON = datetime.datetime(2020, 1, 1, 12)


@each_table
@pytest.mark.parametrize(
    "entry", [DAY, NOON, NOON.replace(tzinfo=datetime.UTC), NOON.time(), NOON - NOON, "7", [1, 2]]
)
@pytest.mark.parametrize("gap", [False, True])
def test_a_column_that_is_not_numbers_is_refused_by_name(table, entry, gap):
    data = table({"x": [1.0, 2.0, 3.0], "when": [entry, None if gap else entry, entry]})
    with pytest.raises((TypeError, ValueError), match=r"data\['when'\] (must hold real|holds seq)"):
        replicates(data, nan_policy="omit")


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pa.array])
def test_dates_serve_as_labels(column):
    days = column([DAY + datetime.timedelta(days) for days in VALUES])
    np.testing.assert_array_equal(
        replicates(VALUES, clusters=days), replicates(VALUES, clusters=VALUES)
    )


@each_table
@pytest.mark.parametrize(
    "name",
    ["name", "columns", "column_names", "iloc", "dtype", "dtypes", "_mask", "shape", "items"],
)
def test_a_column_may_be_called_anything(table, name):
    data = table({name: VALUES, "other": [True, False] * 4})
    summary = jb.bootstrap(0, data, num_resamples=20).summary(method="percentile")
    assert summary.labels == [name, "other"]
    np.testing.assert_allclose(summary["estimate"], [np.mean(VALUES), 0.5])
    by_label = pd.Series(VALUES, [name, *"abcdefg"])
    np.testing.assert_array_equal(replicates(by_label), replicates(VALUES))


@pytest.mark.slow
@pytest.mark.parametrize(("resample", "extra"), [(jb.bootstrap, 0), (jb.bayesian_bootstrap, 1)])
def test_a_million_resamples_of_the_rand_visits_by_health(resample, extra, tmp_path):
    data, path = randhie.load_pandas().data, tmp_path / "visits.parquet"
    levels, codes = (
        ["excellent", "good", "fair", "poor"],
        data.hlthg + 2 * data.hlthf + 3 * data.hlthp,
    )
    health = pd.Categorical.from_codes(codes.astype(int), levels, ordered=True)
    table = pd.DataFrame({"visits": data.mdvis.astype("Int64"), "health": health})
    table.to_parquet(path, row_group_size=5000)
    result = resample(0, table.visits, num_resamples=1_000_000, by=table.health)
    groups = data.mdvis.groupby(codes)
    assert result.groups == levels
    np.testing.assert_allclose(result.estimate, groups.mean())
    assert_standard_error(result, np.sqrt(groups.var(ddof=0) / (groups.size() + extra)).to_numpy())
    in_polars = pl.read_parquet(path).cast({"health": pl.Enum(levels)})
    # Fewer resamples begin the same sequence.
    for read in pd.read_parquet(path), in_polars, pq.read_table(path):
        other = resample(0, read["visits"], num_resamples=1000, by=read["health"])
        np.testing.assert_allclose(other.replicates, result.replicates[:1000], 1e-6)
