"""Check whether a trace computes what a plain call of the user's function does.

A trace keeps one draw of ``np.random`` for good, skips a sort in place, and follows ``except``
where a plain call follows ``try``. None of that raises an error. So the function is run both ways
on a few examples: plainly, in Python on NumPy arrays, and as its compiled trace. A difference that
neither rounding nor the outputs' own spread excuses is an impurity. It is reported as a phrase that
completes the sentence "It ...".

A function with an impurity is run in Python or refused, since its trace would give wrong results in
silence.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, PyTree, UserFunction

_MIN_EXAMPLES = 6  # trials that are made even if the outputs vary sooner
_SHARE_OF_SPREAD = 0.01  # a smaller difference could not move an interval
_EPSILONS_ALLOWED = 64  # the relative error, in machine epsilons, that always passes for rounding
_ROUNDING_ERRORS_ALLOWED = 4  # the multiple of the measured rounding error that passes as well
_NUDGES = -13, -7, -3, -1, 1, 3, 7, 13  # relative changes of the inputs, in machine epsilons


class _Trial(NamedTuple):
    """The outputs of a plain and a traced call on one example."""

    example: tuple[PyTree, ...]
    plain_numbers: np.ndarray  # flattened by ``_numbers``
    traced_output: PyTree


class _StablySorted(np.ndarray):
    """A NumPy array whose ``argsort`` orders ties as JAX's does.

    Either library's order would be right, so a difference between them must not count.
    """

    def argsort(self, axis: Any = -1, kind: Any = None, order: Any = None, **_: Any) -> PyTree:
        """Sort stably whatever ``kind`` is asked for, so that ties keep their order, as in JAX."""
        return np.asarray(self).argsort(axis, order=order, stable=True)


@functools.lru_cache(1024)
def _passed(identity: Hashable) -> dict[Hashable, str]:
    """Return the record of a function's passes, which the caller updates in place.

    It maps the shapes on which the function was tried to the fingerprint with which it passed.
    ``identity`` is a key for the function that ignores the sizes of its arguments. The record
    spares later calls the check, and the cache is only a bounded store for it.
    """
    return {}


def find_impurity(
    function: Function,
    fingerprint: str,
    shapes: Hashable,
    plain: UserFunction,
    traced: UserFunction,
    examples: Callable[[], Iterable[tuple[PyTree, ...]]],
) -> str | None:
    """Say how ``plain(function, *example)`` differs from ``traced(*example)``, or return None.

    ``function`` is the user's callable with its last arguments bound. The ``fingerprint`` is a
    digest of what the trace computes, and ``shapes`` stands for the shapes of its arguments. A
    function that has passed is tried again only if its fingerprint changes while its shapes do not.
    Examples are taken until the outputs have varied, since a constant would prove nothing.
    """
    passed = _passed(function.identity)
    if passed and passed.get(shapes, fingerprint) == fingerprint:
        return None

    trials: list[_Trial] = []
    drew_at_random = []
    has_varied = False
    for example in examples():
        state_before = _global_random_state()
        output, reorders = _call_plainly(plain, function, *example)
        state_after = _global_random_state()
        if reorders:
            return "reorders its argument in place, which a trace skips"
        if output is not None:
            numbers = _numbers(output)
            trials.append(_Trial(example, numbers, traced(*example)))
            # Another thread that draws would not stop for the compiled call.
            drew_at_random.append(
                state_before != state_after and state_after == _global_random_state()
            )
            if not np.array_equal(trials[0].plain_numbers, numbers, equal_nan=True):
                has_varied = True
        if has_varied and len(trials) >= _MIN_EXAMPLES:
            break

    if not trials:
        # No call got through, so let the function raise its own error, which says most.
        for example in itertools.islice(examples(), 1):
            plain(function, *example)
        return None
    # A function may draw once as it sets itself up, so the first call is left out.
    if len(drew_at_random) > 2 and all(drew_at_random[1:]):
        return "draws from np.random"

    def call_again(*example: PyTree) -> PyTree:
        output, _ = _call_plainly(plain, function, *example)
        return output

    finding = _compare(call_again, traced, trials)
    if has_varied and finding is None:
        passed[shapes] = fingerprint
    return finding


def _global_random_state() -> bytes:
    """Return a summary of the state of ``np.random`` that changes whenever it is drawn from.

    Comparing it before and after a plain call reveals a function that draws from there.
    """
    _, words, position, *cached_normal = np.random.get_state()  # noqa: NPY002
    return repr((cast(np.ndarray, words)[0], position, cached_normal)).encode()


@np.errstate(all="ignore")
def _call_plainly(plain: UserFunction, *arguments: PyTree) -> tuple[PyTree, bool]:
    """Call ``plain`` on NumPy copies of the arguments, or on JAX's if it needs their methods.

    Return its output, or None if it refuses these values, and whether it reordered an argument in
    place. This is the reference with which a trace is compared. An argument counts as reordered if
    it has changed but still holds the same values, as after ``x.sort()``.
    """
    copies = _map_arrays(lambda x: np.array(x).view(_StablySorted) if x.ndim else x, arguments)
    output = None
    with suppress(Exception):
        output = plain(*copies)
    # Code that is written for JAX may fail on NumPy's arrays, or return None: NumPy's sort does so,
    # where JAX's returns the sorted array. Either way it gets a second try on JAX's arrays.
    if any(leaf is None for leaf in jax.tree.leaves(output, is_leaf=lambda x: x is None)):
        with suppress(Exception):
            return plain(*_map_arrays(jnp.asarray, arguments)), False
        return None, False
    for before, after in zip(jax.tree.leaves(arguments), jax.tree.leaves(copies), strict=True):
        changed = _is_array(before) and not np.array_equal(before, after, equal_nan=True)
        if changed and np.array_equal(np.sort(before, None), np.sort(after, None)):
            return output, True
    return output, False


def _compare(call_again: UserFunction, traced: UserFunction, trials: list[_Trial]) -> str | None:
    """Describe the first real difference between the plain and traced outputs, or return None.

    An entry may differ by a small share of its spread over the trials, plus rounding. Where it
    differs by more, a second plain call shows whether the function is random. If it is not, the
    margin is widened by the trace's measured sensitivity to rounding before the verdict.
    """
    lengths = {len(trial.plain_numbers) for trial in trials}
    lengths |= {len(_numbers(trial.traced_output)) for trial in trials}
    if len(lengths) > 1:
        return "returns one shape when it is called and another when JAX traces it"

    spread = _median_absolute_deviation([trial.plain_numbers for trial in trials])
    for example, plain, traced_output in trials:
        epsilon = _coarsest_epsilon(traced_output)
        found = _numbers(traced_output)
        margin = _SHARE_OF_SPREAD * spread + _EPSILONS_ALLOWED * epsilon * abs(found)
        if _differ(plain, found, margin).any():
            if _differ(plain, _numbers(call_again(*example)), margin).any():
                return "gives another answer each time that it is called"
            margin += _ROUNDING_ERRORS_ALLOWED * _rounding_error(traced, example, found, epsilon)
        wrong = _differ(plain, found, margin)
        if wrong.any():
            return f"gives {plain[wrong][0]:.9g} when called and {found[wrong][0]:.9g} when traced"
    return None


def _median_absolute_deviation(rows: list[np.ndarray]) -> np.ndarray:
    """Return each column's median distance from its median, skipping NaN, or 0 if all is NaN.

    The rows are trials and the columns are entries of the output. This is the spread against which
    a difference is judged, and one wild trial cannot inflate it.
    """
    table = np.ma.masked_invalid(rows)
    deviations = abs(table - np.ma.median(table, 0))
    return np.ma.median(deviations, 0).filled(0)


def _coarsest_epsilon(output: PyTree) -> float:
    """Return the machine epsilon of the least precise float in ``output``, or else float64's.

    It is the unit in which the rounding of a traced output is allowed for.
    """
    float_types = [leaf.dtype for leaf in jax.tree.leaves(output) if leaf.dtype.kind == "f"]
    return max(np.finfo(dtype).eps for dtype in [float, *float_types])


def _differ(a: np.ndarray, b: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Mark the entries that lie further apart than ``margin``, or where only one is NaN."""
    return (np.isnan(a) != np.isnan(b)) | (abs(a - b) > margin)


def _rounding_error(
    traced: UserFunction, example: tuple[PyTree, ...], output: np.ndarray, epsilon: float
) -> np.ndarray:
    """Measure how far each entry of ``output`` moves when the inputs change in their last digits.

    The inputs are scaled down and up by a few epsilons, and the result is the lesser of the two
    directions' largest moves. Rounding noise shows both ways. A step at tied values shows one way,
    and is no excuse.
    """
    largest_moves = np.zeros((2, len(output)))  # with the inputs scaled down, and scaled up
    for factor in 1 + epsilon * np.array(_NUDGES):
        direction = int(factor > 1)
        # Integers may be indices, which cannot move. If that fails, only the floats are scaled.
        for kinds in "fiu", "f":
            scale = functools.partial(_scaled, factor=float(factor), kinds=kinds)
            with suppress(TypeError, IndexError):
                move = abs(_numbers(traced(*_map_arrays(scale, example))) - output)
                largest_moves[direction] = np.fmax(largest_moves[direction], move)
                break
    return largest_moves.min(0)


def _scaled(array: AnyArray, factor: float, kinds: str) -> AnyArray:
    """Multiply ``array`` by ``factor`` if NumPy's letter for its type is among ``kinds``.

    This nudges one input in its last digits, for ``_rounding_error``.
    """
    return np.asarray(array) * factor if array.dtype.kind in kinds else array


def _numbers(output: PyTree) -> np.ndarray:
    """Return all the numbers of ``output`` as one float64 vector, with NaN for infinities.

    Plain and traced outputs are compared in this form, so that their containers and types do not
    matter, and all values that are not finite count as alike.
    """
    flat = np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(output)])
    return np.where(np.isfinite(flat), flat, np.nan)


def _is_array(leaf: PyTree) -> bool:
    """Tell whether ``leaf`` is a NumPy or JAX array other than a random key.

    Only those can be copied to NumPy, compared or scaled.
    """
    is_array = isinstance(leaf, np.ndarray | jax.Array)
    return is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _map_arrays(convert: Callable[[AnyArray], AnyArray], tree: PyTree) -> PyTree:
    """Apply ``convert`` to the arrays of ``tree``, and keep its random keys and other leaves.

    The trials copy, convert and nudge an example's arguments by this.
    """
    return jax.tree.map(lambda leaf: convert(leaf) if _is_array(leaf) else leaf, tree)
