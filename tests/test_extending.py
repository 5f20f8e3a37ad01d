"""The four extensions in the manual, against independent answers."""

import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import (
    ROOT,
    Z,
    assert_frequencies,
    assert_law,
    assert_no_tf32,
    assert_same_law,
    assert_standard_error,
    cuda_text,
)

import jaxboot as jb

EXAMPLES = doctest.DocTestParser().get_examples((ROOT / "docs" / "extending.md").read_text())
SOURCES = [example.source for example in EXAMPLES if example.source.startswith("class ")]
MANUAL = {"jax": jax, "jnp": jnp, "np": np, "jb": jb, "__name__": __name__}
exec("".join(SOURCES), MANUAL)
X = np.random.default_rng(0).lognormal(size=(200, 2))


def test_each_is_short_and_uses_only_public_names():
    assert len(SOURCES) == 4
    for source in SOURCES:
        assert source.count("\n") <= 25
        assert not re.search(r"\b_[a-z]", source)


def test_skewness_gets_the_kernel_bca_streams_and_jit():
    skewness, x = MANUAL["Skewness"](), X + 1e6
    result = jb.bootstrap(0, x, skewness, 50)
    expected = [
        stats.skew(X.repeat(row, 0)) for row in np.asarray(jb.weights.multinomial(0, 200, 50))
    ]
    np.testing.assert_allclose(result.replicates, expected, 1e-4)
    left_out = np.array([stats.skew(np.delete(X, i, 0)) for i in range(200)])
    np.testing.assert_allclose(result.acceleration, -stats.skew(left_out) / 6 / 200**0.5, 1e-6)
    traced = jax.jit(lambda x: jb.bootstrap(0, x, skewness, 50).replicates)(X)
    np.testing.assert_allclose(traced, expected, 1e-3)

    accumulator = jb.Accumulator(skewness, 50)
    shards = (accumulator.update(accumulator.init(0, i), x[i : i + 50]) for i in range(0, 200, 50))
    streamed = accumulator.result(accumulator.merge(*shards)).replicates
    np.testing.assert_allclose(streamed, jb.bayesian_bootstrap(0, x, skewness, 50).replicates, 1e-4)


def test_a_moment_that_cannot_change_its_frame_is_refused_a_stream():
    class Cubes(MANUAL["Skewness"]):
        powers = ((3,),)

    accumulator = jb.Accumulator(Cubes(), 10)
    with pytest.raises(TypeError, match="lower powers"):
        accumulator.update(accumulator.update(accumulator.init(0), X), X)


def test_a_statistic_with_no_influence_function_is_jackknifed():
    class Harmonic(jb.stats.Statistic):
        def prepare(self, frame, x):
            return 1 / x

        def evaluate(self, constants, prepared, weights):
            return weights.sum() / (weights @ prepared)

    ours, plain = (
        jb.bootstrap(0, X[:, 0], f, 50) for f in (Harmonic(), lambda x: 1 / (1 / x).mean())
    )
    np.testing.assert_allclose(ours.interval(method="bca"), plain.interval(method="bca"))
    assert np.isfinite(ours.interval(method="studentized")).all()


@pytest.mark.parametrize("statistic", [np.mean, np.median, jnp.max])
def test_m_out_of_n_has_the_law_of_a_numpy_loop(statistic):
    x, scheme = X[:, 0], MANUAL["MOutOfN"](20)
    drawn = np.random.default_rng(1).choice(x, (10_000, 20))
    plain = np.max if statistic is jnp.max else statistic
    expected = plain(x) + 0.1**0.5 * (plain(drawn, axis=1) - plain(x))
    result = jb.bootstrap(0, x, statistic, scheme=scheme)
    assert_same_law(result.replicates, expected)
    traced = jax.jit(lambda x: jb.bootstrap(0, x, statistic, scheme=scheme).replicates)(x)
    np.testing.assert_allclose(traced, result.replicates, 1e-5)


def test_a_scheme_serves_clusters_and_comparisons_and_refuses_the_rest_by_name():
    x, scheme = X[:, 0], MANUAL["MOutOfN"](20)
    result = jb.bootstrap(0, x, scheme=scheme, clusters=np.arange(200) // 4)
    assert_standard_error(result, x.reshape(50, 4).mean(1).std() / 50**0.5)
    assert_standard_error(jb.compare(0, *X.T, scheme=scheme), (X.var(0).sum() / 200) ** 0.5)
    for name, value in {"strata": x > 1, "frequencies": 1 + (x > 1), "blocks": 5}.items():
        with pytest.raises(ValueError, match=name):
            jb.bootstrap(0, x, scheme=scheme, **{name: value})
    with pytest.raises(ValueError, match="MOutOfN rescales"):
        result.interval(method="studentized")


@pytest.mark.parametrize("others", [(), (jb.mcmc.RandomWalk(0.5), jb.mcmc.Jump())])
def test_langevin_samples_a_skewed_target(others):
    moves = MANUAL["Langevin"](), *others
    # At a random walk's acceptance rate its steps overshoot in the light tail, and chains stick.
    chains = jb.metropolis(
        0, lambda u: jnp.sum(2 * u - jnp.exp(u)), np.zeros(3), moves=moves, target_acceptance=0.7
    )
    draws = np.exp(chains.samples)
    assert (abs(draws.mean((0, 1)) - 2) < Z * jb.mcmc.mcse(draws)).all()
    assert (abs(draws.std((0, 1)) - 2**0.5) < Z * jb.mcmc.mcse(draws, "sd")).all()


def test_the_default_moves_are_the_walk_and_the_jump():
    def run(**options):
        return jb.metropolis(0, normal, 0.0, **options).samples

    np.testing.assert_array_equal(run(), run(moves=[jb.mcmc.RandomWalk(), jb.mcmc.Jump()]))
    for option in {"jumps": True}, {"covariance": 1}:
        with pytest.raises(ValueError, match="leave out jumps and covariance"):
            run(moves=[jb.mcmc.Jump()], **option)


def normal(x):
    return -x * x


def test_gamma_poisson_serves_saves_and_learns(tmp_path):
    policy = MANUAL["GammaPoisson"](2, shape=2)
    shard = policy.update(policy.init(), [0, 0, 1], [1, 3, 2])
    policy.save(tmp_path / "state", policy.decay(policy.merge(shard, shard), 0.5))
    arms = policy.choose(0, policy.load(tmp_path / "state"), 50_000, propensities=False).arm
    # Gamma(6) / 3 beats Gamma(4) / 2 when a Beta(6, 4) exceeds 3 / 5.
    first = stats.beta(6, 4).sf(0.6)
    assert_frequencies(np.bincount(arms), [first, 1 - first])

    world = jb.bandits.Logged([0, 0, 1, 1], [1, 3, 2, 4])
    assert jb.bandits.simulate(0, policy, world, 500, 20).regret[:, -1].mean() < 50


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"step": 3, "spared": 2}])
def test_noise_gives_new_numbers_at_each_call_whatever_the_batch(options):
    def draws(lanes):
        noise, shape = (
            jb.random.Noise(np.arange(4, dtype=np.uint32), lanes, **options),
            (2, len(lanes)),
        )
        simple = [
            law(shape) for law in (noise.uniform, noise.normal, noise.normal, noise.exponential)
        ]
        return np.concatenate(
            [*simple, noise.gamma(np.full((2, 1), 0.5)), noise.integers(9, shape)]
        )

    whole = draws(np.arange(20_000))
    np.testing.assert_allclose(draws(np.arange(70, 90)), whole[:, 70:90], 1e-5)
    for rows, law in zip(
        whole[:10:2],
        [stats.uniform, stats.norm, stats.norm, stats.expon, stats.gamma(0.5)],
        strict=True,
    ):
        assert_law(rows, law)
    assert abs(stats.spearmanr(whole.T).statistic - np.eye(12)).max() < 1.2 * Z / 20_000**0.5


class Mapped(jb.stats.Moment):
    function: object

    def terms(self, frame, x):
        return (self.function(x),)

    def finish(self, constants, means, total):
        return means[0]


@pytest.mark.slow
def test_terms_may_be_booleans():
    x, share = X[:, 0], Mapped(lambda x: x > 2)
    for design in {}, {"clusters": np.arange(200) % 25}:
        ours = jb.bootstrap(0, x, share, 99, **design)
        expected = jb.bootstrap(0, x > 2, num_resamples=99, **design)
        np.testing.assert_allclose(ours.estimate, expected.estimate)
        for method in "bca", "studentized":
            np.testing.assert_allclose(
                ours.interval(0.8, method), expected.interval(0.8, method), 1e-5
            )
    np.testing.assert_allclose(share(x), np.mean(x > 2))


def test_terms_of_ones_own_lose_whole_rows_unless_they_say_that_they_keep_columns_apart():
    class Apart(Mapped):
        columnwise = True

    gappy = np.where((np.arange(200) < 50)[:, None] & [True, False], np.nan, X)
    shares = Mapped(lambda x: x / x.sum(1, keepdims=True))
    np.testing.assert_allclose(
        jb.bootstrap(0, gappy, shares, 9, nan_policy="omit").estimate, shares(X[50:])
    )
    accumulator = jb.Accumulator(Apart(jnp.log), 9, nan_policy="omit")
    state = accumulator.update(accumulator.update(accumulator.init(0), gappy[:50]), gappy[50:])
    np.testing.assert_allclose(accumulator.result(state).estimate, np.nanmean(np.log(gappy), 0))


def test_what_an_extension_may_not_do_is_refused_by_name():
    class Pair(Mapped):
        def finish(self, constants, means, total):
            return means[0], total

    with pytest.raises(TypeError, match="one array"):
        jb.bootstrap(0, X, Pair(abs))
    for name in "size", "_frequencies":
        with pytest.raises(TypeError, match=f"inherits '{name}'"):
            type("Clashing", (jb.weights.Scheme,), {"__annotations__": {name: int}})


class Projected(jb.stats.Statistic):
    def evaluate(self, constants, prepared, weights):
        return weights @ prepared[0]


class Rotated(jb.stats.Moment):
    def terms(self, frame, x):
        return (x @ jnp.ones((3, 3)),)

    def finish(self, constants, means, total):
        return means[0] @ jnp.ones((3, 3))


class Smoothed(jb.weights.Scheme):
    def weights(self, noise, dtype):
        return noise.uniform((len(noise), self.size)) @ jnp.ones((self.size, self.size), dtype)


class Mixed(jb.bandits.Policy):
    def increments(self, rewards):
        return [(0, 1.0), (1, rewards)]

    def posterior(self, totals):
        return jnp.ones((3, 3)) @ totals[:, 1]

    def draw(self, noise, posterior, contexts):
        return posterior + jnp.ones((3, 3)) @ noise.normal((3, len(noise)))


def choose(key, _):
    return Mixed(3).choose(key, Mixed(3).init(), 5, propensities=False).arm


@pytest.mark.parametrize(
    "call",
    [
        lambda key, x: jb.bootstrap(key, x, Projected(), 50).interval(method="bca"),
        lambda key, x: jb.bootstrap(key, x, Rotated(), 50).replicates,
        lambda key, x: jb.bootstrap(key, x, np.mean, 50, scheme=Smoothed()).replicates,
        choose,
        lambda key, x: jax.vmap(jax.jit(choose), (0, None))(jax.random.split(key), x),
    ],
    ids=["Statistic", "Moment", "Scheme", "Policy", "Policy under vmap"],
)
def test_a_product_in_a_hook_keeps_full_precision_on_a_gpu(call):
    assert_no_tf32(cuda_text(call, jax.random.key(0), jnp.ones((20, 3))))


@pytest.mark.parametrize(
    ("base", "hooks"),
    [
        (
            jb.stats.Statistic,
            "arguments columnwise name check frame prepare evaluate influence range_of",
        ),
        (jb.stats.Moment, "powers terms finish rebase"),
        (jb.weights.Scheme, "size indices weights rescaling sums"),
        (jb.mcmc.Move, "is_jump propose adapt"),
    ],
)
def test_a_base_class_shows_its_hooks_and_nothing_else(base, hooks):
    public = {name for name in set(dir(base)) - set(dir(base.__base__)) if not name.startswith("_")}
    assert public == set(hooks.split())
