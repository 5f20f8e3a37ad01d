"""Whether a trace computes what the user's function does.

A trace keeps one draw of ``np.random`` for good, skips a sort in place, and follows ``except``
where a plain call follows ``try``. None of that raises an error, so the two are compared.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, PyTree, UserFunction

_MIN_EXAMPLES = 6
_SHARE_OF_SPREAD = 0.01  # a smaller difference could not move an interval


class _StablySorted(np.ndarray):
    """NumPy and JAX would each be right to order ties their own way. This takes JAX's."""

    def argsort(self, axis: Any = -1, kind: Any = None, order: Any = None, **_: Any) -> PyTree:
        return np.asarray(self).argsort(axis, order=order, stable=True)


@functools.lru_cache(1024)
def _passed(identity: Hashable) -> dict[Hashable, str]:
    """The fingerprint with which a function passed, under the shapes that it was tried on."""
    return {}


def find_impurity(
    function: Function,
    fingerprint: str,
    shapes: Hashable,
    plain: UserFunction,
    traced: UserFunction,
    examples: Callable[[], Iterable[tuple[PyTree, ...]]],
) -> str | None:
    """Say how ``plain(function, *example)`` differs from ``traced(*example)``, if it does.

    A function that has passed is tried again only if its ``fingerprint`` changes while its
    ``shapes`` do not. Examples are taken until the outputs have varied, since a constant would
    prove nothing.
    """
    passed = _passed(function.identity)
    if passed and passed.get(shapes, fingerprint) == fingerprint:
        return None
    trials, varied, drew = [], False, []
    for example in examples():
        before = _global_draws()
        output, reorders = _call_plainly(plain, function, *example)
        after = _global_draws()
        if reorders:
            return "reorders its argument in place, which a trace skips"
        if output is not None:
            trials.append((example, _numbers(output), traced(*example)))
            # Another thread that draws would not stop for the compiled call.
            drew.append(before != after == _global_draws())
            varied = varied or not np.array_equal(trials[0][1], trials[-1][1], equal_nan=True)
        if varied and len(trials) >= _MIN_EXAMPLES:
            break
    if not trials:
        # No call got through, so its own error says most.
        for example in itertools.islice(examples(), 1):
            plain(function, *example)
        return None
    if len(drew) > 2 and all(drew[1:]):
        return "draws from np.random"
    finding = _compare(lambda *x: _call_plainly(plain, function, *x)[0], traced, trials)
    if varied and finding is None:
        passed[shapes] = fingerprint
    return finding


def _global_draws() -> bytes:
    _, words, place, *rest = np.random.get_state()  # noqa: NPY002
    return repr((cast(np.ndarray, words)[0], place, rest)).encode()


@np.errstate(all="ignore")
def _call_plainly(plain: UserFunction, *arguments: PyTree) -> tuple[PyTree, bool]:
    """Call it on NumPy copies, or on JAX's if it needs their methods.

    Return its output, or None if it refuses these values, and whether it reordered an argument.
    """
    copies = _map_arrays(lambda x: np.array(x).view(_StablySorted) if x.ndim else x, arguments)
    output = None
    with suppress(Exception):
        output = plain(*copies)
    # NumPy's sort returns None, where JAX's returns the sorted array.
    if any(leaf is None for leaf in jax.tree.leaves(output, is_leaf=lambda x: x is None)):
        with suppress(Exception):
            return plain(*_map_arrays(jnp.asarray, arguments)), False
        return None, False
    for before, after in zip(*map(jax.tree.leaves, (arguments, copies)), strict=True):
        changed = _is_array(before) and not np.array_equal(before, after, equal_nan=True)
        if changed and np.array_equal(np.sort(before, None), np.sort(after, None)):
            return output, True
    return output, False


def _compare(call: UserFunction, traced: UserFunction, trials: list[PyTree]) -> str | None:
    if len({len(numbers) for t in trials for numbers in (t[1], _numbers(t[2]))}) > 1:
        return "returns one shape when it is called and another when JAX traces it"
    table = np.ma.masked_invalid([plain for _, plain, _ in trials])
    spread = np.ma.median(abs(table - np.ma.median(table, 0)), 0).filled(0)
    for example, plain, output in trials:
        types = [leaf.dtype for leaf in jax.tree.leaves(output) if leaf.dtype.kind == "f"]
        epsilon, found = max(np.finfo(t).eps for t in [float, *types]), _numbers(output)
        margin = _SHARE_OF_SPREAD * spread + 64 * epsilon * abs(found)
        if _differ(plain, found, margin).any():
            if _differ(plain, _numbers(call(*example)), margin).any():
                return "gives another answer each time that it is called"
            margin += 4 * _rounding_error(traced, example, found, epsilon)
        if (wrong := _differ(plain, found, margin)).any():
            return f"gives {plain[wrong][0]:.9g} when called and {found[wrong][0]:.9g} when traced"
    return None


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
