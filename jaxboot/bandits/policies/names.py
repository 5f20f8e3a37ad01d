"""Arms that are known by name, such as item ids, and options that are labelled by arm.

Inside the library an arm is its number, which is its place in the policy's list of names. An arm is
*retired* when ``with_arms`` leaves it out. Its name is then remembered for a while, since rewards
for it may still arrive. Both the names and the retired ones are kept in the *state*, the pytree of
what a policy has learnt.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import jax
import numpy as np

from jaxboot._core.inputs.alignment import is_unlabelled, labels_of, places_of, select_labelled
from jaxboot._core.inputs.arrays import is_missing
from jaxboot._core.inputs.columns import is_pandas, read_column
from jaxboot._core.inputs.labels import check_exact
from jaxboot._core.types import Data

Name = str | int
# These stand in for the number of a name that has none.
UNKNOWN = -1
RETIRED = -2
# So many retired names are kept for each live one, and at least so many in all.
_RETIRED_AN_ARM = 4
_LEAST_RETIRED = 4096


class Names:
    """The arms' distinct names, which are all strings or all integers.

    ``all`` and ``array`` hold them in order, and ``places`` maps each to its number. The hash is
    computed once, since every jitted call asks for it.
    """

    def __init__(self, names: Data) -> None:
        """Read the names from a list, a column or a dict's keys, and refuse repeats."""
        if isinstance(names, set | frozenset):
            raise TypeError("A set has no order in which to number the arms. Pass sorted(names).")
        entries = entries_of(list(names) if isinstance(names, Mapping | range) else names)
        self.all: tuple[Name, ...] = tuple(entries.tolist()) if entries.ndim == 1 else ()
        kinds = {type(name) for name in self.all}
        if kinds not in ({str}, {int}):
            found = ", ".join(sorted(kind.__name__ for kind in kinds)) or f"shape {entries.shape}"
            raise TypeError(f"Arms need a list of names, all strings or all integers, not {found}.")
        self.places = dict(zip(self.all, range(len(self.all)), strict=True))
        if len(self.places) < len(self.all):
            twice = next(name for i, name in enumerate(self.all) if self.places[name] != i)
            raise ValueError(f"The arm {twice!r} is named twice.")
        self.array = _as_array(self.all)
        self._hash = hash(self.all)

    def __reduce__(self) -> tuple[type, tuple[tuple[Name, ...]]]:
        """Pickle only the names, since another process hashes strings differently."""
        return Names, (self.all,)

    def __len__(self) -> int:
        """Return the number of arms."""
        return len(self.all)

    def __hash__(self) -> int:
        """Return the stored hash, which ``jit`` asks for since names are static in a state."""
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Compare the names in order, by which a policy tells that a state has its arms."""
        return self is other or (isinstance(other, Names) and self.all == other.all)

    def numbers(
        self, what: str, names: Data, retired: Collection[Name] = (), gaps: bool = False
    ) -> np.ndarray:
        """Return the arms' numbers for an array of names, and raise if a name is unknown.

        A name in ``retired`` gives ``RETIRED``. If ``gaps`` is true, a missing value such as None
        gives ``UNKNOWN``. An update skips the rows of retired arms, and lists of arms on offer may
        be padded with gaps. ``what`` names the user's argument in messages.
        """
        if isinstance(names, jax.Array):
            raise TypeError(
                f"This policy's arms have names, so {what} takes those: decision.name, and not "
                "decision.arm. Give integer names as a list or a NumPy array."
            )
        entries = entries_of(names, what)
        flat = entries.ravel().tolist()
        numbers = np.fromiter(map(self.places.get, flat, repeat(UNKNOWN)), np.int32, len(flat))
        for i in np.flatnonzero(numbers < 0):
            if flat[i] in retired:
                numbers[i] = RETIRED
            elif not (gaps and is_missing(flat[i])):
                raise ValueError(
                    f"{what} holds {flat[i]!r}, which names no arm. It takes names such as "
                    f"{self.all[0]!r}, and not positions. Add an arm with with_arms."
                )
        return numbers.reshape(entries.shape)

    def at(self, numbers: np.ndarray) -> Any:
        """Return the names of these arms. Arm -1, which means that none was allowed, gives None.

        A decision reports its chosen arms to the user through this.
        """
        names = self.array[numbers]
        return names if (numbers >= 0).all() else np.where(numbers < 0, None, names)[()]  # type: ignore[call-overload]


class Retired(frozenset[Name]):
    """The names of the latest arms to have left, whose late rewards are no error.

    ``in_order`` holds them oldest first, so that the oldest can be forgotten.
    """

    in_order: tuple[Name, ...]

    def __new__(cls, names: Iterable[Name] = ()) -> "Retired":
        """Make the set, and record the order in which its names first came."""
        in_order = tuple(dict.fromkeys(names))
        retired = super().__new__(cls, in_order)
        retired.in_order = in_order
        return retired

    def after_change(self, old: Names, new: Names) -> "Retired":
        """Return the retired names once the arms go from ``old`` to ``new``.

        Arms that leave are added. One that returns stays, since its former views are still gone.
        The oldest are forgotten, so that a changing catalogue does not grow the state without end.
        """
        leaving = [name for name in old.all if name not in new.places]
        earlier = [name for name in self.in_order if name in new.places or name not in old.places]
        room = max(_RETIRED_AN_ARM * len(new), _LEAST_RETIRED)
        return Retired(earlier[-room:] + leaving)


def entries_of(names: Data, what: str = "arms") -> np.ndarray:
    """Return names as an array that holds each one exactly, with None for a masked one.

    A list stays Python objects, since NumPy would round its huge integers or make strings of them.

    Names are looked up by equality, so one that was altered would match no arm or the wrong one.
    ``what`` names the user's argument in messages.
    """
    array = np.array(names, object) if isinstance(names, list | tuple | str) else read_column(names)
    # This refuses floats so large that neighbouring ids may have been rounded together.
    check_exact(what, np.ma.compressed(array) if np.ma.isMaskedArray(array) else array)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), None, np.asarray(array, object))  # type: ignore[call-overload]
    if array.dtype != object:
        return np.asarray(array)
    plain = [x.item() if isinstance(x, np.generic) else x for x in array.flat]
    return np.fromiter(plain, object, len(plain)).reshape(array.shape)


def _as_array(names: tuple[Any, ...]) -> np.ndarray:
    """Return the names as 64-bit integers if they fit in those, and otherwise as objects.

    ``Names.at`` indexes this array to name a whole batch of decisions at once.
    """
    if isinstance(names[0], int):
        for kind in np.int64, np.uint64:
            if np.iinfo(kind).min <= min(names) and max(names) <= np.iinfo(kind).max:
                return np.array(names, kind)
    return np.array(names, object)


def by_arm(what: str, values: Data, num_arms: int, names: Names | None) -> Any:
    """Put a dict, a Series or a table's columns in the arms' order, if they are labelled by arm.

    Values with no labels are returned as they are. So are a Series or a table whose labels are only
    the default ones, or whose arms have no names. Any other labels are an error.

    Options with a value for each arm, such as a prior, a mask or a factor of decay, are read by
    position afterwards. ``what`` names the option in messages.
    """
    labels = labels_of(values)
    if labels is None:
        return values
    arms: Sequence[Name] = range(num_arms) if names is None else names.all
    if not (isinstance(values, Mapping) or is_pandas(values)):  # its columns are named by strings
        arms = [str(arm) for arm in arms]
    if len(labels) == num_arms and set(labels) == set(arms):
        return select_labelled(values, places_of(labels, arms))
    if not isinstance(values, Mapping) and (names is None or is_unlabelled(values)):
        return values
    odd = next(iter(set(labels) ^ set(arms)), "one twice")
    raise ValueError(f"{what} must be labelled by every arm and no other, but differs in {odd!r}.")


def by_row_number(values: Data) -> Data:
    """Sort the rows of a DataFrame whose index is 0 to n - 1 in some order. Leave all else alone.

    Such an index numbers separate bandits, in the factors by which a decay shrinks their data, or
    the classes of labelled data, in a simulation's payoffs. Both are then read by position, so a
    shuffled frame would give one row's values to another.
    """
    is_numbered = (
        is_pandas(values) and values.ndim == 2 and set(values.index) == set(range(len(values)))
    )
    return values.sort_index() if is_numbered else values
