"""The rows of an update, read and checked."""

from typing import NamedTuple

import numpy as np
from jax.core import Tracer

from jaxboot._core.execution.placement import stays_on_device
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import as_probabilities, check_positive, check_range
from jaxboot._core.types import AnyArray, Count, Data, OptionalArray, PyTree, is_traced, namespace
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import RETIRED
from jaxboot.bandits.serving.requests import check_numbers, read_flags, read_groups, takes_names

_PLAIN_ARMS = {str, int, np.int32, np.int64}
_PLAIN_REWARDS = {bool, int, float, np.bool_, np.int64, np.float64}


class Feedback(NamedTuple):
    """All but the first two may be None."""

    arms: AnyArray
    rewards: AnyArray
    contexts: OptionalArray
    where: AnyArray
    frequencies: OptionalArray = None
    groups: OptionalArray = None
    replaces: OptionalArray = None  # the reward that was logged for this view before
    exposure: OptionalArray = None  # how many ordinary views this one was worth

    def parts(self) -> list[tuple[AnyArray, OptionalArray, int]]:
        """Return the rewards and the frequencies of each thing to add, or with -1 to take away.

        A view of less exposure gives back a part of a view that earned nothing. One that is being
        replaced has been counted already.
        """
        xp, parts = namespace(self.rewards), [(self.rewards, self.frequencies, 1)]
        if self.replaces is not None:
            parts.append((self.replaces, self.frequencies, -1))
        elif self.exposure is not None:
            zeros = xp.zeros_like(self.rewards)
            views = self.exposure if self.frequencies is None else self.exposure * self.frequencies
            parts += [(zeros, self.frequencies, -1), (zeros, views, 1)]
        return parts


def read(
    policy: RewardModel,
    state: PyTree,
    contexts: AnyArray,
    where: Data,
    arms: Data,
    rewards: Data,
    frequencies: Data,
    groups: Data,
    replaces: Data,
    position_weights: Data,
) -> tuple[Feedback, int]:
    """With the number of rows of retired arms. Rows that ``where`` leaves out go unchecked."""
    rewards, named = as_numbers("rewards", rewards, True), takes_names(policy, arms, state, rewards)
    where = None if where is None else read_flags("where", where)
    if named:
        arms = policy._names.numbers("arms", arms, state._retired, gaps=where is not None)  # type: ignore[union-attr]
    arms = as_numbers("arms", arms, True)
    frequencies = None if frequencies is None else as_numbers("frequencies", frequencies, True)
    feedback = Feedback(arms, rewards, contexts, where, frequencies, read_groups(policy, groups))
    if replaces is not None:
        feedback = feedback._replace(replaces=as_numbers("replaces", replaces, True))
    if position_weights is not None:
        feedback = feedback._replace(exposure=_read_positions(policy, position_weights, arms))
    feedback = _as_rows(feedback)
    retired: Count = 0
    if named and (gone := feedback.arms == RETIRED).any():
        counted = True if feedback.where is None else feedback.where
        feedback, retired = feedback._replace(where=counted & ~gone), (counted & gone).sum()
    if not (isinstance(feedback.where, Tracer) or stays_on_device(feedback)):
        check(policy, feedback)
    return feedback, retired


def read_one(policy: RewardModel, arm: Data, reward: Data) -> Feedback | None:
    """Read a single valid reward quickly. Anything else is left to ``read``."""
    if type(arm) not in _PLAIN_ARMS or type(reward) not in _PLAIN_REWARDS:
        return None
    number = arm if policy._names is None else policy._names.places.get(arm)
    if number is None or type(number) is str or not 0 <= number < policy.num_arms:
        return None
    low, high = policy.reward_bounds()
    if policy.num_groups or policy.context_size or not low <= reward <= high:
        return None
    return Feedback(np.array([number]), np.array([reward], float), None, None)  # type: ignore[arg-type]


def _read_positions(policy: RewardModel, position_weights: Data, arms: AnyArray) -> AnyArray:
    """Return each entry's chance of being seen. One slate may come with no axis of decisions."""
    chances = as_probabilities("position_weights", position_weights)
    if chances.shape not in (arms.shape, arms.shape[-1:]):
        raise ValueError(
            f"position_weights needs one for each place of a slate, or for each entry, but has "
            f"shape {chances.shape} where arms has {arms.shape}."
        )
    low, high = policy.reward_bounds()
    if not low <= 0 <= high:
        raise ValueError("A place that is not seen earns 0, so the bounds must allow that reward.")
    return namespace(chances).broadcast_to(chances, arms.shape)


def _as_rows(feedback: Feedback) -> Feedback:
    """Give every part an entry for each arm that was shown.

    One number serves all. A slate's context, group and place in ``where`` serve each of its
    positions, and a position's frequency serves each slate.
    """
    arms, contexts = feedback.arms, feedback.contexts
    shapes = {name: x.shape for name, x in feedback._asdict().items() if x is not None}
    if contexts is not None:
        shapes["contexts"] = contexts.shape[:-1]
    per_slate, per_place = (
        ({arms.shape[:1]}, {arms.shape[1:]}) if arms.ndim == 2 else (set(), set())
    )
    fitting = dict.fromkeys(("contexts", "groups", "where"), per_slate) | {"frequencies": per_place}
    if arms.ndim > 2 or any(
        x not in (arms.shape, (), *fitting.get(name, ())) for name, x in shapes.items()
    ):
        raise ValueError(f"An update needs one entry a decision in each, but has shapes {shapes}.")
    if shapes.get("frequencies") in per_place & per_slate and len(arms) > 1:
        raise ValueError(
            "There are as many slates as places, so a row of frequencies may be of either. Give "
            "one for each entry."
        )

    def rows(name: str, array: OptionalArray) -> OptionalArray:
        if array is None:
            return None
        row = array.shape[-1:] if name == "contexts" else ()
        if shapes[name] != arms.shape:
            array = array[:, None] if shapes[name] and name != "frequencies" else array
            array = namespace(array).broadcast_to(array, (*arms.shape, *row))
        return array.reshape(-1, *row)

    return Feedback._make(map(rows, Feedback._fields, feedback))


def check(policy: RewardModel, feedback: Feedback) -> None:
    """Refuse bad values in the concrete arrays."""

    def counted(values: AnyArray) -> AnyArray:
        return values if feedback.where is None or is_traced(values) else values[feedback.where]

    bounds = policy.reward_bounds()
    check_numbers("arms", counted(feedback.arms), policy.num_arms)
    check_range("rewards", counted(feedback.rewards), *bounds)
    if feedback.contexts is not None:
        check_range("contexts", counted(feedback.contexts), -LARGEST_VALUE, LARGEST_VALUE)
    if feedback.frequencies is not None:
        if not is_traced(feedback.frequencies):
            check_positive("frequencies", counted(feedback.frequencies), or_zero=True)
        check_range("frequencies", counted(feedback.frequencies), 0, LARGEST_VALUE)
    if feedback.replaces is not None:
        check_range("replaces", counted(feedback.replaces), *bounds)
    if feedback.groups is not None:
        check_numbers("groups", counted(feedback.groups), policy.num_groups or 1)
