"""The one way to make a pytree, and pytrees of arrays as flat rows of numbers.

A subclass of ``Tree`` can be passed to a kernel, which is a function under ``jit``: its arrays are
traced, and its other fields are static and choose the compiled program. ``Setting`` lets any value
be static. ``flatten`` lays a pytree's numbers out along one axis, and ``Layout`` undoes that.

The library computes on such rows, so that a statistic's value or a Markov chain's position may be
any pytree, and gives the user back the structure that they chose.
"""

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
    """A hashable wrapper that lets any value be part of the key of a compiled kernel.

    Arrays, lists and dicts are compared by their contents. Functions and other unhashable objects
    are compared by identity, and the rest by their own equality.
    """

    def __init__(self, value: object) -> None:
        """Keep the value, and make the ``key`` by which it is hashed and compared."""
        self.value = value
        self.key = value
        if isinstance(value, np.ndarray | jax.Array):
            self.key = value.shape, value.dtype, value.tobytes()
        elif isinstance(value, list | dict):
            leaves, structure = jax.tree.flatten(value)
            self.key = structure, *map(Setting, leaves)
        elif callable(value) or not isinstance(value, Hashable):
            # By identity. Two lookups of one bound method count as the same.
            owner = getattr(value, "__self__", None)
            function = getattr(value, "__func__", value)
            self.key = id(owner), id(function)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """Pickle only the value, since an identity means nothing in another process."""
        return Setting, (self.value,)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self.key == other.key


def static(**options: Any) -> Any:
    """Declare a field of a ``Tree`` to be part of its static structure, and not a leaf."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, field))
class Tree:
    """A base class that makes each subclass a frozen dataclass and a pytree.

    A field is static if it is ``static()`` or annotated ``int``, ``bool`` or ``str``, or if the
    class sets ``_all_static``. The other fields are the pytree's children. The class itself is part
    of the structure too. Under ``jax.tree_util.register_dataclass`` two classes with like fields
    have equal structures, and ``jit`` may run the one's kernel for the other.

    Trees with no leaves are equal if their structures are. Any other is equal only to itself.
    """

    _all_static = False

    def __init_subclass__(cls) -> None:
        """Make each new subclass a frozen dataclass, and register it with JAX."""
        _check_field_names(cls)
        has_own_init = "__init__" in vars(cls)
        dataclass(frozen=True, eq=False, repr=False, init=not has_own_init)(cls)
        # Tree.__setattr__ freezes the fields instead, so that a user may still write @dataclass.
        del cls.__setattr__, cls.__delattr__
        _register(cls)

    def __setattr__(self, name: str, value: object) -> None:
        """Let each attribute be set once, and refuse to change it.

        A tree's static fields are keys of ``jit``'s cache, and so must stay as they are.
        """
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}")
        self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        """Overwrite a frozen field, so that ``__post_init__`` can bring it to one form."""
        vars(self)[name] = value

    def _replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed, with no checks and no cached properties.

        This is how a frozen tree is updated. It skips ``__init__``, whose checks are for a user's
        input, and drops the cached values because they came from the old fields.
        """
        copy = object.__new__(type(self))
        attributes = vars(copy)
        attributes.update(vars(self))  # in one step, as another thread may be caching a property
        for name in self._cached:
            attributes.pop(name, None)
        attributes.update(changes)
        return copy

    def __eq__(self, other: object) -> bool:
        """Compare trees with no leaves by their static fields, and any others by identity.

        Two objects that hold the same options thus share a compiled kernel as static arguments, and
        no arrays are compared.
        """
        if isinstance(other, Tree) and not jax.tree.leaves((self, other)):
            return self._flatten() == other._flatten()
        return self is other

    def __hash__(self) -> int:
        """Hash as ``__eq__`` compares: by structure if it has no leaves, else by identity."""
        leaves, structure = self._flatten()
        return id(self) if leaves and jax.tree.leaves(leaves) else hash(structure)

    def __repr__(self) -> str:
        shown = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(cast(Any, self)) if f.repr)
        return f"{type(self).__name__}({', '.join(shown)})"

    # ``_register`` gives each subclass these.
    _flatten: ClassVar[Callable[["Tree"], tuple[list[PyTree], Hashable]]]
    _cached: ClassVar[set[str]]  # the names of its cached properties


def _check_field_names(cls: type) -> None:
    """Refuse a field that would shadow a base class's attribute or one of its hidden fields.

    A hidden field is one with ``repr=False``. Any other inherited field may be declared again.
    Users subclass the library's trees, such as its statistics and bandits. A field of theirs that
    took a name which the library uses would silently replace it.
    """
    inherited_fields = getattr(cls, "__dataclass_fields__", {})
    for name in inspect.get_annotations(cls):
        if name in inherited_fields:
            is_taken = not inherited_fields[name].repr
        else:
            is_taken = any(hasattr(base, name) for base in cls.__bases__)
        if is_taken:
            raise TypeError(f"{cls.__name__} inherits {name!r}. Give its field another name.")


def _register(cls: Any) -> None:
    """Register a subclass of ``Tree`` with JAX as a pytree.

    Its structure is the tuple ``(cls, *static values, extras)``. The extras are pairs of a name
    and a value, for the attributes that are neither fields nor cached properties.
    """

    def is_static(each: dataclasses.Field) -> bool:
        type_name = getattr(each.type, "__name__", each.type)  # the annotation may be a string
        return cls._all_static or type_name in ("int", "bool", "str") or "static" in each.metadata

    static_names = [each.name for each in fields(cls) if is_static(each)]
    child_names = [each.name for each in fields(cls) if not is_static(each)]
    cached_names = {
        name for name in dir(cls) if isinstance(getattr(cls, name, None), cached_property)
    }
    known_names = {*static_names, *child_names, *cached_names}

    def flatten(instance: Tree) -> Any:
        attributes = vars(instance)
        children = [getattr(instance, name, None) for name in child_names]
        # JAX hashes the structure, so an unhashable value, such as a list, is wrapped.
        static_values = [
            Setting(value) if type(value).__hash__ is None else value
            for value in map(attributes.get, static_names)
        ]
        # What a subclass sets in its own __init__ must tell its kernels apart as well.
        extras: tuple[tuple[str, Setting], ...] = ()
        if not attributes.keys() <= known_names:
            extra_names = sorted(attributes.keys() - known_names)
            extras = tuple((name, Setting(attributes[name])) for name in extra_names)
        return children, (cls, *static_values, extras)

    def unflatten(structure: tuple[Any, ...], children: Iterable[PyTree]) -> Tree:
        _, *static_values, extras = structure
        instance = object.__new__(cls)
        attributes = vars(instance)
        for name, value in [*zip(static_names, static_values, strict=True), *extras]:
            attributes[name] = value.value if type(value) is Setting else value
        attributes.update(zip(child_names, children, strict=True))
        return instance

    cls._flatten = flatten
    cls._cached = cached_names
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


@dataclass(frozen=True)
class Layout:
    """The structure and leaf shapes of a pytree, whose numbers lie one after another in a row."""

    structure: PyTree
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, tree: PyTree, leading: int = 0) -> "Layout":
        """Return the layout of ``tree``, without the first ``leading`` axes of each leaf.

        The leading axes are those of a batch, such as (chain, draw), and are no part of one value.
        """
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf)[leading:] for leaf in leaves))

    @classmethod
    def of_list(cls, shapes: tuple[Shape, ...]) -> "Layout":
        """Return the layout of a list of arrays with these shapes.

        Many statistics are functions of a few arrays' sums over a resample. Those sums are computed
        as one row, which this layout cuts back into the arrays.
        """
        return cls(jax.tree.structure([0] * len(shapes)), shapes)

    @property
    def size(self) -> int:
        """The length of a row, which is the number of entries in all the leaves."""
        return sum(map(math.prod, self.shapes))

    def broadcast(self, value: AnyArray) -> AnyArray:
        """Repeat ``value`` into a flat row, with one number for each entry of the pytree.

        A scalar suits any layout. An array needs a pytree of one leaf, to whose shape it is
        broadcast. A statistic may state a scale once for each column of the data, say, while it
        returns several quantiles of each. This gives each of those entries its scale.
        """
        shape = self.shapes[0] if np.ndim(value) else self.size
        return (value + np.zeros(shape, getattr(value, "dtype", float))).ravel()

    def unflatten(self, rows: AnyArray) -> Any:
        """Cut ``rows`` of shape (..., size) into the pytree, whose leaves keep the leading axes."""
        leaves = []
        start = 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaf = rows[..., start:stop].reshape(rows.shape[:-1] + shape)
            leaves.append(leaf[()])  # a NumPy array with no axes becomes a scalar
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def names(self, root: str) -> list[str]:
        """Return a name such as ``beta[2]`` for each entry of a row. See ``leaf_names``.

        These label the rows of a summary, and the entries that a warning names.
        """
        return [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, shape in zip(self.leaf_names(root), self.shapes, strict=True)
            for index in np.ndindex(*shape)
        ]

    def leaf_names(self, root: str) -> list[str]:
        """Name each leaf by its path of keys, such as ``fit.beta``.

        A path that is empty or starts with a position follows ``root`` instead, as in ``root[0]``.
        Messages and exports call a statistic's or a model's arrays by these names.
        """
        skeleton = self.structure.unflatten([0] * len(self.shapes))
        names = []
        for path, _ in jax.tree.leaves_with_path(skeleton):
            dotted = jax.tree_util.keystr(path, simple=True, separator=".")
            if dotted and not dotted[0].isdigit():
                names.append(dotted)
            else:
                names.append(root + jax.tree_util.keystr(path))
        return names


def flatten(tree: PyTree, dtype: DTypeLike, leading: int = 0) -> Any:
    """Join all the numbers of ``tree`` along one last axis, keeping its first ``leading`` axes.

    The result has shape (*leading axes, size) and type ``dtype``, and is NumPy's unless a leaf is
    JAX's.
    """
    xp = namespace(tree)
    leaves = [xp.asarray(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate([leaf.reshape(*leaf.shape[:leading], -1) for leaf in leaves], axis=-1)


def table_of(terms: Sequence[AnyArray]) -> AnyArray:
    """Put arrays that share their first axis side by side, in a table of shape (rows, columns).

    Each array's other axes are flattened into columns, so that one product with a resample's
    weights can sum them all.
    """
    columns = [term.reshape(len(term), -1) for term in terms]
    return namespace(terms).concatenate(columns, axis=1) if len(columns) > 1 else columns[0]
