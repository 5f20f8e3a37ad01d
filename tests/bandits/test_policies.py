"""What the three policies share."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import Z, assert_frequencies, compilations

import jaxboot as jb
from jaxboot.bandits import Histogram, Linear, Thompson

POLICIES = {
    "Thompson": lambda **options: Thompson(3, (0, 1), **options),
    "Histogram": lambda **options: Histogram(3, (0, 1), grid=5, **options),
    "Linear": lambda **options: Linear(3, 2, **options),
}
each = pytest.mark.parametrize("make", POLICIES.values(), ids=POLICIES)
RNG = np.random.default_rng(0)
ARMS, REWARDS = RNG.integers(3, size=40), RNG.random(40)
N = 2**15


def context(policy, rows=None):
    shape = (2,) if rows is None else (rows, 2)
    return {"contexts": np.broadcast_to([1.0, 0.5], shape)} if isinstance(policy, Linear) else {}


def trained(policy, rows=slice(None), state=None):
    arms, rewards = ARMS[rows], REWARDS[rows]
    return policy.update(state or policy.init(), arms, rewards, **context(policy, len(arms)))


def assert_same_state(a, b):
    np.testing.assert_allclose(*(np.asarray(s._totals, float).sum(0) for s in (a, b)), 1e-12, 1e-12)


@pytest.mark.slow
@each
def test_cold_arms_get_a_third_each(make):
    policy = make()
    decision = policy.choose(0, policy.init(), N, **context(policy))
    np.testing.assert_allclose(decision.propensity, 1 / 3, atol=Z * np.sqrt(2 / 9 / 1024))
    arms = policy.choose(0, policy.init(), N, propensities=False, **context(policy)).arm
    assert_frequencies(np.bincount(arms), [1, 1, 1])


def test_exact_ties_break_at_random():
    policy = Histogram(3, (0, 1), jb.stats.median, grid=3)
    state = policy.update(policy.init(), [0, 1, 2] * 100, [0.5] * 300)
    assert_frequencies(np.bincount(policy.choose(0, state, N, propensities=False).arm), [1, 1, 1])


@pytest.mark.slow
@each
def test_frequencies_match_the_logged_propensities_with_masks_and_a_floor(make):
    policy = make(floor=0.3)
    state, masks = trained(policy), np.array([[1, 1, 1], [1, 0, 1], [0, 0, 1]], bool)
    for mask in masks[1], masks[np.arange(N) % 3]:
        arms, propensities = map(
            np.asarray, policy.choose(1, state, N, mask=mask, **context(policy))
        )
        rows = np.broadcast_to(mask, (N, 3))
        for allowed in np.unique(rows, axis=0):
            group = (rows == allowed).all(1)
            expected = np.asarray(policy.probabilities(1, state, mask=allowed, **context(policy)))
            assert expected.sum() == pytest.approx(1, abs=1e-4)
            assert (expected[allowed] >= 0.2999 / allowed.sum()).all()
            np.testing.assert_allclose(propensities[group], expected[arms[group]], 1e-5)
            if allowed.sum() > 1:
                assert_frequencies(np.bincount(arms[group], minlength=3), expected)
            assert allowed[arms[group]].all()


def test_a_hopeless_arm_keeps_a_propensity_that_shrinks_with_the_data():
    policy = Thompson(2)
    state = policy.update(policy.init(), [0, 1] * 5000, [0, 1] * 5000)
    assert policy.probabilities(0, state)[0] == pytest.approx(0.5 / 10_000, rel=1e-4)


@each
def test_updates_in_any_order_and_on_any_shard_agree(make):
    policy = make()
    whole, first = trained(policy), trained(policy, slice(10))
    np.testing.assert_array_equal(whole.counts, np.bincount(ARMS))
    assert_same_state(trained(policy, slice(None, 9, -1), first), whole)
    assert_same_state(policy.merge(first, trained(policy, slice(10, None))), whole)
    shards = trained(policy, slice(10, 25), first), trained(policy, slice(25, None), first)
    assert_same_state(policy.merge(*shards, base=first), whole)


def test_ragged_batches_compile_nothing():
    policy = Thompson(3)
    state = trained(policy)
    policy.choose(0, state, 33)
    with compilations() as compiled:
        for size in 0, 2, 7, 31:
            state = trained(policy, slice(size), state)
            assert policy.choose(0, state, size).arm.shape == (size,)
    assert not compiled
    assert state.counts.sum() == 80


@each
def test_reset_and_decay_return_to_the_prior_and_no_further(make):
    policy = make()
    state = trained(policy)
    assert_same_state(policy.reset(state, 1), trained(policy, ARMS != 1))
    np.testing.assert_allclose(
        policy.decay(state, 1 - 1e-9).counts, state.counts * (1 - 1e-9), 1e-13
    )
    idle = jax.lax.fori_loop(0, 5000, lambda _, state: policy.decay(state, 0.9), state)
    choices = (
        policy.choose(0, s, N, propensities=False, **context(policy)) for s in (idle, policy.init())
    )
    np.testing.assert_array_equal(*(choice.arm for choice in choices))


@each
@pytest.mark.slow
def test_thousands_of_bandits_under_jit_vmap_and_scan(make):
    policy = make()

    def run(key, best):
        def step(state, key):
            arms = policy.choose(key, state, 4, propensities=False, **context(policy)).arm
            return policy.update(state, arms, arms == best, **context(policy, 4)), None

        return jax.lax.scan(step, policy.init(), jax.random.split(key, 25))[0]

    best = np.arange(2000) % 3
    states = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2000), best)
    assert (states.counts.sum(1) == 100).all()
    assert (states.counts.argmax(1) == best).mean() > 0.9


@pytest.mark.parametrize(
    ("arm", "reward", "cause"),
    [(-1, 0, "arms"), (7, 0, "arms"), (0.5, 0, "whole"), (0, np.nan, "nan"), (0, 1.5, "1.5")],
)
def test_bad_feedback_raises_or_under_jit_is_left_out_and_counted(arm, reward, cause):
    policy, arms, rewards = Thompson(3), np.array([1, arm]), np.array([1.0, reward])
    with pytest.raises(ValueError, match=cause):
        policy.update(policy.init(), arms, rewards)
    expected = policy.update(policy.init(), 1, 1.0)
    state = jax.jit(policy.update)(policy.init(), arms, rewards)
    assert_same_state(state, expected)
    assert state.num_rejected == 1
    for update in policy.update, jax.jit(policy.update):
        padded = update(policy.init(), arms, rewards, where=np.array([True, False]))
        assert_same_state(padded, expected)
        assert padded.num_rejected == 0


def test_no_allowed_arm_raises_or_under_jit_gives_minus_one():
    policy, mask = Thompson(3), np.array([[False] * 3, [False, True, False]])
    with pytest.raises(ValueError, match="no arm in row 0"):
        policy.choose(0, policy.init(), mask=mask)
    decision = jax.jit(policy.choose)(0, policy.init(), mask=mask)
    np.testing.assert_allclose(decision, [[-1, 1], [0, 1]], 1e-6)


def test_mismatches_are_refused():
    with pytest.raises(ValueError, match="bounds"):
        Thompson(3, (0, 2)).choose(0, Thompson(3).init())
    with pytest.raises(ValueError, match="shapes"):
        Thompson(3).update(Thompson(3).init(), [0, 1], [1])
    with pytest.raises(TypeError, match="needs contexts"):
        Linear(3, 2).choose(0, Linear(3, 2).init())
    with pytest.raises(ValueError, match="low < high"):
        Thompson(3, (1, 1))
    with pytest.raises(TypeError, match="weighted"):
        Histogram(3, statistic=jnp.max)


def test_arms_in_a_narrow_integer_type():
    policy = Thompson(256)
    assert jax.jit(policy.update)(policy.init(), np.uint8([255]), np.ones(1)).counts[255] == 1


@each
def test_updates_on_the_host_and_under_jit_agree(make):
    policy, rewards = make(), REWARDS.astype(np.float32)
    rows = ARMS, rewards
    options = context(policy, len(ARMS)) | {"where": rewards > 0.2}
    host = policy.update(policy.init(), *rows, **options)
    assert_same_state(host, jax.jit(policy.update)(policy.init(), *rows, **options))
    one_by_one = policy.init()
    for arm, reward in zip(*(array[rewards > 0.2] for array in rows), strict=True):
        one_by_one = policy.update(one_by_one, arm, reward, **context(policy))
    assert_same_state(host, one_by_one)


def test_named_features_are_matched_by_name_also_after_a_restart(tmp_path):
    policy, frame = Linear(3, 2), pd.DataFrame({"bias": 1.0, "age": np.linspace(-1, 1, 40)})
    state = policy.update(policy.init(), ARMS, REWARDS, contexts=frame)
    policy.save(tmp_path / "state", policy.decay(state, 1))
    state, swapped = policy.load(tmp_path / "state"), frame[["age", "bias"]]
    expected = policy.probabilities(0, state, contexts=frame.to_numpy())
    np.testing.assert_array_equal(policy.probabilities(0, state, contexts=swapped), expected)
    row = policy.probabilities(0, state, contexts=swapped.iloc[7])
    np.testing.assert_allclose(row, expected[7], 1e-4)
    again = (policy.update(state, ARMS, REWARDS, contexts=table) for table in (frame, swapped))
    assert_same_state(*again)
    with pytest.raises(ValueError, match=r"columns.*'income'"):
        policy.choose(0, state, contexts=frame.rename(columns={"age": "income"}))
    with pytest.raises(ValueError, match="another order"):
        policy.merge(state, policy.update(policy.init(), ARMS, REWARDS, contexts=swapped))


def test_a_request_buffer_may_be_reused_as_soon_as_choose_returns():
    policy = Linear(2, 1, noise_scale=0.01)
    state = policy.update(policy.init(), [0, 1] * 5000, [0, 1] * 5000, contexts=np.ones((10**4, 1)))
    # JAX reads an aligned array in place.
    memory = np.zeros(1024 + 16, np.float32)
    contexts = memory[-memory.ctypes.data % 64 // 4 :][:1024, None]
    for key in range(30):
        contexts[:] = 1
        decision = policy.choose(key, state, contexts=contexts)
        contexts[:] = -1
        assert np.mean(decision.arm) > 0.99


def test_a_half_precision_infinity_is_caught():
    policy, contexts = Linear(3, 2), np.float16([[1, 2], [1, np.inf]])
    rows = policy.init(), np.arange(2), np.ones(2)
    with pytest.raises(ValueError, match="inf"):
        policy.update(*rows, contexts=contexts)
    assert jax.jit(policy.update)(*rows, contexts=contexts).num_rejected == 1


def test_a_series_that_is_labelled_by_arm_is_read_by_label():
    policy, only_last = Thompson(3), pd.Series({2: True, 0: False, 1: False})
    state = trained(policy)
    assert policy.choose(0, state, mask=only_last).arm == 2
    np.testing.assert_array_equal(policy.reset(state, only_last).counts > 0, [True, True, False])


@pytest.mark.slow
def test_a_subclass_runs_its_own_draw_with_its_own_settings():
    class Signed(jb.bandits.Thompson):
        def __init__(self, sign):
            super().__init__(2)
            self.sign = sign

        def draw(self, *arguments):
            return self.sign * super().draw(*arguments)

    for policy, best in (jb.bandits.Thompson(2), 1), (Signed(-1), 0), (Signed(1), 1):
        state = policy.update(policy.init(), [0, 1] * 99, [0, 1] * 99)
        assert policy.choose(0, state).arm == best
