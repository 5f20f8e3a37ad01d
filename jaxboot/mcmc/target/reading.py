"""From the user's function and start to a ``Density``, and starting coordinates for each chain.

The function is a NumPyro model, a log density that JAX can trace, or one that must run *on the
host*, in plain Python. A density is *noisy* if its value may be a random estimate.

``jb.metropolis`` calls ``read_target`` for a new run, and ``read_again`` for a resumed one. A
``Space`` maps the sampler's unbounded coordinates to the user's bounded, discrete or periodic
parameters. A ``Function`` is a callable bound to its data, and once ``frozen`` it holds that data
as constants, which compare by value.
"""

from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.host import OnHost, calls_the_host
from jaxboot._core.inputs.options import require
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Data,
    PyTree,
    UserFunction,
    default_float,
    is_traced,
    namespace,
)
from jaxboot.mcmc.target.density import Density, read_arrays
from jaxboot.mcmc.target.host import HostDensity
from jaxboot.mcmc.target.labels import parameter_names
from jaxboot.mcmc.target.numpyro_model import Model, is_model, read_model, starts_of
from jaxboot.mcmc.target.space import (
    Discrete,
    Periodic,
    Space,
    coordinates_of_start,
    hold_settings,
    read_space,
    with_angles,
)
from jaxboot.random import Key


@dataclass(frozen=True)
class InPython:
    """Marks a density whose trace has proved not to compute what it does.

    The call is made again with this mark, which sends the density to the host. Unlike
    ``jb.on_host``, it does not allow the density to be noisy.
    """

    function: UserFunction

    def __call__(self, *args: PyTree) -> PyTree:
        return self.function(*args)


def read_target(
    key: Key,
    function: UserFunction,
    args: tuple[Data, ...],
    initial: PyTree,
    per_chain: PyTree,
    num_chains: int | None,
    bounds: Data,
    discrete: Discrete,
    periodic: Periodic,
) -> tuple[Density, AnyArray]:
    """Return the density, and the starts in unbounded coordinates, with axes (coordinate, chain).

    ``initial`` is one start for all chains, and ``per_chain`` has one for each along a first axis.
    """
    leading = int(per_chain is not None)  # the number of axes before a parameter's own
    # Leaves that are not parameters, such as functions, are wrapped so that they are not sampled.
    given = hold_settings(per_chain if leading else initial)
    start = read_arrays("initial", given)
    traced = is_traced(start)
    start = start if traced else jax.tree.map(np.asarray, start)
    if leading:
        num_chains = _count_starts(start, num_chains)

    if start is None or (isinstance(start, dict) and is_model(function, args)):
        if bounds is not None or discrete:
            raise ValueError("A NumPyro model's priors give its bounds and its discrete sites.")
        # Unless the user gave every chain a start, half of them start from draws of the prior.
        model = read_model(function, args, periodic)._replace(starts_where_asked=bool(leading))
        # A trace of the model shows whether it is slow to evaluate, and so gets smaller defaults.
        model = cast(Model, model.with_cost(model.adapted(default_float())))
        return model, starts_of(model, start, leading, num_chains or default_chains(model), key).T

    if Layout.of(start, leading).size == 0:
        raise ValueError("The initial position is empty.")
    rows = flatten(start, default_float() if traced else FLOAT64, leading)
    require((abs(rows) < np.inf).all(), "The initial position holds NaN or an infinite value.")
    space = read_space(given, start, leading, bounds, discrete)
    space = with_angles(space, periodic, parameter_names(given, space.layout))
    density = _fastest_form(function, args, space)
    rows = coordinates_of_start(space, rows)
    # A model whose data was passed as ``initial`` fails to trace, and would run on the host.
    if density.on_host and is_model(function, args or (given,)):
        raise TypeError("A NumPyro model takes its data in args=(...), and initial only as a dict.")
    shape = num_chains or default_chains(density), space.layout.size
    return density, namespace(rows).broadcast_to(rows, shape).T


def _count_starts(start: PyTree, num_chains: int | None) -> int:
    """Return the length of the first axis, which all arrays must share with any ``num_chains``.

    That length is the number of chains, when the user gives a start for each.
    """
    first_axes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(start)}
    if len(first_axes) != 1 or () in first_axes or (num_chains and first_axes != {(num_chains,)}):
        raise ValueError(
            "Every array of initial_per_chain needs a leading axis with an entry for each "
            f"chain, but their shapes are {Layout.of(start).shapes}."
        )
    return first_axes.pop()[0]


def default_chains(density: Density) -> int:
    """Return the default number of chains, which is smaller the more an evaluation costs."""
    if density.on_host:
        return 32
    return 64 if density.is_costly else 256


def read_again(earlier: Density, function: UserFunction, args: tuple[Data, ...]) -> Density:
    """Return the density of a resumed run, in the same space, and with the same data by default.

    The chains' coordinates have their meaning only in that space. A function that had to go to the
    host stays there.
    """
    args = args or earlier.function.unpack()[1]
    if not isinstance(earlier, Model):
        stays_on_host = earlier.on_host and earlier.function.unpack()[0] is function
        if stays_on_host and not earlier.noisy:
            function = InPython(function)
        return _fastest_form(function, args, earlier.space)
    model = read_model(function, args, earlier.periodic_sites)
    if model.layout != earlier.layout:
        raise ValueError(
            "A resumed run needs a model with the same parameters, of the same shapes."
        )
    bounds = [(space.low, space.high) for space in (model.space, earlier.space)]
    if not is_traced(bounds):
        now, before = (np.array(ends, np.float32) for ends in bounds)
        require(
            np.array_equal(now, before, equal_nan=True),
            "A resumed run needs a model whose discrete and periodic sites have the same bounds. "
            "Start a new run.",
        )
    return model._replace(space=earlier.space)


def is_same(density: Density, earlier: Density) -> bool:
    """Tell whether both are one function of equal data. Traced ones are taken to be so.

    A resumed run asks this of a noisy density, whose values cannot show a change. If it is the
    same, the chains keep their stored estimates, as pseudo-marginal sampling requires.
    """
    now, before = density.function, earlier.function
    if is_traced(now, before):
        return True
    return now.frozen() == before.frozen() and (is_traced(earlier) or not earlier.data_has_changed)


def _fastest_form(function: UserFunction, args: tuple[Data, ...], space: Space) -> Density:
    """Return the first form of the density that works, of these three.

    1. It is traced with its data as arguments, so that new data compiles nothing.
    2. It is traced with its data as constants, which suits a function that applies NumPy to those.
    3. It runs on the host, where a fault of its own is raised as it is.
    """
    if in_python := isinstance(function, InPython):
        function = function.function
    host_density = partial(HostDensity, space=space, is_costly=True)
    if isinstance(function, OnHost):  # the user asked for the host by ``jb.on_host``
        as_given = Function.of(function.function, *args)
        return host_density(
            as_given, noisy=True, vectorized=function.vectorized, pool=function.pool
        )
    bound = Function.of(function, *read_arrays("args", args))
    eager = runs_now(args, space)  # false under ``jit``, or if any of these is traced
    # In the other two forms a Python integer stays one, since it may be a size.
    plain = Function.of(function, *read_arrays("args", args, integers=False))
    if in_python:
        return host_density(plain)
    for density in Density(bound, space), Density(plain.frozen(), space):
        # This tries to trace the density. The result is ``on_host`` if that fails.
        adapted = density.adapted(default_float(), may_use_host=True)
        if not adapted.on_host:
            # A part that is wrapped in ``jb.on_host`` may be a random estimate.
            noisy = calls_the_host(adapted.trace.jaxpr)
            if noisy and eager and not adapted.closes_over_tracers:
                return host_density(plain, noisy=True)
            return density._replace(noisy=noisy).with_cost(adapted)
    # Under a trace the host must be asked for, so the first form is left to raise its error.
    return host_density(plain) if eager else Density(bound, space)
