"""Eager decisions on a CPU, which do not stall to compile for each new size.

A call is *eager* if it is outside ``jit``, and a *kernel* is a jitted function, which compiles for
each new shape. A policy's *state*, the sums that it has learnt, is fitted once, however many
requests it serves. With no contexts, the code of ``decisions`` then runs in NumPy and borrows only
its draws from a kernel. Other work goes to a kernel in blocks of a fixed number of decisions.
Either way the result is the one ``jit`` gives, up to rounding.

A ``Request`` holds a batch's contexts (features), mask of allowed arms, lists of candidate arms and
groups. A *slate* is the ordered arms that one decision chooses, and a *position* is an index into
it. A *propensity* is the probability with which an arm is chosen. A ``PolicyArgument`` is the
policy as a kernel takes it.
"""

from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxboot._core.execution.hardware import CPU, in_numpy, runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import has_accelerator
from jaxboot._core.execution.programs import LAPACK_LOCK, kernel
from jaxboot._core.types import AnyArray, OptionalArray, PyTree
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.serving import decisions, featured
from jaxboot.bandits.serving.lottery import FEW_ARMS, FEW_CANDIDATES
from jaxboot.bandits.serving.posterior import PosteriorFit, PosteriorSampler, fit_of, traced_fit
from jaxboot.bandits.serving.requests import Request, padded_size
from jaxboot.random import Key, as_argument, stream_of

# A large batch that shares its draws is little but a hash and a search for each place, which a
# kernel makes several times as fast. Each block draws again, so the arms must not be too many.
_LARGE_BATCH = 2**15
_LARGE_BLOCK = 2**17
_SMALL_CATALOGUE = 2**12
# With contexts, a block of the lightest decisions draws about so many values, but has a least
# number of decisions. Decisions that do more work come in blocks of one size.
_VALUES_A_BLOCK = 2**15
_LEAST_BLOCK = 64
_HEAVY_BLOCK = 256
_REQUESTS_A_COMPILATION = 1000  # NumPy spends about a compilation's time on so many


class Habit:
    """The one form of request for which a policy compiles a kernel, once a loop has repeated it.

    A loop that learns after each request fits the posterior each time. With few arms that is
    hundreds of tiny steps, which one kernel takes up to nine times as fast as NumPy does. The
    kernel takes over once NumPy has had the time of a compilation. So a short script compiles
    nothing, a long one loses at most that time, and a server with mixed requests never stalls.
    """

    def __init__(self, num_cells: int) -> None:
        """Start with no request seen. A cell is one arm of one group."""
        self._num_cells = num_cells
        self._form: Hashable = None
        self._streak = 0

    def includes(
        self, request: Request, count: int | None, slate_size: int | None, propensities: bool
    ) -> bool:
        """Note one more request, and tell whether it has the form that goes to a kernel."""
        # With contexts or with more arms, the time goes to work that a kernel does in any case.
        most_cells = FEW_ARMS if propensities else FEW_CANDIDATES
        if request.contexts is not None or self._num_cells > most_cells:
            return False
        shapes = [None if part is None else part.shape for part in request]
        form = count, slate_size, propensities, *shapes
        if self._streak >= _REQUESTS_A_COMPILATION:
            return form == self._form
        self._streak = self._streak + 1 if form == self._form else 1
        self._form = form
        return False


def applies(policy: RewardModel, *arrays: PyTree) -> bool:
    """Tell whether a policy should serve a call from here, and not by one compiled kernel.

    The call must be eager, its ``arrays`` must lie on a CPU, and the policy must be built in, since
    a user's subclass is written for JAX alone.
    """
    if not policy._is_built_in or not runs_now(arrays):
        return False
    # This is the hardware of an eager call on the device that holds the arrays.
    return not has_accelerator() or Mode(True, home=home_of(arrays)).hardware is CPU


def fit(
    policy: RewardModel, argument: PolicyArgument, parts: AnyArray, shared: OptionalArray
) -> PosteriorFit:
    """Fit the posterior to a state's stored sums: in NumPy or, with contexts, in a kernel.

    ``parts`` holds the sums of each arm, padded to as many arms as ``argument`` has. ``shared``
    holds those that belong to no arm. Only ``Hybrid`` has any, since its arms share their
    coefficients. The policy keeps the result with the state, for later requests.
    """
    if policy.context_size is not None:
        with LAPACK_LOCK:
            return jax.block_until_ready(_fit_with_contexts(argument, parts, shared))
    with in_numpy():  # in this scope, code that is written for kernels runs on NumPy's arrays
        return fit_of(argument.in_float64(), np.asarray(parts))  # type: ignore[arg-type]


@kernel()
def _fit_with_contexts(
    argument: PolicyArgument, parts: PyTree, shared: OptionalArray
) -> PosteriorFit:
    """Fit a regression policy, whose algebra is written for JAX alone, as one compiled program.

    ``shared`` is None unless the policy is ``Hybrid``, whose own fit is in ``featured``.
    """
    if shared is None:
        return traced_fit(argument, parts)
    return featured.traced_fit(argument, (parts, shared))


def choose(
    argument: PolicyArgument,
    key: Key,
    fitted: PosteriorFit,
    request: Request,
    count: int,
    length: int,
    propensities: bool,
) -> decisions.Chosen:
    """Make ``count`` decisions of ``length`` arms each, in NumPy or in blocks of a kernel.

    It returns the arms, and their propensities or None, as NumPy's arrays with axes (decision,
    position). This is the eager path of ``Policy.choose``, and picks whichever way is fastest for
    the request.
    """

    def block(rows: Request, size: int, first: AnyArray) -> decisions.Chosen:
        """Make ``size`` decisions in the compiled kernel, numbered from ``first``."""
        return decisions.choose(
            argument, as_argument(key), fitted, rows, size, length, propensities, first
        )

    width = request.width(argument.policy.num_arms)
    if request.contexts is not None:
        is_light = request.candidates is None and length == 1 and not propensities
        size = max(_VALUES_A_BLOCK // width, _LEAST_BLOCK) if is_light else _HEAVY_BLOCK
        return in_blocks(block, request, count, size)
    decisions_differ = bool(request.lengths)  # some part has a row for each decision
    if decisions_differ and propensities and count >= _LARGE_BATCH:
        # NumPy would take longer over this than compiling does.
        return in_blocks(block, request.with_spare_candidates(), count, padded_size(count))
    # A kernel also wins on a large batch with one offer, if each block can afford to draw again.
    is_plain = request.candidates is None and not decisions_differ
    is_quick = width <= FEW_ARMS or (length > 1 and propensities and width <= _SMALL_CATALOGUE)
    if is_plain and is_quick and count >= _LARGE_BATCH:
        return in_blocks(block, request, count, _LARGE_BLOCK if propensities else _LARGE_BATCH)
    sampler = _server_in_numpy(argument, key, fitted)
    with in_numpy():
        return decisions.choices(sampler, request, count, length, propensities)


def probabilities(
    argument: PolicyArgument,
    key: Key,
    fitted: PosteriorFit,
    request: Request,
    slate_size: int | None,
) -> np.ndarray:
    """Return the propensity of every arm on offer, for an eager ``Policy.probabilities``.

    The axes are (decision, arm on offer, position). The first is absent if all decisions ask the
    same, and the last if ``slate_size`` is None.
    """
    if request.contexts is not None:  # the algebra of a regression is written for JAX alone
        table = decisions.probabilities(argument, as_argument(key), fitted, request, slate_size)
        return np.asarray(table)
    sampler = _server_in_numpy(argument, key, fitted)
    with in_numpy():
        return np.asarray(decisions.chances(sampler, request, slate_size))


def _server_in_numpy(argument: PolicyArgument, key: Key, fitted: PosteriorFit) -> PosteriorSampler:
    """Return the fitted policy with the key's random words, from which decisions are drawn.

    Eager choices and probabilities hand it to the code of ``decisions``. The words are a NumPy
    array, so that hashing them calls no JAX operation.
    """
    return PosteriorSampler.of(argument, np.asarray(stream_of(key)), fitted)


def in_blocks(
    answer: Callable[[Request, int, AnyArray], PyTree], request: Request, count: int, size: int
) -> PyTree:
    """Answer ``count`` decisions in blocks of ``size``, and join the answers along the first axis.

    ``answer(rows, size, first)`` gets a block's rows of the request, padded to ``size``, and the
    number of its first decision. A single decision has a block of one. With blocks of one size, a
    kernel compiles once for batches of any length.
    """
    size = 1 if count == 1 else size
    blocks = []
    for first in range(0, count, size):
        rows = request.row(slice(first, first + size)).with_rows(size)
        blocks.append(answer(rows, size, np.uint32(first)))  # type: ignore[arg-type]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
