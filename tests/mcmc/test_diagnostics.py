import arviz
import numpy as np
import pytest
import xarray
from scipy import signal

import jaxboot as jb


def autoregressive(chains, length, phi=0.9, seed=0):
    noise = np.random.default_rng(seed).normal(size=(chains, length + 200))
    return signal.lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise)[:, 200:]


DRAWS = {
    "slow": autoregressive(4, 1001),
    "antithetic": autoregressive(2, 500, -0.3),
    "ties": np.exp(autoregressive(8, 400)).round(1),
    "one chain apart": autoregressive(4, 300, 0.5) + np.array([[0], [0], [0], [1]]),
    "one chain wider": autoregressive(4, 300, 0.5) * np.array([[1], [1], [1], [3]]),
}


@pytest.mark.parametrize("draws", DRAWS.values(), ids=DRAWS)
def test_agreement_with_arviz(draws, monkeypatch):
    if arviz.__version__.startswith("0."):  # its Numba path fails under NumPy 2.4
        monkeypatch.setattr(arviz.Numba, "numba_flag", False)
    data = xarray.Dataset({"x": (("chain", "draw"), draws)})
    pairs = [
        (jb.mcmc.r_hat(draws), arviz.rhat(data)),
        (jb.mcmc.ess(draws), arviz.ess(data, method="bulk")),
        (jb.mcmc.ess(draws, "tail"), arviz.ess(data, method="tail", prob=(0.05, 0.95))),
        (jb.mcmc.ess(draws, "mean"), arviz.ess(data, method="mean")),
        (jb.mcmc.mcse(draws), arviz.mcse(data, method="mean")),
        (jb.mcmc.mcse(draws, "sd"), arviz.mcse(data, method="sd")),
    ]
    np.testing.assert_allclose([a for a, _ in pairs], [b["x"].item() for _, b in pairs], rtol=1e-6)


def test_errors_match_the_spread_over_repeated_runs():
    runs = autoregressive(4 * 400, 1000, 0.7).reshape(400, 4, 1000).transpose(1, 2, 0)
    np.testing.assert_allclose(jb.mcmc.ess(runs).mean(), 4000 * 0.3 / 1.7, rtol=0.05)
    for of, estimates in ("sd", runs.std((0, 1))), (0.05, np.quantile(runs, 0.05, axis=(0, 1))):
        np.testing.assert_allclose(jb.mcmc.mcse(runs, of).mean(), estimates.std(), rtol=0.16)


def test_nested_r_hat_passes_short_chains_and_catches_a_remembered_start():
    draws = autoregressive(1024, 100)
    assert jb.mcmc.r_hat(draws) > 1.15
    assert jb.mcmc.nested_r_hat(draws, 32) < 1.01
    starts = np.repeat(np.random.default_rng(1).normal(size=(32, 1)), 32, axis=0)
    expected = np.sqrt(1 + 0.25 * starts.var(ddof=1) + 0.17 / 32)
    assert jb.mcmc.nested_r_hat(draws + starts / 2, 32) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("draws", [np.ones((4, 50)), np.full((4, 50), np.nan), np.eye(3)])
def test_draws_that_say_nothing_give_nan(draws):
    assert np.isnan([jb.mcmc.r_hat(draws), jb.mcmc.ess(draws), jb.mcmc.mcse(draws)]).all()


def test_the_tails_of_a_discrete_quantity_have_an_effective_size():
    flags = autoregressive(4, 1000) > 0
    assert jb.mcmc.ess(flags, "tail") == pytest.approx(jb.mcmc.ess(flags, "mean"))
