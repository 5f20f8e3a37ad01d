"""The result objects of SciPy and other libraries, as pytrees of their numeric fields."""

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
        if name not in self:
            raise AttributeError(f"There is no field {name!r}, but only {', '.join(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Fields":
        return cls(zip(names, values, strict=True))


def with_numeric_fields(value: PyTree) -> PyTree:
    """Replace each result object in what a user's function has returned by its ``Fields``."""
    return jax.tree.map(_as_fields, value, is_leaf=_is_scipy_tuple)


def _is_scipy_tuple(node: object) -> bool:
    """These pass for named tuples, but have further fields and cannot be rebuilt as those are."""
    return isinstance(node, tuple) and hasattr(node, "_extra_fields")


def _as_fields(leaf: Any) -> Any:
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
    kind = getattr(getattr(entry, "dtype", None), "kind", "O")
    return isinstance(entry, numbers.Real) or kind in "biuf"
