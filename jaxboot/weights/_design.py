"""How the units that a scheme draws relate to the rows of the data."""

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
    """A row's weight is its unit's weight times its multiplier."""

    scheme: Scheme
    unit_of_row: OptionalArray = None  # None when each row is a unit
    rows_of_unit: OptionalArray = None  # (units, rows), when all clusters have one size
    multipliers: OptionalArray = None
    valid: Flag = True  # false if traced options held values that could not be refused

    @property
    def rows_are_units(self) -> bool:
        return self.unit_of_row is None and self.multipliers is None

    @property
    def observed(self) -> AnyArray:
        """The weights of the rows in the data itself."""
        if (
            self.unit_of_row is None
            or self.scheme._table is not None
            or self.scheme._used is not None
        ):
            return self.row_weights(self.scheme._observed)
        # Each cluster counts once, so no row need look its cluster up.
        ones = np.ones(len(self.unit_of_row), np.int32)
        return ones if self.multipliers is None else self.multipliers

    @property
    def is_stack(self) -> bool:
        """Whether it draws for all the groups of ``by=`` at once."""
        return self.scheme._nesting is not None

    @property
    def num_groups(self) -> int:
        return self.scheme._nesting.count if self.is_stack else 1

    @property
    def group_of_unit(self) -> OptionalArray:
        """None, unless it is a stack."""
        if not self.is_stack:
            return None
        groups, strata = self.scheme._nesting.groups, self.scheme._stratification()[0]
        return namespace(groups, strata).asarray(groups)[strata]

    @property
    def group_of_row(self) -> OptionalArray:
        groups = self.group_of_unit
        return groups if groups is None or self.unit_of_row is None else groups[self.unit_of_row]

    def padded(self, num_rows: int, num_resamples: int, hardware: Hardware) -> "Design":
        """With more rows, all of weight 0, so that other sizes share its kernel."""
        rows = tight_capacity(num_rows, num_resamples)
        if self.unit_of_row is None:
            return Design(
                self.scheme._padded(rows, hardware), None, None, padded(self.multipliers, rows, 0)
            )
        multipliers = np.ones(num_rows, np.int32) if self.multipliers is None else self.multipliers
        scheme = self.scheme._padded(tight_capacity(self.scheme.size, num_resamples), hardware)
        return Design(scheme, padded(self.unit_of_row, rows), None, padded(multipliers, rows, 0))

    def row_weights(self, unit_weights: AnyArray) -> AnyArray:
        weights = unit_weights
        if self.unit_of_row is not None:
            weights = namespace(self, weights).asarray(weights)[..., self.unit_of_row]
        return weights if self.multipliers is None else weights * self.multipliers

    def row_indices(self, units: AnyArray) -> AnyArray:
        if self.rows_of_unit is None:
            return units
        return take(self.rows_of_unit, units).reshape(*units.shape[:-1], -1)

    def add_to_units(self, totals: AnyArray, values: AnyArray, rows: slice | Array) -> AnyArray:
        """Add ``values``, a table over ``rows``, to ``totals``, a table over all units."""
        if self.multipliers is not None:
            values = values * self.multipliers[rows, None]
        units: Any = rows if self.unit_of_row is None else self.unit_of_row[rows]
        if namespace(totals, values) is jnp:
            return jnp.asarray(totals).at[units].add(values.astype(totals.dtype))
        if self.unit_of_row is None:
            totals[rows] = values  # each unit comes once, and starts at 0
        else:
            scatter(np.add, totals, units, values)
        return totals
