"""Random splits of pooled units into two groups of fixed sizes, for a permutation test."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.execution.loops import scan, while_loop
from jaxboot._core.execution.tiles import take
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, OptionalArray, default_float, namespace
from jaxboot.random import Address, Noise, Purpose, binomial_at, substream, to_uniform
from jaxboot.weights._layout import places_in_strata
from jaxboot.weights._scheme import Scheme

_UNITS_A_STEP = 16


class Splits(Tree):
    """Within each stratum, every way to choose the treated observations is equally likely."""

    def treated(self, noise: Noise) -> Array:
        """How many of each unit's observations are treated, one split a column."""
        raise NotImplementedError


class _UnitSplits(Splits):
    """Selection sampling: a unit is taken with chance (still wanted) / (still to be seen)."""

    quotas: AnyArray  # a stratum's, at its first unit, with the units sorted by stratum
    unseen: AnyArray  # the units of the stratum from this one on
    positions: OptionalArray  # of each unit in that order, unless there is one stratum
    size: int

    def treated(self, noise: Noise) -> Array:
        def step(wanted: Array, units: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            number, quotas, unseen = units

            # A CPU fusion has one output, so a step's choices travel as the bits of one word.
            def choices() -> Array:
                left, bits = wanted, jnp.zeros_like(wanted)
                for group in range(_UNITS_A_STEP // 4):
                    address = Address(
                        noise.stream, noise.lanes, _UNITS_A_STEP // 4 * number + group
                    )
                    for i, word in enumerate(address.words(Purpose.CHOICE), 4 * group):
                        left += quotas[i]
                        draw = to_uniform(word) * unseen[i].astype(jnp.float32)
                        taken = (draw < left.astype(jnp.float32)).astype(jnp.int32)
                        left, bits = left - taken, bits | taken << i
                return bits

            bits = stored(choices)
            return wanted + quotas.sum(dtype=jnp.int32) - lax.population_count(bits), bits

        rows = [
            jnp.pad(array, (0, -self.size % _UNITS_A_STEP)).reshape(-1, _UNITS_A_STEP)
            for array in (self.quotas, self.unseen)
        ]
        numbers = lax.iota(jnp.uint32, len(rows[0]))
        bits = scan(step, jnp.zeros(len(noise), jnp.int32), (numbers, *rows))[1]
        flags = bits[:, None] >> lax.iota(jnp.int32, _UNITS_A_STEP)[:, None] & 1
        flags = flags.reshape(-1, len(noise))[: self.size]
        return flags if self.positions is None else take(flags, self.positions)


class _TableSplits(Splits):
    """A hypergeometric draw, in a time that does not grow with the frequencies.

    Each round takes every candidate with the chance that would meet the quota on average, and the
    next one mends the surplus or the shortfall likewise. No observation is ever favoured, so the
    split that first meets the quota is uniform.
    """

    frequencies: AnyArray
    strata: AnyArray
    quotas: AnyArray

    def treated(self, noise: Noise) -> Array:
        columns, count = lax.iota(jnp.uint32, len(self.strata))[:, None], len(self.quotas)

        def shortfalls(treated: Array) -> AnyArray:
            return self.quotas[:, None] - group_sums(treated, self.strata, count)

        def mend(state: tuple[Array, Array]) -> tuple[Array, Array]:
            number, treated = state
            short = take(shortfalls(treated), self.strata)
            candidates = jnp.where(short > 0, self.frequencies[:, None] - treated, treated)
            pool = take(group_sums(candidates, self.strata, count), self.strata)
            chances = abs(short).astype(default_float()) / jnp.maximum(pool, 1)
            address = Address(substream(noise.stream, number), noise.lanes, columns)
            moved = binomial_at(address, candidates, jnp.minimum(chances, 1))
            return number + 1, treated + jnp.sign(short) * moved

        start = jnp.uint32(0), jnp.zeros((len(columns), len(noise)), self.frequencies.dtype)
        return while_loop(lambda state: shortfalls(state[1]).any(), mend, start)[1]


def splits_for(pooled: Scheme, treated: AnyArray) -> Splits:
    """Of the scheme's units, with as many treated in each stratum as ``treated`` counts there."""
    (strata, num_strata), counts = pooled._stratification(), pooled._observed
    xp = namespace(pooled, treated)
    quotas = group_sums(treated, strata, num_strata)
    if pooled._table is not None:
        return _TableSplits(counts, strata, quotas.astype(counts.dtype))
    places = places_in_strata(counts, strata, num_strata)
    first_quotas = xp.where((places == 0) & (counts > 0), xp.asarray(quotas)[strata], 0)
    unseen = xp.asarray(group_sums(counts, strata, num_strata))[strata] - places
    order = xp.argsort(strata, stable=True)
    first_quotas, unseen = (array[order].astype(np.int32) for array in (first_quotas, unseen))
    positions = None if num_strata == 1 else order.argsort().astype(np.int32)
    return _UnitSplits(first_quotas, unseen, positions, pooled.size)
