"""Reading the arguments that decisions, updates and a policy's options have in common.

A *context* is the features of one decision. *Groups* are separate bandits with the same arms in one
*state*, which holds what a policy has learnt. Arms are numbered from 0, and may also have names.

An *eager* call, one outside ``jit``, refuses an invalid value. A trace cannot, so there an invalid
arm or group becomes -1.
"""

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import column_names, is_pandas
from jaxboot._core.inputs.labels import check_exact
from jaxboot._core.inputs.options import check_range, check_whole, require
from jaxboot._core.types import AnyArray, Data, OptionalArray, PyTree, is_traced, namespace
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.names import entries_of


def read_bounds(bounds: Data, may_be_open: bool = False) -> tuple[float, float]:
    """Return the low and high ends of the rewards, which may be infinite if ``may_be_open``.

    This checks the ``bounds`` option when a policy is made.
    """
    ends = np.asarray(as_numbers("bounds", bounds), float)
    if ends.shape != (2,) or not ((may_be_open or np.isfinite(ends).all()) and ends[0] < ends[1]):
        finite = "" if may_be_open else " and a finite low and high"
        raise ValueError(f"bounds must be (low, high) with low < high{finite}, not {bounds}.")
    return float(ends[0]), float(ends[1])


def read_flags(name: str, flags: Data) -> AnyArray:
    """Return an array of booleans, from one of booleans or of zeros and ones.

    It reads a request's ``mask`` and an update's ``where``. Other concrete values are refused,
    since a cast would take arm numbers or weights for True. ``name`` is the argument's, for the
    message.
    """
    # With `may_stay`, a large array is left on its accelerator.
    array = as_numbers(name, flags, may_stay=True)
    require(
        array.dtype == bool or ((array == 0) | (array == 1)).all(), f"{name} must hold booleans."
    )
    return array.astype(bool)


def read_contexts(
    contexts: Data,
    num_features: int | None,
    learnt_names: tuple[str, ...] | None = None,
    name: str = "contexts",
    most_axes: int = 2,
) -> OptionalArray:
    """Return the contexts as an array with ``num_features`` along its last axis.

    Named columns are put in the order of ``learnt_names``, in which the state learnt them. A policy
    that takes no contexts has None for ``num_features``, and gets None back. Decisions and updates
    both read theirs here, so that a coefficient always meets the same feature. ``most_axes`` is 3
    where each candidate has features of its own.
    """
    if (contexts is None) != (num_features is None):
        need = "needs contexts=" if contexts is None else "takes no contexts; use jb.bandits.Linear"
        raise TypeError(f"This policy {need}.")
    if contexts is None:
        return None
    array = as_numbers(name, contexts, may_stay=True)
    names = feature_names(contexts)
    if names and learnt_names and names != learnt_names:
        if sorted(names) != sorted(set(learnt_names)):
            raise ValueError(f"{name} has the columns {names}, not the learnt {learnt_names}.")
        array = array[..., [names.index(own) for own in learnt_names]]
    if not 1 <= array.ndim <= most_axes or array.shape[-1] != num_features:
        raise ValueError(f"{name} must have shape (rows, {num_features}), not {array.shape}.")
    return array


def feature_names(contexts: Data) -> tuple[str, ...] | None:
    """Return the column names of a data frame, of the first in a list, or of a pandas one's row.

    Mere column numbers name nothing, and give None as an array does. A state records the names at
    an update, so that later columns can be put in the same order.
    """
    if isinstance(contexts, list | tuple) and contexts and column_names(contexts[0]):
        contexts = contexts[0]
    is_row = is_pandas(contexts) and contexts.ndim == 1
    names = tuple(map(str, contexts.index)) if is_row else column_names(contexts)
    return None if names is None or all(name.isdigit() for name in names) else names


def check_numbers(name: str, numbers: AnyArray, count: int) -> None:
    """Refuse concrete values that are not whole numbers from 0 to ``count - 1``.

    They are numbers of arms or groups, which will index arrays, and JAX raises no error for a bad
    index. Traced values pass, and are left to ``numbers_or_gaps``.
    """
    check_range(name, numbers, 0, count - 1)
    check_whole(name, numbers)
    # Past 2**24, float32 may have rounded two numbers into one, so such floats are refused.
    if count > 2**24 and isinstance(numbers, np.ndarray):
        check_exact(name, numbers)


def numbers_or_gaps(numbers: AnyArray, count: int) -> AnyArray:
    """Return the numbers as int32, with -1 for any but a whole number from 0 to ``count - 1``.

    A trace cannot refuse a bad arm or group. Marked so, it offers no arm in a decision, and its row
    is left out of an update.
    """
    valid = (numbers >= 0) & (numbers < np.int32(count)) & (numbers % 1 == 0)
    xp = namespace(numbers)
    castable = xp.where(valid, numbers, 0)  # a NaN or a huge value has no int32
    return xp.where(valid, castable.astype(np.int32), -1)


def takes_names(policy: RewardModel, arms: Data, *others: PyTree) -> bool:
    """Tell whether ``arms`` holds the names of arms, and not their numbers.

    A policy with names takes names in an eager call. Inside a trace, which ``others`` may show,
    arms are numbers unless they are strings. Names may be integers, so the values alone cannot tell
    the readers of candidates and of feedback whether to look them up.
    """
    if policy._names is None or is_traced(arms):
        return False
    if runs_now(others):  # no trace is on
        return True
    entries = jax.tree.leaves(entries_of(arms).tolist())
    return any(isinstance(entry, str) for entry in entries)


def read_groups(policy: RewardModel, groups: Data) -> OptionalArray:
    """Return the groups as numbers. They must be given if and only if the policy has groups.

    Decisions and updates share this rule, and each checks the numbers' range for itself.
    """
    if (groups is None) != (policy.num_groups is None):
        need = "has groups, so say which" if groups is None else "has no groups; see num_groups"
        raise TypeError(f"This policy {need}.")
    return None if groups is None else as_numbers("groups", groups, may_stay=True)
