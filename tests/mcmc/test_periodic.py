"""Parameters on a circle, against the von Mises law."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import Z, assert_mean

import jaxboot as jb

CIRCLE = {"bounds": (0, 2 * np.pi), "periodic": True}


def von_mises(angles, kappa):
    return jnp.sum(kappa * jnp.cos(angles - 0.1))


def test_five_angles_near_the_wrap_are_one_mode_with_summaries_on_the_circle():
    chains = jb.metropolis(0, von_mises, np.full(5, 3.0), (4.0,), **CIRCLE)
    assert 0 <= chains.samples.min() < chains.samples.max() <= 2 * np.pi
    assert_mean(np.cos(chains.samples - 0.1).mean(1), special.i1(4) / special.i0(4))
    summary, (low, high), (mode,) = chains.summary(), chains.interval(), chains.modes
    np.testing.assert_allclose([summary["mean"], mode.centre], 0.1, atol=0.02)
    expected = np.repeat(stats.vonmises(4, 0.1).interval(0.95), 5).reshape(2, 5)
    np.testing.assert_allclose([low, high], expected, atol=0.04)
    np.testing.assert_allclose([summary["low"], summary["high"]], [low, high], atol=1e-3)
    assert summary["r_hat"].max() < 1.02
    assert jb.plot.density(chains)[0].get_xlim()[0] < -1
    low, high = jb.plot.corner(chains, truths=[6.2] * 5)[1, 0].get_xlim()
    assert low < -1 < high < 4


@pytest.mark.parametrize("kappa", [0.0, 0.5, 4.0])
def test_the_evidence_counts_one_turn(kappa):
    chains = jb.metropolis(0, von_mises, np.full(5, 3.0), (kappa,), **CIRCLE)
    assert_mean(
        np.cos(2 * (chains.samples - 0.1)).mean(1), special.iv(2, kappa) / special.i0(kappa)
    )
    value, error = chains.log_evidence()
    assert abs(value - 5 * np.log(2 * np.pi * special.i0(kappa))) < Z * error < 0.05


@pytest.mark.slow
def test_two_modes_of_the_day_under_jit_and_on_the_host():
    def log_density(p, xp=jnp):
        bumps = (
            weight * xp.exp(30 * xp.cos((p["hour"] - at) * np.pi / 12))
            for weight, at in ((3, 23.9), (1, 9))
        )
        return xp.log(sum(bumps)) - p["x"] ** 2 / 2

    def run(density):
        start, bounds = {"hour": 30.0, "x": 0.0}, ({"hour": 0}, {"hour": 24})
        return jb.metropolis(0, density, start, bounds=bounds, periodic=("hour",))

    for chains in (
        jax.jit(lambda: run(log_density))(),
        run(jb.on_host(lambda p: log_density(p, np))),
    ):
        assert chains.converged
        modes = chains.modes[:2]
        assert (abs(modes.weight - np.array([0.75, 0.25])) < Z * modes.standard_error).all()
        np.testing.assert_allclose(modes.centre["hour"], [23.9, 9], atol=0.07)


@pytest.mark.slow
def test_a_models_circular_site_and_a_named_one():
    def model():
        numpyro.sample("wind", dist.VonMises(3.1, 4.0))
        phase = numpyro.sample("phase", dist.Uniform(0, 1))
        numpyro.factor("peak", 4 * jnp.cos(2 * np.pi * (phase - 0.02)))
        numpyro.deterministic("twice", 2 * phase)

    chains = jb.metropolis(0, model, periodic="phase")
    assert len(chains.modes) == 1
    np.testing.assert_allclose(chains.summary()["mean"][::2], [0.02, 3.1], atol=0.01)
    assert chains.log_evidence().value == pytest.approx(np.log(special.i0(4)), abs=0.02)
    assert jb.mcmc.check_against_nuts(1, chains).passed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"periodic": "a"}, "two finite bounds, unlike a"),
        ({"periodic": "a", "bounds": (0, {"b": 1})}, "two finite bounds, unlike a"),
        ({"periodic": "a", "bounds": (0, 9), "discrete": "a"}, "real number"),
        ({"periodic": ("c",), "bounds": (0, 9)}, "names 'c', which is not among a, b"),
    ],
)
def test_a_parameter_that_cannot_wrap_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        jb.metropolis(0, lambda p: -p["a"], {"a": 1.0, "b": 0.5}, **options)


@pytest.mark.slow
def test_nuts_refuses_angles_beside_more_discrete_values_than_it_can_list():
    def model():
        numpyro.sample("phase", dist.Uniform(0, 2 * np.pi))
        with numpyro.plate("coins", 11):
            numpyro.sample("heads", dist.Bernoulli(0.5))

    chains = jb.metropolis(0, model, periodic=("phase",))
    with pytest.raises(ValueError, match="knows nothing of periodic="):
        jb.mcmc.check_against_nuts(0, chains)
