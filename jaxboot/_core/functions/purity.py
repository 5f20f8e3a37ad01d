"""Whether a trace computes what the user's function does.

A trace keeps one draw of ``np.random`` for good, skips a sort in place, and follows ``except``
where a plain call follows ``try``. None of that raises an error, so the two are compared.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.functions.bound import Function, inspect_call, isolated
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, PyTree, UserFunction

_MIN_EXAMPLES = 6
_SHARE_OF_SPREAD = 0.01  # a smaller difference could not move an interval


class ImpureError(TypeError):
    """A user's function gives one answer when it is called, and another when it is traced."""


class _StablySorted(np.ndarray):
    """NumPy and JAX would each be right to order ties their own way. This takes JAX's."""

    def argsort(self, axis: Any = -1, kind: Any = None, order: Any = None, **_: Any) -> PyTree:
        return np.asarray(self).argsort(axis, order=order, stable=True)


@functools.lru_cache(1024)
def _passed(identity: Hashable) -> dict[Hashable, str]:
    """The fingerprint with which a function passed, under the shapes that it was tried on."""
    return {}


def check_pure(
    name: str,
    function: Function,
    fingerprint: str,
    plain: UserFunction,
    traced: UserFunction,
    examples: Callable[[], Iterable[tuple[PyTree, ...]]],
    shapes: Hashable = (),
) -> None:
    """Compare ``plain(function, *example)`` with ``traced(*example)``, once for each function.

    It is checked again only if its ``fingerprint`` changes while its ``shapes`` do not. Examples
    are taken until the outputs have varied, since a constant would prove nothing.
    """
    passed = _passed(function.identity)
    shapes = shapes, jax.enable_x64.value, tuple(map(np.shape, function.arrays))
    if passed and passed.get(shapes, fingerprint) == fingerprint:
        return
    trials, varied, drew = [], False, []
    for example in examples():
        before = _global_draws()
        output = _call_plainly(name, plain, function, *example)
        after = _global_draws()
        if output is not None:
            trials.append((example, _numbers(output), traced(*example)))
            # Another thread that draws would not stop for the compiled call.
            drew.append(before != after == _global_draws())
            varied = varied or not np.array_equal(trials[0][1], trials[-1][1], equal_nan=True)
        if varied and len(trials) >= _MIN_EXAMPLES:
            break
    if not trials:
        # No call got through, so its own error says most.
        plain(function, *next(iter(examples())))
    if len(drew) > 2 and all(drew[1:]):
        raise _impure(name, "draws from np.random")
    _compare(name, functools.partial(_call_plainly, name, plain, function), traced, trials)
    if varied:
        passed[shapes] = fingerprint


def check_calls(
    name: str, function: Function, examples: Callable[[], Iterable[tuple[PyTree, ...]]]
) -> None:
    """``check_pure`` for a function that takes each example as its first arguments."""
    first = next(iter(examples()))
    fingerprint = inspect_call(name, function, *first).fingerprint
    traced = jax.jit(lambda *example: isolated(lambda: function(*example)))
    check_pure(name, function, fingerprint, Function.__call__, traced, examples, Layout.of(first))


def _global_draws() -> bytes:
    _, words, place, *rest = np.random.get_state()  # noqa: NPY002
    return repr((cast(np.ndarray, words)[0], place, rest)).encode()


@np.errstate(all="ignore")
def _call_plainly(name: str, plain: UserFunction, *arguments: PyTree) -> PyTree:
    """On NumPy copies, or on JAX's if it needs their methods. None if it refuses these values."""
    copies = _map_arrays(lambda x: np.array(x).view(_StablySorted) if x.ndim else x, arguments)
    output = None
    with suppress(Exception):
        output = plain(*copies)
    # NumPy's sort returns None, where JAX's returns the sorted array.
    if any(leaf is None for leaf in jax.tree.leaves(output, is_leaf=lambda x: x is None)):
        with suppress(Exception):
            return plain(*_map_arrays(jnp.asarray, arguments))
        return None
    for before, after in zip(*map(jax.tree.leaves, (arguments, copies)), strict=True):
        changed = _is_array(before) and not np.array_equal(before, after, equal_nan=True)
        if changed and np.array_equal(np.sort(before, None), np.sort(after, None)):
            raise _impure(name, "reorders its argument in place, which a trace skips")
    return output


def _compare(name: str, call: UserFunction, traced: UserFunction, trials: list[PyTree]) -> None:
    if len({len(numbers) for t in trials for numbers in (t[1], _numbers(t[2]))}) > 1:
        raise _impure(name, "returns one shape when it is called and another when JAX traces it")
    table = np.ma.masked_invalid([plain for _, plain, _ in trials])
    spread = np.ma.median(abs(table - np.ma.median(table, 0)), 0).filled(0)
    for example, plain, output in trials:
        types = [leaf.dtype for leaf in jax.tree.leaves(output) if leaf.dtype.kind == "f"]
        epsilon, found = max(np.finfo(t).eps for t in [float, *types]), _numbers(output)
        margin = _SHARE_OF_SPREAD * spread + 64 * epsilon * abs(found)
        if _differ(plain, found, margin).any():
            if _differ(plain, _numbers(call(*example)), margin).any():
                raise _impure(name, "gives another answer each time that it is called")
            margin += 4 * _rounding_error(traced, example, found, epsilon)
        if (wrong := _differ(plain, found, margin)).any():
            called, compiled = plain[wrong][0], found[wrong][0]
            raise _impure(name, f"gives {called:.9g} when called and {compiled:.9g} when traced")


def _differ(a: np.ndarray, b: np.ndarray, margin: np.ndarray) -> np.ndarray:
    return (np.isnan(a) != np.isnan(b)) | (abs(a - b) > margin)


def _rounding_error(
    traced: UserFunction, example: tuple[PyTree, ...], output: np.ndarray, epsilon: float
) -> np.ndarray:
    """How far the output moves when the inputs move by their last digits, either way.

    Rounding noise shows both ways. A step at tied values shows one way, and is no excuse.
    """
    moves = np.zeros((2, len(output)))
    for factor in 1 + epsilon * np.array([-13, -7, -3, -1, 1, 3, 7, 13]):
        for kinds in "fiu", "f":  # integers may be indices, which cannot move

            def moved(array: AnyArray, factor: float = float(factor), kinds: str = kinds) -> PyTree:
                return np.asarray(array) * factor if array.dtype.kind in kinds else array

            with suppress(TypeError, IndexError):
                move = abs(_numbers(traced(*_map_arrays(moved, example))) - output)
                moves[int(factor > 1)] = np.fmax(moves[int(factor > 1)], move)
                break
    return moves.min(0)


def _numbers(output: PyTree) -> np.ndarray:
    """Flat, with NaN for all that is undefined."""
    flat = np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(output)])
    return np.where(np.isfinite(flat), flat, np.nan)


def _is_array(leaf: PyTree) -> bool:
    is_array = isinstance(leaf, np.ndarray | jax.Array)
    return is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _map_arrays(convert: Callable[[AnyArray], AnyArray], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: convert(leaf) if _is_array(leaf) else leaf, tree)


def _impure(name: str, finding: str) -> ImpureError:
    return ImpureError(
        f"JAX cannot run {name} faithfully: it {finding}. It must depend on its arguments alone. "
        "Use jnp.sort in place of x.sort(), x = x + y in place of x += y, jax.random in place of "
        "np.random, and no try around code that JAX cannot trace. Round before you compare "
        "values that tie. Or wrap it in jb.on_host, to run it in Python."
    )
