"""Estimate what one call of a function costs from its trace, and size batches of calls by that.

A function's footprint is the memory and the work of one call among many under ``vmap``. It is found
by walking the equations of the jaxpr. Only values that differ between the calls count, since
``vmap`` computes the others once. Memory is the peak number of such values that are alive, and work
is a rough count of additions.

A user's statistic or density is evaluated for thousands of resamples or chains. Under one ``vmap``
its temporaries could exhaust the memory, so the library must know how many calls to make at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxboot._core.execution.hardware import CPU, Hardware, by_platform
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.functions.callbacks import inner_jaxprs
from jaxboot._core.types import PyTree

# Roughly, what these cost for each value that they read, where an addition costs 1.
_COSTS = {"sort": 256, "scatter": 8, "scatter-add": 8, "cumsum": 8, "gather": 2}
_FACTORISATIONS = "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"
_TURNS_OF_A_WHILE_LOOP = 16  # a guess, since a trace does not say how long such a loop runs
_PRODUCTS_AN_ADDITION = 8  # multiply-adds of a matrix product that are costed as one addition


class Footprint(NamedTuple):
    """The cost of one call among many under ``vmap``. What the calls share counts for nothing."""

    memory: int  # values that exist at once if nothing is fused, so a bound on every device
    work: int  # roughly, in additions

    def calls_at_once(self, hardware: Hardware) -> int:
        """Return how many calls fit in the hardware's allowance for temporaries, at least one.

        The allowance is a number of values, and is larger on a GPU than on a CPU.
        """
        return max(hardware.temporaries // max(self.memory, 1), 1)


def footprint(jaxpr: Jaxpr, own: Any) -> Footprint:
    """Measure a trace whose last arguments, ``own``, are the ones that differ between calls."""
    num_own = len(jax.tree.leaves(own))
    num_shared = len(jaxpr.invars) - num_own
    return _measure(jaxpr, (False,) * num_shared + (True,) * num_own)


def _size(variable: Any) -> int:
    """Return the number of values in a variable of a jaxpr."""
    return math.prod(getattr(variable.aval, "shape", ()))


@functools.lru_cache(256)
def _measure(jaxpr: Jaxpr, differs: tuple[bool, ...]) -> Footprint:
    """Return the footprint of a jaxpr. ``differs`` tells which of its inputs vary between calls.

    An equation counts if it reads a value that varies, and its outputs then vary too. They are
    alive until their last use. Memory is the peak of what is alive plus what the equation at hand
    needs, and work is the sum over the equations.
    """
    last_use = _last_uses(jaxpr)
    varying = {variable for variable, flag in zip(jaxpr.invars, differs, strict=True) if flag}
    alive: dict[Any, int] = {}  # the size of each intermediate value that is still needed
    peak_memory = 0
    work = 0
    for position, equation in enumerate(jaxpr.eqns):
        inputs_differ = tuple(isinstance(x, Var) and x in varying for x in equation.invars)
        if not any(inputs_differ):
            continue
        step = _of_equation(equation, inputs_differ)
        peak_memory = max(peak_memory, sum(alive.values()) + step.memory)
        work += step.work
        varying.update(equation.outvars)
        alive |= {variable: _size(variable) for variable in equation.outvars}
        alive = {x: size for x, size in alive.items() if last_use.get(x, 0) > position}
    return Footprint(peak_memory, work)


def _last_uses(jaxpr: Jaxpr) -> dict[Var, int]:
    """Map each variable to the last equation that reads it. Outputs outlive all the equations.

    Equations are numbered by position. After that one, a value no longer counts towards memory.
    """
    last_use = {}
    for position, equation in enumerate(jaxpr.eqns):
        for variable in equation.invars:
            if isinstance(variable, Var):
                last_use[variable] = position
    for variable in jaxpr.outvars:
        if isinstance(variable, Var):
            last_use[variable] = len(jaxpr.eqns)
    return last_use


def _of_equation(equation: JaxprEqn, differs: tuple[bool, ...]) -> Footprint:
    """Return the footprint of one equation, with any loop bodies, branches or calls inside it.

    ``differs`` tells which of its inputs vary between calls. The work of the inner jaxprs adds up,
    but only the largest one's memory counts. A loop holds its outputs beside its body's values.
    """
    turns = _num_turns(equation)
    is_loop = turns is not None
    parts = []
    for inner in inner_jaxprs(equation):
        if not is_loop and len(inner.invars) == len(differs):
            parts.append(_measure(inner, differs))
        else:
            # A loop's carry may come to differ between calls though it starts the same.
            parts.append(_measure(inner, (True,) * len(inner.invars)))

    written = sum(map(_size, equation.outvars))
    read = max(_size(x) for x, flag in zip(equation.invars, differs, strict=True) if flag)
    inner_work = (turns or 1) * sum(part.work for part in parts)
    work = _work_of_primitive(equation, read, written) + inner_work
    inner_memory = max((part.memory for part in parts), default=0)
    memory = inner_memory + written if is_loop else max(inner_memory, written)
    return Footprint(memory, work)


def _num_turns(equation: JaxprEqn) -> int | None:
    """Return how often a loop runs its body, or None if the equation is no loop.

    The work of the body is multiplied by it.
    """
    if equation.primitive.name == "scan":
        return equation.params.get("length")
    if equation.primitive.name == "while":
        return _TURNS_OF_A_WHILE_LOOP
    return None


def _work_of_primitive(equation: JaxprEqn, read: int, written: int) -> int:
    """Estimate the work of an equation, in additions, leaving out any jaxprs inside it.

    ``read`` is the size of its largest input that varies between calls, and ``written`` the total
    size of its outputs. Matrix products and factorisations cost more than those sizes show.
    """
    name = equation.primitive.name
    work = max(read, written) * _COSTS.get(name, 1)
    if name == "dot_general":
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        left_shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
        terms_an_output = math.prod(left_shape[axis] for axis in summed_axes)
        work += written * terms_an_output // _PRODUCTS_AN_ADDITION
    elif name in _FACTORISATIONS:
        work *= math.isqrt(read)  # a matrix of n * n values takes about n**3 steps
    return work


def bounded_vmap(function: Callable[[Any], Any], inputs: PyTree, axis: int = 0) -> Any:
    """Do as ``jax.vmap`` does, on only as many inputs at a time as memory allows.

    The inputs are mapped over ``axis``, and the outputs are stacked along their first axis. It
    serves where a user's function is applied to every posterior draw or replicate.
    """
    function = jax.jit(function, inline=True)  # so that it is traced once
    count = jax.tree.leaves(inputs)[0].shape[axis]

    def inputs_at(numbers: Array) -> Any:
        return jax.tree.map(lambda array: jax.numpy.take(array, numbers, axis, mode="clip"), inputs)

    one_input = jax.eval_shape(lambda: inputs_at(jax.numpy.uint32(0)))
    cost = footprint(jax.make_jaxpr(function)(one_input).jaxpr, one_input)
    if count <= cost.calls_at_once(CPU):  # a CPU has the smallest allowance
        return jax.vmap(function, axis)(inputs)

    def tile(numbers: Array) -> Any:
        return jax.vmap(function, axis)(inputs_at(numbers))

    # map_tiles calls tile on runs of the inputs' numbers, and joins the outputs. by_platform gives
    # it the allowance of whichever device this is compiled for.
    return by_platform(lambda hardware: map_tiles(tile, count, cost.calls_at_once(hardware)))
