"""How the units that a scheme draws relate to the rows of the data.

A *unit* is what gets a random weight: a row, or a cluster of rows. A row's *multiplier* is a fixed
factor on that weight, such as a sampling weight. A *stack* is a design that resamples all the
groups of ``by=`` at once, each apart from the others.

A *scheme* draws the units' weights, and a statistic knows only of rows, so the bootstrap goes
through a ``Design`` between the two.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded, tight_capacity
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.tiles import take
from jaxboot._core.grouping import scatter
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Flag, OptionalArray, namespace
from jaxboot.weights._scheme import Scheme


class Design(Tree):
    """A scheme with its map to the rows: a row's weight is its unit's times its multiplier."""

    scheme: Scheme
    unit_of_row: OptionalArray = None  # None when each row is a unit
    rows_of_unit: OptionalArray = None  # (units, rows), when all clusters have one size
    multipliers: OptionalArray = None
    # A trace cannot refuse bad values in the user's options. It clears this, and results are NaN.
    valid: Flag = True

    @property
    def rows_are_units(self) -> bool:
        """Whether the scheme's weights are those of the rows, with no clusters or multipliers.

        The bootstrap needs this to choose float32, or to draw a quantile's ranks. Otherwise a
        resample's total weight varies, and must be summed beside what the statistic sums.
        """
        return self.unit_of_row is None and self.multipliers is None

    @property
    def observed(self) -> AnyArray:
        """The weights of the rows in the data itself.

        The result has shape (rows,). The estimate is the statistic under these weights.
        """
        # A unit counts once, unless it has a frequency, or is padding and counts for nothing.
        # ``_num_used`` is the number of real units of a padded scheme, and None for any other.
        if (
            self.unit_of_row is None
            or self.scheme._frequencies is not None
            or self.scheme._num_used is not None
        ):
            return self.row_weights(self.scheme._observed_counts)
        # Each cluster counts once, so no row need look its cluster up.
        ones = np.ones(len(self.unit_of_row), np.int32)
        return ones if self.multipliers is None else self.multipliers

    @property
    def is_stack(self) -> bool:
        """Whether it draws for all the groups of ``by=`` at once.

        Sums, estimates and influence values must then be kept apart for each group.
        """
        # A scheme's nesting maps its strata to the groups, and only a stack's scheme has one.
        return self.scheme._nesting is not None

    @property
    def num_groups(self) -> int:
        """The number of groups that get a statistic of their own, which is 1 but for a stack.

        It is the length of the axis of groups in the sums and the estimate.
        """
        return self.scheme._nesting.count if self.is_stack else 1

    @property
    def group_of_unit(self) -> OptionalArray:
        """The group of ``by=`` in which each unit lies, or None if the design is no stack.

        By it the units' sums are added up, and the jackknife subtracts a unit from its own group.
        """
        if not self.is_stack:
            return None
        group_of_stratum = self.scheme._nesting.groups
        strata, _ = self.scheme._stratification()
        return namespace(group_of_stratum, strata).asarray(group_of_stratum)[strata]

    @property
    def group_of_row(self) -> OptionalArray:
        """The group of ``by=`` in which each row lies, or None if the design is no stack.

        It serves work on the rows themselves, such as centring each on its own group.
        """
        groups = self.group_of_unit
        return groups if groups is None or self.unit_of_row is None else groups[self.unit_of_row]

    def padded(self, num_rows: int, num_resamples: int, hardware: Hardware) -> "Design":
        """Return the design with further rows of weight 0, so that other sizes share its program.

        A call outside ``jit`` asks for this before it compiles a statistic that takes weights. The
        more resamples there are to be, the less padding is allowed, since each works through it.
        """
        # The capacity is one of a few lengths, to which the number of rows is rounded up.
        capacity = tight_capacity(num_rows, num_resamples)
        if self.unit_of_row is None:
            scheme = self.scheme._padded(capacity, hardware)
            return Design(scheme, multipliers=padded(self.multipliers, capacity, 0))
        # The further rows join cluster 0, so it takes a multiplier of 0 to leave them weightless.
        multipliers = np.ones(num_rows, np.int32) if self.multipliers is None else self.multipliers
        scheme = self.scheme._padded(tight_capacity(self.scheme.size, num_resamples), hardware)
        unit_of_row = padded(self.unit_of_row, capacity)
        return Design(scheme, unit_of_row, multipliers=padded(multipliers, capacity, 0))

    def row_weights(self, unit_weights: AnyArray) -> AnyArray:
        """Turn weights of shape (..., units) into weights of shape (..., rows).

        This is how a scheme's resample reaches a statistic that takes a weight for each row.
        """
        weights = unit_weights
        if self.unit_of_row is not None:
            weights = namespace(self, weights).asarray(weights)[..., self.unit_of_row]
        return weights if self.multipliers is None else weights * self.multipliers

    def row_indices(self, units: AnyArray) -> AnyArray:
        """Replace each unit along the last axis by its rows. Clusters must all have one size.

        A function that takes resampled rows, and no weights, gets its rows by these numbers.
        """
        if self.rows_of_unit is None:
            return units
        return take(self.rows_of_unit, units).reshape(*units.shape[:-1], -1)

    def add_to_units(self, totals: AnyArray, values: AnyArray, rows: slice | Array) -> AnyArray:
        """Add the ``values`` of some ``rows``, times their multipliers, to their units' totals.

        ``values`` has shape (rows, columns), and ``totals`` has shape (units, columns). The new
        totals are returned, and NumPy's are changed in place. A cluster is resampled whole, so this
        is how the quantities that a statistic sums, and influence values, go from rows to units.
        """
        if self.multipliers is not None:
            values = values * self.multipliers[rows, None]
        units: Any = rows if self.unit_of_row is None else self.unit_of_row[rows]
        if namespace(totals, values) is jnp:  # either is a JAX array
            return jnp.asarray(totals).at[units].add(values.astype(totals.dtype))
        if self.unit_of_row is None:
            totals[rows] = values  # each unit comes once, and starts at 0
        else:
            scatter(np.add, totals, units, values)
        return totals
