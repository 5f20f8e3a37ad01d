"""Arms that are known by name, such as item ids."""

from collections.abc import Collection, Mapping
from itertools import repeat
from typing import Any

import jax
import numpy as np

from jaxboot._core.arrays import is_missing
from jaxboot._core.columns import is_pandas, read_column
from jaxboot._core.types import Data

Name = str | int
UNKNOWN, RETIRED = -1, -2


class Names:
    """Strings or integers, in the arms' order. It hashes once, since each jitted call asks."""

    def __init__(self, names: Data) -> None:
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
        self.array = np.array(self.all, object) if kinds == {str} else as_column(self.all)
        self._hash = hash(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Names) and self.all == other.all)

    def numbers(
        self, what: str, names: Data, retired: Collection[Name] = (), gaps: bool = False
    ) -> np.ndarray:
        """A retired name gives ``RETIRED``, and with ``gaps`` a missing one ``UNKNOWN``."""
        if isinstance(names, jax.Array):
            raise TypeError(
                f"This policy's arms have names, so {what} takes those: decision.name, and not "
                "decision.arm. Give integer names as a list or a NumPy array."
            )
        entries = entries_of(names)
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
        """Arm -1, which a trace gives where none was allowed, is None."""
        names = self.array[numbers]
        return names if (numbers >= 0).all() else np.where(numbers < 0, None, names)[()]  # type: ignore[call-overload]


def entries_of(names: Data) -> np.ndarray:
    """Python's own values. NumPy would round a list's huge integers, or make strings of them."""
    array = np.array(names, object) if isinstance(names, list | tuple) else read_column(names)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), None, np.asarray(array, object))  # type: ignore[call-overload]
    if array.dtype != object:
        return np.asarray(array)
    plain = [x.item() if isinstance(x, np.generic) else x for x in array.flat]
    return np.fromiter(plain, object, len(plain)).reshape(array.shape)


def as_column(names: Collection[Name]) -> np.ndarray:
    """As an array that can be saved."""
    listed: list[Any] = list(names)
    if listed and isinstance(listed[0], int):
        return np.array(listed, np.uint64 if max(listed) >= 2**63 else np.int64)
    return np.array(listed, str)


def by_arm(what: str, values: Data, num_arms: int, names: Names | None) -> Any:
    """A dict or a pandas object that is labelled by arm, in the arms' order."""
    if not (isinstance(values, Mapping) or is_pandas(values)):
        return values
    arms = range(num_arms) if names is None else names.all
    labels = values.axes[-1] if is_pandas(values) else values.keys()
    if len(labels) == num_arms and set(labels) == set(arms):
        return (
            values.loc(axis=values.ndim - 1)[list(arms)]
            if is_pandas(values)
            else [*map(values.get, arms)]
        )
    if is_pandas(values) and (names is None or type(labels).__name__ == "RangeIndex"):
        return values
    odd = next(iter(set(labels) ^ set(arms)), "one twice")
    raise ValueError(f"{what} must be labelled by every arm and no other, but differs in {odd!r}.")
