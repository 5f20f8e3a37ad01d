"""The counter-based generator: four random words for any address, with no state.

The generator is the Threefry-4x32 hash (Salmon et al., 2011), and a *word* is a uint32. The hash's
key is a *stream*: four words that are made from the user's key. Its counter is (row, column,
attempt, purpose). An ``Address`` holds the stream, the row and the column. So any draw can be made
on its own, in any order and on any device, and comes out the same.

The hash is also written for the *host*, in Python and NumPy, where it needs no compilation. Both
forms give the same words. Saved files depend on those words, so they must never change.
"""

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

# The paper's rotations, in bits, for each of eight rounds and each pair of words.
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_ROUNDS = 12  # as in ``threefry4x32``
# JAX's own generator is Threefry-2x32, which has one pair of words.
_JAX_ROTATIONS = ((13,), (15,), (26,), (6,), (17,), (29,), (16,), (24,))
_JAX_ROUNDS = 20
_WORD_MASK = 2**32 - 1
_PARITY = np.uint32(0x1BD11BDA)  # the paper's constant for the last word of the key schedule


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
        # A round mixes two pairs of words: add, rotate left, and exclusive-or.
        pairs = ((0, 1), (2, 3)) if r % 2 == 0 else ((0, 3), (2, 1))
        for (a, b), bits in zip(pairs, _ROTATIONS[r % 8], strict=True):
            x[a] = lax.add(x[a], x[b])
            high = lax.shift_left(x[b], np.uint32(bits))
            low = lax.shift_right_logical(x[b], np.uint32(32 - bits))
            x[b] = lax.bitwise_xor(lax.bitwise_or(high, low), x[a])
        if r % 4 == 3:
            # After every fourth round the key is added in again, one word further on.
            injection = r // 4 + 1
            x = [lax.add(x[i], schedule[(injection + i) % 5]) for i in range(4)]
            x[3] = lax.add(x[3], np.uint32(injection))
    return x


class Purpose(IntEnum):
    """The last word of the hash's counter, which keeps different kinds of draw independent."""

    WEIGHT = 0  # the Bayesian bootstrap's Exp(1) weights
    INDEX = 1  # uniform integers, such as the rows that a resample picks
    SIMPLE = 2  # the public uniforms and exponentials, and a simulation's rewards
    GAMMA = 3  # the attempts of the gamma sampler
    BOOST = 4  # the factor that gives a gamma draw a shape under 1
    BINOMIAL = 5
    NORMAL = 6  # normals, and the uniforms and exponentials of a ``Noise``
    CHOICE = 7  # random decisions, such as which units a permutation treats
    SUBSTREAM = 8  # the words of a derived stream
    IDENTITY = 9  # weights that depend on an id alone
    COUNT = 10  # the Poisson counts from which a multinomial resample may start
    TOP_UP = 11  # the draws that bring those counts up to the size of the sample


class Address(NamedTuple):
    """Where in a key's stream an array of draws lies. ``row`` and ``column`` broadcast."""

    stream: AnyArray
    row: Count
    column: Count = 0

    def words(self, purpose: Purpose, attempt: Count = 0) -> list[Array]:
        """Return the hash's four words, each in the shape that the row and column broadcast to.

        Each ``attempt`` gives new words, as a rejection sampler needs.
        """
        if current_hardware() is NUMPY:  # a small untraced call is running JAX's code in NumPy
            return self.words_on_host(purpose, attempt)
        parts = self.row, self.column, attempt, int(purpose)
        counter = [jnp.asarray(part, jnp.uint32) for part in parts]
        rank = max(word.ndim for word in counter)
        return threefry4x32(self.stream, [lax.broadcast_to_rank(word, rank) for word in counter])

    def words_on_host(self, purpose: Purpose, attempt: int = 0) -> list[Any]:
        """Compute ``words`` in NumPy, for an array too small to be worth a compilation."""
        counter = np.broadcast_arrays(self.row, self.column, attempt, int(purpose))
        key = self.stream.tolist()
        if counter[0].size == 1:  # Python's integers are quicker than arrays of one
            words = _threefry_on_host(key, [int(x.item()) for x in counter], _ROTATIONS, _ROUNDS)
            return [np.full(counter[0].shape, word, np.uint32) for word in words]
        arrays: list[Any] = [word.astype(np.uint32) for word in counter]
        return _threefry_on_host(key, arrays, _ROTATIONS, _ROUNDS)

    def word(self, purpose: Purpose, shift: int = 0, attempt: Count = 0) -> Array:
        """Return one word an entry: column ``4 * g + i`` takes word ``i`` of the hash of ``g``.

        This repeats each hash four times, yet is several times faster on a CPU than interleaving
        four arrays. With a ``shift``, a column takes word ``(i + shift) % 4`` of the same hash. It
        serves draws that need only one word, such as a resample's weights. A shifted word gives an
        index its spare bits.
        """
        a, b, c, d = self._replace(column=self.column >> 2).words(purpose, attempt)
        place = jnp.broadcast_to(self.column + shift, a.shape)
        is_odd = (place & 1) == 1
        is_upper = (place & 2) == 2
        return jnp.where(is_upper, jnp.where(is_odd, d, c), jnp.where(is_odd, b, a))


def substream(stream: AnyArray, number: Count, branch: int = 0) -> AnyArray:
    """Derive a stream that is independent of ``stream``, and of other numbers and branches.

    Each of two samples that a bootstrap compares, or each step of a Metropolis chain, can then
    reuse the same rows and columns and still get its own numbers. ``branch`` keeps apart callers
    that might use the same ``number``.
    """
    if isinstance(stream, np.ndarray) and isinstance(number, int):
        counter = number, branch, 0, Purpose.SUBSTREAM.value
        return np.array(_threefry_on_host(stream.tolist(), counter, _ROTATIONS, _ROUNDS), np.uint32)
    return jnp.stack(Address(stream, number, branch).words(Purpose.SUBSTREAM))


def as_argument(key: Key) -> Any:
    """Return a key in a form that can be passed to a jitted function, which then calls ``as_key``.

    An integer seed becomes its two words in NumPy, high then low, since making a typed key of them
    is faster inside the function. Anything else becomes a typed key at once.
    """
    if not isinstance(key, int | np.integer) or isinstance(key, bool):
        return as_key(key)
    if not -(2**63) <= int(key) < 2**64:
        raise ValueError(f"A seed must fit in 64 bits, but key is {key}.")
    # jax.random.key would silently drop the upper half of the seed.
    return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)


def as_key(key: Key) -> Array:
    """Return one typed JAX key, from a typed key, a raw key of two or four words, or a seed.

    Users may pass any of those, but ``jax.random`` and NumPyro are handed the typed form.
    """
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        key = as_argument(key)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape:
                raise ValueError(f"key must be one key, not {key.shape} keys. Use jax.vmap.")
            return key  # type: ignore[return-value]
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):
            impl = "threefry2x32" if key.shape == (2,) else "rbg"
            # A copy, as JAX may read it after the call returns and the caller reuses the array.
            words = key.copy() if isinstance(key, np.ndarray) else key
            return jax.random.wrap_key_data(jnp.asarray(words), impl=impl)
        if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            if isinstance(key, jax.Array):
                return jax.random.key(key, impl="threefry2x32")
            return as_key(int(key))
    raise TypeError(
        "key, the first argument, must be a JAX key such as jax.random.key(0) or an integer seed, "
        f"not {type(key).__name__}."
    )


def stream_of(key: Key) -> AnyArray:
    """Turn a user's key into a stream: the four words that key the hash.

    A concrete key is scrambled on the host, with nothing to compile. JAX does it if the key is
    traced or committed to a device, or if JAX is set to make its random bits in another way than
    the host's copy. The bootstrap, the sampler and the bandits all begin their draws with this.
    """
    key = as_argument(key)
    if is_traced(key) or getattr(key, "committed", False) or not jax.threefry_partitionable.value:
        return _scramble(key)
    words = key if isinstance(key, np.ndarray) else jax.random.key_data(key)
    if is_traced(words):  # inside jit, even a concrete key's words are traced
        return _scramble(key)
    integers = np.ravel(np.asarray(words)).tolist()
    return np.array(_scramble_on_host(*integers), np.uint32)


def _threefry_on_host(
    key: Sequence[int], counter: Sequence[int], rotations: Sequence[Sequence[int]], rounds: int
) -> list[int]:
    """Hash a counter of two or four words with Threefry, under a key of as many.

    The counter's words are Python integers or NumPy arrays of uint32. Masks keep them to 32 bits.
    With four words this is the host's form of ``threefry4x32``, and with two that of JAX's own
    generator.
    """
    size = len(key)
    schedule = [*key, functools.reduce(operator.xor, key, int(_PARITY))]
    x = [(word + key[i]) & _WORD_MASK for i, word in enumerate(counter)]
    for r in range(rounds):
        pairs = ((0, 1), (2, 3)) if r % 2 == 0 or size == 2 else ((0, 3), (2, 1))
        # With two words a round has one rotation, so only the first pair is mixed.
        for (a, b), bits in zip(pairs, rotations[r % 8], strict=False):
            x[a] = (x[a] + x[b]) & _WORD_MASK
            x[b] = ((x[b] << bits) & _WORD_MASK) | (x[b] >> (32 - bits))  # rotate left
            x[b] ^= x[a]
        if r % 4 == 3:
            injection = r // 4 + 1
            x[-1] += injection
            x = [
                (word + schedule[(injection + i) % (size + 1)]) & _WORD_MASK
                for i, word in enumerate(x)
            ]
    return x


@functools.lru_cache(256)
def _scramble_on_host(*words: int) -> tuple[int, ...]:
    """Compute ``_scramble`` in Python, by the steps of JAX's ``fold_in`` and ``bits``.

    So a concrete key needs no compilation, and gives the same stream as it does under ``jit``.
    """
    key = [*words, *words][:2]  # a key of one word is repeated
    for word in words[2:]:
        key = _threefry_on_host(key, (0, word), _JAX_ROTATIONS, _JAX_ROUNDS)
    stream = []
    for i in range(4):
        first, second = _threefry_on_host(key, (0, i), _JAX_ROTATIONS, _JAX_ROUNDS)
        stream.append(first ^ second)
    return tuple(stream)


@kernel()
def _scramble(key: Array) -> Array:
    """Turn a key of any length into four well-mixed words, with JAX's own generator.

    They become the stream. Seeds 0 and 1 differ in one bit, and the hash's twelve rounds are
    vouched for only with unrelated keys.
    """
    words = jax.random.key_data(as_key(key)).astype(jnp.uint32).ravel()
    mixed = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl="threefry2x32")
    for word in words[2:]:
        mixed = jax.random.fold_in(mixed, word)
    return jax.random.bits(mixed, (4,), jnp.uint32)
