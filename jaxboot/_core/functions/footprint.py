"""What one call of a function costs, read from its trace, and loops that are sized by it."""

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
_TURNS_OF_A_WHILE_LOOP = 16


class Footprint(NamedTuple):
    """Of one call among many under ``vmap``. What the calls share counts for nothing."""

    memory: int  # values that exist at once if nothing is fused, so a bound on every device
    work: int

    def calls_at_once(self, hardware: Hardware) -> int:
        return max(hardware.temporaries // max(self.memory, 1), 1)


def footprint(jaxpr: Jaxpr, own: Any) -> Footprint:
    """Measure a trace whose last arguments, ``own``, are the ones that differ between calls."""
    count = len(jax.tree.leaves(own))
    return _measure(jaxpr, (False,) * (len(jaxpr.invars) - count) + (True,) * count)


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


@functools.lru_cache(256)
def _measure(jaxpr: Jaxpr, differs: tuple[bool, ...]) -> Footprint:
    last_use = {v: i for i, e in enumerate(jaxpr.eqns) for v in e.invars if isinstance(v, Var)}
    last_use |= {v: len(jaxpr.eqns) for v in jaxpr.outvars if isinstance(v, Var)}
    own = {v for v, flag in zip(jaxpr.invars, differs, strict=True) if flag}
    alive: dict[Any, int] = {}
    memory = work = 0
    for i, equation in enumerate(jaxpr.eqns):
        flags = tuple(isinstance(v, Var) and v in own for v in equation.invars)
        if not any(flags):
            continue
        step = _of_equation(equation, flags)
        memory, work = max(memory, sum(alive.values()) + step.memory), work + step.work
        own.update(equation.outvars)
        alive |= {v: _size(v) for v in equation.outvars}
        alive = {v: size for v, size in alive.items() if last_use.get(v, 0) > i}
    return Footprint(memory, work)


def _of_equation(equation: JaxprEqn, differs: tuple[bool, ...]) -> Footprint:
    name, written = equation.primitive.name, sum(map(_size, equation.outvars))
    turns = {"scan": equation.params.get("length"), "while": _TURNS_OF_A_WHILE_LOOP}.get(name)
    inner = [
        # A loop's carry may come to differ between calls though it starts the same.
        _measure(
            j,
            differs if turns is None and len(j.invars) == len(differs) else (True,) * len(j.invars),
        )
        for j in inner_jaxprs(equation)
    ]
    read = max(_size(v) for v, flag in zip(equation.invars, differs, strict=True) if flag)
    work = max(read, written) * _COSTS.get(name, 1)
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        work += written * math.prod(equation.invars[0].aval.shape[i] for i in summed) // 8  # type: ignore[attr-defined]
    elif name in _FACTORISATIONS:
        work *= math.isqrt(read)
    work += (turns or 1) * sum(part.work for part in inner)
    memory = max((part.memory for part in inner), default=0)
    return Footprint(max(memory, written) if turns is None else memory + written, work)


def bounded_vmap(function: Callable[[Any], Any], inputs: PyTree, axis: int = 0) -> Any:
    """``jax.vmap``, on as many inputs at a time as the function's own temporaries allow."""
    function = jax.jit(function, inline=True)  # so that it is traced once
    count = jax.tree.leaves(inputs)[0].shape[axis]

    def some(numbers: Array) -> Any:
        return jax.tree.map(lambda array: jax.numpy.take(array, numbers, axis, mode="clip"), inputs)

    one = jax.eval_shape(lambda: some(jax.numpy.uint32(0)))
    size = footprint(jax.make_jaxpr(function)(one).jaxpr, one)
    if count <= size.calls_at_once(CPU):
        return jax.vmap(function, axis)(inputs)

    def tile(numbers: Array) -> Any:
        return jax.vmap(function, axis)(some(numbers))

    return by_platform(lambda hardware: map_tiles(tile, count, size.calls_at_once(hardware)))
