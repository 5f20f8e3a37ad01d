"""Kernels, and the one cache that holds all their compiled programs.

``jax.jit`` keeps a program for every shape and static argument that it has seen. Each holds
megabytes and up to some hundreds of memory maps, and Linux ends a process at 65,530 maps. JAX lets
go of a program once its function is gone. So each program here has a function of its own, and only
the latest are kept.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.stages import Compiled, Lowered, Traced

from jaxboot._core.execution.hardware import NUMPY, formulated_for, is_transformed, only_hardware
from jaxboot._core.types import PyTree

T = TypeVar("T")
P = ParamSpec("P")

# Enough for a script's whole work. As many of the largest hold about 40,000 maps.
PROGRAMS_KEPT = 128
# XLA stops at 256-bit vectors by default, which costs the hash a third of its speed on AVX-512.
FULL_WIDTH: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
# Sharing a step of a few microseconds among cores costs more than the step.
ONE_CORE: dict[str, int | str] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# On a CPU, jaxlib 0.10.2 hands sums to YNNPACK, which gets c * (a[None] * b[:, None]).sum(2) wrong
# once that has over 2**15 entries. A user's function under vmap can take just that form.
OWN_SUMS: dict[str, int | str] = (
    {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 11, 1) else {}
)


class _Program(NamedTuple):
    jitted: Any  # of the flat arrays
    compiled: dict[Hashable, tuple[Compiled, bool]]  # for threads to share, by where it runs


class Lowering(NamedTuple):
    """A program that is traced, and that any thread may compile."""

    program: _Program
    lowered: Lowered

    def compile(self, place: Hashable = None) -> tuple[Compiled, bool]:
        """Return it compiled for flat arrays, and whether it may run beside itself.

        In jaxlib 0.10 a batched LAPACK call holds one of XLA's threads while it waits for the
        others, so concurrent ones deadlock. A user's callback need not be thread-safe either.
        """
        module, known = self.lowered.compiler_ir(), self.program.compiled
        if (module, place) not in known:
            known[module, place] = self.lowered.compile(), "custom_call" not in str(module)
        return known[module, place]


class Kernel(Generic[P, T]):
    """A function under ``jax.jit``, whose programs lie in the cache.

    JAX allows compiler options only in an outermost call, so inside a trace it has none.
    """

    def __init__(
        self,
        function: Callable[P, T],
        static: tuple[str, ...] = (),
        options: Mapping[str, int | str] | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self.options = function, FULL_WIDTH | dict(options or {})
        self._names = tuple(inspect.signature(function).parameters)
        self._static = static

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if formulated_for.value is NUMPY:  # which lends this step to XLA, and takes back its arrays
            with formulated_for(None):
                return jax.tree.map(np.asarray, self(*args, **kwargs))
        program, arrays = self._find(args, kwargs)
        return program.jitted(*arrays)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowering:
        program, arrays = self._find(args, kwargs)
        return Lowering(program, program.jitted.lower(*arrays))

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> Traced:
        program, arrays = self._find(args, kwargs)
        return program.jitted.trace(*arrays)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any]]:
        """Return the program for these arguments, and their arrays in the order given."""
        named = dict(zip(self._names, args, strict=False), **kwargs)
        static = tuple([(name, named.pop(name)) for name in self._static if name in named])
        arrays, structure = jax.tree_util.tree_flatten(list(named.values()))
        shapes = tuple([getattr(array, "shape", ()) for array in arrays])
        is_outermost = not is_transformed()
        return _program(self, static, tuple(named), structure, shapes, is_outermost), arrays


@functools.lru_cache(PROGRAMS_KEPT)
def _program(
    kernel: Kernel,
    static: tuple[tuple[str, Any], ...],
    names: tuple[str, ...],
    structure: PyTree,
    shapes: Hashable,
    is_outermost: bool,
) -> _Program:
    def flat(*arrays: Any) -> Any:
        named = dict(zip(names, jax.tree.unflatten(structure, arrays), strict=True))
        with formulated_for(formulated_for.value or (only_hardware() if is_outermost else None)):
            return kernel.function(**named, **dict(static))

    flat.__name__ = kernel.function.__name__
    return _Program(jax.jit(flat, compiler_options=kernel.options if is_outermost else None), {})


def kernel(*static: str) -> Callable[[Callable[P, T]], Kernel[P, T]]:
    """Make a ``Kernel``, with the names of its static arguments."""
    return lambda function: Kernel(function, static)
