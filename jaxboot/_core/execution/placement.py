"""Where an eager call's arrays lie: large ones stay on an accelerator, and the rest are NumPy's.

An eager call is one on concrete values, outside a trace. An array "stays" if it lies on an
accelerator and is too large to be worth copying to the host.

A kernel is a function under ``jit``. The work around one, such as checking data, is written once,
for NumPy and ``jax.numpy``. On small arrays it runs in NumPy, which compiles nothing. If any array
stays, the same function is traced into one program that runs there, and only its small outputs come
back. Nothing can be raised inside that program, so its caller reads a flag, and lets the NumPy path
word the error.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxboot._core.execution.hardware import formulated_for, hardware_of, runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.programs import kernel
from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, PyTree

T = TypeVar("T")


def has_accelerator() -> bool:
    """Tell whether there may be an accelerator, real or imitated.

    Tests imitate one on a CPU by setting ``formulated_for``. Callers ask this first, so that a call
    on a CPU walks no trees.
    """
    return formulated_for.value is not None or jax.default_backend() != "cpu"


def _stays(leaf: object) -> bool:
    """Tell whether ``leaf`` is a concrete JAX array too large to copy from its device.

    The limit, ``largest_copy``, is a number of values that is tuned for each kind of device. A CPU
    has none, so its arrays never stay.
    """
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    device = next(iter(leaf.devices()))
    return leaf.size > hardware_of(device).largest_copy


def stays_on_device(*trees: PyTree) -> bool:
    """Tell whether any array of an eager call is too large to leave its accelerator.

    Callers choose by this between NumPy and one program on the device. It is false inside ``jit``
    or beside a tracer, where the work belongs to the caller's trace.
    """
    return has_accelerator() and any(map(_stays, jax.tree.leaves(trees))) and runs_now(trees)


def run_where_it_lies(function: Callable[..., T], *args: PyTree) -> T:
    """Return ``function(*args)``: as one program if an argument stays on a device.

    Otherwise it is a plain call, in NumPy or in the caller's trace. All work on arrays that may be
    large goes through this, so that they are neither copied to the host nor put through many
    separately compiled steps.
    """
    return run_on_device(function, *args) if stays_on_device(args) else function(*args)


def run_on_device(function: Callable[..., T], *args: PyTree, x64: bool = True) -> T:
    """Return ``function(*args)`` from one program, by default with the float64 that NumPy has.

    The function must not be a new closure each time, which would compile again. Any argument that
    is no array or float is static.
    """
    with jax.enable_x64(x64):
        bound = Function.of(function, *colocated(args))
        outputs = brought_back(_call(bound))
    # NumPy's view of a JAX array is read-only, and what NumPy itself returns is not.
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, outputs)


@kernel()
def _call(bound: Function) -> PyTree:
    """Run a function on the arguments that are bound to it, as one compiled program.

    ``bound`` is a pytree whose arrays are traced. The function and its other arguments are static
    parts of it, so this one kernel serves all that ``run_on_device`` is given.
    """
    return bound.call_as_bound()


def on_one_device(array: jax.Array) -> jax.Array:
    """Return the whole of ``array`` on a single one of its devices.

    An array that stays is kept in this form, since the work around a kernel runs on one device.
    Shards are gathered among their devices, since a move to one would pass through the host.
    """
    if len(array.devices()) == 1:
        return array
    # The array's home is the sharding that puts a whole copy on each device of its mesh.
    whole = array if array.is_fully_replicated else jax.device_put(array, home_of(array))
    return whole.addressable_data(0)


def colocated(tree: T) -> T:
    """Move the JAX arrays of ``tree`` to one place, since ``jit`` refuses a mix of devices.

    A kernel's inputs, such as a bandit's state and the user's data, may come from different ones.
    Only arrays that are committed to a device can clash. The place is that of the first of them
    that stays, which spares moving a large one, or else of the first of them.
    """
    arrays = [x for x in jax.tree_util.tree_leaves(tree) if isinstance(x, jax.Array)]
    if len(arrays) < 2 or not runs_now(arrays):
        return tree
    committed = [x for x in arrays if x.committed]
    if len(committed) < 2:
        return tree
    first = next(filter(_stays, committed), committed[0])
    place = home_of(first)  # its device, or a whole copy on each device of its mesh

    def moved(leaf: PyTree) -> PyTree:
        elsewhere = isinstance(leaf, jax.Array) and leaf.devices() != first.devices()
        return jax.device_put(leaf, place) if elsewhere else leaf

    with jax.enable_x64(True):  # so that the move narrows nothing
        return jax.tree.map(moved, tree)


def brought_back(tree: T) -> T:
    """Make NumPy arrays of the concrete JAX arrays. Those that stay are put on one device.

    Eager code calls this on a program's outputs or a result's stored arrays, so that what follows
    runs in NumPy wherever it can. Tracers and other leaves are left as they are.
    """

    def one(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            return leaf
        return on_one_device(leaf) if _stays(leaf) else np.asarray(leaf)

    leaves, structure = jax.tree_util.tree_flatten(tree)
    if not any(isinstance(leaf, jax.Array) for leaf in leaves):
        return tree  # a small job is spared building it again
    return jax.tree_util.tree_unflatten(structure, map(one, leaves))


def sent_over(arrays: list[AnyArray], home: jax.sharding.Sharding | None) -> list[AnyArray]:
    """Put arrays on the call's accelerator with every digit, if any is too large for NumPy.

    A bootstrap does this to large host data, which the accelerator then checks and prepares sooner
    than NumPy would. ``home`` is where the user's JAX arrays lie, or None for JAX's default device.
    The limit, ``largest_on_host``, is a number of values. On a CPU nothing is sent.
    """
    if not has_accelerator() or not runs_now(arrays):
        return arrays
    mode = Mode(eager=True, home=home)
    if max(array.size for array in arrays) <= mode.hardware.largest_on_host:
        return arrays

    def sent(array: AnyArray) -> AnyArray:
        if not array.dtype.isnative or array.itemsize > 8:  # JAX has no such types
            array = array.astype(float)
        device = None if home is None else mode.device
        # With an alias, JAX would read it after the call, when the caller may have reused it.
        return jax.device_put(array, device, may_alias=False)

    with jax.enable_x64(True):
        return jax.block_until_ready([x if _stays(x) else sent(x) for x in arrays])


def _is_too_wide(leaf: object) -> bool:
    """Tell whether ``leaf`` is a 64-bit JAX array while JAX's x64 mode is off.

    An eager call makes such arrays with x64 on for its own duration, and the result that it returns
    keeps them. They need converting before they are pickled or traced.
    """
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)


def for_pickle(tree: T) -> T:
    """Make NumPy arrays of 64-bit JAX arrays, which outside x64 mode would be loaded as 32-bit.

    A result passes its fields through this when it is pickled, so that it comes back with every
    digit.
    """
    return jax.tree.map(lambda leaf: np.asarray(leaf) if _is_too_wide(leaf) else leaf, tree)


def for_a_trace(tree: T) -> T:
    """Outside x64 mode, narrow 64-bit JAX arrays to 32 bits, as a trace narrows NumPy's.

    An eager result may hold float64 JAX arrays, and later be asked for an interval or a contrast
    inside the user's ``jit``. It is passed through this first, since that trace has no 64-bit
    types.
    """

    def narrowed(leaf: PyTree) -> PyTree:
        if not _is_too_wide(leaf):
            return leaf
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(narrowed, tree)
