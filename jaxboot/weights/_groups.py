"""Schemes for units that fall in strata, or that each stand for several observations."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.capacity import padded, roomy_capacity, tight_capacity
from jaxboot._core.hardware import Hardware, stored
from jaxboot._core.tiles import group_sums, take
from jaxboot._core.types import FLOAT32, AnyArray, Count, is_traced, namespace
from jaxboot.random import Address, Noise, index_below, multinomial_at
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme


class Grouped(Scheme):
    """Each stratum keeps its total weight in every resample."""

    frequencies: AnyArray  # None if all are 1
    strata: AnyArray  # numbered from 0
    num_strata: int  # of traced strata, the most there can be
    smallest_stratum: int  # as far as a jackknife may assume
    pads, extra_cost = True, 8

    def padded(self, capacity: int, hardware: Hardware) -> Self:
        """Padding joins the last stratum, so that sorting by stratum leaves it last."""
        return (
            super()
            .padded(capacity, hardware)
            ._replace(
                frequencies=padded(self.frequencies, capacity),
                strata=padded(self.strata, capacity, self.num_strata - 1),
                num_strata=1 if self.num_strata == 1 else roomy_capacity(self.num_strata),
                smallest_stratum=0,
            )
        )

    @property
    def table(self) -> AnyArray:
        return self.frequencies

    def stratification(self) -> tuple[AnyArray, int]:
        return self.strata, self.num_strata

    def jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        if self.frequencies is not None or length == 1:
            return super().jackknife_order(1)
        units = namespace(self).asarray(super().jackknife_order(length)[0])
        return units[self.strata[units].argsort(stable=True)], max(
            min(length, self.smallest_stratum // 16), 1
        )

    def check_studentizable(self, weighted: bool) -> None:
        if not weighted:
            raise TypeError("With strata, a studentized interval needs a weighted statistic.")

    def warnings(self, unit: str) -> tuple[str, ...]:
        lone = 0 if is_traced(self) else int((self.totals() == 1).sum())
        warning = f"Strata of a single {unit} add no variance, and there are {lone:,}. Merge them."
        return (warning,) if lone else ()

    def totals(self) -> AnyArray:
        return group_sums(self.observed, self.strata, self.num_strata)


class GroupedDirichlet(Grouped):
    smooth = True

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        if self.frequencies is None:
            draws = Dirichlet(size=self.size, used=self.used).unnormalised(noise).astype(dtype)
        else:
            # The sum of f exponential weights is Gamma(f). One weight times f would vary too much.
            draws = noise.gamma(self.frequencies.astype(dtype)[None])
        sums = group_sums(draws.T, self.strata, self.num_strata).T
        factors = jnp.asarray(self.totals(), dtype)[None] / jnp.where(sums > 0, sums, 1)
        return draws * (factors if self.num_strata == 1 else factors[:, self.strata])


class StratifiedMultinomial(Grouped):
    """Each observation is replaced by a draw from its own stratum."""

    members: AnyArray  # the unit of each observation, sorted by stratum
    starts: AnyArray  # where each observation's stratum begins in members
    lengths: AnyArray
    num_members: Count = None  # if they are padded

    @property
    def num_draws(self) -> Count:
        return self.num_members

    def padded(self, capacity: int, hardware: Hardware) -> Self:
        room = capacity if self.frequencies is None else tight_capacity(len(self.members))
        return (
            super()
            .padded(capacity, hardware)
            ._replace(
                members=padded(self.members, room),
                starts=padded(self.starts, room),
                lengths=padded(self.lengths, room),
                num_members=np.int32(len(self.members)),
            )
        )

    @classmethod
    def of(cls, groups: Grouped) -> "StratifiedMultinomial":
        units = np.repeat(np.arange(groups.size, dtype=np.int32), groups.observed)
        strata, totals = groups.strata[units], groups.totals().astype(np.int32)
        starts = totals.cumsum(dtype=np.int32) - totals
        members = namespace(strata).asarray(units)[strata.argsort(stable=True)]
        return cls(**vars(groups), members=members, starts=starts[strata], lengths=totals[strata])

    def indices(self, noise: Noise) -> Array:
        count = len(self.members)
        draws = lax.iota(jnp.int32, count)

        def places() -> Array:
            offsets = index_below(self.lengths, count, noise.stream, noise.lanes[:, None], draws)
            return self.starts[None] + offsets

        return take(self.members, stored(places))


class TableMultinomial(Grouped):
    """Multinomial counts by one binomial draw a unit, however large the frequencies."""

    fits_float32: bool = False  # whose shares are then exact enough, and several times as fast
    extra_cost = 32

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        order = jnp.argsort(self.strata, stable=True) if self.num_strata > 1 else slice(None)
        strata, masses, totals = self.strata[order], self.frequencies[order], self.totals()
        later = jnp.cumsum(totals)[strata] - jnp.cumsum(masses)
        trials = jnp.where(jnp.diff(strata, prepend=-1) != 0, totals[strata], 0)
        address = Address(noise.stream, noise.lanes)
        dtype = FLOAT32 if self.fits_float32 else dtype
        used = self.used if self.stops_early else None
        counts = multinomial_at(address, trials, masses.astype(dtype), later.astype(dtype), used)
        return jnp.zeros_like(counts).at[order].set(counts).T

    def resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        # The units are drawn one after another, so only the resamples fill a vector.
        return max(min(hardware.rejection_tile, 64 * hardware.stored_tile // self.size), 1)


def scheme_for(
    size: int, bayesian: bool, strata: AnyArray, frequencies: AnyArray, padded: bool = False
) -> Scheme:
    """The fastest built-in scheme for these units. Some of ``padded`` ones may be empty."""
    if strata is None and frequencies is None:
        return Dirichlet(size=size) if bayesian else Multinomial(size=size)
    strata = np.zeros(size, np.int32) if strata is None else strata
    if is_traced(strata):
        groups = Grouped(frequencies, strata, size + 1, 1 if padded else size, size=size)
    else:
        sizes = np.bincount(strata)
        groups = Grouped(frequencies, strata, len(sizes), int(sizes.min()), size=size)
    if bayesian:
        return GroupedDirichlet(**vars(groups))
    # A binomial draw costs as much as some 16 indices, so a long, sparse table is drawn by index.
    sparse = frequencies is None or (
        not is_traced(frequencies) and size > 1000 and frequencies.sum() < min(16 * size, 2**27)
    )
    if sparse:
        return StratifiedMultinomial.of(groups)
    fits = not is_traced(frequencies) and bool(frequencies.sum() < 2**31)
    return TableMultinomial(**vars(groups), fits_float32=fits)
