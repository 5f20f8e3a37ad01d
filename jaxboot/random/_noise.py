"""The random numbers that a scheme, a move or a policy draws from."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.types import AnyArray, Count, Shape, as_float
from jaxboot.random._gamma import gamma_at
from jaxboot.random._threefry import Address, Purpose, substream
from jaxboot.random._words import to_exponential, to_index, to_normal, to_uniform

Request = tuple[str, int, Shape]  # a law, how many numbers were drawn before, and a shape


def index_below(bound: Count, largest: int, stream: AnyArray, rows: Array, columns: Array) -> Array:
    """A uniform index for each row and column, which broadcast together."""
    address = Address(stream, rows, columns)
    return to_index(address.word(Purpose.INDEX), address.word(Purpose.INDEX, 1), bound, largest)


class Noise:
    """Random numbers for a batch of resamples, chains or decisions: its ``len(noise)`` lanes.

    Every shape includes the axis of lanes. That is the first axis for a ``Scheme``, and the last
    for a ``Move`` or a ``Policy``. Each call gives new numbers, and a lane's numbers do not
    depend on the rest of its batch.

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
        # It holds draws that were made beforehand, and notes any other request.
        self._ahead = {} if ahead is None else ahead
        # Which rows the axis before the lanes stands for, and of how many in all.
        self.stream, self.lanes, self._rows = stream, lanes, rows
        self._first, self._step, self._spared, self._used = first, step, spared, 0

    def __len__(self) -> int:
        return len(self.lanes)

    def address(self, shape: Shape) -> Address:
        """Where the next draws lie in the hash. Its columns count along the first axis fastest."""
        sides = shape[1:] if self._first else shape[:-1]
        if not shape or shape[0 if self._first else -1] not in (1, len(self)):
            axis = "first" if self._first else "last"
            raise ValueError(
                f"The {axis} axis of {shape} must have len(noise) = {len(self)} lanes."
            )
        if self._rows is not None and sides[-1:] == self._rows[0].shape[:1]:
            return self._of_rows(sides[:-1], *self._rows)
        start, size = self._used, math.prod(sides)
        self._used += size
        columns = (start + lax.iota(jnp.uint32, size)).reshape(sides[::-1]).T
        if self._spared is not None and self._used > self._spared:
            columns += columns >= self._spared
        if self._first:
            return Address(self.stream, self.lanes.reshape(-1, *[1] * len(sides)), columns[None])
        return Address(self.stream, self.lanes, columns[..., None])

    def _of_rows(self, leading: Shape, rows: Array, total: int) -> Address:
        start, size = self._used, math.prod(leading)
        self._used += size * total
        within = (start + lax.iota(jnp.uint32, size)).reshape(leading[::-1]).T[..., None, None]
        return Address(self.stream, self.lanes, within + size * rows.astype(jnp.uint32))

    def uniform(self, shape: Shape) -> Array:
        """On (0, 1)."""
        return self._simple("uniform", shape)

    def normal(self, shape: Shape) -> Array:
        """With mean 0 and standard deviation 1."""
        return self._simple("normal", shape)

    def exponential(self, shape: Shape) -> Array:
        """With mean 1."""
        return self._simple("exponential", shape)

    def gamma(self, a: Array) -> Array:
        """With scale 1, and the shape parameters ``a``, whose axis of lanes may have length 1."""
        a = as_float(jnp.asarray(a))
        return gamma_at(self._whole_address(a.shape), a)

    def integers(self, bound: Count, shape: Shape) -> Array:
        """Uniform from 0 up to but not including ``bound``."""
        address, largest = self._whole_address(shape), bound if isinstance(bound, int) else 2**31
        return stored(lambda: index_below(bound, largest, *address))

    def answer(self, request: Request) -> Array:
        """What an earlier noise of this batch would have drawn at that point."""
        law, self._used, shape = request
        return self._simple(law, shape)

    def _simple(self, law: str, shape: Shape) -> Array:
        request, address = (law, self._used, tuple(shape)), self.address(shape)
        if (drawn := self._ahead.setdefault(request, None)) is not None:
            return drawn
        word, other, *_ = address.words(Purpose.NORMAL, 0 if self._step is None else self._step)
        if law == "normal":
            return to_normal(word, other)
        return to_uniform(word) if law == "uniform" else to_exponential(word)

    def _whole_address(self, shape: Shape) -> Address:
        """For laws that leave no word of the counter free to hold the step."""
        stream = self.stream if self._step is None else substream(self.stream, self._step)
        return self.address(shape)._replace(stream=stream)
