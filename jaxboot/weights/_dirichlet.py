"""The Bayesian bootstrap: independent Exp(1) weights, normalised."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.hardware import Hardware, matmul, stored
from jaxboot._core.tiles import add_up, ceil_div, even_split, sum_blocks
from jaxboot._core.types import Count
from jaxboot.random import Address, Noise, Purpose, binomial_at, to_exponential
from jaxboot.weights._scheme import Scheme, stored_lanes


class Dirichlet(Scheme):
    plain = smooth = draws_ranks = True

    def unnormalised(self, noise: Noise) -> Array:
        address = noise.address((len(noise), self.size))
        return stored(lambda: to_exponential(address.word(Purpose.WEIGHT)))

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        draws = self.unnormalised(noise).astype(dtype)
        return draws * (self.size / draws.sum(1, keepdims=True))

    def resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        return hardware.tile_for(num_terms) // min(self.size + num_terms, 512)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        def weights_of(groups: Array) -> list[Array]:
            words = Address(noise.stream, noise.lanes, groups[:, None]).words(Purpose.WEIGHT)
            return list(map(to_exponential, words))

        sums = sums_over_lanes(weights_of, len(noise), terms, hardware)
        return sums[:, :-1] * (self.size / sums[:, -1:]), jnp.full_like(sums[:, -1], self.size)

    def quantile_ranks(self, noise: Noise, levels: tuple[float, ...]) -> tuple[Array, Array]:
        """The ranks on either side of each rising level; here they are the same rank.

        The running sums of the weights are ``size - 1`` sorted uniform draws, and a quantile's
        rank is how many of them lie below its level.
        """
        ranks, rank, passed = [], jnp.zeros(len(noise), jnp.int32), 0.0
        for column, level in enumerate(levels):
            # Counting the rarer side keeps a level such as 0.999999 exact in float32.
            chance, rest = (level - passed) / (1 - passed), self.size - 1 - rank
            address = Address(noise.stream, noise.lanes, column)
            rarer = binomial_at(address, rest, jnp.float32(min(chance, 1 - chance)))
            rank += rarer if chance <= 0.5 else rest - rarer
            ranks.append(rank)
            passed = level
        return (jnp.stack(ranks, axis=1),) * 2


def sums_over_lanes(
    weights_of: Callable[[Array], list[Array]],
    num_resamples: int,
    terms: Array,
    hardware: Hardware,
    span: tuple[Count, Count] | None = None,
) -> Array:
    """Weighted sums of the columns of ``terms``, and last the sums of the weights.

    ``weights_of(groups)`` gives four lanes of shape (groups, resamples). Lane ``j`` of group
    ``g`` weighs row ``4 * g + j``. Only the rows from ``span[0]`` up to ``span[1]`` count.
    """
    size, num_terms = terms.shape
    start, stop = (0, size) if span is None else span
    most_groups = min(
        hardware.tile_for(num_terms) // (4 * num_resamples), hardware.longest_sum // 4
    )
    blocks, length = even_split(ceil_div(size, 4), most_groups)

    def block(number: Array) -> Array:
        groups = number * length + lax.iota(jnp.int32, length)
        rows = 4 * groups[None] + lax.iota(jnp.int32, 4)[:, None]
        present = ((rows >= start) & (rows < stop)).astype(terms.dtype)[..., None]
        table = jnp.concatenate([terms.at[rows].get(mode="clip") * present, present], axis=-1)
        draw = partial(weights_of, groups.astype(jnp.uint32))
        return _fused_sums(draw, table, hardware) if num_terms == 1 else _stored_sums(draw, table)

    return sum_blocks(block, blocks, jnp.zeros((num_terms + 1, num_resamples), terms.dtype)).T


def _fused_sums(draw: Callable[[], list[Array]], table: Array, hardware: Hardware) -> Array:
    def products() -> Array:
        lanes = [lane.astype(table.dtype) for lane in draw()]
        # One complex output keeps both sums in one fusion, so each counter is hashed once.
        return lax.complex(
            *(add_up(lanes[j] * table[j, :, k, None] for j in range(4)) for k in (0, 1))
        )

    sums = products().sum(0) if hardware.fuses_reductions else _add_rows(stored(products))
    return jnp.stack([sums.real, sums.imag])


def _add_rows(rows: Array) -> Array:
    """A CPU adds complex slices several times faster than it reduces a complex array."""
    slices = min(len(rows), 16)
    step = len(rows) // slices
    folded = stored(lambda: add_up(rows[i * step : (i + 1) * step] for i in range(slices)))
    return folded.sum(0) + rows[slices * step :].sum(0)


def _stored_sums(draw: Callable[[], list[Array]], table: Array) -> Array:
    lanes = stored_lanes(draw)
    return add_up(matmul(table[j].T, lanes[j].astype(table.dtype)) for j in range(4))
