"""The Bayesian bootstrap: independent Exp(1) weights, normalised."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.capacity import roomy_capacity, tight_capacity
from jaxboot._core.execution.hardware import Hardware, current_hardware, matmul, stored
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.tiles import SLAB, add_up, ceil_div, sum_blocks, sum_slabs
from jaxboot._core.types import Count, PyTree
from jaxboot.random import Address, Noise, Purpose, binomial_at, to_exponential
from jaxboot.weights._scheme import Scheme, Switches, stored_lanes

_FOLD = 4


def exponential_lanes(noise: Noise, groups: Array) -> list[Array]:
    """Draw the weights of units ``4 * group`` to ``4 * group + 3``, a column a resample."""
    words = Address(noise.stream, noise.lanes, groups[:, None]).words(Purpose.WEIGHT)
    return list(map(to_exponential, words))


class Dirichlet(Scheme):
    _switches = Switches(plain=True, smooth=True, draws_ranks=True, pads=True)

    def unnormalised(self, noise: Noise) -> Array:
        address = noise.address((len(noise), self.size))

        def masked(values: Array) -> Array:
            return (
                values if self._used is None else jnp.where(address.column < self._used, values, 0)
            )

        if not current_hardware().fuses_reductions:
            return stored(lambda: masked(to_exponential(address.word(Purpose.WEIGHT))))
        # A GPU interleaves four arrays for less than it repeats their hash.
        groups = lax.iota(jnp.uint32, ceil_div(self.size, 4))
        words = address._replace(column=groups).words(Purpose.WEIGHT)
        values = stored(
            lambda: jnp.stack([*map(to_exponential, words)], -1).reshape(len(noise), -1)
        )
        return masked(values[:, : self.size])

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        draws = self.unnormalised(noise).astype(dtype)
        return draws * (self._num_units / draws.sum(1, keepdims=True))

    def _by_unit(self, noise: Noise, dtype: DTypeLike) -> Array:
        groups = lax.iota(jnp.int32, ceil_div(self.size, 4))[:, None]

        def draw() -> list[Array]:
            words = enumerate(Address(noise.stream, noise.lanes, groups).words(Purpose.WEIGHT))
            return [
                jnp.where(4 * groups + j < self._num_units, to_exponential(w), 0) for j, w in words
            ]

        return jnp.stack(stored_lanes(draw), 1).reshape(-1, len(noise))

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        if not hardware.stops_early:
            return tight_capacity(self.size, num_resamples)
        steps = (8, 2**16, 2**20) if num_terms == 1 else (8, 64, 2**8, 2**10, 2**16, 2**20)
        return roomy_capacity(self.size, steps)

    def _takes_small_steps(self, num_terms: int) -> bool:
        return self._stops_early and num_terms == 1

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        return hardware.tile_for(num_terms) // min(self.size + num_terms, 512)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        sums = sums_over_lanes(partial(exponential_lanes, noise), len(noise), terms, hardware, self)
        total = jnp.full_like(sums[:, -1], self._num_units)
        return sums[:, :-1] * (total[:, None] / sums[:, -1:]), total

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        passed = np.append(0, levels[:-1])
        chances = (levels - passed) / np.where(passed < 1, 1 - passed, 1)
        # Counting the rarer side keeps a level such as 0.999999 exact in float32.
        return np.minimum(chances, 1 - chances).astype(np.float32), chances <= 0.5

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """The two ranks are the same here.

        The running sums of the weights are sorted uniform draws, one fewer than the units, and a
        quantile's rank is how many of them lie below its level.
        """

        def advance(rank: Array, level: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            column, chance, is_rarer = level
            rest = (self._num_units - 1 - rank).astype(jnp.int32)
            rarer = binomial_at(Address(noise.stream, noise.lanes, column), rest, chance)
            return (rank + jnp.where(is_rarer, rarer, rest - rarer),) * 2

        columns = lax.iota(jnp.uint32, len(law[0]))
        return (scan(advance, jnp.zeros(len(noise), jnp.int32), (columns, *law))[1].T,) * 2


def sums_over_lanes(
    weights_of: Callable[[Array], list[Array]],
    num_resamples: int,
    terms: Array,
    hardware: Hardware,
    scheme: Scheme,
    start: Count = 0,
) -> Array:
    """Weighted sums of the columns of ``terms``, and last the sums of the weights.

    ``weights_of(groups)`` gives four lanes of shape (groups, resamples). Lane ``j`` of group
    ``g`` weighs row ``4 * g + j``. Only the scheme's units from ``start`` on count.
    """
    num_terms, small_steps = terms.shape[1], scheme._takes_small_steps(terms.shape[1])
    most = (
        SLAB // num_resamples
        if small_steps
        else hardware.tile_for(num_terms) // (4 * num_resamples)
    )
    blocks, length = scheme._blocks(
        min(most, hardware.longest_sum // 4),
        least=min(scheme.size // 4, 512) if scheme.size > 64 else 64,
    )

    folds = 1 < num_terms <= hardware.fused_terms
    length = _FOLD * ceil_div(length, _FOLD) if folds else length

    def draw_and_table(groups: Array) -> tuple[Callable[[], list[Array]], Array]:
        rows = 4 * groups[None] + lax.iota(jnp.int32, 4)[:, None]
        present = ((rows >= start) & (rows < scheme._num_units))[..., None]
        own = jnp.where(present, terms.at[rows].get(mode="clip"), 0)
        table = jnp.concatenate([own, present.astype(terms.dtype)], axis=-1)
        return partial(weights_of, groups.astype(jnp.uint32)), table

    def block(number: Array) -> Array:
        first = (number * length).astype(jnp.int32)
        if folds:
            run = lax.iota(jnp.int32, length // _FOLD)
            return _folded_sums([draw_and_table(first + i * len(run) + run) for i in range(_FOLD)])
        draw, table = draw_and_table(first + lax.iota(jnp.int32, length))
        if small_steps:
            return _products(draw, table)
        return _fused_sums(draw, table, hardware) if num_terms == 1 else _stored_sums(draw, table)

    if small_steps:
        like = jnp.zeros((length, num_resamples), jnp.result_type(terms.dtype, 1j))
        sums = sum_slabs(block, blocks, scheme.size // (4 * length), like)
        return jnp.stack([sums.real, sums.imag], axis=1)
    like = jnp.zeros((num_terms + 1, num_resamples), terms.dtype)
    return sum_blocks(block, blocks, like, few=scheme.size <= 2**10 * length).T


def _products(draw: Callable[[], list[Array]], table: Array) -> Array:
    lanes = [lane.astype(table.dtype) for lane in draw()]
    # One complex output keeps both sums in one fusion, so each counter is hashed once.
    return lax.complex(*(add_up(lanes[j] * table[j, :, k, None] for j in range(4)) for k in (0, 1)))


def _fused_sums(draw: Callable[[], list[Array]], table: Array, hardware: Hardware) -> Array:
    products = partial(_products, draw, table)
    sums = products().sum(0) if hardware.fuses_reductions else _add_rows(stored(products))
    return jnp.stack([sums.real, sums.imag])


def _folded_sums(parts: list[tuple[Callable[[], list[Array]], Array]]) -> Array:
    """A GPU fuses only one reduction with a hash. So each thread first adds up several hashes."""
    terms = [(lane, table[j]) for draw, table in parts for j, lane in enumerate(draw())]
    columns = range(parts[0][1].shape[-1])
    folded = stored(lambda: [add_up(w * rows[:, k, None] for w, rows in terms) for k in columns])
    return jnp.stack([column.sum(0) for column in folded])


def _add_rows(rows: Array) -> Array:
    """A CPU adds complex slices several times faster than it reduces a complex array."""
    slices = min(len(rows), 16)
    step = len(rows) // slices
    folded = stored(lambda: add_up(rows[i * step : (i + 1) * step] for i in range(slices)))
    return folded.sum(0) + rows[slices * step :].sum(0)


def _stored_sums(draw: Callable[[], list[Array]], table: Array) -> Array:
    lanes = stored_lanes(draw)
    return add_up(matmul(table[j].T, lanes[j].astype(table.dtype)) for j in range(4))
