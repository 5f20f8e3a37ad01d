"""Each copy of a cluster reaches a plain function under an id of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxboot as jb

RNG = np.random.default_rng(0)


def visits(sizes):
    user = RNG.permutation(np.repeat(np.arange(len(sizes)), sizes))
    y = RNG.normal(size=len(sizes))[user] + RNG.normal(size=len(user))
    return pd.DataFrame({"user": user, "y": y})


EQUAL, UNEQUAL = visits([5] * 60), visits(RNG.integers(1, 9, 60))


def of_user_means(table, resamples=60):
    """The same key draws the same users, in the order in which they first appear."""
    return jb.bootstrap(0, table.groupby("user", sort=False).y.mean(), np.mean, resamples)


def in_pandas(t):
    return t.groupby("user").y.mean().mean()


FORMS = {
    "pandas": (lambda t: t, in_pandas),
    "text": (lambda t: t.assign(user="u" + t.user.astype(str)), in_pandas),
    "category": (lambda t: t.astype({"user": "category"}), in_pandas),
    "polars": (pl.from_pandas, lambda t: t.group_by("user").mean()["y"].mean()),
    "arrow": (pa.table, lambda t: in_pandas(t.to_pandas())),
    "series": (lambda t: (t.user, t.y), lambda user, y: y.groupby(user).mean().mean()),
    "array": (np.array, lambda t: in_pandas(pd.DataFrame(t, columns=["user", "y"]))),
}


@pytest.mark.parametrize("table", [EQUAL, UNEQUAL], ids=["equal", "unequal"])
@pytest.mark.parametrize("form", FORMS)
def test_a_mean_of_user_means_is_the_bootstrap_of_those_means(form, table):
    convert, statistic = FORMS[form]
    result = jb.bootstrap(0, convert(table), jb.on_host(statistic), 60, clusters=table.user)
    expected = of_user_means(table)
    np.testing.assert_allclose(result.replicates, expected.replicates, atol=1e-6)
    np.testing.assert_allclose(result.acceleration, expected.acceleration, atol=1e-6)


def test_a_function_that_falls_back_to_the_host_takes_unequal_clusters():
    def statistic(user, y):
        return np.mean(np.bincount(user, y) / np.bincount(user))

    result = jb.bootstrap(0, (UNEQUAL.user, UNEQUAL.y), statistic, 60, clusters=UNEQUAL.user)
    np.testing.assert_allclose(result.replicates, of_user_means(UNEQUAL).replicates, atol=1e-6)


def test_a_compiled_function_gets_the_same_ids():
    def statistic(user, y):
        sums, counts = (jax.ops.segment_sum(x, user, 60) for x in (y, jnp.ones_like(y)))
        return jnp.nanmean(sums / counts)

    result = jb.bootstrap(0, (EQUAL.user, EQUAL.y), statistic, 60, clusters=EQUAL.user)
    np.testing.assert_allclose(result.replicates, of_user_means(EQUAL).replicates, atol=1e-6)


def test_groups_and_comparisons_rename_their_own_clusters():
    statistic, (a, b) = jb.on_host(in_pandas), (UNEQUAL[UNEQUAL.user % 2 == i] for i in range(2))
    means = [t.groupby("user", sort=False).y.mean() for t in (a, b)]
    compared = jb.compare(0, a, b, statistic, num_resamples=30, clusters=(a.user, b.user))
    expected = jb.compare(0, *means, num_resamples=30)
    np.testing.assert_allclose(compared.replicates, expected.replicates, atol=1e-6)
    grouped = jb.bootstrap(0, UNEQUAL, statistic, 30, by=UNEQUAL.user % 2, clusters=UNEQUAL.user)
    expected = jb.bootstrap(0, np.concatenate(means), np.mean, 30, by=np.repeat([0, 1], 30))
    np.testing.assert_allclose(grouped.replicates, expected.replicates, atol=1e-6)


@pytest.mark.parametrize(
    "function", [lambda t: np.polyfit(t.user, t.y, 1)[0], lambda t: t.user.mean()]
)
def test_ids_whose_values_the_function_reads_stay_as_they_are(function):
    with pytest.warns(jb.ReliabilityWarning, match="depends on the values of 'user'"):
        result = jb.bootstrap(0, EQUAL, jb.on_host(function), 20, clusters=EQUAL.user)
    members = [rows for _, rows in EQUAL.groupby("user", sort=False)]
    expected = [
        function(pd.concat([members[i] for i in np.repeat(np.arange(60), counts)]))
        for counts in np.asarray(jb.weights.multinomial(0, 60, 20))
    ]
    np.testing.assert_allclose(result.replicates, expected, 1e-9)


def test_a_covariate_of_the_clusters_is_kept_while_the_id_beside_it_is_renamed():
    table = UNEQUAL.assign(age=20 + 7 * UNEQUAL.user % 60)

    def statistic(t):
        return (t.y * t.age).groupby(t.user).mean().mean()

    result = jb.bootstrap(0, table, jb.on_host(statistic), 60, clusters=table.user)
    expected = of_user_means(table.assign(y=table.y * table.age))
    np.testing.assert_allclose(result.replicates, expected.replicates, atol=1e-4)
