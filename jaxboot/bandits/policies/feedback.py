"""The rows of an update, read and checked."""

from typing import NamedTuple

from jax.core import Tracer

from jaxboot._core.execution.placement import stays_on_device
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_range
from jaxboot._core.types import AnyArray, Count, Data, OptionalArray, PyTree, is_traced, namespace
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import RETIRED
from jaxboot.bandits.serving.requests import check_numbers, read_flags, read_groups, takes_names


class Feedback(NamedTuple):
    """All but the first two may be None."""

    arms: AnyArray
    rewards: AnyArray
    contexts: OptionalArray
    where: AnyArray
    frequencies: OptionalArray = None
    groups: OptionalArray = None


def read(
    policy: RewardModel,
    state: PyTree,
    contexts: AnyArray,
    where: Data,
    arms: Data,
    rewards: Data,
    frequencies: Data,
    groups: Data,
) -> tuple[Feedback, int]:
    """With the number of rows of retired arms. Rows that ``where`` leaves out go unchecked."""
    rewards, named = as_numbers("rewards", rewards, True), takes_names(policy, arms, state, rewards)
    where = None if where is None else read_flags("where", where)
    if named:
        arms = policy._names.numbers("arms", arms, state._retired, gaps=where is not None)  # type: ignore[union-attr]
    arms = as_numbers("arms", arms, True)
    frequencies = None if frequencies is None else as_numbers("frequencies", frequencies, True)
    feedback = Feedback(arms, rewards, contexts, where, frequencies, read_groups(policy, groups))
    feedback = _as_rows(feedback)
    retired: Count = 0
    if named and (gone := feedback.arms == RETIRED).any():
        counted = True if feedback.where is None else feedback.where
        feedback, retired = feedback._replace(where=counted & ~gone), (counted & gone).sum()
    if not (isinstance(feedback.where, Tracer) or stays_on_device(feedback)):
        check(policy, feedback)
    return feedback, retired


def _as_rows(feedback: Feedback) -> Feedback:
    """A slate's context, group and place in ``where`` serve each of its positions."""
    arms, rewards, contexts, where, frequencies, groups = feedback
    shapes = {name: x.shape for name, x in feedback._asdict().items() if x is not None}
    if contexts is not None:
        shapes["contexts"] = contexts.shape[:-1]
    slates = {arms.shape[:-1]} if arms.ndim == 2 else set()
    fitting = {"contexts": slates | {()}, "groups": slates | {()}, "where": slates}
    if frequencies is not None:  # counts of one reward, such as each arm's clicks
        fitting["rewards"] = {()}
    if arms.ndim > 2 or any(
        x != arms.shape and x not in fitting.get(name, ()) for name, x in shapes.items()
    ):
        raise ValueError(f"An update needs one entry a decision in each, but has shapes {shapes}.")

    def rows(array: AnyArray, *row: int) -> OptionalArray:
        if array is not None and array.shape != (*arms.shape, *row):
            array = array.reshape(-1, *[1] * (arms.ndim - 1), *row)
            array = namespace(array).broadcast_to(array, (*arms.shape, *row))
        return None if array is None else array.reshape(-1, *row)

    contexts = None if contexts is None else rows(contexts, contexts.shape[-1])
    return Feedback(arms.ravel(), rows(rewards), contexts, *map(rows, (where, frequencies, groups)))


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
        check_range("frequencies", counted(feedback.frequencies), 0, LARGEST_VALUE)
    if feedback.groups is not None:
        check_numbers("groups", counted(feedback.groups), policy.num_groups or 1)
