"""Reading and checking what a batch of decisions asks for.

A *request* has up to four parts: contexts, a mask of the arms that are allowed, lists of candidate
arms, and groups. Each part has a row for each decision, or is one for them all. A decision chooses
a *slate* of one or more arms.

An *eager* call, one outside ``jit``, refuses an invalid value. A trace cannot, so there an invalid
candidate or group becomes -1, which offers no arm. An eager call also pads a request with *spare*
rows, candidates or arms, so that requests of many sizes share a few *kernels*, the jitted functions
that decide.

A *context* is the features of one decision. *Groups* are separate bandits with the same arms in one
*state*, which holds what a policy has learnt. A *propensity* is the probability with which an arm
is chosen, and is usually counted from the arm's wins in many posterior draws. An arm that has been
taken out of a policy is *retired*.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.capacity import padded
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import read_column
from jaxboot._core.inputs.options import check_range, check_size, require, whole_number
from jaxboot._core.types import AnyArray, Data, PyTree, is_traced, namespace
from jaxboot.bandits.policies.inputs import (
    check_numbers,
    numbers_or_gaps,
    read_contexts,
    read_flags,
    read_groups,
    takes_names,
)
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import by_arm

# Up to this length, slates among very many arms can be drawn by lottery (see ``lottery.py``).
LONGEST_SLATE = 32
# How many axes each part of a request has, when it has a row for each decision.
_NDIM_BY_ROW = 2, 2, 2, 1
# Under a trace, repeats in a list of up to this many candidates are found by comparing all pairs,
# which a CPU does faster than a sort.
_MOST_TO_COMPARE_IN_PAIRS = 64


class Request(NamedTuple):
    """The checked arguments of a batch of decisions.

    Each may be None, and otherwise has a row for each decision or is one for them all.
    """

    contexts: AnyArray
    mask: AnyArray  # True for each arm that may be chosen
    candidates: AnyArray  # -1 where there is none
    groups: AnyArray  # -1 for one that a trace found invalid

    @property
    def lengths(self) -> set[int]:
        """The numbers of rows of the parts that have a row for each decision.

        The set is empty if all decisions ask the same.
        """
        parts = zip(self, _NDIM_BY_ROW, strict=True)
        return {len(part) for part, ndim in parts if part is not None and part.ndim == ndim}

    def row(self, number: int | slice) -> "Request":
        """Return the parts of one decision, or of a slice of them.

        A batch may be answered a row at a time in NumPy, or by a kernel in blocks of one size. A
        part that is one for all decisions stays whole.
        """
        return Request._make(
            x[number] if x is not None and x.ndim == ndim else x
            for x, ndim in zip(self, _NDIM_BY_ROW, strict=True)
        )

    def width(self, num_arms: int) -> int:
        """Return the number of arms that one decision looks at.

        That is the length of its list of candidates, padding included, or else all the arms. It
        sizes a table of propensities, and sets how many decisions are computed at once.
        """
        return num_arms if self.candidates is None else self.candidates.shape[-1]

    def num_decisions(self, num_decisions: int | None, slate_size: int | None) -> int | None:
        """Return the size of the batch, on which the user's count and the parts must agree.

        None stands for a single decision, whose result has no axis of decisions.
        """
        counts = self.lengths
        if num_decisions is not None:
            most = 2**30 // (slate_size or 1)  # bounds the entries of the answer
            counts.add(whole_number("num_decisions", num_decisions, 0, most))
        if len(counts) > 1:
            raise ValueError(
                f"num_decisions and the numbers of rows in the other arguments differ: {counts}."
            )
        return counts.pop() if counts else None

    def check_draws(self, policy: RewardModel, slate_size: int | None) -> None:
        """Refuse a request whose propensities would take too large a table of posterior draws.

        Slates with contexts need every draw of every arm on offer. So, with no contexts, do long
        slates, and decisions that differ from one another. A policy asks before it draws, so that
        the user gets advice and does not run out of memory.
        """
        length = slate_size or 1
        if self.contexts is not None:
            needs_every_draw = length > 1
        else:
            needs_every_draw = bool(self.lengths) or length > LONGEST_SLATE
        if needs_every_draw:
            size = self.width(policy.num_arms) * policy.num_draws
            advice = "Give each decision candidates, lower num_draws, or pass propensities=False."
            check_size("The draws behind propensities", size, 2**29, advice)

    def with_rows(self, size: int) -> "Request":
        """Pad the request to ``size`` decisions, with zeros.

        Batches of many sizes then share a kernel. The caller drops the extra decisions.
        """
        return Request._make(
            x if x is None or x.ndim < ndim else padded(x, size, 0)
            for x, ndim in zip(self, _NDIM_BY_ROW, strict=True)
        )

    def with_spare_candidates(self) -> "Request":
        """Pad the lists of candidates with -1, so that lists of many lengths share a kernel.

        The width is rounded up to a multiple of a quarter of the next power of two, or of 8 if that
        is more.
        """
        if self.candidates is None:
            return self
        width = self.candidates.shape[-1]
        next_power_of_two = 1 << (width - 1).bit_length()
        multiple = max(next_power_of_two // 4, 8)
        return self._replace(candidates=widened(self.candidates, -width % multiple, -1))

    def with_spare_arms(self, num_arms: int, spare: int) -> "Request":
        """Mask out the ``spare`` arms with which a policy of ``num_arms`` has been padded.

        Candidates never name those, so a request with candidates and no mask stays as it is. Named
        arms come and go, and the spare ones keep such a change from compiling anew.
        """
        if self.mask is None and self.candidates is not None:
            return self
        mask = np.ones(num_arms, bool) if self.mask is None else self.mask
        return self._replace(mask=widened(mask, spare, False))


def widened(table: AnyArray, spare: int, filler: int, axis: int = -1) -> AnyArray:
    """Append ``spare`` entries of ``filler`` along one axis of ``table``.

    It pads candidates, masks, features and a state's sums to the sizes for which kernels compile.
    """
    if not spare:
        return table
    widths = [(0, 0)] * table.ndim
    widths[axis] = 0, spare
    return namespace(table).pad(table, widths, constant_values=filler)


def read(
    policy: RewardModel,
    state: PyTree,
    contexts: Data,
    mask: Data,
    candidates: Data,
    groups: Data,
    takes_contexts: bool = True,
) -> Request:
    """Check the user's arguments against the policy, and return them as a ``Request``.

    ``state`` gives the names of the features and the arms that are retired. A caller that reads its
    features itself passes ``takes_contexts=False``. A policy calls this before it decides, so the
    code that follows may take a request as valid.
    """
    given = {"contexts": contexts, "mask": mask, "candidates": candidates, "groups": groups}
    by_row = {}
    for (name, part), ndim in zip(given.items(), _NDIM_BY_ROW, strict=True):
        if getattr(part, "ndim", 0) == ndim:
            by_row[name] = part
    # This refuses pandas objects that have the same index in different orders.
    check_row_order(by_row)
    if takes_contexts:
        contexts = read_contexts(contexts, policy.context_size, state.feature_names)
    if contexts is not None:
        # Past this size, sums of squares would overflow float32.
        check_range("contexts", contexts, -LARGEST_VALUE, LARGEST_VALUE)
        # A copy, as JAX may read it after this call returns and the caller reuses the array.
        contexts = contexts.astype(np.float32)
    groups = read_groups(policy, groups)
    if groups is not None:
        if groups.ndim > 1:
            raise ValueError(f"groups needs one number a decision, not shape {groups.shape}.")
        check_numbers("groups", groups, policy.num_groups or 1)
        groups = numbers_or_gaps(groups, policy.num_groups or 1)  # int32, with -1 for a bad one
    mask = None if mask is None else _read_mask(policy, mask)
    candidates = None if candidates is None else _read_candidates(policy, state, candidates)
    request = Request(contexts, mask, candidates, groups)
    if (mask is not None or candidates is not None) and not is_traced(mask, candidates):
        request.num_decisions(None, None)  # refuses parts of unequal lengths
        _check_some_allowed(mask, candidates)
    return request


def padded_size(count: int) -> int:
    """Round a count up to a power of two of at least 64, but leave 1 as it is.

    Batches of many sizes then share a few compiled shapes.
    """
    return 1 if count == 1 else max(1 << (count - 1).bit_length(), 64)


def _read_mask(policy: RewardModel, mask: Data) -> AnyArray:
    """Return which arms are allowed, with axes (arm,) or (decision, arm).

    A mask that is labelled by arm, such as a dict or a Series, is first put in the arms' order.
    """
    size = policy.num_arms
    allowed = read_flags("mask", by_arm("mask", mask, size, policy._names))
    if allowed.ndim not in (1, 2) or allowed.shape[-1] != size:
        raise ValueError(f"mask must have shape ({size},) or (rows, {size}), not {allowed.shape}.")
    return allowed


def _read_candidates(policy: RewardModel, state: PyTree, candidates: Data) -> AnyArray:
    """Return the candidates' arm numbers, with axes (place,) or (decision, place).

    A place holds -1 if it is empty, if its arm is retired, or if its list has named that arm
    already. A *place* is an index into a decision's list, and the lists may hold names or numbers.
    """
    named = takes_names(policy, candidates, state)
    if not is_traced(candidates) and getattr(candidates, "ndim", 1) == 1:
        candidates = _filled_out(candidates, None if named else -1)
    if named:  # look up each name, with a negative number for None or a retired arm
        arms = policy._names.numbers("candidates", candidates, state._retired, gaps=True)  # type: ignore[union-attr]
    else:
        arms = as_numbers("candidates", candidates)
        if not is_traced(arms):
            check_numbers("candidates", arms[arms.astype(float) != -1], policy.num_arms)
    if arms.ndim not in (1, 2) or not arms.shape[-1]:
        raise ValueError(f"candidates must list some arms, or some a row, not shape {arms.shape}.")
    return _without_repeats(numbers_or_gaps(arms, policy.num_arms))


def _without_repeats(arms: AnyArray) -> AnyArray:
    """Replace with -1 each arm that has come earlier along the last axis.

    An arm that is listed twice could otherwise fill two positions of a slate, and would be explored
    twice as often.
    """
    xp = namespace(arms)
    if xp is jnp and arms.shape[-1] <= _MOST_TO_COMPARE_IN_PAIRS:
        equals_earlier = jnp.tril(arms[..., None] == arms[..., None, :], -1)
        return jnp.where(equals_earlier.any(-1), -1, arms)
    if xp is np:  # a plain sort shows cheaply whether there is anything to replace
        in_order = np.sort(arms)
        if not ((in_order[..., 1:] == in_order[..., :-1]) & (in_order[..., 1:] >= 0)).any():
            return arms
    # A stable sort puts each arm's first mention ahead of its repeats, whose marks are then put
    # back in the list's own order.
    order = xp.argsort(arms, axis=-1, stable=True)
    repeats_in_order = xp.diff(xp.take_along_axis(arms, order, -1), prepend=-1) == 0
    is_repeat = xp.take_along_axis(repeats_in_order, xp.argsort(order, axis=-1), -1)
    return xp.where(is_repeat, -1, arms)


def _filled_out(rows: Data, filler: int | None) -> Data:
    """Pad lists of unequal lengths with ``filler``, to make a table.

    Anything that is not a sequence of lists comes back as it is. This lets each decision have its
    own number of candidates.
    """
    if isinstance(rows, str) or not hasattr(rows, "__len__"):
        return rows
    # An Arrow column of lists is first turned into Python's.
    listed = rows.to_pylist() if hasattr(type(rows), "to_pylist") else rows
    first = next(iter(listed), None)
    if isinstance(first, str) or not hasattr(first, "__len__"):
        return rows
    if "float" in str(getattr(rows, "type", getattr(rows, "dtype", ""))).lower():
        listed = read_column(rows)  # Python's floats would hide that these were float32
    width = max(map(len, listed))
    return [list(row) + [filler] * (width - len(row)) for row in listed]


def _check_some_allowed(mask: AnyArray, candidates: AnyArray) -> None:
    """Refuse a request that leaves some decision with no arm. Either argument may be None.

    Such a decision could only return arm -1, so an eager call tells the user which row is at fault.
    The mask has a last axis of arms, and the candidates one of places, with -1 for none.
    """
    allowed = mask
    if candidates is not None:
        allowed = candidates >= 0
        if mask is not None:
            unmasked = np.take_along_axis(np.atleast_2d(mask), np.atleast_2d(candidates), 1)
            has_rows = mask.ndim == 2 or candidates.ndim == 2
            allowed = allowed & (unmasked if has_rows else unmasked[0])
    enough = allowed.any(-1)

    def problem() -> str:
        """Word the error, which names the first row that has no arm."""
        row = f" in row {enough.argmin()}" if enough.ndim else ""
        if candidates is None:
            return f"mask allows no arm{row}. True marks an arm that may be chosen."
        return f"candidates offers no arm{row}, leaving out any that are masked or retired."

    require(enough.all(), problem)
