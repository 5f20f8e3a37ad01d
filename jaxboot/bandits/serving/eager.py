"""Eager decisions on a CPU, which do not stall to compile for each new size.

A state is fitted once, however many requests it serves. With no contexts, the code of
``decisions`` then runs in NumPy and borrows only its draws from a kernel. Other work goes to a
kernel in blocks of a fixed number of decisions. Either way the result is the one ``jit`` gives.
"""

from collections.abc import Callable

import jax
import numpy as np

from jaxboot._core.execution.hardware import CPU, in_numpy, runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, OptionalArray, PyTree
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.serving import decisions, featured
from jaxboot.bandits.serving.lottery import FEW_ARMS
from jaxboot.bandits.serving.posterior import Fit, Server, fit_of, traced_fit
from jaxboot.bandits.serving.requests import Request, padded_size
from jaxboot.random import Key, as_argument, stream_of

# A large batch that shares its draws is little but a hash and a search for each place, which a
# kernel makes several times as fast. Each block draws again, so the arms must not be too many.
_LARGE_BATCH, _LARGE_BLOCK, _SMALL_CATALOGUE = 2**15, 2**17, 2**12
_VALUES_A_BLOCK, _LEAST_BLOCK = 2**15, 64


def applies(policy: RewardModel, *arrays: PyTree) -> bool:
    """Tell whether a call may be served here. A user's subclass is written for JAX alone."""
    if not policy._is_built_in or not runs_now(arrays):
        return False
    return Mode(True, home=home_of(arrays)).hardware is CPU


def fit(policy: RewardModel, argument: Argument, parts: AnyArray, shared: OptionalArray) -> Fit:
    """Fit totals that have the argument's places for arms."""
    if policy.context_size is not None:
        return _fit_with_contexts(argument, parts, shared)
    with in_numpy():
        return fit_of(argument.in_float64(), np.asarray(parts))  # type: ignore[arg-type]


@kernel()
def _fit_with_contexts(argument: Argument, parts: PyTree, shared: OptionalArray) -> Fit:
    if shared is None:
        return traced_fit(argument, parts)
    return featured.traced_fit(argument, (parts, shared))


def choose(
    argument: Argument,
    key: Key,
    fitted: Fit,
    request: Request,
    count: int,
    length: int,
    propensities: bool,
) -> decisions.Chosen:
    """Return NumPy's arrays, with axes (decision, position)."""

    def block(rows: Request, size: int, first: AnyArray) -> decisions.Chosen:
        return decisions.choose(
            argument, as_argument(key), fitted, rows, size, length, propensities, first
        )

    width = request.width(argument.policy.num_arms)
    if request.contexts is not None:
        is_light = request.candidates is None and length == 1 and not propensities
        size = max(_VALUES_A_BLOCK // width, _LEAST_BLOCK) if is_light else 4 * _LEAST_BLOCK
        return in_blocks(block, request, count, size)
    if request.lengths and propensities and count >= _LARGE_BATCH:  # it takes longer than compiling
        return in_blocks(block, request.with_spare_candidates(), count, padded_size(count))
    is_plain = request.candidates is None and not request.lengths
    is_quick = width <= FEW_ARMS or (length > 1 and propensities and width <= _SMALL_CATALOGUE)
    if is_plain and is_quick and count >= _LARGE_BATCH:
        return in_blocks(block, request, count, _LARGE_BLOCK if propensities else _LARGE_BATCH)
    server = _server_in_numpy(argument, key, fitted)
    with in_numpy():
        return decisions.choices(server, request, count, length, propensities)


def probabilities(
    argument: Argument, key: Key, fitted: Fit, request: Request, slate_size: int | None
) -> np.ndarray:
    if request.contexts is not None:
        table = decisions.probabilities(argument, as_argument(key), fitted, request, slate_size)
        return np.asarray(table)
    server = _server_in_numpy(argument, key, fitted)
    with in_numpy():
        return np.asarray(decisions.chances(server, request, slate_size))


def _server_in_numpy(argument: Argument, key: Key, fitted: Fit) -> Server:
    return Server.of(argument, np.asarray(stream_of(key)), fitted)


def in_blocks(
    answer: Callable[[Request, int, AnyArray], PyTree], request: Request, count: int, size: int
) -> PyTree:
    """Join ``answer(rows, size, first)`` for each block. A single decision has a block of one."""
    size = 1 if count == 1 else size
    blocks = [
        answer(request.row(slice(first, first + size)).with_rows(size), size, np.uint32(first))  # type: ignore[arg-type]
        for first in range(0, count, size)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
