"""Many replications of a policy in an environment."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxboot._backend import Hardware, by_platform, is_eager, kernel
from jaxboot._functions import Function, inspect_call
from jaxboot._inputs import AnyArray, as_numbers, check_size, whole_number
from jaxboot._mesh import automatic, place, spread
from jaxboot._progress import with_progress
from jaxboot._summary import warn
from jaxboot._tiling import add_compensated, ceil_div, map_tiles
from jaxboot.bandits._environments import Custom, Environment
from jaxboot.bandits._policy import Policy
from jaxboot.bandits._serving import Server, decide
from jaxboot.bandits._state import State
from jaxboot.random._threefry import Key, stream_of, substream

_DRAWS_A_CALL = 2**24


class Simulation(NamedTuple):
    """Running totals of each replication at the recorded ``steps``."""

    steps: AnyArray
    regret: AnyArray
    """(replications, records): the best arm's mean less the chosen arm's, summed."""
    reward: AnyArray
    """(replications, records)"""
    pulls: AnyArray
    """(replications, records, arms)"""
    num_clipped: AnyArray
    """Rewards of each replication that the policy saw clipped to its bounds."""
    state: State
    """Each replication's last state, along a leading axis."""


class _Schedule(NamedTuple):
    horizon: int
    batch_size: int
    lag: int  # in batches
    mesh: Mesh | None


class _Replication(NamedTuple):
    stream: Array
    state: State
    world: Any
    pending: Any  # the last batches' feedback, in a ring
    totals: tuple[Array, Array]  # regret and reward, and their rounding errors
    pulls: Array
    num_clipped: AnyArray


def simulate(
    key: Key,
    policy: Policy,
    environment: Any,
    horizon: int,
    num_replications: int = 100,
    *,
    batch_size: int = 1,
    delay: int = 0,
    record: Any = 100,
    mesh: Mesh | None = None,
) -> Simulation:
    """Run independent replications of a policy. Memory does not grow with the horizon.

    Args:
        environment: ``Bernoulli``, ``Gaussian``, ``Logged``, ``Labelled``, ``Churn``, or a
            function ``(key, step) -> Outcome``.
        horizon: Decisions in each replication.
        batch_size: Decisions between two updates.
        delay: Further steps until a batch's rewards arrive, rounded up to whole batches.
        record: How many evenly spaced steps to record, or which. Each is rounded up to the end
            of its batch.
        mesh: A ``jax.sharding.Mesh`` over whose devices the replications are spread.

    >>> world = jb.bandits.Bernoulli([0.4, 0.5])
    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(2), world, 1000, record=[10, 1000])
    >>> run.regret.shape
    (100, 2)
    """
    horizon, count = (
        whole_number("horizon", horizon),
        whole_number("num_replications", num_replications),
    )
    batch_size = min(whole_number("batch_size", batch_size), horizon)
    num_rounds = ceil_div(horizon, batch_size)
    lag = min(ceil_div(whole_number("delay", delay, least=0), batch_size), num_rounds)
    schedule = _Schedule(horizon, batch_size, lag, automatic(mesh))
    recorded = np.unique(-(-_read_record(record, horizon) // batch_size))
    check_size(
        "The records", count * len(recorded) * (policy.num_arms + 2), 2**30, "Record fewer steps."
    )
    stream, traced = stream_of(key), False
    if not isinstance(environment, Environment):
        if not callable(environment):
            raise TypeError(
                f"environment must be an environment or a function, not {environment!r}."
            )
        function = Function.of(environment)
        fingerprint, traced = inspect_call(
            "the environment", function, jax.random.key(0), np.int32(0)
        )
        environment = Custom(function, fingerprint)

    runs = _start(policy, environment, stream, schedule, count)
    totals: AnyArray
    pulls: AnyArray
    stops = np.union1d(recorded, num_rounds)
    if traced or not is_eager(runs, environment):

        def segment(runs: _Replication, span: AnyArray) -> tuple[_Replication, Any]:
            runs = _advance(policy, environment, runs, span[0], span[1], schedule)
            return runs, (runs.totals[0], runs.pulls)

        spans = np.column_stack([np.append(0, stops[:-1]), stops]).astype(np.int32)
        runs, (totals, pulls) = lax.scan(segment, runs, spans)
    else:
        runs, totals, pulls = _run_eagerly(policy, environment, runs, stops, schedule)
    totals, pulls = (array[: len(recorded)].swapaxes(0, 1) for array in (totals, pulls))
    steps = np.minimum(recorded * batch_size, horizon)
    return Simulation(steps, totals[..., 0], totals[..., 1], pulls, runs.num_clipped, runs.state)


def _read_record(record: Any, horizon: int) -> np.ndarray:
    if np.ndim(record) == 0:
        count = min(whole_number("record", record), horizon)
        return np.arange(1, count + 1) * horizon // count
    steps = np.ravel(as_numbers("record", record))
    if steps.size == 0 or not ((steps >= 1) & (steps <= horizon)).all():
        raise ValueError(f"The steps to record must lie between 1 and the horizon, {horizon:,}.")
    return np.ceil(steps).astype(int)


def _run_eagerly(
    policy: Policy,
    environment: Environment,
    runs: _Replication,
    stops: np.ndarray,
    schedule: _Schedule,
) -> tuple[_Replication, np.ndarray, np.ndarray]:
    work = max(runs.pulls.size * schedule.batch_size * policy._draw_cost(), 2**10)
    ends = np.union1d(stops, np.arange(0, stops[-1], max(_DRAWS_A_CALL // work, 1))[1:]).tolist()
    environment, runs = place((environment, runs), None, schedule.mesh)
    records, wanted = [], set(stops.tolist())
    for first, last in with_progress(zip([0, *ends], ends, strict=False), len(ends), "simulating"):
        runs = _advance(policy, environment, runs, first, last, schedule)
        if np.asarray(runs.state.num_rejected).any():
            raise ValueError("The environment gave a reward or a context that is NaN or infinite.")
        if last in wanted:
            records.append((np.asarray(runs.totals[0], float), np.asarray(runs.pulls)))
    clipped = np.asarray(runs.num_clipped)
    if (share := clipped.mean() / schedule.horizon) > 1e-3:
        warn(
            f"{share:.1%} of the rewards lay outside the policy's bounds, and it saw them clipped."
        )
    totals, pulls = map(np.stack, zip(*records, strict=True))
    return runs._replace(num_clipped=clipped), totals, pulls


@partial(jax.jit, static_argnames=("schedule", "count"))
def _start(
    policy: Policy, environment: Environment, stream: Array, schedule: _Schedule, count: int
) -> _Replication:
    def one(number: Array) -> _Replication:
        own = substream(stream, number)
        world = environment.start(own)
        example = environment.round(world, own, lax.iota(jnp.uint32, schedule.batch_size))
        if example.means.shape[-1] != policy.num_arms:
            raise ValueError(
                f"The policy has {policy.num_arms} arms, but the environment has "
                f"{example.means.shape[-1]}."
            )
        shape = schedule.lag, schedule.batch_size
        contexts = (
            policy._read_contexts(example.contexts) if hasattr(policy, "num_features") else None
        )
        contexts = None if contexts is None else jnp.zeros(shape + contexts.shape[1:], jnp.float32)
        pending = (
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, jnp.float32),
            contexts,
            jnp.zeros(shape, bool),
        )
        zeros, pulls = jnp.zeros(2, jnp.float32), jnp.zeros(policy.num_arms, jnp.int32)
        return _Replication(own, policy.init(), world, pending, (zeros, zeros), pulls, jnp.int32(0))

    return jax.vmap(one)(lax.iota(jnp.uint32, count))


@kernel("schedule")
def _advance(
    policy: Policy,
    environment: Environment,
    runs: _Replication,
    first: Any,
    last: Any,
    schedule: _Schedule,
) -> _Replication:
    """Batches ``first`` to ``last`` of every replication."""

    def span(inputs: tuple[Any, ...], start: Any, length: int) -> _Replication:
        environment, runs, first, last = inputs

        def on(hardware: Hardware) -> _Replication:
            play = jax.vmap(partial(_play, policy, environment, schedule, hardware), (None, 0))

            def tile(numbers: Array) -> _Replication:
                some = jax.tree.map(lambda array: array.at[numbers].get(mode="clip"), runs)
                return lax.fori_loop(first, last, play, some)

            most = hardware.rejection_tile // (policy.num_arms * schedule.batch_size)
            return map_tiles(tile, length, max(most, 16), start)

        return by_platform(on)

    return spread(span, (environment, runs, first, last), len(runs.pulls), schedule.mesh)


def _play(
    policy: Policy,
    environment: Environment,
    schedule: _Schedule,
    hardware: Hardware,
    number: Array,
    run: _Replication,
) -> _Replication:
    size = schedule.batch_size
    steps = number.astype(jnp.uint32) * size + lax.iota(jnp.uint32, size)
    stream = substream(run.stream, number)
    means, pay, contexts = environment.round(run.world, run.stream, steps)
    contexts = None if run.pending[2] is None else jnp.asarray(contexts, jnp.float32)
    arms, _ = decide(Server.of(policy, stream, run.state), contexts, None, size, False, hardware)
    rewards, real = pay(arms), steps < schedule.horizon

    chosen = (arms[:, None] == lax.iota(jnp.int32, policy.num_arms)[None]) & real[:, None]
    means = jnp.atleast_2d(means)
    regret = jnp.where(chosen, means.max(1, keepdims=True) - means, 0).sum()
    gained = jnp.stack([regret, jnp.where(real, rewards, 0).sum()])
    seen = jnp.where(jnp.isfinite(rewards), jnp.clip(rewards, *policy._reward_bounds()), rewards)

    feedback, pending = (arms, seen, contexts, real), run.pending
    if schedule.lag:
        slot, newest = number % schedule.lag, feedback
        feedback = jax.tree.map(lambda ring: ring[slot], pending)
        pending = jax.tree.map(lambda ring, new: ring.at[slot].set(new), pending, newest)
    state = policy.update(run.state, *feedback[:2], contexts=feedback[2], where=feedback[3])

    world, replaced = environment.evolve(run.world, substream(run.stream, number, 1), size)
    if replaced is not None:
        state = policy.reset(state, replaced)
        pending = *pending[:3], pending[3] & ~replaced[pending[0]]
    return _Replication(
        run.stream,
        state,
        world,
        pending,
        add_compensated(*run.totals, gained),
        run.pulls + chosen.sum(0, dtype=jnp.int32),
        run.num_clipped + (real & (seen != rewards)).sum(dtype=jnp.int32),
    )
