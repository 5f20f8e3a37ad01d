"""Saving a bandit's state to an ``.npz`` archive, and loading it from any format so far.

The *state* is what a policy has learnt, chiefly its *totals*: running sums of each arm's rewards. A
file holds the state's arrays, its lists of names, and its *owner*: the kind and the settings of the
policy that made it, which a policy must match to load it. The totals have axes (part, cell, sum),
where a cell is one arm of one group (a separate bandit), and two float32 parts add up to each
float64 sum.

A *member* is one named array of the archive. Besides the totals, members hold the names of
*retired* arms, which have been removed but may still get late rewards, any *shared* sums, which
belong to no arm, and the sums of the latest *periods*, such as days.
"""

import json
from typing import Any

import numpy as np

from jaxboot._core import archive
from jaxboot.bandits.policies import totals
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.names import Name, Names, Retired
from jaxboot.bandits.policies.periods import REMEMBERED
from jaxboot.bandits.policies.state import Periods, State, rearranged

_FORMAT = 4
_LISTS_OF_NAMES = "arms", "retired", "feature_names"
# The archive's names for the fields of `Periods`, in order.
_MEMBERS_OF_PERIODS = "period_totals", "period_codes", "num_periods"


def save(policy: RewardModel, path: archive.PathLike, state: State) -> None:
    """Write a state to ``path``, once it is known that it could be loaded again."""
    arrays = {
        "totals": state._totals,
        "num_rejected": state.num_rejected,
        "num_decays": state._num_decays,
        # `packed` turns a list of names into one array.
        "arms": archive.packed(state._names.all if state._names else ()),
        "retired": archive.packed(state._retired.in_order),
        "feature_names": archive.packed(state.feature_names or ()),
    }
    if state._shared is not None:
        arrays["shared"] = state._shared
    if state._periods is not None:
        arrays |= dict(zip(_MEMBERS_OF_PERIODS, state._periods, strict=True))
    _restored(policy, arrays)  # a state that could not be loaded must not replace one
    archive.save(path, _FORMAT, dict(policy._owner), arrays)


def load(policy: RewardModel, path: archive.PathLike) -> State:
    """Read a state that this policy can use, with named arms put in the policy's order."""
    # The number of arms is checked after their names, which give the more helpful message.
    settings = {name: value for name, value in policy._owner if name != "num_arms"}
    # This refuses a file whose owner has other settings.
    arrays = archive.load(path, _FORMAT, settings)
    with archive.refusing_damage(path):
        arrays = _in_format_3(arrays)
        names = _saved_names(arrays)
    if names and not (policy._names and names.places.keys() == policy._names.places.keys()):
        raise ValueError(
            f"{path} has other arms than this policy. Make the policy from "
            "jb.bandits.saved_arms(path), and after loading change them by with_arms."
        )
    archive.check_owner(str(path), json.loads(str(arrays["owner"])), {"num_arms": policy.num_arms})
    with archive.refusing_damage(path):
        state = _restored(policy, arrays)
    if arrays["format"] < _FORMAT:
        old = totals.join_totals(np.asarray(state._totals))
        # A policy whose sums had another meaning in that format converts them.
        converted = policy._from_format(int(arrays["format"]), old)
        state = state._replace(_totals=totals.split_totals(converted))
    # A file with no names gives its arms to those of the policy, in order.
    if names in (None, policy._names):
        return state
    # This moves each name's sums to that name's position in the policy.
    return rearranged(state._replace(_names=names), policy)


def _in_format_3(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a file's members as formats 3 and later lay them out.

    Formats 1 and 2 hold names as arrays of strings or integers, and leave out what is empty.

    Converting them first lets the rest of loading know only one layout.
    """
    if arrays["format"] >= 3:
        return arrays
    if ("arms" in arrays) != ("retired" in arrays):
        raise KeyError("retired" if "arms" in arrays else "arms")
    lists = {name: arrays.get(name, np.empty(0)).tolist() for name in _LISTS_OF_NAMES}
    packed = {name: archive.packed(entries) for name, entries in lists.items()}
    return {"num_decays": np.zeros((), np.int32)} | arrays | packed


def _saved_names(arrays: dict[str, np.ndarray]) -> Names | None:
    """Return the names of a file's arms, or None if they are only numbered.

    Loading matches them to the policy's, and ``saved_arms`` reports them.
    """
    names = archive.unpacked(arrays["arms"])
    return Names(names) if names else None


def saved_arms(path: archive.PathLike) -> tuple[Name, ...] | int:
    """The arms of a saved state: their names, or if they have none their number.

    A server that restarts makes its policy from them, and then calls ``load``.

    >>> import pathlib, tempfile
    >>> policy = jb.bandits.Thompson(["red", "green"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     policy.save(path := pathlib.Path(folder, "state.npz"), policy.init())
    ...     jb.bandits.saved_arms(path)
    ('red', 'green')
    """
    arrays = archive.read(path)
    with archive.refusing_damage(path):
        names = _saved_names(_in_format_3(arrays))
        return names.all if names else int(json.loads(str(arrays["owner"]))["num_arms"])


def _restored(policy: RewardModel, arrays: dict[str, Any]) -> State:
    """Build a state from a file's members, and raise if they do not fit the policy.

    Loading makes its state by this, and saving tries it first, so as not to overwrite a good file
    with one that would be refused.
    """
    # Each check gives the kinds of dtype that are allowed, in NumPy's letters, and the shape.
    archive.check_array("totals", arrays["totals"], "f", (2, policy._num_cells, policy.num_sums))
    archive.check_array("num_rejected", arrays["num_rejected"], "iu", ())
    archive.check_array("num_decays", arrays["num_decays"], "iu", ())
    features = tuple(archive.unpacked(arrays["feature_names"])) or None
    if features and len(features) != policy.context_size:
        raise ValueError(f"It names {len(features)} features, not {policy.context_size or 0}.")
    retired = Retired(archive.unpacked(arrays["retired"]))
    shared = policy._empty_shared(np)  # zeros of the right shape, or None if it keeps no such sums
    if shared is not None:
        archive.check_array("shared", arrays["shared"], "f", shared.shape)
        shared = arrays["shared"]
    state = State(
        arrays["totals"],
        arrays["num_rejected"],
        policy._owner,
        features,
        policy._names,
        retired,
        np.asarray(arrays["num_decays"]),
        shared,
        _restored_periods(policy, arrays) if "period_totals" in arrays else None,
    )
    if state.counts.min() < -1e-6:  # a count of 0 may have been rounded to just below it
        raise ValueError("An arm has a negative count.")
    return state


def _restored_periods(policy: RewardModel, arrays: dict[str, Any]) -> Periods:
    """Build the latest periods' own sums from a file's members, and check their shapes.

    A loaded state then goes on comparing arms within those periods. A *slot* holds every cell's
    sums for one period, and one more slot serves for all the older ones. The *codes* are two words
    for each period that is remembered, by which its label is recognised.
    """
    periods = Periods(*(np.asarray(arrays[name]) for name in _MEMBERS_OF_PERIODS))
    # The file sets the number of slots, which is at least two. A cell has two parts of three sums.
    num_slots = max(periods.parts.size // (2 * 3 * policy._num_cells), 2)
    shapes = (2, num_slots * policy._num_cells, 3), (REMEMBERED, 2), ()
    dtype_kinds = "f", "u", "i"
    for name, array, kind, shape in zip(
        _MEMBERS_OF_PERIODS, periods, dtype_kinds, shapes, strict=True
    ):
        archive.check_array(name, array, kind, shape)
    return periods
