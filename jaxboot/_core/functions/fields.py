"""The result objects of SciPy and other libraries, as pytrees of their numeric fields.

A user's statistic may return such an object, which JAX cannot take apart and rebuild. Its public
numeric fields are copied into a ``Fields``, and the rest is dropped.
"""

import dataclasses
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax

from jaxboot._core.types import PyTree


@jax.tree_util.register_pytree_with_keys_class
class Fields(dict[str, Any]):
    """Numbers under their names, in their own order. Read one as an item or as an attribute."""

    def __getattr__(self, name: str) -> Any:
        """Read a field as an attribute, as the user would on the original object."""
        if name not in self:
            raise AttributeError(f"There is no field {name!r}, but only {', '.join(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Any]], tuple[str, ...]]:
        """Give JAX the values with their names, in their own order, where a dict's would be sorted.

        The names and their order become those of the rows in a bootstrap's summary.
        """
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Fields":
        """Rebuild the fields for JAX, from the names that flattening kept and new values."""
        return cls(zip(names, values, strict=True))


def with_numeric_fields(value: PyTree) -> PyTree:
    """Replace each result object in what a user's function has returned by its ``Fields``."""
    return jax.tree.map(_as_fields, value, is_leaf=_is_scipy_tuple)


def _is_scipy_tuple(node: object) -> bool:
    """Tell whether ``node`` is one of SciPy's results that pass for named tuples.

    They have further fields, and cannot be rebuilt as named tuples are. So JAX must treat one as a
    leaf, to be converted whole.
    """
    return isinstance(node, tuple) and hasattr(node, "_extra_fields")


def _as_fields(leaf: Any) -> Any:
    """Return the public numeric fields of a SciPy tuple, dataclass or mapping, or else ``leaf``."""
    if _is_scipy_tuple(leaf):
        entries = {name: getattr(leaf, name) for name in (*leaf._fields, *leaf._extra_fields)}
    elif dataclasses.is_dataclass(leaf):
        entries = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    elif isinstance(leaf, Mapping):
        entries = {str(name): entry for name, entry in leaf.items()}
    else:
        return leaf
    public = ((name, entry) for name, entry in entries.items() if not name.startswith("_"))
    return Fields((name, entry) for name, entry in public if _is_numeric(entry))


def _is_numeric(entry: Any) -> bool:
    """Tell whether ``entry`` is a real number, or an array of booleans, integers or floats.

    Only such a field can be resampled, so a result's messages and nested objects are dropped.
    """
    kind = getattr(getattr(entry, "dtype", None), "kind", "O")
    return isinstance(entry, numbers.Real) or kind in "biuf"
