"""The arms that a bandit has chosen, as the user gets them.

A *policy* makes the choice, or a *snapshot* does, which is a policy's posterior frozen for fast
serving. ``Names`` holds the user's names for the arms, and its ``at`` looks them up by number.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboot._core.types import is_traced
from jaxboot.bandits.policies.names import Names


class _Pair(NamedTuple):
    """The fields of a ``Decision``. Only a subclass of a named tuple can also carry the names."""

    arm: Array
    propensity: Array | None


class Decision(_Pair):
    """The numbers of the chosen arms, and the probability with which each was really chosen.

    A slate of several arms adds a last axis, and ``propensity[..., k]`` is the probability of that
    arm in position ``k``. A decision unpacks as ``arm, propensity``.
    """

    _names: Names | None = None

    @classmethod
    def among(cls, names: Names | None, pair: Iterable[Any]) -> "Decision":
        """Make a decision from ``(arm, propensity)``, among arms that have these names.

        Policies and snapshots return their choices by this, and JAX rebuilds a decision by it, so
        that ``name`` still works on one that has come out of ``jit``. ``names`` is None for
        numbered arms.
        """
        decision = cls(*pair)
        decision._names = names
        return decision

    def _replace(self, **changes: Any) -> "Decision":  # type: ignore[misc]
        """Replace fields as a named tuple does, but keep the names of the arms.

        The named tuple's own method would drop them, and ``name`` would then give numbers.
        """
        return self.among(self._names, super()._replace(**changes))

    __replace__ = _replace  # type: ignore[assignment]

    @property
    def name(self) -> Any:
        """The names of the chosen arms, or if they have none their numbers."""
        if self._names is None:
            return self.arm
        if is_traced(self.arm):
            raise TypeError("Under jit, arms are numbers. Return the decision, and read its name.")
        return self._names.at(np.asarray(self.arm))


jax.tree_util.register_pytree_node(Decision, lambda d: (tuple(d), d._names), Decision.among)
