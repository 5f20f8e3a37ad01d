"""The arguments of a policy's methods, checked where they lie."""

from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from jaxboot._core.arrays import as_numbers
from jaxboot._core.capacity import padded
from jaxboot._core.columns import column_names, is_pandas
from jaxboot._core.options import check_range, check_whole, require
from jaxboot._core.residence import precise, together
from jaxboot._core.types import AnyArray, Data, is_traced, namespace

LARGEST_VALUE = 1e14  # sums of squares must fit in float32


class Feedback(NamedTuple):
    arms: AnyArray
    rewards: AnyArray
    contexts: AnyArray  # None for a policy without them
    where: AnyArray  # None when every row counts


def padded_size(count: int) -> int:
    """Batches of many sizes then share a few compiled shapes."""
    return 1 if count == 1 else max(1 << (count - 1).bit_length(), 64)


def pad_rows(table: AnyArray, size: int) -> AnyArray:
    """Ones are a valid context and a valid mask. A single row needs no padding."""
    if table is None or table.ndim == 1 or len(table) == size:
        return table
    return padded(table, size, 1)


def read_bounds(bounds: Data) -> tuple[float, float]:
    ends = np.asarray(as_numbers("bounds", bounds), float)
    if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] < ends[1]):
        raise ValueError(f"bounds must be finite (low, high) with low < high, not {bounds}.")
    return float(ends[0]), float(ends[1])


def read_flags(name: str, flags: Data) -> AnyArray:
    array = as_numbers(name, flags, may_stay=True)
    require(
        array.dtype == bool or ((array == 0) | (array == 1)).all(), f"{name} must hold booleans."
    )
    return array.astype(bool)


def read_contexts(
    contexts: Data, num_features: int | None, learnt_names: tuple[str, ...] | None = None
) -> AnyArray:
    """Named columns are put in the order in which the state learnt them."""
    if (contexts is None) != (num_features is None):
        need = "needs contexts=" if contexts is None else "takes no contexts; use jb.bandits.Linear"
        raise TypeError(f"This policy {need}.")
    if contexts is None:
        return None
    array, names = as_numbers("contexts", contexts, may_stay=True), feature_names(contexts)
    if names and learnt_names and names != learnt_names:
        if sorted(names) != sorted(set(learnt_names)):
            raise ValueError(f"contexts has the columns {names}, not the learnt {learnt_names}.")
        array = array[..., [names.index(name) for name in learnt_names]]
    if array.ndim not in (1, 2) or array.shape[-1] != num_features:
        raise ValueError(f"contexts must have shape (rows, {num_features}), not {array.shape}.")
    return array


def feature_names(contexts: Data) -> tuple[str, ...] | None:
    """Of a data frame, or of one row of a pandas one. Mere column numbers name nothing."""
    is_row = is_pandas(contexts) and contexts.ndim == 1
    names = tuple(map(str, contexts.index)) if is_row else column_names(contexts)
    return None if names is None or all(name.isdigit() for name in names) else names


def check_arms(arms: AnyArray, num_arms: int) -> None:
    check_range("arms", arms, 0, num_arms - 1)
    check_whole("arms", arms)


def by_arm(values: Data, num_arms: int) -> Any:
    """A pandas object that is labelled by arm, put in the arms' order."""
    if is_pandas(values) and set(values.axes[-1]) == set(range(num_arms)):
        return values.sort_index(axis=values.ndim - 1)
    return values


def read_mask(mask: Data, num_arms: int) -> AnyArray:
    if mask is None:
        return None
    allowed = read_flags("mask", by_arm(mask, num_arms))
    if allowed.ndim not in (1, 2) or allowed.shape[-1] != num_arms:
        raise ValueError(
            f"mask must have shape ({num_arms},) or (rows, {num_arms}), not {allowed.shape}."
        )

    def problem() -> str:
        row = f" in row {allowed.any(-1).argmin()}" if allowed.ndim == 2 else ""
        return f"mask allows no arm{row}. True marks an arm that may be chosen."

    require(allowed.any(-1).all(), problem)
    return allowed


def read_feedback(
    arms: Data,
    rewards: Data,
    contexts: AnyArray,
    where: Data,
    num_arms: int,
    bounds: tuple[float, float],
) -> Feedback:
    """As rows. Concrete values are checked, except in rows that ``where`` leaves out."""
    arms, rewards = as_numbers("arms", arms, True), as_numbers("rewards", rewards, True)
    where = None if where is None else read_flags("where", where)
    shapes = {"arms": arms.shape, "rewards": rewards.shape}
    if where is not None:
        shapes["where"] = where.shape
    if contexts is not None:
        shapes["the rows of contexts"] = contexts.shape[:-1]
        contexts = contexts.reshape(-1, contexts.shape[-1])
    if len(set(shapes.values())) > 1 or arms.ndim > 1:
        raise ValueError(f"An update needs one entry a decision in each, but has shapes {shapes}.")
    arms, rewards, contexts, where = together((arms, rewards, contexts, where))
    feedback = Feedback(
        arms.ravel(), rewards.ravel(), contexts, None if where is None else where.ravel()
    )

    def counted(values: AnyArray, filler: float = 0) -> AnyArray:
        if where is None or is_traced(values):
            return values
        if (xp := namespace(values, where)) is np:
            return values[feedback.where]
        return xp.where(feedback.where, values.T, filler).T

    if not isinstance(where, Tracer):
        with precise(feedback):
            check_arms(counted(feedback.arms), num_arms)
            check_range("rewards", counted(feedback.rewards, bounds[0]), *bounds)
            if contexts is not None:
                check_range("contexts", counted(contexts), -LARGEST_VALUE, LARGEST_VALUE)
    return feedback
