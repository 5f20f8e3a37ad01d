"""The arguments of a policy's methods, checked and padded on the host."""

from typing import Any, NamedTuple

import numpy as np

from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray, as_numbers

LARGEST_VALUE = 1e14  # sums of squares must fit in float32


class Feedback(NamedTuple):
    arms: AnyArray
    rewards: AnyArray
    contexts: AnyArray  # None for a policy without them
    where: AnyArray  # None when every row counts


def padded_size(count: int) -> int:
    """Batches of many sizes then share a few compiled shapes."""
    return 1 if count == 1 else max(1 << (count - 1).bit_length(), 64)


def pad_rows(array: AnyArray, size: int, fill: Any = 0) -> AnyArray:
    if array is None or len(array) == size:
        return array
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def read_bounds(bounds: Any) -> tuple[float, float]:
    ends = np.asarray(as_numbers("bounds", bounds), float)
    if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] < ends[1]):
        raise ValueError(f"bounds must be finite (low, high) with low < high, not {bounds}.")
    return float(ends[0]), float(ends[1])


def read_flags(name: str, flags: Any) -> AnyArray:
    array = as_numbers(name, flags)
    if array.dtype != bool and not is_traced(array) and not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must hold booleans.")
    return array.astype(bool)


def read_contexts(contexts: Any, num_features: int | None) -> AnyArray:
    if (contexts is None) != (num_features is None):
        need = "needs contexts=" if contexts is None else "takes no contexts; use jb.bandits.Linear"
        raise TypeError(f"This policy {need}.")
    if contexts is None:
        return None
    array = as_numbers("contexts", contexts)
    if array.ndim not in (1, 2) or array.shape[-1] != num_features:
        raise ValueError(f"contexts must have shape (rows, {num_features}), not {array.shape}.")
    return array


def check_values(name: str, values: AnyArray, low: float, high: float) -> None:
    if is_traced(values) or values.size == 0:
        return
    least, most = (values.min(), values.max()) if values.size > 1 else (values.flat[0],) * 2
    if not (low <= least and most <= high):
        bad = values[~((low <= values) & (values <= high))][0]
        raise ValueError(f"{name} must lie in [{low:g}, {high:g}], but holds {bad}.")


def check_arms(arms: AnyArray, num_arms: int) -> None:
    check_values("arms", arms, 0, num_arms - 1)
    if arms.dtype.kind == "f" and not is_traced(arms) and (arms % 1).any():
        raise ValueError("arms must hold whole numbers.")


def read_mask(mask: Any, num_arms: int) -> AnyArray:
    if mask is None:
        return None
    allowed = read_flags("mask", mask)
    if allowed.ndim not in (1, 2) or allowed.shape[-1] != num_arms:
        raise ValueError(
            f"mask must have shape ({num_arms},) or (rows, {num_arms}), not {allowed.shape}."
        )
    if not is_traced(allowed) and not allowed.any(-1).all():
        row = f" in row {allowed.any(-1).argmin()}" if allowed.ndim == 2 else ""
        raise ValueError(f"mask allows no arm{row}. True marks an arm that may be chosen.")
    return allowed


def read_feedback(
    arms: Any,
    rewards: Any,
    contexts: AnyArray,
    where: Any,
    num_arms: int,
    bounds: tuple[float, float],
) -> Feedback:
    """As rows. Concrete values are checked, except in rows that ``where`` leaves out."""
    arms, rewards = as_numbers("arms", arms), as_numbers("rewards", rewards)
    where = None if where is None else read_flags("where", where)
    shapes = {"arms": arms.shape, "rewards": rewards.shape}
    if where is not None:
        shapes["where"] = where.shape
    if contexts is not None:
        shapes["the rows of contexts"] = contexts.shape[:-1]
        contexts = contexts.reshape(-1, contexts.shape[-1])
    if len(set(shapes.values())) > 1 or arms.ndim > 1:
        raise ValueError(f"An update needs one entry a decision in each, but has shapes {shapes}.")
    feedback = Feedback(
        arms.ravel(), rewards.ravel(), contexts, None if where is None else where.ravel()
    )

    def counted(values: AnyArray) -> AnyArray:
        return values if where is None or is_traced(values) else values[feedback.where]

    if not is_traced(where):
        check_arms(counted(feedback.arms), num_arms)
        check_values("rewards", counted(feedback.rewards), *bounds)
        if contexts is not None:
            check_values("contexts", counted(contexts), -LARGEST_VALUE, LARGEST_VALUE)
    return feedback


def pack(feedback: Feedback) -> np.ndarray:
    """Concrete feedback as one padded array, since each transfer costs as much as an update."""
    arms, rewards, contexts, where = feedback
    count, num_features = len(arms), 0 if contexts is None else contexts.shape[1]
    packed = np.empty((2 + num_features, padded_size(count)))
    packed[0, :count] = arms if where is None else np.where(where, arms.astype(float), -1)
    packed[1, :count] = rewards
    if contexts is not None:
        packed[2:, :count] = contexts.T
    packed[:, count:] = -1
    return packed


def unpack(packed: AnyArray) -> Feedback:
    contexts = packed[2:].T if len(packed) > 2 else None
    return Feedback(packed[0], packed[1], contexts, packed[0] >= 0)
