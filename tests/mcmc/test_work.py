"""How much a run does, and how it is carried on: effort, pools, checkpoints and extension."""

import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_mean

import jaxboot as jb
from jaxboot._core.execution import runner


def normal(x):
    return -(x**2).sum() / 2


class Counted:
    """A standard normal in NumPy, which fails once it has been called ``most`` times."""

    def __init__(self, most=np.inf, mean=0):
        self.calls, self.most, self.mean = 0, most, mean

    def __call__(self, x):
        if self.calls >= self.most:
            raise KeyboardInterrupt
        self.calls += len(x)
        return -((x - self.mean) ** 2).sum(1) / 2


def fit(density, **options):
    return jb.metropolis(0, jb.on_host(density, vectorized=True), np.zeros(2), **options)


@pytest.fixture(scope="module")
def whole():
    return fit(counted := Counted()), counted.calls


def test_a_batch_a_pool_and_single_calls_give_the_same_chains(whole):
    assert_mean((whole[0].samples ** 2).mean(1), 1)
    threads = []

    def noted(x):
        threads.append(threading.current_thread())
        return normal(x)

    with ThreadPoolExecutor(2) as pool:
        pooled = jb.metropolis(0, jb.on_host(noted, pool=pool), np.zeros(2))
        assert jax.device_get(pooled).extend(10).samples.shape == (32, 510, 2)
    assert threads.count(threading.current_thread()) < 0.01 * len(threads)
    np.testing.assert_array_equal(pooled.samples, whole[0].samples)
    assert jb.on_host(Counted(), vectorized=True)(np.ones(2)) == -1


def test_bad_batches_and_pools_are_refused():
    with pytest.raises(ValueError, match="one number for each of 1 positions, not shape"):
        fit(normal)
    with pytest.raises(TypeError, match="pool needs a map method"):
        jb.on_host(normal, pool=4)


@pytest.mark.parametrize("share", [0.1, 0.25, 0.8])
def test_an_interrupted_run_goes_on_to_the_same_draws(whole, share, tmp_path):
    chains, calls = whole
    with pytest.raises(KeyboardInterrupt):
        fit(Counted(share * calls), checkpoint=tmp_path / "run")
    again = fit(rest := Counted(), checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(again.samples, chains.samples)
    assert again.acceptance_rate == chains.acceptance_rate
    assert rest.calls < (1 - share + 0.05) * calls


def test_a_checkpoint_of_another_call_is_refused_and_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(Counted(3000), checkpoint=(path := tmp_path / "run"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another density, or with other data"):
        fit(Counted(mean=1), checkpoint=path)
    with pytest.raises(ValueError, match="made with num_chains 32, not 40"):
        fit(Counted(), checkpoint=path, num_chains=40)
    assert path.read_bytes() == before
    path.write_bytes(before[:-100])
    with pytest.raises(ValueError, match="damaged"):
        fit(Counted(), checkpoint=path)
    with pytest.raises(TypeError, match="only outside jit"):
        jax.jit(lambda key: jb.metropolis(key, normal, np.zeros(2), checkpoint=tmp_path / "new"))(0)


def test_a_checkpoint_of_format_1_goes_on(whole, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/format_1_metropolis.npz", tmp_path / "run")
    chains = fit(rest := Counted(), checkpoint=tmp_path / "run")
    assert rest.calls < 0.8 * whole[1]
    assert_mean((chains.samples**2).mean(1), 1)


@pytest.mark.slow
def test_a_compiled_run_with_modes_is_read_back_from_its_checkpoint(tmp_path):
    def run(**options):
        return jb.metropolis(0, two_peaks, np.zeros(20), num_samples=250, **options)

    def two_peaks(x):
        return normal(x[1:]) + jnp.logaddexp(-50 * (x[0] - 1) ** 2, -50 * (x[0] + 1) ** 2)

    expected = run()
    for _ in range(2):
        np.testing.assert_array_equal(run(checkpoint=tmp_path / "run").samples, expected.samples)


def test_an_extended_run_is_a_longer_one():
    with pytest.warns(jb.ReliabilityWarning, match="under 400 effective draws"):
        short = jb.metropolis(0, normal, np.zeros(2), num_chains=4, num_samples=50, thin=2)
    longer = jb.metropolis(0, normal, np.zeros(2), num_chains=4, num_samples=1000, thin=2)
    extended = short.extend(950)
    np.testing.assert_array_equal(extended.samples, longer.samples)
    assert extended.acceptance_rate == longer.acceptance_rate


@pytest.mark.slow
def test_a_run_that_lacks_draws_makes_more_within_its_effort():
    def run(counted, **options):
        return fit(counted, covariance=0.02, num_warmup=1000, **options)

    with pytest.warns(jb.ReliabilityWarning, match=r"jb.metropolis\(\.\.\., .*thin=3\)"):
        run(once := Counted(), effort=1)
    chains = run(more := Counted())
    assert chains.samples.shape == (32, 500, 2)
    assert once.calls < more.calls <= 16 * once.calls
    assert_mean((chains.samples**2).mean(1), 1)
    np.testing.assert_array_equal(run(Counted()).samples, chains.samples)
    with pytest.warns(jb.ReliabilityWarning):
        run(fixed := Counted(), num_samples=500)
    assert fixed.calls == once.calls


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_a_failed_run_gives_one_call_to_paste_and_two_such_mend_it():
    chains = fit(Counted(), covariance=0.02, num_warmup=1000, effort=1)
    for _ in range(2):
        (advice,) = re.findall(r"jb\.metropolis\(\.\.\., ([^)]*)\)", chains.verdict())
        chains = fit(Counted(), covariance=0.02, **eval(f"dict({advice})"))
    assert chains.converged


@pytest.mark.slow
def test_a_hopeless_run_stops_at_its_effort():
    calls = []
    for effort in 1, 6:
        with pytest.warns(jb.ReliabilityWarning):
            fit(counted := Counted(), covariance=1e-6, effort=effort)
        calls.append(counted.calls)
    assert 2 * calls[0] < calls[1] <= 6 * calls[0]


def test_a_terminal_shows_the_progress_of_warm_up_and_sampling(monkeypatch, capsys):
    monkeypatch.setattr(runner, "SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(Counted())
    assert re.search("warm-up.*sampling", capsys.readouterr().err, re.DOTALL)


@pytest.mark.slow
def test_a_costly_density_gets_a_smaller_first_attempt():
    y = np.random.default_rng(0).normal(size=50_000)
    chains = jb.metropolis(0, lambda mu, y: normal(y - mu), 0.0, (y,))
    assert chains.samples.shape == (64, 500)
    assert_mean(((chains.samples - y.mean()) ** 2).mean(1), 1 / len(y))


@pytest.mark.parametrize("effort", [0, 0.5, np.inf, "high", None])
def test_an_effort_that_is_no_number_of_attempts_is_refused(effort):
    with pytest.raises(ValueError, match="effort must be"):
        jb.metropolis(0, normal, np.zeros(2), effort=effort)


def test_a_checkpoint_of_a_noisy_density_knows_its_data_and_its_precision(tmp_path):
    def run(y, **options):
        noise = np.random.default_rng(0)
        estimate = jb.on_host(lambda x: -x * x / 2 + noise.normal(0, 0.1), like=0.0)
        path = tmp_path / "run"
        return jb.metropolis(0, lambda x, y: estimate(x - y), 0.0, (y,), checkpoint=path, **options)

    first = run(np.array(2.0))
    assert_mean(first.samples.mean(1), 2)
    np.testing.assert_array_equal(run(np.array(2.0)).samples, first.samples)
    with pytest.raises(ValueError, match="other data"):
        run(np.array(5.0))
    with pytest.raises(ValueError, match="made with dtype float64, not float32"):
        run(np.array(2.0), dtype=np.float32)
