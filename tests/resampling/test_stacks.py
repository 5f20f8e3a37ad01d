"""``by=`` with all its groups at once, with traced labels, and with clusters that span groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_standard_error, compilations

import jaxboot as jb
from jaxboot._resampling.draw import each_group

RNG = np.random.default_rng(0)
N = 240
LABELS = RNG.permutation(np.arange(N) % 4)
# One group lies far from the others, and one holds only 0 and 1.
X = np.where(LABELS == 3, RNG.random(N) < 0.3, RNG.lognormal(size=N) + 1e7 * (LABELS == 2))
Y = RNG.normal(1, 2, N)
USERS = 100 * LABELS + RNG.integers(15, size=N)
DESIGNS = {
    "plain": {},
    "strata": {"strata": USERS % 3},
    "clusters": {"clusters": USERS},
    "frequencies": {"frequencies": RNG.poisson(2, N)},
    "weights": {"sample_weights": RNG.poisson(2, N) * (1 + LABELS)},
    "all": {"strata": USERS % 3, "clusters": USERS, "frequencies": 1 + RNG.poisson(1, N)},
}
CASES = {
    "mean": (np.column_stack([X, Y]), jb.stats.mean),
    "std": (X, jb.stats.std),
    "ratio": ((X, Y), jb.stats.ratio),
}


def answers(result):
    effects = result.against(0)
    found = [result.estimate, result.replicates, *result.interval(), *effects.interval()]
    if not result.bayesian:
        found += [result.acceleration, effects.p_value(), *effects.map(lambda d: 2 * d).interval()]
    return found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
@pytest.mark.parametrize(("design", "case"), [*zip(DESIGNS, [*CASES] * 2, strict=True)])
def test_a_stack_answers_as_its_groups_do_one_by_one(resample, design, case, monkeypatch):
    def run():
        return resample(0, *CASES[case], 400, by=LABELS, dtype=float, **DESIGNS[design])

    stack = run()
    monkeypatch.setattr(each_group, "can_stack", lambda *_: False)
    apart = run()
    assert stack._is_stack
    assert not apart._is_stack
    for found, expected in zip(answers(stack), answers(apart), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_thousands_of_groups_have_their_own_errors_and_share_one_program():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(2000), rng.integers(20, 40, 2000)))
    x = rng.normal(size=len(labels)) * (1 + labels)
    result = jb.bootstrap(0, x, num_resamples=1000, by=labels)
    exact = np.array([own.std() / len(own) ** 0.5 for own in (x[labels == g] for g in range(2000))])
    ratios = result.standard_error / exact
    assert abs(ratios.mean() - 1) < 0.003
    assert ratios.std() == pytest.approx(2000**-0.5, rel=0.1)
    low, high = result.interval()
    assert stats.binomtest(int(((low < 0) & (high > 0)).sum()), 2000, 0.95).pvalue > 1e-4
    with compilations() as seen:
        jb.bootstrap(0, x[labels < 1500], num_resamples=1000, by=labels[labels < 1500]).interval()
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "design"),
    [(jb.stats.mean, "plain"), (jb.stats.trimmed_mean(0.1), "plain"), (jb.stats.std, "weights")],
)
def test_traced_labels_give_what_concrete_ones_do(statistic, design):
    def run(x, labels):
        result = jb.bootstrap(0, x, statistic, 400, by=labels, num_groups=4, **DESIGNS[design])
        return result.replicates, result.interval(), result.against(0).interval()

    for found, expected in zip(jax.jit(run)(Y, LABELS), run(Y, LABELS), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.slow
def test_traced_labels_map_and_differentiate_and_bad_ones_give_nan():
    def run(x, labels):
        return jb.bootstrap(0, x, num_resamples=50, by=labels, num_groups=5).replicates[0]

    lone, outside = (np.where(np.arange(N) == 0, label, LABELS) for label in (4, 5))
    found = jax.jit(jax.vmap(run, (None, 0)))(Y, np.stack([LABELS, lone, outside]))
    assert np.isnan(found).tolist() == [[False] * 4 + [True]] * 2 + [[True] * 5]
    slopes = jax.jit(jax.grad(lambda x, labels: run(x, labels)[1]))(Y, LABELS)
    assert np.bincount(LABELS, slopes) == pytest.approx([0, 1, 0, 0], abs=1e-5)


def test_num_groups_keeps_a_place_for_an_empty_group_and_checks_its_labels():
    with pytest.warns(jb.ReliabilityWarning, match="cannot be resampled, and are NaN: 4"):
        result = jb.bootstrap(0, Y, num_resamples=100, by=LABELS, num_groups=5)
    assert result.groups == [0, 1, 2, 3, 4]
    assert np.isnan(result.interval().low).tolist() == [False] * 4 + [True]
    for labels in LABELS + 1, LABELS - 1, LABELS / 2:
        with pytest.raises(ValueError, match="by must hold whole numbers from 0 to 3"):
            jb.bootstrap(0, Y, by=labels, num_groups=4)
    with pytest.raises(TypeError, match="by=, which is not given"):
        jb.bootstrap(0, Y, num_groups=4)
    with pytest.raises(TypeError, match="a traced by= needs a weighted"):
        jax.jit(lambda by: jb.bootstrap(0, Y, jnp.max, by=by, num_groups=4).estimate)(LABELS)


PEOPLE = 12
OWN = RNG.normal(10, 3, PEOPLE)
PAIRED = np.concatenate([OWN, OWN + RNG.normal(1, 0.5, PEOPLE)])
DEVICE, PERSON = np.repeat([0, 1], PEOPLE), np.tile(np.arange(PEOPLE), 2)
GAINS = PAIRED[PEOPLE:] - PAIRED[:PEOPLE]


@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
def test_a_cluster_that_spans_groups_is_resampled_whole(resample):
    gain = resample(0, PAIRED, by=DEVICE, clusters=PERSON).against(0)
    expected = resample(1, GAINS)
    assert_standard_error(gain, GAINS.std() / (PEOPLE + (resample is not jb.bootstrap)) ** 0.5)
    np.testing.assert_allclose(np.ravel(gain.interval()), expected.interval(), atol=0.03)
    if resample is jb.bootstrap:
        assert gain.acceleration[0] == pytest.approx(expected.acceleration, rel=1e-5)
        doubled = gain.map(lambda d: 2 * d).interval()
        np.testing.assert_allclose(doubled, 2 * np.array(gain.interval()), rtol=1e-3)


@pytest.mark.slow
def test_traced_clusters_and_labels_may_span_groups_too():
    def run(by, clusters):
        gain = jb.bootstrap(0, PAIRED, by=by, num_groups=2, clusters=clusters).against(0, "lift")
        return gain.standard_error, *gain.interval()

    expected = run(DEVICE, PERSON)
    np.testing.assert_allclose(jax.jit(run)(DEVICE, PERSON), expected, rtol=1e-3)
    np.testing.assert_allclose(jax.jit(lambda c: run(DEVICE, c))(PERSON), expected, rtol=1e-3)


def test_groups_that_share_no_cluster_stay_independent():
    x, variant = np.append(PAIRED, PAIRED + 1), np.repeat(["a", "b"], 2 * PEOPLE)
    people, devices = np.append(PERSON, PERSON + PEOPLE), np.tile(DEVICE, 2)
    effects = jb.bootstrap(0, x, by=(variant, devices), clusters=people).against("a")
    assert_standard_error(effects, PAIRED.reshape(2, -1).std(1) * (2 / PEOPLE) ** 0.5)
    assert np.corrcoef(effects.replicates.T)[0, 1] > 0.9


def test_what_needs_independent_groups_is_refused_by_name():
    gain = jb.bootstrap(0, PAIRED, num_resamples=100, by=DEVICE, clusters=PERSON).against(0)
    with pytest.raises(ValueError, match="share clusters have no permutation test"):
        gain.p_value(method="permutation")
    with pytest.raises(ValueError, match="share clusters have no studentized"):
        gain.interval(method="studentized")
    with pytest.raises(TypeError, match="a cluster that spans groups of by= needs a weighted"):
        jb.bootstrap(0, PAIRED, jnp.max, by=DEVICE, clusters=PERSON)


@pytest.mark.slow
def test_a_gap_in_one_group_leaves_long_groups_paired():
    rng, people = np.random.default_rng(0), np.tile(np.arange(6000) // 2, 2)
    x = rng.normal(size=(3000, 2))[people]
    x[0, 1] = np.nan
    options = {"by": np.arange(12_000) // 6000, "clusters": people, "nan_policy": "omit"}
    result = jb.bootstrap(0, x, jb.stats.trimmed_mean(0.1), 100, **options)
    np.testing.assert_allclose(*result.replicates[..., 0].T, atol=1e-9)


def test_a_traced_group_is_centred_on_its_own_rows():
    def deviations(x, labels):
        options = {"by": labels, "num_groups": 4, "clusters": USERS}
        return jb.bootstrap(0, x, jb.stats.std, 10, **options).estimate

    expected = [Y[group == LABELS].std() for group in range(4)]
    np.testing.assert_allclose(jax.jit(deviations)(Y + 1000 * LABELS, LABELS), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The statistic is undefined")
def test_a_traced_result_with_an_empty_group_answers_later_questions():
    run = jax.jit(lambda x, by: jb.bootstrap(0, x, num_resamples=200, by=by, num_groups=5))
    result = run(Y, LABELS)
    is_empty = [False] * 4 + [True]
    assert np.isnan(result.interval(method="studentized").low).tolist() == is_empty
    assert np.isnan(result.against(0).p_value(method="permutation")).tolist() == is_empty[1:]


def test_only_a_group_s_own_observations_bear_on_it():
    x, weights = np.where(np.arange(N) < 4, 1e200, Y), np.arange(N) >= 4
    result = jb.bootstrap(0, x, jb.stats.std, 10, by=LABELS, frequencies=weights)
    np.testing.assert_allclose(
        result.estimate, [Y[weights & (g == LABELS)].std() for g in range(4)]
    )
    options = {"by": LABELS, "frequencies": np.full(N, 2 * 10**7), "dtype": np.float32}
    heavy = jb.bootstrap(0, Y, num_resamples=10, **options)
    np.testing.assert_allclose(heavy.estimate, np.bincount(LABELS, Y) / 60, 1e-5)
