"""Schemes for units that fall in strata, or that each stand for several observations."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.capacity import padded, roomy_capacity, tight_capacity
from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.tiles import group_sums, take
from jaxboot._core.types import FLOAT32, AnyArray, Count, OptionalArray, is_traced, namespace
from jaxboot.random import Address, Noise, Purpose, index_below, multinomial_at, to_index
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme, Switches

# From this many observations on, leaving one out would change nothing that float32 can hold.
_LARGE_STRATUM = 2**24


class Grouped(Scheme):
    """Each stratum keeps its total weight in every resample.

    Drawing from all n observations of a stratum gives (n - 1) / n of its variance. So each resample
    first leaves one out at random, as in Hesterberg's bootknife (2004). That is unbiased for n
    draws from the rest, and also for flat Dirichlet weights on the rest.
    """

    frequencies: AnyArray  # None if all are 1
    strata: AnyArray  # numbered from 0
    num_strata: int  # of traced strata, the most there can be
    smallest_stratum: int  # as far as a jackknife may assume
    # How many of its stratum's observations precede each unit, if one is left out.
    places: OptionalArray
    _switches = Switches(pads=True, extra_cost=8)

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        """Padding joins the last stratum, so that sorting by stratum leaves it last."""
        return (
            super()
            ._padded(capacity, hardware)
            ._replace(
                frequencies=padded(self.frequencies, capacity),
                strata=padded(self.strata, capacity, self.num_strata - 1),
                num_strata=1 if self.num_strata == 1 else roomy_capacity(self.num_strata),
                smallest_stratum=0,
                places=padded(self.places, capacity),
            )
        )

    @property
    def _table(self) -> AnyArray:
        return self.frequencies

    def _stratification(self) -> tuple[AnyArray, int]:
        return self.strata, self.num_strata

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        if self.frequencies is not None or length == 1:
            return super()._jackknife_order(1)
        units = namespace(self).asarray(super()._jackknife_order(length)[0])
        return units[self.strata[units].argsort(stable=True)], max(
            min(length, self.smallest_stratum // 16), 1
        )

    @property
    def _unbiased(self) -> bool:
        return self.places is not None

    def _plug_in(self) -> Self:
        return self._replace(places=None)

    def _check_studentizable(self, weighted: bool) -> None:
        if not weighted:
            raise TypeError("With strata, a studentized interval needs a weighted statistic.")

    def _warnings(self, unit: str) -> tuple[str, ...]:
        lone = 0 if is_traced(self) else int((self.totals() == 1).sum())
        warning = f"Strata of a single {unit} add no variance, and there are {lone:,}. Merge them."
        return (warning,) if lone else ()

    def totals(self) -> AnyArray:
        return group_sums(self._observed, self.strata, self.num_strata)

    def left_out(self, noise: Noise) -> Array:
        """The place in each stratum of the observation that a resample leaves out, or -1."""
        totals = jnp.asarray(self.totals())
        sizes = jnp.where((totals > 1) & (totals < _LARGE_STRATUM), totals, 0).astype(jnp.int32)
        address = Address(noise.stream, noise.lanes[:, None], lax.iota(jnp.int32, len(sizes)))

        def draws() -> Array:
            word, spare, *_ = address.words(Purpose.CHOICE)
            return jnp.where(sizes > 0, to_index(word, spare, sizes, _LARGE_STRATUM), -1)

        return stored(draws)

    def remaining(self, left_out: Array) -> Any:
        """How many of each unit's observations are left to draw from."""
        place = take(left_out.T, self.strata).T - self.places
        return self._observed - ((place >= 0) & (place < self._observed)).astype(
            self._observed.dtype
        )


class GroupedDirichlet(Grouped):
    _switches = Switches(smooth=True, pads=True, extra_cost=8)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        counts = self.remaining(self.left_out(noise)) if self._unbiased else self._observed[None]
        if self.frequencies is None:
            draws = Dirichlet(size=self.size, _used=self._used).unnormalised(noise).astype(dtype)
            draws = jnp.where(counts > 0, draws, 0)
        else:
            # The sum of f exponential weights is Gamma(f). One weight times f would vary too much.
            draws = noise.gamma(jnp.asarray(counts, dtype))
        sums = group_sums(draws.T, self.strata, self.num_strata).T
        factors = jnp.asarray(self.totals(), dtype)[None] / jnp.where(sums > 0, sums, 1)
        return draws * (factors if self.num_strata == 1 else factors[:, self.strata])


class StratifiedMultinomial(Grouped):
    """Each observation is replaced by a draw from its own stratum."""

    members: AnyArray  # the unit of each observation, sorted by stratum
    owners: AnyArray  # each observation's stratum
    starts: AnyArray  # where that begins in members
    lengths: AnyArray
    num_members: Count = None  # if they are padded

    @property
    def _num_draws(self) -> Count:
        return self.num_members

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        room = capacity if self.frequencies is None else tight_capacity(len(self.members))
        return (
            super()
            ._padded(capacity, hardware)
            ._replace(
                members=padded(self.members, room),
                owners=padded(self.owners, room),
                starts=padded(self.starts, room),
                lengths=padded(self.lengths, room),
                num_members=np.int32(len(self.members)),
            )
        )

    @classmethod
    def of(cls, groups: Grouped) -> "StratifiedMultinomial":
        units = np.repeat(np.arange(groups.size, dtype=np.int32), groups._observed)
        strata, totals = groups.strata[units], groups.totals().astype(np.int32)
        starts = totals.cumsum(dtype=np.int32) - totals
        members = namespace(strata).asarray(units)[strata.argsort(stable=True)]
        spans: dict[str, Any] = {
            "owners": strata,
            "starts": starts[strata],
            "lengths": totals[strata],
        }
        return cls(**vars(groups), members=members, **spans)

    def indices(self, noise: Noise) -> Array:
        count = len(self.members)
        draws = lax.iota(jnp.int32, count)
        left_out = self.left_out(noise) if self._unbiased else None

        def picks() -> Array:
            skipped = -1 if left_out is None else left_out[:, self.owners]
            choices = self.lengths - (skipped >= 0)
            offsets = index_below(choices, count, noise.stream, noise.lanes[:, None], draws)
            return self.starts[None] + offsets + ((skipped >= 0) & (offsets >= skipped))

        return take(self.members, stored(picks))


class TableMultinomial(Grouped):
    """Multinomial counts by one binomial draw a unit, however large the frequencies."""

    fits_float32: bool = False  # whose shares are then exact enough, and several times as fast
    _switches = Switches(pads=True, extra_cost=32)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        order = jnp.argsort(self.strata, stable=True) if self.num_strata > 1 else slice(None)
        strata, masses, totals = self.strata[order], self.frequencies[order], self.totals()
        later = jnp.cumsum(totals)[strata] - jnp.cumsum(masses)
        trials = jnp.where(jnp.diff(strata, prepend=-1) != 0, totals[strata], 0)
        if self._unbiased:
            left_out = self.left_out(noise)
            lies_later = take(left_out.T, strata) >= (self.places[order] + masses)[:, None]
            masses, later = self.remaining(left_out).T[order], later[:, None] - lies_later
        address = Address(noise.stream, noise.lanes)
        dtype = FLOAT32 if self.fits_float32 else dtype
        used = self._used if self._stops_early else None
        counts = multinomial_at(
            address, trials, jnp.asarray(masses, dtype), later.astype(dtype), used
        )
        return jnp.zeros_like(counts).at[order].set(counts).T

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        # The units are drawn one after another, so only the resamples fill a vector.
        return max(min(hardware.rejection_tile, 64 * hardware.stored_tile // self.size), 1)


def places_in_strata(counts: AnyArray, strata: AnyArray, num_strata: int) -> AnyArray:
    """How many observations of its own stratum precede each unit."""
    xp, totals = namespace(counts, strata), group_sums(counts, strata, num_strata)
    order = xp.argsort(strata, stable=True)
    in_order = xp.asarray(counts)[order]
    return (in_order.cumsum() - in_order)[order.argsort()] - (totals.cumsum() - totals)[strata]


def scheme_for(
    size: int,
    bayesian: bool,
    strata: OptionalArray,
    frequencies: OptionalArray,
    unbiased: bool = False,
    padded: bool = False,
) -> Scheme:
    """The fastest built-in scheme for these units. Some of ``padded`` ones may be empty."""
    if strata is None and frequencies is None:
        return Dirichlet(size=size) if bayesian else Multinomial(size=size)
    strata = np.zeros(size, np.int32) if strata is None else strata
    if is_traced(strata):
        groups = Grouped(frequencies, strata, size + 1, 1 if padded else size, None, size=size)
    else:
        sizes = np.bincount(strata)
        groups = Grouped(frequencies, strata, len(sizes), int(sizes.min()), None, size=size)
    if unbiased:
        groups = groups._replace(
            places=places_in_strata(groups._observed, *groups._stratification())
        )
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
