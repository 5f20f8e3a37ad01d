"""The simulator's kernel, which plays batches of decisions in many replications at once.

A *kernel* is a jitted function, a *replication* is one independent run of the policy, and a *step*
is one decision. In each *batch* of steps the policy chooses arms from its posterior, the
environment pays, and the policy learns from the rewards that are due. Every array ends in an axis
of replications, which a CPU vectorises.

``simulate`` calls ``start`` once, and then the kernel that ``advance_of`` gives. A *stream* is the
words of a random key, a *world* is what changes over time in one replication's environment, and a
*tile* is as many replications or steps as are computed together. An environment's ``round`` gives
the arms' means, a function from chosen arms to rewards, and any contexts (features). ``Feedback``
holds each step's arm, reward and context, and in ``where`` whether it counts.
"""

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
from jaxboot._core.execution.tiles import add_compensated, map_tiles, share_among_devices
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import AnyArray, Count, Numbers, OptionalArray, PyTree
from jaxboot.bandits.offline.environments import Custom, Environment
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.hybrid import Hybrid
from jaxboot.bandits.policies.inputs import read_contexts
from jaxboot.bandits.policies.learning import add_feedback
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import featured
from jaxboot.bandits.serving.posterior import PosteriorFit, PosteriorSampler, traced_fit
from jaxboot.bandits.serving.requests import Request
from jaxboot.random import substream


class Experiment(Tree):
    """What all replications share."""

    # The policy, with its numeric options as arrays, so that new values compile nothing.
    argument: PolicyArgument
    environment: Environment
    stream: AnyArray
    horizon: Numbers  # the steps in each replication
    batch_size: int
    lag: int  # how many batches late the rewards arrive
    mesh: Mesh | None = static()

    @property
    def policy(self) -> Policy:
        """The policy, with placeholders for its numeric options.

        It serves for sizes and for the kind of policy, which must be static in a kernel. The
        options' true values are arrays in ``argument``.
        """
        return cast(Policy, self.argument.policy)


class Replications(NamedTuple):
    """Where some replications stand. Each array has them along its last axis."""

    number: Array  # among all the replications of the experiment
    stream: AnyArray  # the environment's
    state: State  # what the policy has learnt
    world: PyTree
    pending: Feedback  # of the last ``lag`` batches, in a ring, and not yet learnt from
    totals: tuple[Array, Array]  # the sums of regret and reward, and then their rounding errors
    pulls: Array  # of each arm
    num_clipped: AnyArray  # rewards that lay outside the policy's bounds


def _for_each(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Map a function of one replication over the last axis of its arguments and results.

    Environments and policies are written for one replication, and this runs them on all at once.
    """
    return jax.vmap(function, in_axes=-1, out_axes=-1)


@kernel("count")
def start(experiment: Experiment, count: int, first: Count = 0) -> Replications:
    """Return ``count`` replications that have not yet played, numbered from ``first``.

    An environment whose arms or contexts do not suit the policy is refused.
    """
    policy = experiment.policy
    environment = experiment.environment

    def one(number: Array) -> Replications:
        """Return the replication with this number, with its own stream and no feedback pending."""
        stream = substream(experiment.stream, number)
        state = policy.init()
        world = environment.start(stream)
        steps = lax.iota(jnp.uint32, experiment.batch_size)
        means, _, contexts = environment.round(world, stream, steps)
        if means.shape[-1] != policy.num_arms:
            raise ValueError(
                f"The policy has {policy.num_arms} arms, but the environment has {means.shape[-1]}."
            )
        ring = jnp.zeros((experiment.lag, experiment.batch_size), jnp.float32)
        features = None
        if policy.context_size is not None:
            features = jnp.zeros((*ring.shape, policy.context_size), jnp.float32)
            _check_contexts(policy, contexts)
        pending = Feedback(ring.astype(jnp.int32), ring, features, ring.astype(bool))
        zeros = jnp.zeros(2, jnp.float32)
        pulls = jnp.zeros(policy.num_arms, jnp.int32)
        return Replications(
            number, stream, state, world, pending, (zeros, zeros), pulls, jnp.int32(0)
        )

    return _for_each(one)(jnp.uint32(first) + lax.iota(jnp.uint32, count))


def _check_contexts(policy: Policy, contexts: OptionalArray) -> None:
    """Refuse a batch of the environment's contexts if the policy cannot take their shape.

    Their axes must be (step, feature), or (step, arm, feature) for ``Hybrid``, which gives every
    arm features of its own. Checking at the start gives a clear error, and not one from deep in the
    kernel.
    """
    shape = policy.num_arms, policy.context_size
    if not isinstance(policy, Hybrid):
        read_contexts(contexts, policy.context_size)
    elif contexts is None or contexts.shape[1:] != shape:
        raise ValueError(f"Hybrid needs a context of shape {shape}: each arm's features.")


def _advance(
    experiment: Experiment, runs: Replications, first: Count, last: Count, stride: int | None = None
) -> Replications:
    """Play the batches from ``first`` up to ``last``, but not that one, in every replication.

    With a ``stride``, that many batches are played and ``last`` is ignored, so the loop has a
    static length, which spares a GPU a wait for the host at each turn.
    """

    def span(inputs: tuple[PyTree, ...], offset: Count, length: int) -> Replications:
        """Advance the ``length`` replications from ``offset``, which are one device's share."""
        experiment, runs, first, last = inputs

        def on(hardware: Hardware) -> Replications:
            """Play these replications in tiles of a size that suits the hardware."""
            play = partial(_play, experiment, hardware)

            def tile(numbers: Array) -> Replications:
                """Take the replications at these indices through all the batches."""
                some = jax.tree.map(lambda array: array.at[..., numbers].get(mode="clip"), runs)
                if stride is None:
                    return fori_loop(first, last, play, some)
                return fori_loop(0, stride, lambda number, some: play(first + number, some), some)

            # A tile's posterior draws, one for each arm and step, are about as many as the device
            # best makes at once. ``map_tiles`` plays each tile and joins the results.
            most = hardware.rejection_tile // (experiment.policy.num_arms * experiment.batch_size)
            return map_tiles(tile, length, max(most, 16), offset, axis=-1)

        return by_platform(on)

    # With a mesh each device advances an equal share, and without one a single span has them all.
    return share_among_devices(
        span, (experiment, runs, first, last), len(runs.number), experiment.mesh, axis=-1
    )


# A user's environment may hold a form of sum that XLA can miscompile, which ``OWN_SUMS`` avoids.
_ADVANCE = {
    is_custom: Kernel(_advance, ("stride",), OWN_SUMS if is_custom else None)
    for is_custom in (False, True)
}


def advance_of(experiment: Experiment) -> Kernel[..., Replications]:
    """Return the kernel that plays some batches of this experiment.

    It is ``_advance``, compiled with a safer option if the environment is ``Custom``, a user's
    function.
    """
    return _ADVANCE[isinstance(experiment.environment, Custom)]


def _choose(
    argument: PolicyArgument,
    stream: AnyArray,
    runs: Replications,
    contexts: OptionalArray,
    size: int,
    hardware: Hardware,
) -> Array:
    """Choose ``size`` arms in each replication, with axes (step, replication).

    Each is the best in a posterior draw of its own, but for a few that *explore* and choose evenly.
    ``contexts`` has axes (step, feature, replication). ``_play`` has the environment pay these
    arms, for any policy but ``Hybrid``.
    """
    policy = argument.policy
    count = len(runs.number)

    def arms_of(fitted: PosteriorFit, decisions: Array, contexts: Array | None) -> Array:
        """Return the arm that each of these numbered decisions draws best, or explores."""
        # ``fresh_places`` makes a posterior draw for each decision, and gives a list of one arm.
        return PosteriorSampler.of(argument, stream, fitted).fresh_places(decisions, contexts)[0]

    fit = partial(traced_fit, argument)  # from the learnt sums to the posterior
    # The sums that the policy has learnt, with axes (part, arm, sum, replication). Each sum is kept
    # as two float32 parts, for precision.
    totals = jnp.asarray(runs.state._totals)
    # With no contexts, a fit takes a last axis of bandits as it is.
    fitted = fit(totals) if contexts is None else jax.vmap(fit, -1)(totals)

    def tile(steps: Array) -> Array:
        """Choose for these steps of the batch, with axes (step, replication)."""
        # The replications share a stream, so each numbers its decisions apart from the others'.
        decisions = steps[:, None] + size * runs.number[None]
        if contexts is not None:
            return jax.vmap(arms_of, (0, -1, -1), -1)(fitted, decisions, contexts[steps])
        repeated = jax.tree.map(lambda array: jnp.tile(array, len(steps)), fitted)
        return arms_of(repeated, decisions.ravel(), None).reshape(-1, count)

    return map_tiles(tile, size, 4 * hardware.rejection_tile // (policy.num_arms * count))


def _choose_by_features(
    argument: PolicyArgument,
    stream: AnyArray,
    runs: Replications,
    features: Array,
    hardware: Hardware,
) -> tuple[Array, Array]:
    """Choose a batch of arms in each replication of ``Hybrid``, for which every arm has features.

    ``features`` has axes (step, arm, feature, replication). It returns the arms, with axes (step,
    replication), and the chosen arms' features, with axes (step, feature, replication), from which
    the policy will learn.
    """
    size, num_arms = features.shape[:2]
    # Every arm is a candidate, and there are no shared contexts, masks or groups.
    request = Request(None, None, lax.iota(jnp.int32, num_arms), None)  # type: ignore[arg-type]

    @_for_each
    def choose(state: State, own: Array, number: Array) -> tuple[Array, Array]:
        """Choose for one replication, with every arm as a candidate and a fresh draw a step."""
        # Fit the posterior to the arms' own sums and to those that all arms share. Then ask it for
        # a list of one arm at each step. The replications share a stream, so each numbers its
        # decisions from ``size * number`` on.
        sampler = featured.sampler_of(argument, stream, (state._totals, state._shared))
        slates, _ = featured.answers(
            sampler, request, own, size, 1, "arms", hardware, size * number
        )
        return slates[:, 0], own[jnp.arange(size), slates[:, 0]]

    return choose(runs.state, features, runs.number)


@in_float64
def _bounds(argument: PolicyArgument) -> list[Array]:
    """Return the least and the most reward that the policy accepts, in float32.

    Rewards are clipped to them before the policy learns, since it would reject any outside.
    """
    return [jnp.asarray(end, jnp.float32) for end in argument.in_float64().reward_bounds()]


def _play(
    experiment: Experiment, hardware: Hardware, batch: Array, runs: Replications
) -> Replications:
    """Play batch number ``batch`` in every replication: choose, be paid, learn, and keep count.

    This is the body of the kernel's loop. Regret and reward count at once and unclipped, while the
    policy sees the rewards clipped and ``lag`` batches late.
    """
    policy = experiment.policy
    environment = experiment.environment
    size = experiment.batch_size
    contextual = policy.context_size is not None
    steps = batch.astype(jnp.uint32) * size + lax.iota(jnp.uint32, size)

    @_for_each
    def observe(world: PyTree, own: Array) -> Array:
        """Return one replication's contexts, which the policy sees before it chooses."""
        return jnp.asarray(environment.round(world, own, steps).contexts, jnp.float32)

    @_for_each
    def pull(world: PyTree, own: Array, arms: Array) -> tuple[Array, Array]:
        """Return each step's reward and its regret: the best arm's mean less the chosen arm's."""
        means, pay, _ = environment.round(world, own, steps)
        chosen = means[arms] if means.ndim == 1 else means[jnp.arange(size), arms]
        return pay(arms), means.max(-1) - chosen

    @_for_each
    def evolve(world: PyTree, own: Array) -> tuple[PyTree, Array | None]:
        """Return one replication's next world, and a mask of its replaced arms or None."""
        return environment.evolve(world, substream(own, batch), size)

    contexts = observe(runs.world, runs.stream) if contextual else None
    argument = experiment.argument
    stream = substream(experiment.stream, batch, 1)  # the policy's, apart from the environment's
    if isinstance(policy, Hybrid):
        arms, contexts = _choose_by_features(
            argument, stream, runs, cast(Array, contexts), hardware
        )
    else:
        arms = _choose(argument, stream, runs, contexts, size, hardware)
    # ``stored`` keeps XLA from computing the environment again for each use of its output.
    rewards, regrets = stored(lambda: pull(runs.world, runs.stream, arms))
    # The last batch may run past the horizon, and those steps count for nothing.
    real = jnp.broadcast_to(steps[:, None] < experiment.horizon, arms.shape)
    # An infinite reward is not clipped, so that the policy still rejects it.
    seen = jnp.where(jnp.isfinite(rewards), jnp.clip(rewards, *_bounds(argument)), rewards)

    due, pending = _delayed(
        Feedback(arms, seen, contexts, real), runs.pending, batch, experiment.lag
    )
    # With no contexts, ``add_feedback`` takes a last axis of replications as it is.
    learn = partial(add_feedback, argument)
    state = _for_each(learn)(runs.state, due) if contextual else learn(runs.state, due)

    world, replaced = evolve(runs.world, runs.stream)
    if replaced is not None:  # forget what a replaced arm has earned, and what it is still owed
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


def _delayed(
    newest: Feedback, pending: Feedback, batch: Array, lag: int
) -> tuple[Feedback, Feedback]:
    """Return the feedback from ``lag`` batches ago, and the ring with ``newest`` in its slot.

    This is the user's ``delay``. The ring, ``pending``, has a first axis of ``lag`` slots, and
    starts with feedback that does not count.
    """
    if not lag:
        return newest, pending
    slot = batch % lag
    due = jax.tree.map(lambda ring: ring[slot], pending)
    return due, jax.tree.map(lambda ring, new: ring.at[slot].set(new), pending, newest)
