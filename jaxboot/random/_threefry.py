"""The counter-based generator: four random words for any address, with no state."""

import functools
import operator
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import NUMPY, current_hardware
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, Count, is_traced

Key = Any  # a typed key of any implementation, a raw uint32 key, or an integer seed

_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_JAXS_ROTATIONS = [(bits,) for bits in (13, 15, 26, 6, 17, 29, 16, 24)]
_WORD = 2**32 - 1
_PARITY = np.uint32(0x1BD11BDA)


@partial(jax.jit, static_argnames="rounds", inline=True)
def threefry4x32(key: Any, counter: Sequence[Any], rounds: int = 12) -> list[Array]:
    """Threefry (Salmon et al., 2011), unrolled so that XLA fuses it with its consumer.

    Args:
        key: Four uint32 words, or arrays of them.
        counter: Four uint32 arrays that broadcast together.
        rounds: 12 is the fewest for which the authors found no statistical flaw.

    >>> import numpy as np
    >>> zeros = np.zeros(4, np.uint32)
    >>> hex(threefry4x32(zeros, zeros, rounds=20)[0])
    '0x9c6ca96a'
    """
    schedule = [key[0], key[1], key[2], key[3], key[0] ^ key[1] ^ key[2] ^ key[3] ^ _PARITY]
    rank = max(map(jnp.ndim, counter))
    schedule = [lax.broadcast_to_rank(word, rank) if jnp.ndim(word) else word for word in schedule]
    x = list(jnp.broadcast_arrays(*(counter[i] + schedule[i] for i in range(4))))
    for r in range(rounds):
        pairs = ((0, 1), (2, 3)) if r % 2 == 0 else ((0, 3), (2, 1))
        for (a, b), bits in zip(pairs, _ROTATIONS[r % 8], strict=True):
            x[a] = lax.add(x[a], x[b])
            high = lax.shift_left(x[b], np.uint32(bits))
            low = lax.shift_right_logical(x[b], np.uint32(32 - bits))
            x[b] = lax.bitwise_xor(lax.bitwise_or(high, low), x[a])
        if r % 4 == 3:
            step = r // 4 + 1
            x = [lax.add(x[i], schedule[(step + i) % 5]) for i in range(4)]
            x[3] = lax.add(x[3], np.uint32(step))
    return x


class Purpose(IntEnum):
    """Part of every address, so that two kinds of draw from one key share no words."""

    WEIGHT = 0
    INDEX = 1
    SIMPLE = 2
    GAMMA = 3
    BOOST = 4
    BINOMIAL = 5
    NORMAL = 6
    CHOICE = 7
    SUBSTREAM = 8
    IDENTITY = 9
    COUNT = 10
    TOP_UP = 11


class Address(NamedTuple):
    """Where in a key's stream an array of draws lies. ``row`` and ``column`` broadcast."""

    stream: AnyArray
    row: Count
    column: Count = 0

    def words(self, purpose: Purpose, attempt: Count = 0) -> list[Array]:
        if current_hardware() is NUMPY:
            return self.words_on_host(purpose, attempt)
        counter = [
            jnp.asarray(w, jnp.uint32) for w in (self.row, self.column, attempt, int(purpose))
        ]
        rank = max(word.ndim for word in counter)
        return threefry4x32(self.stream, [lax.broadcast_to_rank(word, rank) for word in counter])

    def words_on_host(self, purpose: Purpose, attempt: int = 0) -> list[Any]:
        """The same words from NumPy, for an array too small to be worth a compilation."""
        counter = np.broadcast_arrays(self.row, self.column, attempt, int(purpose))
        shape, key = counter[0].shape, self.stream.tolist()
        if counter[0].size == 1:  # Python's integers are quicker than arrays of one
            words = _threefry_on_host(key, [int(x.item()) for x in counter], _ROTATIONS, 12)
            return [np.full(shape, word, np.uint32) for word in words]
        arrays: list[Any] = [word.astype(np.uint32) for word in counter]
        return _threefry_on_host(key, arrays, _ROTATIONS, 12)

    def word(self, purpose: Purpose, shift: int = 0, attempt: Count = 0) -> Array:
        """One word a column, where columns ``4 * g`` to ``4 * g + 3`` share the hash of ``g``.

        This repeats each hash four times, yet is several times faster on a CPU than interleaving
        four arrays. ``shift`` moves on to a later word of the same hash.
        """
        a, b, c, d = self._replace(column=self.column >> 2).words(purpose, attempt)
        lane = jnp.broadcast_to(self.column + shift, a.shape)
        odd, upper = lane & 1 == 1, lane & 2 == 2
        return jnp.where(upper, jnp.where(odd, d, c), jnp.where(odd, b, a))


def substream(stream: AnyArray, number: Count, branch: int = 0) -> AnyArray:
    """A stream that is independent of ``stream``, and of those with other numbers or branches."""
    if isinstance(stream, np.ndarray) and isinstance(number, int):
        counter = number, branch, 0, Purpose.SUBSTREAM.value
        return np.array(_threefry_on_host(stream.tolist(), counter, _ROTATIONS, 12), np.uint32)
    return jnp.stack(Address(stream, number, branch).words(Purpose.SUBSTREAM))


def as_argument(key: Key) -> Any:
    """A key as a jitted function can take it, to call ``as_key`` on. That is faster there."""
    if not isinstance(key, int | np.integer) or isinstance(key, bool):
        return as_key(key)
    if not -(2**63) <= int(key) < 2**64:
        raise ValueError(f"A seed must fit in 64 bits, but key is {key}.")
    # jax.random.key would silently drop the upper half of the seed.
    return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)


def as_key(key: Key) -> Array:
    """A single typed JAX key."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        key = as_argument(key)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape:
                raise ValueError(f"key must be one key, not {key.shape} keys. Use jax.vmap.")
            return key  # type: ignore[return-value]
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):
            impl = "threefry2x32" if key.shape == (2,) else "rbg"
            return jax.random.wrap_key_data(jnp.asarray(key), impl=impl)
        if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            in_jax = isinstance(key, jax.Array)
            return jax.random.key(key, impl="threefry2x32") if in_jax else as_key(int(key))
    raise TypeError(
        "key, the first argument, must be a JAX key such as jax.random.key(0) or an integer seed, "
        f"not {type(key).__name__}."
    )


def stream_of(key: Key) -> AnyArray:
    """The four words that key the hash. A concrete key gives them with nothing to compile."""
    key = as_argument(key)
    if is_traced(key) or getattr(key, "committed", False) or not jax.threefry_partitionable.value:
        return _scramble(key)
    words = key if isinstance(key, np.ndarray) else jax.random.key_data(key)
    if is_traced(words):  # inside jit, even a concrete key's are
        return _scramble(key)
    return np.array(_scramble_on_host(*np.ravel(np.asarray(words)).tolist()), np.uint32)


def _threefry_on_host(
    key: Sequence[int], counter: Sequence[int], rotations: Sequence[Sequence[int]], rounds: int
) -> list[int]:
    """One block of two or four words, in Python's integers."""
    size, schedule = len(key), [*key, functools.reduce(operator.xor, key, int(_PARITY))]
    x = [word + key[i] & _WORD for i, word in enumerate(counter)]
    for r in range(rounds):
        pairs = ((0, 1), (2, 3)) if r % 2 == 0 or size == 2 else ((0, 3), (2, 1))
        for (a, b), bits in zip(pairs, rotations[r % 8], strict=False):
            x[a] = x[a] + x[b] & _WORD
            x[b] = (x[b] << bits & _WORD | x[b] >> 32 - bits) ^ x[a]
        if r % 4 == 3:
            step = r // 4 + 1
            x[-1] += step
            x = [word + schedule[(step + i) % (size + 1)] & _WORD for i, word in enumerate(x)]
    return x


@functools.lru_cache(256)
def _scramble_on_host(*words: int) -> tuple[int, ...]:
    """What ``_scramble`` gives."""
    mixed = [*words, *words][:2]
    for word in words[2:]:
        mixed = _threefry_on_host(mixed, (0, word), _JAXS_ROTATIONS, 20)
    return tuple(
        operator.xor(*_threefry_on_host(mixed, (0, i), _JAXS_ROTATIONS, 20)) for i in range(4)
    )


@kernel()
def _scramble(key: Array) -> Array:
    # Seeds 0 and 1 differ in one bit; twelve rounds are vouched for only with unrelated keys.
    words = jax.random.key_data(as_key(key)).astype(jnp.uint32).ravel()
    mixed = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl="threefry2x32")
    for word in words[2:]:
        mixed = jax.random.fold_in(mixed, word)
    return jax.random.bits(mixed, (4,), jnp.uint32)
