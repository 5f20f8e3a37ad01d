"""The simulator's kernel. Every array ends in an axis of replications, which a CPU vectorises."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxboot._core.execution.hardware import Hardware, by_platform, stored
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.programs import OWN_SUMS, Kernel, kernel
from jaxboot._core.execution.tiles import add_compensated, map_tiles, spread
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import AnyArray, Count, Numbers, OptionalArray, PyTree
from jaxboot.bandits.offline.environments import Custom, Environment
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.hybrid import Hybrid
from jaxboot.bandits.policies.learning import add_feedback
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import featured
from jaxboot.bandits.serving.posterior import Fit, Server, traced_fit
from jaxboot.bandits.serving.requests import Request, read_contexts
from jaxboot.random import substream


class Experiment(Tree):
    """What all replications share."""

    argument: Argument
    environment: Environment
    stream: AnyArray
    horizon: Numbers
    batch_size: int
    lag: int  # in batches
    mesh: Mesh | None = static()

    @property
    def policy(self) -> Policy:
        """The policy's form, with stand-ins for its numeric options."""
        return cast(Policy, self.argument.policy)


class Replications(NamedTuple):
    number: Array
    stream: AnyArray  # the environment's
    state: State
    world: PyTree
    pending: Feedback  # of the last batches, in a ring
    totals: tuple[Array, Array]  # regret and reward, and their rounding errors
    pulls: Array
    num_clipped: AnyArray


def _for_each(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return jax.vmap(function, in_axes=-1, out_axes=-1)


@kernel("count")
def start(experiment: Experiment, count: int, first: Count = 0) -> Replications:
    policy, environment = experiment.policy, experiment.environment

    def one(number: Array) -> Replications:
        own, state = substream(experiment.stream, number), policy.init()
        world = environment.start(own)
        means, _, contexts = environment.round(
            world, own, lax.iota(jnp.uint32, experiment.batch_size)
        )
        if means.shape[-1] != policy.num_arms:
            raise ValueError(
                f"The policy has {policy.num_arms} arms, but the environment has {means.shape[-1]}."
            )
        ring, features = jnp.zeros((experiment.lag, experiment.batch_size), jnp.float32), None
        if policy.context_size is not None:
            features = jnp.zeros((*ring.shape, policy.context_size), jnp.float32)
            _check_contexts(policy, contexts)
        pending = Feedback(ring.astype(jnp.int32), ring, features, ring.astype(bool))
        zeros, pulls = jnp.zeros(2, jnp.float32), jnp.zeros(policy.num_arms, jnp.int32)
        return Replications(number, own, state, world, pending, (zeros, zeros), pulls, jnp.int32(0))

    return _for_each(one)(jnp.uint32(first) + lax.iota(jnp.uint32, count))


def _check_contexts(policy: Policy, contexts: OptionalArray) -> None:
    shape = policy.num_arms, policy.context_size
    if not isinstance(policy, Hybrid):
        read_contexts(contexts, policy.context_size)
    elif contexts is None or contexts.shape[1:] != shape:
        raise ValueError(f"Hybrid needs a context of shape {shape}: each arm's features.")


def _advance(
    experiment: Experiment, runs: Replications, first: Count, last: Count, stride: int | None = None
) -> Replications:
    """Batches ``first`` to ``last`` of every replication. ``stride`` is their number, if known."""

    def span(inputs: tuple[PyTree, ...], offset: Count, length: int) -> Replications:
        experiment, runs, first, last = inputs

        def on(hardware: Hardware) -> Replications:
            play = partial(_play, experiment, hardware)

            def tile(numbers: Array) -> Replications:
                some = jax.tree.map(lambda array: array.at[..., numbers].get(mode="clip"), runs)
                if stride is None:
                    return fori_loop(first, last, play, some)
                return fori_loop(0, stride, lambda number, some: play(first + number, some), some)

            most = hardware.rejection_tile // (experiment.policy.num_arms * experiment.batch_size)
            return map_tiles(tile, length, max(most, 16), offset, axis=-1)

        return by_platform(on)

    return spread(span, (experiment, runs, first, last), len(runs.number), experiment.mesh, axis=-1)


_ADVANCE = {
    is_custom: Kernel(_advance, ("stride",), OWN_SUMS if is_custom else None)
    for is_custom in (False, True)
}


def advance_of(experiment: Experiment) -> Kernel[..., Replications]:
    """Return the kernel that plays some batches of this experiment."""
    return _ADVANCE[isinstance(experiment.environment, Custom)]


def _choose(
    argument: Argument,
    stream: AnyArray,
    runs: Replications,
    contexts: OptionalArray,
    size: int,
    hardware: Hardware,
) -> Array:
    """A batch of arms for each replication."""
    policy, count = argument.policy, len(runs.number)

    def arms_of(fitted: Fit, decisions: Array, contexts: Array | None) -> Array:
        return Server.of(argument, stream, fitted).fresh_places(decisions, contexts)[0]

    fit = partial(traced_fit, argument)
    fitted = (fit if contexts is None else jax.vmap(fit, -1))(jnp.asarray(runs.state._totals))

    def tile(steps: Array) -> Array:
        decisions = steps[:, None] + size * runs.number[None]
        if contexts is not None:
            return jax.vmap(arms_of, (0, -1, -1), -1)(fitted, decisions, contexts[steps])
        repeated = jax.tree.map(lambda array: jnp.tile(array, len(steps)), fitted)
        return arms_of(repeated, decisions.ravel(), None).reshape(-1, count)

    return map_tiles(tile, size, 4 * hardware.rejection_tile // (policy.num_arms * count))


def _choose_by_features(
    argument: Argument, stream: AnyArray, runs: Replications, features: Array, hardware: Hardware
) -> tuple[Array, Array]:
    """Return a batch of arms for each replication, and the features of those."""
    size, num_arms = features.shape[:2]
    request = Request(None, None, lax.iota(jnp.int32, num_arms), None)  # type: ignore[arg-type]

    @_for_each
    def choose(state: State, own: Array, number: Array) -> tuple[Array, Array]:
        server = featured.server_of(argument, stream, (state._totals, state._shared))
        slates, _ = featured.answers(server, request, own, size, 1, "arms", hardware, size * number)
        return slates[:, 0], own[jnp.arange(size), slates[:, 0]]

    return choose(runs.state, features, runs.number)


@in_float64
def _bounds(argument: Argument) -> list[Array]:
    return [jnp.asarray(end, jnp.float32) for end in argument.in_float64().reward_bounds()]


def _play(
    experiment: Experiment, hardware: Hardware, batch: Array, runs: Replications
) -> Replications:
    policy, environment = experiment.policy, experiment.environment
    size, contextual = experiment.batch_size, policy.context_size is not None
    steps = batch.astype(jnp.uint32) * size + lax.iota(jnp.uint32, size)

    @_for_each
    def observe(world: PyTree, own: Array) -> Array:
        return jnp.asarray(environment.round(world, own, steps).contexts, jnp.float32)

    @_for_each
    def pull(world: PyTree, own: Array, arms: Array) -> tuple[Array, Array]:
        means, pay, _ = environment.round(world, own, steps)
        chosen = means[arms] if means.ndim == 1 else means[jnp.arange(size), arms]
        return pay(arms), means.max(-1) - chosen

    @_for_each
    def evolve(world: PyTree, own: Array) -> tuple[PyTree, Array | None]:
        return environment.evolve(world, substream(own, batch), size)

    contexts = observe(runs.world, runs.stream) if contextual else None
    argument, stream = experiment.argument, substream(experiment.stream, batch, 1)
    if isinstance(policy, Hybrid):
        arms, contexts = _choose_by_features(
            argument, stream, runs, cast(Array, contexts), hardware
        )
    else:
        arms = _choose(argument, stream, runs, contexts, size, hardware)
    rewards, regrets = stored(lambda: pull(runs.world, runs.stream, arms))
    real = jnp.broadcast_to(steps[:, None] < experiment.horizon, arms.shape)
    seen = jnp.where(
        jnp.isfinite(rewards), jnp.clip(rewards, *_bounds(experiment.argument)), rewards
    )

    feedback, pending = Feedback(arms, seen, contexts, real), runs.pending
    if experiment.lag:
        slot, newest = batch % experiment.lag, feedback
        feedback = jax.tree.map(lambda ring: ring[slot], pending)
        pending = jax.tree.map(lambda ring, new: ring.at[slot].set(new), pending, newest)
    learn = partial(add_feedback, experiment.argument)
    state = (_for_each(learn) if contextual else learn)(runs.state, feedback)

    world, replaced = evolve(runs.world, runs.stream)
    if replaced is not None:
        state = state._replace(_totals=jnp.where(replaced[None, :, None], 0, state._totals))
        outdated = _for_each(jnp.take)(replaced, pending.arms)
        pending = pending._replace(where=pending.where & ~outdated)

    gained = jnp.stack([jnp.where(real, values, 0).sum(0) for values in (regrets, rewards)])
    pulled = real[None] & (arms[None] == lax.iota(jnp.int32, policy.num_arms)[:, None, None])
    return runs._replace(
        state=state,
        world=world,
        pending=pending,
        totals=add_compensated(*runs.totals, gained),
        pulls=runs.pulls + pulled.sum(1, dtype=jnp.int32),
        num_clipped=runs.num_clipped + (real & (seen != rewards)).sum(0, dtype=jnp.int32),
    )
