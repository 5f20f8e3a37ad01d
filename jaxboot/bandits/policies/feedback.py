"""Reading and checking the arguments of ``Policy.update``, which become flat rows of feedback.

A *view* is one showing of an arm, and each row of feedback tells of one. A *slate* is a decision
that shows several arms, each in its own *place*. Values that are traced, or that stay on an
accelerator, cannot be checked here, and are checked by the compiled update in ``learning.py``.

An *entry* is one element of the user's ``arms``, and becomes one row. *Groups* are separate bandits
with the same arms in one state, and *frequencies* say how many times each row counts. A *context*
is the features of one decision.
"""

from typing import NamedTuple

import numpy as np
from jax.core import Tracer

from jaxboot._core.execution.placement import stays_on_device
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import as_probabilities, check_positive, check_range
from jaxboot._core.types import (
    AnyArray,
    Count,
    Data,
    OptionalArray,
    PyTree,
    Shape,
    is_traced,
    namespace,
)
from jaxboot.bandits.policies.inputs import check_numbers, read_flags, read_groups, takes_names
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import RETIRED

# The types of a lone arm and reward that `read_one` can take with no conversion.
_PLAIN_ARMS = {str, int, np.int32, np.int64}
_PLAIN_REWARDS = {bool, int, float, np.bool_, np.int64, np.float64}


class Feedback(NamedTuple):
    """An update's arrays, with a row a view. All but ``arms`` and ``rewards`` may be None."""

    arms: AnyArray
    rewards: AnyArray
    contexts: OptionalArray
    where: AnyArray  # false for rows to ignore
    frequencies: OptionalArray = None
    groups: OptionalArray = None
    replaces: OptionalArray = None  # the reward that was logged for this view before
    exposure: OptionalArray = None  # how many ordinary views this one was worth

    def signed_terms(self) -> list[tuple[AnyArray, OptionalArray, int]]:
        """Express the update as (rewards, frequencies, sign) terms, to add or to take away.

        A reward that replaces another takes the old one away, so its view is counted once. A view
        with an exposure swaps a whole view that earned 0 for that fraction of one, which changes
        its count and nothing else. A view that is being replaced has had that done already.

        Learning adds each term's sums times its sign, so that a policy need only know how to sum
        ordinary rewards.
        """
        terms = [(self.rewards, self.frequencies, 1)]
        if self.replaces is not None:
            terms.append((self.replaces, self.frequencies, -1))
        elif self.exposure is not None:
            zeros = namespace(self.rewards).zeros_like(self.rewards)
            views = self.exposure if self.frequencies is None else self.exposure * self.frequencies
            terms += [(zeros, self.frequencies, -1), (zeros, views, 1)]
        return terms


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
    """Return an update's arguments as rows, and how many of the rows were of retired arms.

    Names become arms' numbers. A retired arm is one that ``with_arms`` has removed, and its rows
    are switched off in ``where``. Rows that ``where`` leaves out go unchecked.

    ``Policy.update`` learns from the rows, and reports the retired ones as rejected. It has read
    ``contexts`` already, and passes the other arguments as the user gave them.
    """
    # The last argument lets a large array stay on its accelerator.
    rewards = as_numbers("rewards", rewards, True)
    # A policy with named arms takes their names, except that under a trace it takes numbers too.
    is_named = takes_names(policy, arms, state, rewards)
    if where is not None:
        where = read_flags("where", where)
    if is_named:  # with `where`, a missing name may pad the batch, and gets a negative number
        arms = policy._names.numbers("arms", arms, state._retired, gaps=where is not None)  # type: ignore[union-attr]
    arms = as_numbers("arms", arms, True)
    if frequencies is not None:
        frequencies = as_numbers("frequencies", frequencies, True)
    feedback = Feedback(arms, rewards, contexts, where, frequencies, read_groups(policy, groups))
    if replaces is not None:
        feedback = feedback._replace(replaces=as_numbers("replaces", replaces, True))
    if position_weights is not None:
        feedback = feedback._replace(exposure=_read_positions(policy, position_weights, arms))
    feedback = _as_rows(feedback)
    num_retired: Count = 0
    if is_named and (is_retired := feedback.arms == RETIRED).any():
        counted = True if feedback.where is None else feedback.where
        num_retired = (counted & is_retired).sum()
        feedback = feedback._replace(where=counted & ~is_retired)
    if not (isinstance(feedback.where, Tracer) or stays_on_device(feedback)):
        check(policy, feedback)
    return feedback, num_retired


def read_one(policy: RewardModel, arm: Data, reward: Data) -> Feedback | None:
    """Read a single valid reward quickly. Anything else gives None, and is left to ``read``.

    The result is one row, which ``Policy.update`` learns from at once. A server often learns from
    one reward at a time, and the general checks would then take most of the update's time.
    """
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
    """Return each entry's chance of being seen. One slate may come with no axis of decisions.

    These become the rows' ``exposure``, so that an arm is not blamed for a place that few people
    look at.
    """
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


def _check_shapes(shapes: dict[str, Shape]) -> None:
    """Refuse fields that cannot be broadcast to the arms. A context's shape omits its features.

    One number serves all entries. For slates, a context, a group or a ``where`` may be given for
    each slate, and a frequency for each place. ``_as_rows`` checks this before it broadcasts, lest
    a reward be paired with the wrong arm.
    """
    entries = shapes["arms"]
    allowed = {name: [entries, ()] for name in Feedback._fields}
    has_slates = len(entries) == 2
    if has_slates:
        for name in "contexts", "groups", "where":
            allowed[name].append(entries[:1])
        allowed["frequencies"].append(entries[1:])
    if len(entries) > 2 or any(shape not in allowed[name] for name, shape in shapes.items()):
        raise ValueError(f"An update needs one entry a decision in each, but has shapes {shapes}.")
    is_square = has_slates and entries[0] == entries[1] and entries[0] > 1
    if is_square and shapes.get("frequencies") == entries[1:]:
        raise ValueError(
            "There are as many slates as places, so a row of frequencies may be of either. Give "
            "one for each entry."
        )


def _as_rows(feedback: Feedback) -> Feedback:
    """Broadcast every field to the arms' shape, and flatten it to a row for each view.

    Learning then treats slates and single arms alike. Contexts get the axes (row, feature), and
    every other field (row,).
    """
    arms = feedback.arms
    shapes = {name: x.shape for name, x in feedback._asdict().items() if x is not None}
    if feedback.contexts is not None:
        shapes["contexts"] = feedback.contexts.shape[:-1]
    _check_shapes(shapes)

    def rows(name: str, array: OptionalArray) -> OptionalArray:
        """Broadcast and flatten the field of this name."""
        if array is None:
            return None
        row_shape = array.shape[-1:] if name == "contexts" else ()
        if shapes[name] != arms.shape:
            is_per_slate = shapes[name] != () and name != "frequencies"
            if is_per_slate:
                array = array[:, None]
            array = namespace(array).broadcast_to(array, (*arms.shape, *row_shape))
        return array.reshape(-1, *row_shape)

    return Feedback._make(map(rows, Feedback._fields, feedback))


def check(policy: RewardModel, feedback: Feedback) -> None:
    """Raise if a row that counts holds a value out of range. Traced arrays are passed over.

    One NaN or wild value would spoil an arm's running sums for good. A row counts unless ``where``
    leaves it out.
    """

    def counted(values: AnyArray) -> AnyArray:
        """Drop the rows that ``where`` leaves out, which may hold anything."""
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
