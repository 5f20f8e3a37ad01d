"""Bandit states on disk."""

import json

import numpy as np

from jaxboot._core import archive
from jaxboot._core.types import AnyArray
from jaxboot.bandits import _totals
from jaxboot.bandits._model import RewardModel
from jaxboot.bandits._names import Name, Names, as_column
from jaxboot.bandits._state import State, rearranged

_FORMAT = 2


def save(policy: RewardModel, path: archive.PathLike, state: State) -> None:
    arrays = {"totals": state._totals, "num_rejected": state.num_rejected}
    if state._num_decays:
        arrays["num_decays"] = state._num_decays
    if state.feature_names:
        arrays["feature_names"] = state.feature_names
    if state._names:
        arrays |= {
            "arms": as_column(state._names.all),
            "retired": as_column(sorted(state._retired)),
        }
    _restored(policy, arrays)  # a state that could not be loaded must not replace one
    archive.save(path, _FORMAT, dict(policy.owner), arrays)


def load(policy: RewardModel, path: archive.PathLike) -> State:
    arrays = archive.load(path, _FORMAT, {k: v for k, v in policy.owner if k != "num_arms"})
    with archive.refusing_damage(path):
        names = Names(arrays["arms"]) if "arms" in arrays else None
    if names and not (policy._names and names.places.keys() == policy._names.places.keys()):
        raise ValueError(
            f"{path} has other arms than this policy. Make the policy from "
            "jb.bandits.saved_arms(path), and after loading change them by with_arms."
        )
    archive.check_owner(str(path), json.loads(str(arrays["owner"])), {"num_arms": policy.num_arms})
    with archive.refusing_damage(path):
        state = _restored(policy, arrays)
    if arrays["format"] == 1:
        state = state._replace(
            _totals=_totals.split(policy.from_format_1(_totals.join(state._totals)))
        )
    # A file with no names gives its arms to those of the policy, in order.
    return (
        state
        if names in (None, policy._names)
        else rearranged(state._replace(_names=names), policy)
    )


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
    with open(path, "rb") as file, archive.refusing_damage(path):
        contents = np.lib.npyio.NpzFile(file, allow_pickle=False)
        if "arms" in contents:
            return Names(contents["arms"]).all
        return int(json.loads(str(contents["owner"]))["num_arms"])


def _restored(policy: RewardModel, arrays: dict[str, AnyArray]) -> State:
    archive.check_array("totals", arrays["totals"], "f", (2, policy.num_cells, policy.num_sums))
    archive.check_array("num_rejected", arrays["num_rejected"], "iu", ())
    archive.check_array("num_decays", decays := arrays.get("num_decays", np.int32(0)), "iu", ())
    features = tuple(map(str, arrays.get("feature_names", ()))) or None
    if features:
        archive.check_array("feature_names", features, "U", (policy.context_size or 0,))
    retired = frozenset(arrays["retired"].tolist() if "arms" in arrays else ())
    state = State(
        arrays["totals"],
        arrays["num_rejected"],
        policy.owner,
        features,
        policy._names,
        retired,
        np.asarray(decays),
    )
    if state.counts.min() < -1e-6:
        raise ValueError("An arm has a negative count.")
    return state
