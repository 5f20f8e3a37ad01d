"""Kernels, and the one cache that holds all their compiled programs.

A kernel is a function that the library compiles. A program is that function compiled for one set of
shapes and static arguments.

``jax.jit`` keeps every program that it has made. Each holds megabytes and up to some hundreds of
memory maps, and Linux ends a process at 65,530 maps. JAX lets go of a program once its function is
gone. So each program here has a function of its own, and only the latest are kept.
"""

import functools
import inspect
import threading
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
# XLA stops at 256-bit vectors by default, which slows random numbers by a third on AVX-512.
FULL_WIDTH: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
# Sharing a step of a few microseconds among cores costs more than the step.
ONE_CORE: dict[str, int | str] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# On a CPU, jaxlib 0.10.2 hands sums to YNNPACK, which gets c * (a[None] * b[:, None]).sum(2) wrong
# once that has over 2**15 entries. A user's function under vmap can take just that form.
OWN_SUMS: dict[str, int | str] = (
    {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 11, 1) else {}
)
# Two batched LAPACK calls side by side can deadlock in jaxlib 0.10. So a thread holds this from
# the start of a kernel that makes one until its result is ready.
LAPACK_LOCK = threading.RLock()


class _Program(NamedTuple):
    """An entry of the cache: a kernel for one set of shapes and static arguments."""

    jitted: Any  # it takes the leaves of the arguments that are not static
    # What ``Lowering.compile`` has returned, under the lowered module and the place where it runs.
    compiled: dict[Hashable, tuple[Compiled, bool]]


class Lowering(NamedTuple):
    """A program that is traced, and that any thread may compile.

    A long run outside ``jit`` compiles ahead of its first call, and then calls the executable from
    several threads.
    """

    program: _Program
    lowered: Lowered

    def compile(self, place: Hashable = None) -> tuple[Compiled, bool]:
        """Return the executable, which takes flat arrays, and whether threads may call it at once.

        It is compiled once for each ``place``, a key for the devices on which it will run.

        A program with a custom call must keep to one thread. In jaxlib 0.10 a batched LAPACK call
        holds one of XLA's threads while it waits for the others, so concurrent ones deadlock. A
        user's callback need not be thread-safe either.
        """
        module = self.lowered.compiler_ir()
        known = self.program.compiled
        if (module, place) not in known:
            is_thread_safe = "custom_call" not in str(module)
            known[module, place] = self.lowered.compile(), is_thread_safe
        return known[module, place]


class Kernel(Generic[P, T]):
    """A function under ``jax.jit``, whose programs lie in the bounded cache.

    ``static`` names its static parameters, and ``options`` are XLA's compiler options. JAX allows
    those only in an outermost call, so inside a trace it has none.
    """

    def __init__(
        self,
        function: Callable[P, T],
        static: tuple[str, ...] = (),
        options: Mapping[str, int | str] | None = None,
    ) -> None:
        """Wrap ``function``. Nothing is traced or compiled until it is used."""
        functools.update_wrapper(self, function)
        self.function = function
        self.options = FULL_WIDTH | dict(options or {})
        self._names = tuple(inspect.signature(function).parameters)
        self._static = static

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the program for these arguments, which is compiled first if the cache lacks it."""
        if formulated_for.value is NUMPY:
            # The caller is running kernels' code on NumPy's arrays, with no trace. It hands this
            # one step to XLA, and gets NumPy's arrays back.
            with formulated_for(None):
                return jax.tree.map(np.asarray, self(*args, **kwargs))
        program, arrays = self._find(args, kwargs)
        return program.jitted(*arrays)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowering:
        """Trace and lower the program for these arguments, without compiling or running it.

        A long run then compiles the ``Lowering`` once, for all its threads.
        """
        program, arrays = self._find(args, kwargs)
        return Lowering(program, program.jitted.lower(*arrays))

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> Traced:
        """Trace the program for these arguments, without lowering or running it.

        The bootstrap reads from the trace what one evaluation of a statistic costs and returns.
        """
        program, arrays = self._find(args, kwargs)
        return program.jitted.trace(*arrays)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any]]:
        """Return the program for these arguments, and the leaves of those that are not static."""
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
    """Make the jitted function for one entry of the cache.

    ``static`` holds the static arguments by name. The others are called ``names``, and their leaves
    unflatten to ``structure``. ``shapes`` is only part of the cache's key: it gives each shape a
    function of its own, which can be dropped alone. ``is_outermost`` is false inside a JAX
    transformation, where compiler options are not allowed.
    """

    def flat(*arrays: Any) -> Any:
        named = dict(zip(names, jax.tree.unflatten(structure, arrays), strict=True))
        # Kernels are written differently for a CPU and for a GPU. This context says which form to
        # trace, and None leaves that open.
        hardware = formulated_for.value
        if hardware is None and is_outermost:
            hardware = only_hardware()  # the CPU if there is no accelerator, and else None
        with formulated_for(hardware):
            return kernel.function(**named, **dict(static))

    flat.__name__ = kernel.function.__name__
    options = kernel.options if is_outermost else None
    return _Program(jax.jit(flat, compiler_options=options), compiled={})


def kernel(*static: str) -> Callable[[Callable[P, T]], Kernel[P, T]]:
    """Return a decorator that makes a ``Kernel`` whose ``static`` parameters have these names."""
    return lambda function: Kernel(function, static)
