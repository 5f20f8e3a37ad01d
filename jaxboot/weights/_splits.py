"""Random splits of pooled units into two groups of fixed sizes, for a permutation test.

A *unit* is a row or a cluster, and in a table of frequencies it stands for several observations.
Each stratum has a *quota*: the number of its observations that were treated in the data. A split
chooses that many again, without replacement. ``noise.lanes`` numbers the splits of a batch.

Single observations are split by selection sampling, and a table of frequencies by rounds of
binomial draws. The random words are a hash of an ``Address``: a split's number and a counter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.execution.loops import scan, while_loop
from jaxboot._core.execution.tiles import take
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Flag, OptionalArray, default_float, namespace
from jaxboot.random import Address, Noise, Purpose, binomial_at, substream, to_uniform
from jaxboot.weights._layout import places_in_strata
from jaxboot.weights._scheme import Scheme

_UNITS_A_STEP = 16  # that one turn of the scan decides, from four hashes of four words each


class Splits(Tree):
    """Within each stratum, every way to choose the treated observations is equally likely."""

    def treated(self, noise: Noise) -> Array:
        """Draw how many of each unit's observations are treated, with shape (units, splits).

        The permutation test weighs the treated group by these, and the control group by what
        remains. ``splits_for`` picks the subclass that draws them.
        """
        raise NotImplementedError


class _UnitSplits(Splits):
    """Splits of units that are single observations, by selection sampling (Knuth's Algorithm S).

    The units are visited in turn, and each is taken with chance (still wanted) / (still unseen).
    """

    # The first two have an entry for each unit, with the units sorted by stratum.
    quotas: AnyArray  # a stratum's quota at its first unit, and 0 at the others
    unseen: AnyArray  # the units of the stratum from this one on
    positions: OptionalArray  # of each unit in that order, unless there is one stratum
    size: int  # the number of units

    def treated(self, noise: Noise) -> Array:
        """Draw 1 for each treated unit and 0 for the others, with shape (units, splits).

        This is ``Splits.treated`` for data with no frequencies.
        """

        def step(wanted: Array, units: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            """Decide one step's units. Return how many each split still wants, and its choices."""
            number, quotas, unseen = units
            # A CPU fusion has one output, so a step's choices travel as the bits of one word.
            bits = stored(lambda: _select(noise, number, wanted, quotas, unseen))
            return wanted + quotas.sum(dtype=jnp.int32) - lax.population_count(bits), bits

        def by_step(array: AnyArray) -> Array:
            """Give each step a row of units, and fill the last row with zeros."""
            return jnp.pad(array, (0, -self.size % _UNITS_A_STEP)).reshape(-1, _UNITS_A_STEP)

        quotas = by_step(self.quotas)
        unseen = by_step(self.unseen)
        numbers = lax.iota(jnp.uint32, len(quotas))
        _, bits = scan(step, jnp.zeros(len(noise), jnp.int32), (numbers, quotas, unseen))
        flags = (bits[:, None] >> lax.iota(jnp.int32, _UNITS_A_STEP)[:, None]) & 1
        flags = flags.reshape(-1, len(noise))[: self.size]
        return flags if self.positions is None else take(flags, self.positions)


def _select(noise: Noise, step: Array, wanted: Array, quotas: Array, unseen: Array) -> Array:
    """Run selection sampling over the units of one step, and set bit ``i`` if unit ``i`` is taken.

    ``wanted`` is how many units each split still lacks as the step begins. ``quotas`` and
    ``unseen`` are the step's share of those fields of ``_UnitSplits``. The result has one word for
    each split. The loop is unrolled, so that a whole step of ``_UnitSplits.treated`` is one fusion.
    """
    hashes_a_step = _UNITS_A_STEP // 4
    bits = jnp.zeros_like(wanted)
    for hash_number in range(hashes_a_step):
        address = Address(noise.stream, noise.lanes, hashes_a_step * step + hash_number)
        for i, word in enumerate(address.words(Purpose.CHOICE), 4 * hash_number):
            wanted = wanted + quotas[i]
            draw = to_uniform(word) * unseen[i].astype(jnp.float32)
            taken = (draw < wanted.astype(jnp.float32)).astype(jnp.int32)
            wanted = wanted - taken
            bits = bits | (taken << i)
    return bits


class _TableSplits(Splits):
    """Splits of a table: a hypergeometric draw, in a time that does not grow with its frequencies.

    Each round takes every candidate with the chance that would meet the quota on average, and the
    next one mends the surplus or the shortfall likewise. No observation is ever favoured, so the
    split that first meets the quota is uniform.
    """

    frequencies: AnyArray  # of each unit
    strata: AnyArray  # of each unit
    quotas: AnyArray  # of each stratum

    def treated(self, noise: Noise) -> Array:
        """Draw how many of each unit's observations are treated, with shape (units, splits).

        This is ``Splits.treated`` for data with frequencies.
        """
        units = lax.iota(jnp.uint32, len(self.strata))[:, None]
        num_strata = len(self.quotas)

        def shortfalls(treated: Array) -> AnyArray:
            """Count what each stratum lacks of its quota in each split. A surplus is negative."""
            return self.quotas[:, None] - group_sums(treated, self.strata, num_strata)

        def is_unmet(state: tuple[Array, Array]) -> Flag:
            """Tell whether any stratum of any split still misses its quota."""
            _, treated = state
            return shortfalls(treated).any()

        def mend(state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Treat some untreated observations if a stratum is short, or else release some."""
            round_number, treated = state
            short = take(shortfalls(treated), self.strata)
            candidates = jnp.where(short > 0, self.frequencies[:, None] - treated, treated)
            pool = take(group_sums(candidates, self.strata, num_strata), self.strata)
            chances = abs(short).astype(default_float()) / jnp.maximum(pool, 1)
            address = Address(substream(noise.stream, round_number), noise.lanes, units)
            moved = binomial_at(address, candidates, jnp.minimum(chances, 1))
            return round_number + 1, treated + jnp.sign(short) * moved

        none_treated = jnp.zeros((len(units), len(noise)), self.frequencies.dtype)
        _, treated = while_loop(is_unmet, mend, (jnp.uint32(0), none_treated))
        return treated


def splits_for(pooled: Scheme, treated: AnyArray) -> Splits:
    """Return the splits of the pooled units that keep each stratum's number of treated.

    ``treated`` counts each unit's treated observations in the data itself. ``pooled`` is the scheme
    that would resample both groups' units together, and gives only their strata and frequencies.
    The permutation test draws its null distribution from the result.
    """
    strata, num_strata = pooled._stratification()
    counts = pooled._observed_counts  # each unit's observations, and 0 for a unit of padding
    xp = namespace(pooled, treated)
    quotas = group_sums(treated, strata, num_strata)
    if pooled._frequencies is not None:
        return _TableSplits(counts, strata, quotas.astype(counts.dtype))
    # A unit's place is the number of observations that precede it in its stratum.
    places = places_in_strata(counts, strata, num_strata)
    first_quotas = xp.where((places == 0) & (counts > 0), xp.asarray(quotas)[strata], 0)
    unseen = xp.asarray(group_sums(counts, strata, num_strata))[strata] - places
    order = xp.argsort(strata, stable=True)
    sorted_quotas = first_quotas[order].astype(np.int32)
    sorted_unseen = unseen[order].astype(np.int32)
    positions = None if num_strata == 1 else order.argsort().astype(np.int32)
    return _UnitSplits(sorted_quotas, sorted_unseen, positions, pooled.size)
