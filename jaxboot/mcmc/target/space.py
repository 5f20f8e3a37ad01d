"""The values that a position may take, reached from coordinates that are real and unbounded.

A bounded number is the logistic function of its coordinate, or with one bound the exponential. A
whole number owns the unit cell around it, over which the density is flat. So every *move*, or kind
of proposal, serves discrete parameters too, and an integral over a cell is a term of their sum. The
coordinate of a periodic number is an angle, from -pi at its lower bound to pi at its upper one.

A *position* is the pytree that the user's function takes, and its ``Layout`` says how it is
flattened into a *row* of numbers. A number with two finite bounds is *boxed*, and a space that has
no bounds and no whole numbers is *plain*.

The sampler moves in the coordinates, and a density maps them by its ``Space`` before it calls the
user's function.
"""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_whole, require
from jaxboot._core.printing import list_labels
from jaxboot._core.tree import Layout, Tree, flatten, static
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Data,
    OptionalArray,
    PyTree,
    default_float,
    is_traced,
    namespace,
)
from jaxboot.mcmc.target.labels import aligned_bound

Discrete = bool | str | Collection[str]
Periodic = bool | str | int | Collection[str | int | bool]
_LARGEST_WHOLE = 2.0**31 - 2**8  # a float32 that an int32 holds

TURN = 2 * math.pi  # a full circle, in radians


def wrap_angles(angles: AnyArray, is_angle: OptionalArray) -> Any:
    """Take whole turns from those that are angles, so that they lie within pi of 0.

    Applied to a difference of positions, this gives the short way round. ``is_angle`` broadcasts
    against ``angles``, and is None if nothing is periodic.
    """
    if is_angle is None:
        return angles
    xp = namespace(angles, is_angle)
    return xp.where(is_angle, angles - TURN * xp.round(angles / TURN), angles)


class Held(Tree):
    """A part of a position that is not sampled, such as a network's activation function.

    Its value is static, so it has no leaves, and takes no place in a row.
    """

    value: Any = static()

    def __call__(self, *args: PyTree, **keywords: PyTree) -> PyTree:
        """Call the held function, so that a network among the samples can still be applied."""
        return self.value(*args, **keywords)


def with_held_values(position: PyTree) -> PyTree:
    """Return the position with each ``Held`` replaced by the value that it holds.

    The user's function must get its position as the user wrote it.
    """

    def is_held(node: PyTree) -> bool:
        return isinstance(node, Held)

    return jax.tree.map(lambda x: x.value if is_held(x) else x, position, is_leaf=is_held)


def hold_settings(position: PyTree) -> PyTree:
    """Wrap in ``Held`` the leaves of a position that are not parameters.

    Those are functions, and also the plain numbers of an Equinox module that has arrays. The user's
    start passes through this, so that a whole network can serve as a position.
    """
    # If Equinox was never imported, the empty tuple makes every ``isinstance`` below false.
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def one(node: PyTree) -> PyTree:
        if not isinstance(node, module):
            return Held(node) if callable(node) else node
        if not any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(node)):
            return jax.tree.map(one, node)
        return jax.tree.map(lambda x: x if hasattr(x, "dtype") else Held(x), node)

    return jax.tree.map(one, position, is_leaf=lambda node: isinstance(node, module))


class Space(Tree):
    """The map from unbounded coordinates to the values that a position may take.

    Its methods take flat rows, with the numbers of a position along the last axis.
    """

    layout: Layout = static()
    kinds: str = ""  # for each array, "f" if real, "i" if whole or "b" if boolean; empty if plain
    low: OptionalArray = None  # None if nothing is bounded
    high: OptionalArray = None
    periodic: tuple[int, ...] = static(default=())  # the places of the numbers that wrap round

    @property
    def is_plain(self) -> bool:
        """Whether the coordinates are the values themselves."""
        return self.low is None

    @property
    def discrete(self) -> np.ndarray:
        """For each number, whether it is whole.

        Booleans count too. These are rounded, and get a move of their own that changes their value.
        """
        kinds = self.kinds or "f" * len(self.layout.shapes)
        sizes = [math.prod(shape) for shape in self.layout.shapes]
        return np.repeat([kind != "f" for kind in kinds], sizes)

    @property
    def is_angle(self) -> np.ndarray:
        """For each number, whether it is periodic.

        The coordinate of such a number wraps round, so moves and summaries treat it on a circle.
        """
        return np.isin(np.arange(self.layout.size), self.periodic)

    @property
    def angles_in_a_column(self) -> OptionalArray:
        """``is_angle`` as a column, to broadcast over chains, or None if nothing is periodic.

        The sampler's arrays have axes (coordinate, chain), and it passes this to ``wrap_angles``.
        """
        return self.is_angle[:, None] if self.periodic else None

    def position(self, rows: AnyArray) -> PyTree:
        """Return the pytree that the user's function gets, each array in its own dtype."""
        if self.is_plain:
            return self.layout.unflatten(rows)
        leaves = jax.tree.leaves(self.layout.unflatten(self.values(rows)))
        types = {"f": rows.dtype, "i": np.int32, "b": np.bool_}
        typed = [x.astype(types[kind]) for x, kind in zip(leaves, self.kinds, strict=True)]
        return jax.tree.unflatten(self.layout.structure, typed)

    def values(self, rows: AnyArray) -> AnyArray:
        """Map coordinates to values, which lie within bounds and are whole where they must be."""
        if self.is_plain:
            return rows
        xp = namespace(rows, self)
        reals = self.reals(rows)
        whole = xp.round(reals).clip(-_LARGEST_WHOLE, _LARGEST_WHOLE)
        return xp.clip(xp.where(self.discrete, whole, reals), self.low, self.high)

    @np.errstate(over="ignore")
    def reals(self, rows: AnyArray) -> AnyArray:
        """Map coordinates to values, before whole numbers are rounded."""
        xp = namespace(rows, self)
        low, high, has_low, has_high = self._edges(rows.dtype)
        # The logistic function keeps the most digits if it is measured from the centre of the box
        # while near that, and otherwise from the nearer bound.
        tail = (high - low) / (1 + xp.exp(xp.abs(rows)))
        middle = (low + high) / 2 + (high - low) / 2 * xp.tanh(rows / 2)
        boxed = xp.where(xp.abs(rows) < 1, middle, xp.where(rows < 0, low + tail, high - tail))
        if self.periodic:
            boxed = xp.where(self.is_angle, low + (high - low) * ((rows / TURN + 0.5) % 1), boxed)
        gap = xp.exp(xp.where(has_low ^ has_high, rows, 0))  # from a bound that is the only one
        with_low = xp.where(has_high, boxed, low + gap)
        without_low = xp.where(has_high, high - gap, rows)
        return xp.where(has_low, with_low, without_low)

    def coordinates(self, reals: AnyArray) -> AnyArray:
        """Map values to coordinates, undoing ``reals``. On or past a bound they are not finite.

        The user's start is mapped so, and so is a proposal that is made among discrete values.
        """
        if self.is_plain:
            return reals
        xp = namespace(reals, self)
        low, high, has_low, has_high = self._edges(reals.dtype)
        with np.errstate(divide="ignore", invalid="ignore"):
            above = xp.log(xp.where(has_low, reals - low, 1))
            below = xp.log(xp.where(has_high, high - reals, 1))
        coordinates = xp.where(has_low, above - below, xp.where(has_high, below, reals))
        if not self.periodic:
            return coordinates
        turns = (reals - low) / xp.where(self.is_angle, high - low, 1)
        return xp.where(self.is_angle, TURN * (turns % 1 - 0.5), coordinates)

    def log_slopes(self, rows: AnyArray) -> AnyArray:
        """Return each value's log derivative in its coordinate: the log Jacobian's terms.

        The check of rounding needs them singly, and so does a sum over discrete values.
        """
        xp = namespace(rows, self)
        low, high, has_low, has_high = self._edges(rows.dtype)
        width = xp.where(has_low & has_high, high - low, 1)
        # This is the log derivative of the logistic function, in a form that cannot overflow.
        boxed = xp.log(width) - xp.abs(rows) - 2 * xp.log1p(xp.exp(-xp.abs(rows)))
        boxed = xp.where(self.is_angle, xp.log(width / TURN), boxed) if self.periodic else boxed
        return xp.where(has_low & has_high, boxed, xp.where(has_low | has_high, rows, 0))

    def log_jacobian(self, rows: AnyArray) -> Any:
        """Return the term that turns a log density of values into one of coordinates."""
        return 0.0 if self.is_plain else self.log_slopes(rows).sum(-1)

    @property
    def is_boxed(self) -> AnyArray:
        """For each number, whether both its bounds are finite. The space must not be plain.

        Such a number's starts are scattered over its whole range, and only such a one may be
        periodic.
        """
        return (self.low > -np.inf) & (self.high < np.inf)

    @property
    def is_stretched(self) -> AnyArray:
        """For each number, whether its coordinate is the logarithm of its distance from a bound.

        With two bounds it is a logit, which is the same near either. Their exponentials overflow
        early, so the check for runaway chains allows these coordinates less range. The search for
        modes tries negating them, which mirrors a number between two bounds.
        """
        if self.is_plain:
            return np.zeros(self.layout.size, bool)
        return ((self.low > -np.inf) | (self.high < np.inf)) & ~self.is_angle

    def _edges(self, dtype: np.dtype) -> tuple[AnyArray, ...]:
        """Return the lower and upper edges of the reals, and whether each number has either.

        A whole number's edges lie half a unit beyond its bounds. An edge that is absent is given
        as 0, so that no branch of a ``where`` is NaN.
        """
        xp = namespace(self)
        half = (self.discrete / 2).astype(dtype)
        has_low, has_high = self.low > -np.inf, self.high < np.inf
        low, high = self.low.astype(dtype) - half, self.high.astype(dtype) + half
        return xp.where(has_low, low, 0), xp.where(has_high, high, 0), has_low, has_high


def read_space(
    given: PyTree, start: PyTree, leading: int, bounds: Data, discrete: Discrete
) -> Space:
    """Return the space that the user's start, ``bounds`` and ``discrete`` describe.

    ``given`` is the start as the user wrote it, and ``start`` is the same with arrays for its lists
    and numbers. ``leading`` is 1 if they have a first axis of chains, and otherwise 0.
    """
    layout = Layout.of(start, leading)
    marked = _marked(start, discrete)
    originals = layout.structure.flatten_up_to(given)
    kinds = ""
    for name, leaf, original, is_marked in zip(
        layout.leaf_names("initial"), jax.tree.leaves(start), originals, marked, strict=True
    ):
        kind = np.result_type(leaf).kind
        # jit makes a weakly typed integer of a Python 0.
        is_array = hasattr(original, "__array__") and not (is_traced(leaf) and leaf.weak_type)
        if kind in "iu" and is_array and not is_marked:
            raise TypeError(
                f"{name} holds integers. To sample whole numbers, name it in discrete= or pass "
                "discrete=True. To sample reals, convert it with .astype(float)."
            )
        if is_marked:
            check_whole(f"The discrete {name}", np.asarray(leaf) if np.isscalar(leaf) else leaf)
        if kind == "b":
            kinds += "b"
        else:
            kinds += "i" if is_marked else "f"
    if bounds is None and set(kinds) == {"f"}:
        return Space(layout)
    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise TypeError(
            "bounds must be (low, high), where each is a number or is shaped like initial, as in "
            "bounds=({'sd': 0}, None)."
        )
    # Labelled bounds are put in the order of the start.
    low, high = (aligned_bound(side, given) for side in bounds or (None, None))
    return bounded(layout, kinds, _row(layout, low, -np.inf), _row(layout, high, np.inf))


def bounded(layout: Layout, kinds: str, low: AnyArray, high: AnyArray) -> Space:
    """Return a space with these bounds, each drawn in to a value that a whole number can take.

    ``low`` and ``high`` are flat rows, infinite where there is no bound, and ``kinds`` is as in
    ``Space``. A boolean is also kept between 0 and 1.
    """
    xp = namespace(low, high)
    names = layout.names("x")
    whole = Space(layout, kinds).discrete
    # With the integers marked as real, only the booleans count as discrete.
    boolean = Space(layout, kinds.replace("i", "f")).discrete
    low, high = xp.where(whole, xp.ceil(low), low), xp.where(whole, xp.floor(high), high)
    low, high = xp.where(boolean, low.clip(0), low), xp.where(boolean, high.clip(max=1), high)
    valid = xp.where(whole, low <= high, low < high) & (low < np.inf) & (high > -np.inf)
    require(
        valid.all(),
        lambda: (
            f"bounds=(low, high) must have low below high, unlike {list_labels(names, ~valid)}."
        ),
    )
    return Space(layout, kinds, low, high)


def with_angles(space: Space, periodic: Periodic, other_names: Sequence[str] | None) -> Space:
    """Mark the numbers that ``periodic`` names, by their arrays, their labels or their places.

    ``periodic`` is the user's option, and ``other_names`` are the labels of a start that has any.
    """
    names = space.layout.names("x")
    if np.asarray(periodic).dtype == bool:
        chosen = np.broadcast_to(np.asarray(periodic), len(names))
    else:
        chosen = np.zeros(len(names), bool)
        for key in [periodic] if np.isscalar(periodic) else periodic:  # type: ignore[union-attr]
            chosen |= _named_by(key, names, other_names or names)
    if not chosen.any():
        return space
    fits = ~chosen if space.is_plain else ~chosen | (space.is_boxed & ~space.discrete)
    require(
        fits.all(),
        lambda: (
            f"A periodic parameter is a real number between two finite bounds, unlike "
            f"{list_labels(names, ~fits)}. For an angle, give it the bounds 0 and 2 * np.pi."
        ),
    )
    return space._replace(periodic=tuple(np.flatnonzero(chosen).tolist()))


def _named_by(key: object, names: Sequence[str], labels: Sequence[str]) -> list[bool]:
    """Tell, for each number, whether ``key`` is its place, name, label or container.

    ``key`` is one entry of the option ``periodic``. ``names`` are paths such as ``phase[0]``, and
    ``labels`` are those of a Series, or else the names again.
    """
    hits = []
    for place, name in enumerate(names):
        is_inside = name.startswith((f"{key!s}[", f"{key!s}."))
        hits.append(key in (place, name, labels[place]) or is_inside)
    if not any(hits):
        known = list_labels(labels, np.ones(len(names)))
        raise ValueError(f"periodic names {key!r}, which is not among {known}.")
    return hits


def coordinates_of_start(space: Space, rows: AnyArray) -> AnyArray:
    """Map starting values to coordinates. One on a bound, such as 0 for a rate, is moved inside.

    A start beyond a bound raises an error, or under a trace makes every coordinate NaN.
    """
    if space.is_plain:
        return rows
    is_beyond = ((rows < space.low) | (rows > space.high)) & ~space.is_angle
    outside = is_beyond.reshape(-1, space.layout.size).any(0)
    # ``require`` raises on a concrete condition that is false, and returns a traced one.
    valid = require(
        ~outside.any(),
        lambda: f"The start of {list_labels(space.layout.names('x'), outside)} is out of bounds.",
    )
    xp = namespace(rows, space)
    coordinates = space.coordinates(rows)
    return xp.where(valid, xp.where(xp.isfinite(coordinates), coordinates, 0), np.nan)


def _marked(start: PyTree, discrete: Discrete) -> list[bool]:
    """Tell, for each array of the start, whether ``discrete`` names it or a container of it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(start)]
    if isinstance(discrete, bool | np.bool_):
        return [bool(discrete)] * len(paths)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    wanted = [discrete] if isinstance(discrete, str) else list(map(str, discrete))
    is_marked = np.zeros(len(names), bool)
    for key in wanted:
        # With the dots, "a" names "a" and "a.b", but not "ab".
        hits = [f"{name}.".startswith(f"{key}.") for name in names]
        if not any(hits):
            known = f"It has {', '.join(names)}." if any(names) else "For all, pass discrete=True."
            raise ValueError(f"discrete names {key!r}, which is not in initial. {known}")
        is_marked |= hits
    return is_marked.tolist()


def _row(layout: Layout, bound: Data, absent: float) -> AnyArray:
    """Return one side of the user's bounds as a flat row, with an entry for each number.

    None, or an entry that a dict leaves out, is no bound, and gives the infinity ``absent``.
    """

    def broadcast(bound: Any, part: PyTree) -> PyTree:
        """Broadcast a bound over a part of the position, whose arrays hold zeros."""
        if isinstance(bound, dict) and type(part) is dict:
            if unknown := bound.keys() - part.keys():
                raise ValueError(f"bounds names {unknown.pop()!r}, which is not in initial.")
            return {name: broadcast(bound.get(name), x) for name, x in part.items()}
        if isinstance(part, np.ndarray):
            bound = [absent if x is None else x for x in bound] if type(bound) is list else bound
            values = as_numbers("bounds", absent if bound is None else bound)
            if np.broadcast_shapes(values.shape, part.shape) != part.shape:
                raise ValueError(f"A bound has shape {values.shape}, and its start {part.shape}.")
            return values + part
        if jax.tree_util.treedef_is_leaf(jax.tree.structure(bound)):
            return jax.tree.map(lambda x: broadcast(bound, x), part)
        # Go down one level of both trees, since their children need not match further.
        return jax.tree.map(
            broadcast, bound, part, is_leaf=lambda node: node is not bound and node is not part
        )

    try:
        tree = broadcast(bound, layout.structure.unflatten(map(np.zeros, layout.shapes)))
    except ValueError as error:
        error.add_note("bounds is (low, high), where each is a number or is shaped like initial.")
        raise
    return flatten(tree, default_float() if is_traced(tree) else FLOAT64)
