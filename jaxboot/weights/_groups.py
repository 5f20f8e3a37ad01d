"""Schemes for units that fall in strata, or that each stand for several observations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import Hardware, pytree, static, stored
from jaxboot._inputs import AnyArray, namespace
from jaxboot._tiling import group_sums
from jaxboot.random._binomial import multinomial_at
from jaxboot.random._gamma import gamma_at
from jaxboot.random._threefry import Address
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import index_below
from jaxboot.weights._scheme import Scheme, take


@pytree
class Grouped(Scheme):
    """Each stratum keeps its total weight in every resample."""

    frequencies: AnyArray  # None if all are 1
    strata: AnyArray  # numbered from 0
    num_strata: int = static()  # of traced strata, the most there can be
    smallest_stratum: int = static()  # as far as a jackknife may assume

    @property
    def observed(self) -> AnyArray:
        return np.ones(self.size, np.int32) if self.frequencies is None else self.frequencies

    def totals(self) -> AnyArray:
        return group_sums(self.observed, self.strata, self.num_strata)


@pytree
class GroupedDirichlet(Grouped):
    def weights(self, stream: Array, resamples: Array, dtype: Any) -> Array:
        if self.frequencies is None:
            draws = Dirichlet(self.size).unnormalised(stream, resamples).astype(dtype)
        else:
            # The sum of f exponential weights is Gamma(f). One weight times f would vary too much.
            address = Address(stream, resamples[:, None], lax.iota(jnp.uint32, self.size))
            draws = gamma_at(address, self.frequencies.astype(dtype))
        sums = group_sums(draws.T, self.strata, self.num_strata).T
        factors = jnp.asarray(self.totals(), dtype)[None] / jnp.where(sums > 0, sums, 1)
        return draws * (factors if self.num_strata == 1 else factors[:, self.strata])


@pytree
class StratifiedMultinomial(Grouped):
    """Each observation is replaced by a draw from its own stratum."""

    members: AnyArray  # the unit of each observation, sorted by stratum
    starts: AnyArray  # where each observation's stratum begins in members
    lengths: AnyArray

    @classmethod
    def of(cls, groups: Grouped) -> "StratifiedMultinomial":
        units = np.repeat(np.arange(groups.size, dtype=np.int32), groups.observed)
        strata, totals = groups.strata[units], groups.totals().astype(np.int32)
        starts = totals.cumsum(dtype=np.int32) - totals
        members = namespace(strata).asarray(units)[strata.argsort(stable=True)]
        return cls(**vars(groups), members=members, starts=starts[strata], lengths=totals[strata])

    def indices(self, stream: Array, resamples: Array) -> Array:
        count = len(self.members)
        draws = lax.iota(jnp.int32, count)

        def places() -> Array:
            offsets = index_below(self.lengths, count, stream, resamples[:, None], draws)
            return self.starts[None] + offsets

        return take(self.members, stored(places))


@pytree
class TableMultinomial(Grouped):
    """Multinomial counts by one binomial draw a unit, however large the frequencies."""

    def weights(self, stream: Array, resamples: Array, dtype: Any) -> Array:
        order = jnp.argsort(self.strata, stable=True) if self.num_strata > 1 else slice(None)
        strata, masses, totals = self.strata[order], self.frequencies[order], self.totals()
        later = jnp.cumsum(totals)[strata] - jnp.cumsum(masses)
        trials = jnp.where(jnp.diff(strata, prepend=-1) != 0, totals[strata], 0)
        address = Address(stream, resamples)
        counts = multinomial_at(address, trials, masses.astype(dtype), later.astype(dtype))
        return jnp.zeros_like(counts).at[order].set(counts).T

    def resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        # The units are drawn one after another, so only the resamples fill a vector.
        return max(min(hardware.rejection_tile, 64 * hardware.stored_tile // self.size), 1)
