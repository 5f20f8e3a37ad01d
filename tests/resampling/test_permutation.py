import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import Z, assert_frequencies, compilations

import jaxboot as jb
from jaxboot.weights import scheme_for, splits_for

RNG = np.random.default_rng(0)
A, B = RNG.lognormal(size=8), 0.7 + 3 * RNG.lognormal(size=6)
COUNT = 20_000


def permuted(*groups, alternative="greater", **options):
    result = jb.compare(0, *groups, num_resamples=COUNT, **options)
    return result.p_value(alternative=alternative, method="permutation")


def assert_share(found, exact):
    assert np.all(abs(found - exact) < Z * np.sqrt(exact * (1 - exact) / COUNT) + 1 / COUNT)


def welch(a, b, axis=-1):
    return stats.ttest_ind(b, a, axis=axis, equal_var=False).statistic


def exact(a, b, alternative="greater"):
    return stats.permutation_test((a, b), welch, n_resamples=np.inf, alternative=alternative).pvalue


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [np.mean, weighted_mean, lambda x: x.mean()])
def test_it_matches_welchs_t_over_all_splits(statistic):
    assert_share(permuted(A, B - 1.5, statistic=statistic), exact(A, B - 1.5))


@pytest.mark.filterwarnings("ignore:Precision loss")
def test_alternatives_effects_metrics_and_ties():
    a, b = np.column_stack([A, A > 1, -A]) + 1e6, np.column_stack([B, B > 3, -B]) + 1e6
    assert_share(
        permuted(a, b), np.array([exact(A, B), exact(1.0 * (A > 1), 1.0 * (B > 3)), exact(-A, -B)])
    )
    assert_share(permuted(A, B, alternative="less"), exact(A, B, "less"))
    assert_share(permuted(A[2:], B, alternative="two-sided") / 2, exact(A[2:], B, "two-sided") / 2)
    assert permuted(A, B, effect="lift") == permuted(A, B, effect="ratio") == permuted(A, B)
    assert permuted(-A, -B, effect="ratio") == permuted(A, B)


def test_the_observed_split_counts():
    assert permuted(RNG.normal(size=50), RNG.normal(9, size=50)) == 1 / (COUNT + 1)


@pytest.mark.parametrize("counts", [([9800, 200], [100, 0]), ([10**10, 3], [10**10, 9])])
def test_a_table_of_clicks_gets_fishers_exact_test(counts):
    (_, a), (_, b) = counts
    law = stats.binom(a + b, 0.5) if a == 3 else stats.hypergeom(10_100, 200, 100)
    assert_share(permuted([0, 1], [0, 1], frequencies=counts, alternative="less"), law.cdf(b))


def test_sparse_unequal_groups_get_twice_the_smaller_tail():
    found = permuted([0, 5], [0, 5], frequencies=([9800, 200], [94, 6]), alternative="two-sided")
    assert_share(found / 2, stats.hypergeom(10_100, 206, 100).sf(5))


def test_a_table_agrees_with_rows_in_the_other_group():
    found = permuted([1, 2, 5], B, frequencies=([3, 2, 1], None))
    assert_share(found, exact(np.repeat([1.0, 2, 5], [3, 2, 1]), B))


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [np.mean, lambda x: x.mean()])
def test_whole_clusters_change_groups(statistic):
    clusters = np.arange(8).repeat(3), np.arange(6).repeat(3)
    a, b = (x.repeat(3) + np.resize([-1, 0, 1], 3 * len(x)) for x in (A, B - 1.5))
    assert_share(permuted(a, b, statistic=statistic, clusters=clusters), exact(A, B - 1.5))


def test_units_stay_in_their_strata_whatever_order_the_labels_come_in():
    strata = np.array([*"xyxyxyxy"]), ["y", "y", "y", "x", "x", "x"]
    labels = np.concatenate(strata)
    pooled = np.concatenate([A, B - 1.5]) + 100 * (labels == "x")

    def t(treated):
        arms = [[pooled[side & (labels == s)] for s in "xy"] for side in (~treated, treated)]
        (a, va), (b, vb) = (
            (np.mean(arm), sum(len(p) * p.var() for p in arm) / np.size(arm) / (np.size(arm) - 2))
            for arm in arms
        )
        return (b - a) / np.sqrt(va + vb)

    choices = [itertools.combinations(np.flatnonzero(labels == s), 3) for s in "xy"]
    every = [t(np.isin(np.arange(14), x + y)) for x, y in itertools.product(*choices)]
    expected = np.mean(np.array(every) >= t(np.arange(14) >= 8) - 1e-9)
    assert_share(permuted(pooled[:8], pooled[8:], strata=strata), expected)


@pytest.mark.parametrize("frequencies", [None, np.array([2, 1, 3, 1, 2, 0, 1])])
def test_every_split_is_equally_likely(frequencies):
    strata, treated = np.array([0, 1, 0, 1, 0, 1, 1]), np.array([1, 1, 1, 0, 0, 0, 1])
    scheme = scheme_for(7, False, strata, frequencies)
    noise = jb.random.Noise(np.arange(4, dtype=np.uint32), np.arange(50_000))
    drawn = np.asarray(jax.jit(lambda s: s.treated(noise))(splits_for(scheme, treated))).T
    assert (drawn @ np.eye(2)[strata] == 2).all()
    splits, counts = np.unique(drawn, axis=0, return_counts=True)
    chances = [
        stats.multivariate_hypergeom(scheme._observed_counts[strata == s], 2).pmf(
            splits[:, strata == s]
        )
        for s in (0, 1)
    ]
    assert np.prod(chances, 0).sum() == pytest.approx(1)
    assert_frequencies(counts, np.prod(chances, 0))


def test_ten_noisy_rows_against_ninety_quiet_ones_keep_about_the_level():
    def p_value(data):
        return jb.compare(0, *data, num_resamples=399).p_value(method="permutation")

    data = RNG.normal(0, 5, (2000, 10)), RNG.normal(size=(2000, 90))
    assert 0.03 < (jax.jit(lambda data: jax.lax.map(p_value, data))(data) <= 0.05).mean() < 0.07


def test_a_metric_with_gaps_in_one_group():
    a, b = np.column_stack([A, A]), np.column_stack([B, np.where(B > 5, np.nan, B)])
    found = permuted(a, b - 1.5, nan_policy="omit")
    assert_share(found[0], exact(A, B - 1.5))
    assert_share(found[1], exact(A, B[B <= 5] - 1.5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("statistic", [np.median, np.std, jb.stats.correlation, jb.stats.auc])
def test_other_statistics_tell_an_effect_from_none(statistic):
    x, noise = np.random.default_rng(1).normal(size=(2, 200))
    paired = statistic in (jb.stats.correlation, jb.stats.auc)
    none, effect = ((x > 0, noise), (x > 0, noise + x)) if paired else (x, 2 * x + 1)

    def p_value(*groups):
        return jb.compare(0, *groups, statistic, num_resamples=500).p_value(method="permutation")

    assert p_value(none, effect) < 0.01 < 0.8 < p_value(none, none)


@pytest.mark.slow
def test_jit_vmap_and_traced_labels_give_the_eager_answer():
    labels = np.arange(24) // 3, np.arange(18) // 3
    a, b = RNG.normal(size=24), RNG.normal(0.5, size=18)

    def p_value(b, clusters):
        return permuted(a, b, clusters=clusters, strata=(clusters[0] % 2, 1 - clusters[1] % 2))

    assert_share(jax.jit(p_value)(b, labels), p_value(b, labels))
    batch = jax.vmap(lambda b: jb.compare(0, a, b, num_resamples=COUNT))(np.stack([b, -b]))
    found = batch.p_value(alternative="greater", method="permutation")
    np.testing.assert_allclose(found, [permuted(a, b), permuted(a, -b)], atol=2e-4)


def test_a_new_size_compiles_nothing():
    permuted(RNG.normal(size=300), RNG.normal(size=400))
    with compilations() as seen:
        permuted(RNG.normal(size=333), RNG.normal(size=450))
    assert not seen


class Halves(jb.weights.Scheme):
    def weights(self, noise, dtype):
        return 2 * noise.uniform((len(noise), self.size))


@pytest.mark.parametrize(
    ("options", "null", "cause"),
    [
        ({}, 0.5, "one null: no effect, which is 0"),
        ({"effect": "ratio"}, 0, "which is 1"),
        ({"clusters": (np.arange(8) // 2, None)}, None, "clusters for both"),
        ({"strata": (None, np.arange(6) // 3)}, None, "strata for both"),
        ({"scheme": Halves()}, None, "scheme"),
    ],
)
def test_what_cannot_be_permuted_is_refused(options, null, cause):
    with pytest.raises(ValueError, match=cause):
        jb.compare(0, A, B, **options).p_value(null, method="permutation")


def test_one_sample_is_refused():
    with pytest.raises(ValueError, match="two groups"):
        jb.bootstrap(0, A).p_value(method="permutation")


def test_strata_of_unequal_shares_leave_an_effect_within_them_to_be_found():
    a, b = np.repeat([0, 1], [20, 40]), np.repeat([0, 1], [40, 20])
    groups = RNG.normal(6 * a), RNG.normal(6 * b + 2)
    assert permuted(*groups, strata=(a, b), alternative="two-sided") < 0.001


def test_strata_must_meet():
    a, b = np.arange(8) % 2, np.arange(6) % 3
    days = a.astype("datetime64[D]"), (b % 2).astype("datetime64[D]").astype("datetime64[ns]")
    assert permuted(A, B, strata=days) == permuted(A, B, strata=(a, b % 2))
    with pytest.warns(jb.ReliabilityWarning, match="one group only"):
        permuted(A, B, strata=(a, b))
    with pytest.raises(ValueError, match="share no stratum"):
        permuted(A, B, strata=(a, b.astype(str)))


def test_units_of_measure_do_not_matter():
    a, b = RNG.normal(size=30), RNG.normal(0.5, size=30)
    assert permuted(a, b, statistic=np.median) == permuted(
        a / 2**70, b / 2**70, statistic=np.median
    )


def test_counts_that_a_trace_cannot_hold_give_nan():
    def p_value(counts):
        result = jb.compare(0, [0, 1], [0, 1], frequencies=(counts, counts), num_resamples=200)
        return result.p_value(method="permutation")

    assert np.isnan(jax.jit(p_value)(np.array([1_500_000_000, 30_000_000])))
