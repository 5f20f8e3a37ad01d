"""The one way to make a pytree, and pytrees of arrays as flat rows of numbers."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self, cast, dataclass_transform

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxboot._core.types import AnyArray, PyTree, Shape, namespace


class Setting:
    """Any value as a part of the key of a compiled kernel."""

    def __init__(self, value: object) -> None:
        self.value = self.key = value
        if isinstance(value, np.ndarray | jax.Array):
            self.key = value.shape, value.dtype, value.tobytes()
        elif isinstance(value, list | dict):
            leaves, structure = jax.tree.flatten(value)
            self.key = structure, *map(Setting, leaves)
        elif callable(value) or not isinstance(value, Hashable):
            # By identity. Two lookups of one bound method count as the same.
            self.key = id(getattr(value, "__self__", None)), id(getattr(value, "__func__", value))

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """An identity means nothing in another process, so the key is made again."""
        return Setting, (self.value,)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self.key == other.key


def static(**options: Any) -> Any:
    """A field that is part of the structure, not a leaf."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, field))
class Tree:
    """Each subclass is a frozen dataclass and a pytree, whose class is part of its structure.

    So are the fields that are ``static()`` or an ``int``, ``bool`` or ``str``, and in a class
    with ``_all_static`` every field. Under ``jax.tree_util.register_dataclass`` two classes with
    like fields have equal structures, and ``jit`` may run the one's kernel for the other.
    """

    _all_static = False

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {})
        for name in inspect.get_annotations(cls):
            taken = any(hasattr(base, name) for base in cls.__bases__)
            if not inherited[name].repr if name in inherited else taken:
                raise TypeError(f"{cls.__name__} inherits {name!r}. Give its field another name.")
        dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        del cls.__setattr__, cls.__delattr__  # so that a user may still write @dataclass
        _register(cls)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}")
        self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        """For ``__post_init__``, to bring a field to one form."""
        vars(self)[name] = value

    def _replace(self, **changes: object) -> Self:
        """A copy, with no checks."""
        copy = object.__new__(type(self))
        kept = {name: x for name, x in vars(self).items() if name not in self._cached}
        vars(copy).update(kept, **changes)
        return copy

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tree) and not jax.tree.leaves((self, other)):
            return self._flatten() == other._flatten()
        return self is other

    def __hash__(self) -> int:
        leaves, structure = self._flatten()
        return id(self) if leaves and jax.tree.leaves(leaves) else hash(structure)

    def __repr__(self) -> str:
        shown = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(cast(Any, self)) if f.repr)
        return f"{type(self).__name__}({', '.join(shown)})"

    _flatten: ClassVar[Callable[["Tree"], tuple[list[PyTree], Hashable]]]
    _cached: ClassVar[set[str]]


def _register(cls: Any) -> None:
    def is_static(each: dataclasses.Field) -> bool:
        plain = getattr(each.type, "__name__", each.type) in ("int", "bool", "str")
        return cls._all_static or plain or "static" in each.metadata

    fixed = [each.name for each in fields(cls) if is_static(each)]
    leaves = [each.name for each in fields(cls) if not is_static(each)]
    cached = {name for name in dir(cls) if isinstance(getattr(cls, name, 0), cached_property)}
    known = {*fixed, *leaves, *cached}

    def flatten(instance: Tree) -> Any:
        own = vars(instance)
        # What a subclass sets in its own __init__ must tell its kernels apart as well.
        others = () if own.keys() <= known else sorted(own.keys() - known)
        settings = [
            Setting(value) if type(value).__hash__ is None else value
            for value in map(own.get, fixed)
        ]
        return [getattr(instance, name, None) for name in leaves], (
            cls,
            *settings,
            tuple((n, Setting(own[n])) for n in others),
        )

    def unflatten(structure: tuple[Any, ...], values: Iterable[PyTree]) -> Tree:
        instance = object.__new__(cls)
        for name, value in *zip(fixed, structure[1:-1], strict=True), *structure[-1]:
            vars(instance)[name] = value.value if type(value) is Setting else value
        vars(instance).update(zip(leaves, values, strict=True))
        return instance

    cls._flatten, cls._cached = flatten, cached
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


@dataclass(frozen=True)
class Layout:
    """The pytree of arrays that a flat row stands for."""

    structure: PyTree
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, tree: PyTree, leading: int = 0) -> "Layout":
        """The layout of ``tree`` without its ``leading`` axes."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf)[leading:] for leaf in leaves))

    @classmethod
    def of_list(cls, shapes: tuple[Shape, ...]) -> "Layout":
        return cls(jax.tree.structure([0] * len(shapes)), shapes)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def broadcast(self, value: AnyArray) -> AnyArray:
        """A row, from one number or from an array that broadcasts to the tree's one array."""
        shape = self.shapes[0] if np.ndim(value) else self.size
        return (value + np.zeros(shape, getattr(value, "dtype", float))).ravel()

    def unflatten(self, rows: AnyArray) -> Any:
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(rows[..., start:stop].reshape(rows.shape[:-1] + shape)[()])
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def names(self, root: str) -> list[str]:
        """A name such as ``beta[2]`` for each entry. ``root`` stands in where there is no key."""
        return [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, shape in zip(self.leaf_names(root), self.shapes, strict=True)
            for index in np.ndindex(*shape)
        ]

    def leaf_names(self, root: str) -> list[str]:
        names = []
        for path, _ in jax.tree.leaves_with_path(self.structure.unflatten([0] * len(self.shapes))):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            names.append(
                name if name and not name[0].isdigit() else root + jax.tree_util.keystr(path)
            )
        return names


def flatten(tree: PyTree, dtype: DTypeLike, leading: int = 0) -> Any:
    """All the numbers of ``tree`` along one last axis, after its ``leading`` axes."""
    xp = namespace(tree)
    leaves = [xp.asarray(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate([leaf.reshape(*leaf.shape[:leading], -1) for leaf in leaves], axis=-1)


def table_of(terms: Sequence[AnyArray]) -> AnyArray:
    """Arrays that share their first axis, side by side."""
    columns = [term.reshape(len(term), -1) for term in terms]
    return namespace(terms).concatenate(columns, axis=1) if len(columns) > 1 else columns[0]
