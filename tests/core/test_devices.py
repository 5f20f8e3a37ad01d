"""Several devices and several processes. Each needs a fresh JAX, so this file runs itself."""

import re
import socket

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import finish, start

X = np.random.default_rng(0).normal(1000, 1, (1002, 2)).astype(np.float32)


@pytest.mark.parametrize("check", ["resamples", "chains_and_replications"])
@pytest.mark.slow
def test_three_devices(check):
    finish(start("core.test_devices", f"on_three_devices({check})"))


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    finish(*(start("core.test_devices", f"as_process({number}, {port})") for number in range(2)))


def test_a_density_awaits_each_call_since_a_long_queue_deadlocks_a_mesh(monkeypatch):
    from jaxboot.mcmc.target import density

    events = []

    class Pending:
        def __init__(self, _, positions):
            events.append("called")
            self.values = positions[0]

        def __array__(self, dtype=None, copy=None):
            events.append("awaited")
            return self.values

    monkeypatch.setattr(density, "_evaluate", Pending)
    positions = np.arange(6.0)[None]
    values = density.Density(None, None).evaluate(positions, width=2)
    np.testing.assert_array_equal(values, positions[0])
    assert events == ["called", "awaited"] * 3


def on_three_devices(check):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 3)
    check(jax.make_mesh((3,), ("devices",)))


def assert_same(result, expected):
    tolerance = 1e-3 * np.min(expected.standard_error) + 2e-7 * np.max(expected.estimate)
    np.testing.assert_allclose(result.replicates, expected.replicates, 0, tolerance)
    np.testing.assert_allclose(result.standard_error, expected.standard_error, 1e-4)


def by_rows(mesh, array):
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def resamples(mesh):
    import jaxboot as jb
    from jaxboot._core.execution.mode import with_automatic_axes
    from jaxboot._resampling.stream.shards import gather_parts

    calls = (jb.bayesian_bootstrap, np.mean, 100_003), (jb.bootstrap, lambda x: x.std(0), 7)
    for resample, *options in calls:
        assert_same(resample(0, X, *options, mesh=mesh), resample(0, X, *options))
    traced = jax.jit(lambda x: jb.bootstrap(0, x, num_resamples=100, mesh=mesh))(X)
    assert_same(traced, jb.bootstrap(0, X, num_resamples=100))
    assert len(traced.replicates.devices()) == 3

    rows = by_rows(mesh, X)
    for resample in jb.bayesian_bootstrap, jb.bootstrap:
        assert_same(resample(0, rows, np.var, 100), resample(0, X, np.var, 100))
    with pytest.raises(ValueError, match="NaN"):
        jb.bayesian_bootstrap(0, by_rows(mesh, np.where(X > 1003, np.nan, X)), np.var, 100)
    with jax.enable_x64(True):
        options = jb.stats.var, 100, True, X.dtype, with_automatic_axes(mesh), "devices"
        text = (
            gather_parts.lower(np.zeros(4, np.uint32), (X,), *options).lowered.compile().as_text()
        )
    assert (
        len(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(-start)?\(", text))
        == 1
    )


def chains_and_replications(mesh):
    import jaxboot as jb

    def log_density(x):
        return -0.5 * x * x

    spread = jb.metropolis(0, log_density, 0.0, num_chains=65, num_samples=500, mesh=mesh)
    assert spread.samples.shape == (65, 500)
    assert abs(spread.samples.std() - 1) < 4.5 * jb.mcmc.mcse(spread.samples, "sd")
    a, b = (
        jb.metropolis(0, log_density, resume=spread, num_samples=500, mesh=m) for m in (mesh, None)
    )
    assert np.isclose(a.samples, b.samples, atol=1e-4).mean() > 0.99

    setting = 0, jb.bandits.Thompson(2), jb.bandits.Bernoulli([0.4, 0.5]), 50, 20
    np.testing.assert_array_equal(
        *(jb.bandits.simulate(*setting, mesh=m).pulls for m in (mesh, None))
    )

    policy, last = setting[1], jax.devices()[-1]
    state = policy.update(jax.device_put(policy.init(), last), 0, 1)
    assert policy.choose(0, state, 5).arm.device == last


def as_process(number, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 3)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import jaxboot as jb

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 3)), ("hosts", "devices"))
    expected = jb.bayesian_bootstrap(0, X, num_resamples=1001)
    assert_same(jb.bayesian_bootstrap(0, X, num_resamples=1001, mesh=mesh), expected)
    rows = by_rows(mesh, X)
    assert not rows.is_fully_addressable
    assert_same(jb.bayesian_bootstrap(0, rows, num_resamples=1001), expected)
    classical = jb.bootstrap(0, rows, num_resamples=1001)
    np.testing.assert_allclose(classical.standard_error, X.std(0) / np.sqrt(1002), rtol=0.1)
    assert "Poisson" in str(classical.summary())
    with pytest.raises(ValueError, match="several hosts"):
        jb.bootstrap(0, rows, np.median)
    jax.distributed.shutdown()
