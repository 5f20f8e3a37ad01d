"""Random numbers for a bootstrap's weights, Metropolis proposals and bandits' choices.

A ``Scheme`` makes the weights, a ``Move`` the proposals and a ``Policy`` the choices, each from a
``Noise``. Each number is a hash of a *stream*, which is the four words of a key, and of an
``Address``, which is a row and a column. Here the row is a *lane*: the number of one resample,
chain or decision. The column counts the numbers that each lane has drawn so far. So a lane draws
the same numbers in any batch.

An address gives four random 32-bit *words* for each ``Purpose``, which keeps kinds of draw apart,
and those words are turned into draws.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.types import AnyArray, Count, Shape, as_float
from jaxboot.random._gamma import gamma_at
from jaxboot.random._threefry import Address, Purpose, substream
from jaxboot.random._words import to_exponential, to_index, to_normal, to_uniform

# A call for draws: the name of their law, how many columns were used before it, and their shape.
Request = tuple[str, int, Shape]


def index_below(bound: Count, largest: int, stream: AnyArray, rows: Array, columns: Array) -> Array:
    """Draw a uniform integer below ``bound`` for each row and column, which broadcast together.

    ``bound`` may be traced, and ``largest`` is a Python integer that it does not exceed. The
    classical and block bootstraps pick their rows with this. The ``spare`` word adds bits, so that
    a large bound favours no index.
    """
    address = Address(stream, rows, columns)
    word = address.word(Purpose.INDEX)
    spare = address.word(Purpose.INDEX, shift=1)
    return to_index(word, spare, bound, largest)


def _numbered_from(start: int, shape: Shape) -> Array:
    """Number the entries of an array of this shape from ``start``, along the first axis fastest.

    These are the columns of one lane's draws, so that each entry hashes to a number of its own.
    """
    return (start + lax.iota(jnp.uint32, math.prod(shape))).reshape(shape[::-1]).T


class Noise:
    """Random numbers for a batch of resamples, chains or decisions: its ``len(noise)`` lanes.

    Every shape includes the axis of lanes. That is the first axis for a ``Scheme``, and the last
    for a ``Move`` or a ``Policy``. Each call gives new numbers, and a lane's numbers do not
    depend on the rest of its batch.

    Args:
        stream: The four uint32 words that key the hash.
        lanes: The number of each resample, chain or decision in the batch.
        first: Whether the axis of lanes is the first, and not the last.
        step: The number of a Metropolis step. Each step has its own random numbers.
        spared: A column to pass over, because the caller draws from it directly.
        ahead: Draws that were made beforehand, by request. Any other request for uniform, normal
            or exponential draws is entered with None, so that the caller can learn what to make.
        rows: For draws of only some rows of a table, such as the candidates among all arms: their
            numbers, and how many rows there are in all. They lie on the axis before the lanes,
            and each gets the numbers that it would get in the whole table.

    >>> noise = jb.random.Noise(np.zeros(4, np.uint32), lanes=np.arange(50_000))
    >>> noise.gamma(np.array([[2.0], [5.0]])).mean(1).round(1)
    Array([2., 5.], dtype=float32)
    """

    def __init__(
        self,
        stream: AnyArray,
        lanes: Array,
        *,
        first: bool = False,
        step: Count = None,
        spared: int | None = None,
        ahead: dict[Request, Array | None] | None = None,
        rows: tuple[Array, int] | None = None,
    ) -> None:
        self.stream = stream
        self.lanes = lanes
        self._first = first
        self._step = step
        self._spared = spared
        self._ahead = {} if ahead is None else ahead
        self._rows = rows
        self._num_used = 0  # how many columns have been handed out

    def __len__(self) -> int:
        """Return the number of lanes, which every shape that is drawn must include."""
        return len(self.lanes)

    def address(self, shape: Shape) -> Address:
        """Reserve the next columns for draws of this shape, and return where they lie in the hash.

        The address's row and column broadcast to the shape. Columns count along the first axis
        fastest. The methods below hash it, and so may a caller with a sampler of its own.
        """
        lane_axis = 0 if self._first else -1
        if not shape or shape[lane_axis] not in (1, len(self)):
            axis = "first" if self._first else "last"
            raise ValueError(
                f"The {axis} axis of {shape} must have len(noise) = {len(self)} lanes."
            )
        per_lane = shape[1:] if self._first else shape[:-1]
        if self._rows is not None:
            rows, total = self._rows
            # A shape whose axis before the lanes has one entry for each row is drawn by row.
            if per_lane[-1:] == rows.shape[:1]:
                return self._address_of_rows(per_lane[:-1], rows, total)
        columns = _numbered_from(self._num_used, per_lane)
        self._num_used += math.prod(per_lane)
        if self._spared is not None and self._num_used > self._spared:
            columns += columns >= self._spared  # those from the spared column on move up by one
        if self._first:
            lanes = self.lanes.reshape((-1,) + (1,) * len(per_lane))
            return Address(self.stream, lanes, columns[None])
        return Address(self.stream, self.lanes, columns[..., None])

    def _address_of_rows(self, per_row: Shape, rows: Array, total: int) -> Address:
        """Reserve columns for all ``total`` rows of a table, and address just the given ones.

        Each row draws an array of the shape ``per_row``, and the draws are (*per_row, rows, lanes).
        So a bandit's arm gets the same draw whichever other arms are candidates.
        """
        size = math.prod(per_row)
        of_first_row = _numbered_from(self._num_used, per_row)[..., None, None]
        self._num_used += size * total
        return Address(self.stream, self.lanes, of_first_row + size * rows.astype(jnp.uint32))

    def uniform(self, shape: Shape) -> Array:
        """Draw uniform numbers on (0, 1), which are never either end."""
        return self._simple("uniform", shape)

    def normal(self, shape: Shape) -> Array:
        """Draw normal numbers with mean 0 and standard deviation 1."""
        return self._simple("normal", shape)

    def exponential(self, shape: Shape) -> Array:
        """Draw exponential numbers with mean 1."""
        return self._simple("exponential", shape)

    def gamma(self, a: Array) -> Array:
        """Draw Gamma(``a``) with scale 1. The axis of lanes of ``a`` may have length 1."""
        a = as_float(jnp.asarray(a))
        return gamma_at(self._address_in_own_stream(a.shape), a)

    def integers(self, bound: Count, shape: Shape) -> Array:
        """Draw uniform integers from 0 up to but not including ``bound``."""
        address = self._address_in_own_stream(shape)
        # Any other bound may be traced, so it gets the arithmetic that serves the largest int32.
        largest = bound if isinstance(bound, int) else 2**31
        # The draws are written to memory, so that XLA does not repeat the hash in each consumer.
        return stored(lambda: index_below(bound, largest, *address))

    def answer(self, request: Request) -> Array:
        """Make the draws for a request that another ``Noise`` entered in its ``ahead``.

        This goes back or forward to the column at which the request was made. The Metropolis
        sampler uses it to draw a step's numbers before its moves ask for them, which lets a GPU
        draw those of many steps at once.
        """
        law, self._num_used, shape = request
        return self._simple(law, shape)

    def _simple(self, law: str, shape: Shape) -> Array:
        """Draw uniforms, normals or exponentials, unless they were made beforehand in ``_ahead``.

        A new request is entered there, so that the Metropolis sampler learns what to draw ahead.
        """
        request = law, self._num_used, tuple(shape)
        address = self.address(shape)  # the columns are used up in either case
        drawn = self._ahead.setdefault(request, None)
        if drawn is not None:
            return drawn
        # The hash takes the number of an attempt, for rejection samplers. These laws reject
        # nothing, so that number can be the step. They have columns of their own, and so can share
        # one purpose.
        words = address.words(Purpose.NORMAL, 0 if self._step is None else self._step)
        if law == "normal":
            return to_normal(words[0], words[1])
        if law == "uniform":
            return to_uniform(words[0])
        return to_exponential(words[0])

    def _address_in_own_stream(self, shape: Shape) -> Address:
        """Return the next address, in a separate stream for this step if there is a step.

        Each Metropolis step needs new numbers. ``_simple`` passes the step to the hash as the
        number of the attempt, which the gamma and integer samplers do not let a caller set.
        """
        stream = self.stream if self._step is None else substream(self.stream, self._step)
        return self.address(shape)._replace(stream=stream)
