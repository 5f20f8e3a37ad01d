"""Pytrees of arrays as flat rows of numbers."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxboot._inputs import AnyArray, namespace


@dataclass(frozen=True)
class Layout:
    """The pytree of arrays that a flat row stands for."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Any, leading: int = 0) -> "Layout":
        """The layout of ``tree`` without its ``leading`` axes."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf)[leading:] for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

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


def flatten(tree: Any, dtype: Any, leading: int = 0) -> AnyArray:
    """All the numbers of ``tree`` along one last axis, after its ``leading`` axes."""
    xp = namespace(tree)
    leaves = [xp.asarray(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate([leaf.reshape(*leaf.shape[:leading], -1) for leaf in leaves], axis=-1)
