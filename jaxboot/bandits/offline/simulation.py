"""Many independent replications of a policy in an environment.

A *step* is one decision, and a *batch* is the steps between two updates of the policy.
``replications.py`` has the *kernel*, or jitted function, that plays batches. This module checks the
options and runs that kernel from one *stop* to the next. A stop is a number of batches after which
the running totals are recorded, or the simulation ends.

An ``Experiment`` holds what all replications share, and ``Replications`` where each stands, along a
last axis. ``start`` makes the replications, and ``advance_of(experiment)`` is the kernel. The *lag*
is how many batches late the rewards arrive. A simulation runs either *eagerly*, from Python, or
traced inside the user's ``jit``, and its ``Mode`` says which.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxboot._core.execution.hardware import Hardware, by_platform
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.runner import Runner
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import ceil_div, write_slice
from jaxboot._core.functions.adapter import adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_size, whole_number
from jaxboot._core.printing import warn
from jaxboot._core.types import AnyArray, Data, PyTree, UserFunction, namespace
from jaxboot.bandits.offline.environments import Custom, Environment
from jaxboot.bandits.offline.replications import Experiment, Replications, advance_of, start
from jaxboot.bandits.policies.hybrid import Hybrid
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.state import State
from jaxboot.random import Key, as_key, stream_of

# Replications are not split among threads into groups that make fewer draws a batch than this,
# since fewer cost about as much.
_MIN_DRAWS_PER_STEP = 2**10
_LONGEST_STRIDE = 100  # in batches
_MOST_CLIPPED = 1e-3  # a larger share of clipped rewards gets a warning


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


@entry_point
def simulate(
    key: Key,
    policy: Policy,
    environment: Environment | UserFunction,
    horizon: int,
    num_replications: int = 100,
    *,
    batch_size: int = 1,
    delay: int = 0,
    record: Data = 100,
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

    Returns:
        A ``Simulation``: each replication's regret, reward and pulls at the recorded steps.

    >>> world = jb.bandits.Bernoulli([0.4, 0.5])
    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(2), world, 1000, record=[10, 1000])
    >>> run.regret.shape
    (100, 2)
    """
    if policy.num_groups is not None:
        raise ValueError("An environment has no groups, so simulate takes no num_groups.")
    horizon = whole_number("horizon", horizon)
    count = whole_number("num_replications", num_replications)
    batch_size = min(whole_number("batch_size", batch_size), horizon)
    num_batches = ceil_div(horizon, batch_size)
    lag = min(ceil_div(whole_number("delay", delay, least=0), batch_size), num_batches)
    recorded = np.unique(-(-_read_record(record, horizon) // batch_size))  # in batches, rounded up
    _check_memory(policy, count, len(recorded), batch_size, lag)
    stream = stream_of(key)
    mode = Mode.of(stream, environment, mesh=mesh)
    if not isinstance(environment, Environment):
        environment, mode = _from_function(environment, horizon, mode)

    experiment = Experiment(
        policy._for_learning,  # the policy, with its numeric options as arrays
        environment.for_policy(policy),
        stream,
        np.uint32(horizon),
        batch_size,
        lag,
        mode.mesh,
    )
    stops = np.union1d(recorded, num_batches)
    run = partial(_run_eagerly, mode) if mode.eager else _run_traced
    runs, totals, pulls = run(experiment, count, stops)
    # The kernel keeps the replications along the last axis, and the user gets them first.
    totals, pulls, state = jax.tree.map(
        lambda array: namespace(array).moveaxis(array, -1, 0),
        (totals[: len(recorded)], pulls[: len(recorded)], runs.state),
    )
    # The kernel's policy had no names and only stand-ins for its options. Put the real ones back.
    state = state._replace(_owner=policy._owner, _names=policy._names)
    steps = np.minimum(recorded * batch_size, horizon)
    return Simulation(steps, totals[..., 0], totals[..., 1], pulls, runs.num_clipped, state)


def _check_memory(policy: Policy, count: int, num_records: int, batch_size: int, lag: int) -> None:
    """Refuse a simulation whose records, or whose ``count`` replications, would be too large.

    The user then learns what to lower before anything is allocated. A replication holds its state's
    sums, and the feedback of the batch in play and of the ``lag`` batches that wait.
    """
    values_a_record = policy.num_arms + 2  # each arm's pulls, the regret and the reward
    check_size("The records", count * num_records * values_a_record, 2**30, "Record fewer steps.")
    whole_number("num_replications times batch_size", count * batch_size)
    values_a_state = policy.num_arms * policy.num_sums
    values_a_step = 3 + (policy.context_size or 0)  # its arm, reward and flag, and its context
    values_held = (lag + 1) * batch_size * values_a_step
    if isinstance(policy, Hybrid):  # each step has features for every arm
        values_held += batch_size * values_a_state
    size = count * (values_a_state + values_held)
    check_size("The replications", size, 2**30, "Lower num_replications, batch_size or delay.")


def _from_function(environment: UserFunction, horizon: int, mode: Mode) -> tuple[Environment, Mode]:
    """Wrap a user's function as an environment, and return it with the mode in which to run.

    The mode becomes a traced one if the function closes over traced values.
    """
    if not callable(environment):
        raise TypeError(f"environment must be an environment or a function, not {environment!r}.")
    function = Function.of(environment)
    # It is called twice a step, inside the kernel, so it never runs on the host.
    # ``adapt`` traces it, and takes a fingerprint by which a changed function compiles anew.
    adapted = adapt("the environment", function, as_key(0), np.int32(0), may_use_host=False)
    if adapted.closes_over_tracers:
        mode = mode.traced()
    if mode.eager:
        # This refuses a function whose trace computes something other than a plain call does.
        adapted.verified(function, partial(_example_steps, horizon))
    return Custom(function, adapted.fingerprint), mode


def _example_steps(horizon: int) -> list[tuple[Array, Array]]:
    """Return some keys and steps, on which a user's function is checked against its trace.

    A function that uses NumPy's random numbers, say, would be frozen by tracing, and differs here.
    """
    steps = np.random.default_rng(0).integers(horizon, size=32)
    return [(as_key(i), jnp.int32(step)) for i, step in enumerate(steps)]


def _read_record(record: Data, horizon: int) -> np.ndarray:
    """Return the steps to record, from a list of them or from how many to space evenly.

    They count decisions from 1, and the caller rounds them up to the ends of batches.
    """
    if np.ndim(record) == 0:
        count = min(whole_number("record", record), horizon)
        check_size("The steps to record", count, 2**24, "Record fewer steps.")
        return np.arange(1, count + 1) * horizon // count
    steps = np.ravel(as_numbers("record", record))
    if steps.size == 0 or not ((steps >= 1) & (steps <= horizon)).all():
        raise ValueError(f"The steps to record must lie between 1 and the horizon, {horizon:,}.")
    return np.ceil(steps).astype(int)


def _run_traced(
    experiment: Experiment, count: int, stops: np.ndarray
) -> tuple[Replications, AnyArray, AnyArray]:
    """Run ``count`` replications in one ``scan``.

    It returns the replications at the end; their regret and reward, with axes (stop, 2,
    replication); and their pulls, with axes (stop, arm, replication). This is the way inside a
    user's ``jit``, where Python cannot step in between the stops.
    """

    def on(hardware: Hardware) -> tuple[Replications, AnyArray, AnyArray]:
        """Run the simulation in the form that suits this hardware."""
        stride = _stride(stops, hardware)
        ends = stops if stride is None else np.arange(stride, stops[-1] + 1, stride)

        def segment(carry: tuple[Replications, PyTree], span: Array) -> tuple[PyTree, None]:
            """Play from batch ``span[0]`` up to ``span[1]``, and write record ``span[2]``."""
            runs, records = carry
            runs = advance_of(experiment)(experiment, runs, span[0], span[1], stride)

            # Each segment overwrites the record of the next stop, so the last one's stays.
            def write(rows: Array, row: Array) -> Array:
                """Put a running total into its table of records, at the row of the next stop."""
                return write_slice(rows, row[None], span[2], 0)

            return (runs, jax.tree.map(write, records, (runs.totals[0], runs.pulls))), None

        # ``totals[0]`` holds the sums of regret and reward, and ``pulls`` each arm's choices.
        runs = start(experiment, count)
        records = tuple(
            jnp.zeros((len(stops), *x.shape), x.dtype) for x in (runs.totals[0], runs.pulls)
        )
        # A span is its first batch, its end, and the number of the first stop from that end on.
        spans = np.column_stack([np.append(0, ends[:-1]), ends, stops.searchsorted(ends)])
        (runs, (totals, pulls)), _ = scan(segment, (runs, records), spans.astype(np.int32))
        return runs, totals, pulls

    # A trace does not know its device, so the compiler keeps the form that suits it.
    return by_platform(on)


def _stride(stops: np.ndarray, hardware: Hardware) -> int | None:
    """Return a fixed number of batches for each call of the kernel, or None if any will do.

    A GPU waits for the host at each turn of a loop of unknown length. So there the kernel plays a
    fixed number, which divides every stop. The stride is the largest such number up to
    ``_LONGEST_STRIDE``.
    """
    if not hardware.waits_at_branches:
        return None
    common = np.gcd.reduce(stops)
    return max(stride for stride in range(1, _LONGEST_STRIDE + 1) if common % stride == 0)


def _run_eagerly(
    mode: Mode, experiment: Experiment, count: int, stops: np.ndarray
) -> tuple[Replications, AnyArray, AnyArray]:
    """Return what ``_run_traced`` does, as NumPy's arrays.

    The replications are split into groups that run side by side, in calls that are short enough for
    progress and Ctrl-C. The last group may be filled out with extra replications, which are
    dropped.
    """
    policy = experiment.policy
    # About this many random numbers go into one batch of all the replications.
    draws = count * policy.num_arms * experiment.batch_size * policy.draw_cost()
    # The runner takes each group through short spans by ``checked``, and yields at each stop.
    # Its ``num_lanes`` is how many groups are worth making.
    runner = Runner(mode, "simulating")
    size = ceil_div(count, min(runner.num_lanes, ceil_div(draws, _MIN_DRAWS_PER_STEP)))
    groups = [start(experiment, size, i) for i in range(0, count, size)]
    experiment, groups = runner.place((experiment, groups))
    stride = _stride(stops, mode.hardware)
    # Compile once, into a function that the groups' threads may call side by side.
    lowered = advance_of(experiment).lower(experiment, groups[0], 0, 0, stride)
    call = partial(runner.share(lowered), experiment)

    def joined(trees: PyTree) -> PyTree:
        """Join the groups along their last axis of replications, and drop the extra ones."""
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1)[..., :count], *trees)

    def checked(group: Replications, first: int, last: int) -> Replications:
        """Advance a group, and refuse invalid feedback. The ends count strides, or else batches."""
        if stride is None:
            group = call(group, first, last)
        else:
            for number in range(first, last):
                group = call(group, number * stride, 0)
        # A kernel cannot raise, so the state counts bad feedback. Extra replications are ignored.
        if np.asarray(group.state.num_rejected)[np.asarray(group.number) < count].any():
            raise ValueError("The environment gave a reward or a context that is NaN or infinite.")
        return group

    records = []
    for groups in runner.run(checked, groups, (stops // (stride or 1)).tolist()):  # noqa: B020
        # ``totals[0]`` holds the sums of regret and reward, without their rounding errors.
        records.append(joined((group.totals[0], group.pulls) for group in groups))
    runs = joined(groups)
    share = runs.num_clipped.mean() / int(experiment.horizon)
    if share > _MOST_CLIPPED:
        warn(
            f"{share:.1%} of the rewards lay outside the policy's bounds, and it saw them clipped."
        )
    totals, pulls = map(np.stack, zip(*records, strict=True))
    return runs, totals.astype(float), pulls
