import jax
import numpy as np
import pytest
from support import Z, reference

import jaxboot as jb
from benchmarks.regret import own_log


def served_log():
    policy, means = jb.bandits.Thompson(3, floor=0.3), np.array([0.2, 0.5, 0.7])
    state = policy.update(policy.init(), [0, 1, 2] * 5, [0, 0, 1] * 5)
    arms, propensities = map(np.asarray, policy.choose(0, state, 20_000))
    return (np.random.default_rng(0).random(20_000) < means[arms]) * 1.0, propensities, means.mean()


def test_a_served_log_recovers_the_value_of_the_uniform_policy():
    rewards, propensities, truth = served_log()
    evaluation = jb.bandits.evaluate(0, rewards, propensities, 1 / 3, 2000)
    for result in evaluation.ips, evaluation.self_normalised:
        assert abs(result.estimate - truth) < Z * result.standard_error < 0.05
    assert evaluation.reliable
    assert evaluation.summary().labels == ["ips", "self_normalised"]


def test_the_self_normalised_interval_shifts_with_the_rewards():
    rewards, propensities, _ = served_log()
    plain, shifted = (
        jb.bandits.evaluate(0, rewards + c, propensities, 1 / 3, 2000, rowwise=True) for c in (0, 1)
    )
    expected = np.add(plain.self_normalised.interval(), 1)
    np.testing.assert_allclose(shifted.self_normalised.interval(), expected, atol=2e-5)


@pytest.mark.parametrize("bad", [0.0, 1.5, np.nan])
def test_an_impossible_propensity_raises_or_under_jit_gives_nan(bad):
    def estimate(propensities):
        return jb.bandits.evaluate(0, np.arange(3.0), propensities, 0.5, 10).ips.estimate

    with pytest.raises(ValueError, match="propensities"):
        estimate(np.array([0.5, 0.5, bad]))
    assert np.isnan(jax.jit(estimate)(np.array([0.5, 0.5, bad])))


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize(
    ("name", "arms", "ips", "normalised", "size"),
    [
        ("men_random", 34, 0.0046, 0.0046, 10_000),
        ("men_bts", 34, 0.00300863, 0.00318942, 655.7),
        ("women_bts", 46, 0.00743758, 0.00237305, 2.08),
    ],
)
def test_open_bandit(name, arms, ips, normalised, size):
    log = reference(f"obd_{name}", "bandits")
    evaluation = jb.bandits.evaluate(0, log.click, log.propensity_score, 1 / arms)
    assert evaluation.ips.estimate == pytest.approx(ips, abs=1e-8)
    assert evaluation.self_normalised.estimate == pytest.approx(normalised, abs=1e-8)
    assert evaluation.effective_sample_size == pytest.approx(size, rel=3e-3)
    assert evaluation.reliable == (size > 100)
    if name == "men_bts":
        interval = evaluation.self_normalised.interval(method="percentile")
        np.testing.assert_allclose(interval, (0.0018, 0.0050), atol=1.5e-4)


def test_a_tiny_effective_sample_warns():
    with pytest.warns(jb.ReliabilityWarning, match="too small to trust"):
        jb.bandits.evaluate(0, np.arange(500), np.append(1e-4, np.full(499, 0.5)), 0.5)


def test_a_target_that_is_no_policy_warns_and_frequencies_count():
    with pytest.warns(jb.ReliabilityWarning, match="weights average 2.00"):
        evaluation = jb.bandits.evaluate(0, [0, 1], 0.5, 1, frequencies=[900, 100])
    assert evaluation.effective_sample_size == pytest.approx(1000)


@pytest.mark.filterwarnings("ignore:.*(variation|degenerate|same value|replicates)")
def test_no_clicks_among_the_targets_rows_is_not_reliable():
    arms = np.arange(2000) % 2
    with pytest.warns(jb.ReliabilityWarning, match="rest on only 0 clicks"):
        evaluation = jb.bandits.evaluate(0, np.arange(2000) % 100 == 0, 0.5, arms)
    assert not evaluation.reliable


def test_doubly_robust_is_unbiased_whatever_the_model_and_tighter_with_a_good_one():
    rng = np.random.default_rng(0)
    level, arms = rng.normal(size=5000), rng.random(5000) < 0.2
    log = level + arms + rng.normal(0, 0.1, 5000), np.where(arms, 0.2, 0.8), arms
    good, bad = (
        jb.bandits.evaluate(0, *log, predictions=pair)
        for pair in [(level + arms, level + 1), (5, 5)]
    )
    for result in good.doubly_robust, bad.doubly_robust:
        assert abs(result.estimate - 1) < Z * result.standard_error
    assert good.doubly_robust.standard_error == pytest.approx((1.05 / 5000) ** 0.5, rel=0.05)
    assert good.summary().labels[-1] == "doubly_robust"


def test_the_value_of_a_slate():
    policy, rates = jb.bandits.Thompson(4, floor=0.5), np.array([0.1, 0.2, 0.3, 0.6])
    state = policy.update(policy.init(), [0, 1, 2, 3] * 9, [1, 0, 0, 0] * 9)
    arms, propensities = map(np.asarray, policy.choose(0, state, 20_000, slate_size=2))
    clicks = np.random.default_rng(0).random(arms.shape) < rates[arms] * [1, 0.5]
    evaluation = jb.bandits.evaluate(0, clicks, propensities, arms == [3, 2], 2000)
    for result in evaluation.ips, evaluation.self_normalised:
        assert abs(result.estimate - 0.75) < Z * result.standard_error < 0.15


def test_only_a_log_whose_propensities_drift_freely_gets_wider_intervals():
    rng, drifting = np.random.default_rng(0), np.linspace(0.5, 0.05, 4000)

    def widening(chances, wrap=lambda f: f):
        is_first, clicks = rng.random((2, 4000)) < [chances, np.full(4000, 0.4)]

        def ratio(logged):
            result = jb.bandits.evaluate(0, clicks, logged, 0.5).self_normalised
            (low, high), plain = result.interval(), result.interval(method="percentile")
            return (high - low) / (plain[1] - plain[0])

        return wrap(ratio)(np.where(is_first, chances, 1 - chances))

    assert widening(rng.permutation(drifting)) == pytest.approx(1, abs=0.04)
    assert widening(np.where(drifting > 0.45, drifting, 0.05)) == pytest.approx(1, abs=0.06)
    assert 1.15 < widening(drifting) < 1.35
    assert 1.15 < widening(drifting, jax.jit) < 1.35


def test_an_empty_place_of_a_slate_earns_nothing():
    rewards = np.tile([[0, np.nan], [1, 1]], (200, 1))
    chances = np.tile([[0.5, 0], [0.5, 0.5]], (200, 1))
    evaluation = jb.bandits.evaluate(0, rewards, chances, chances)
    assert evaluation.ips.estimate == evaluation.self_normalised.estimate == 1


def test_an_omitted_row_does_not_narrow_the_interval_of_a_learning_policy():
    rewards, propensities = np.resize([0.0, 1], 2000), np.linspace(0.3, 0.9, 2000)
    rewards[0] = np.nan
    intervals = []
    for first in 0.3, 1e-4:
        propensities[0] = first
        evaluation = jb.bandits.evaluate(0, rewards, propensities, 0.546, 2000, nan_policy="omit")
        intervals.append(evaluation.ips.interval())
    np.testing.assert_allclose(*intervals, 1e-6)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_reliable_intervals_cover_on_a_policys_own_log():
    covers = []
    for key in range(400):
        _, clicks, logged = own_log(key, np.array([0.04, 0.05, 0.06]), 0)
        evaluation = jb.bandits.evaluate(key, clicks, logged, 1 / 3, 1000)
        low, high = evaluation.self_normalised.interval()
        if evaluation.reliable:
            covers.append(low <= 0.05 <= high)
    assert len(covers) > 300
    assert 0.93 <= np.mean(covers) <= 0.985
