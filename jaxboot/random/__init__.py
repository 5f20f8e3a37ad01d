"""Fast samplers on a counter-based generator that XLA fuses."""

from jaxboot.random._samplers import beta, binomial, exponential, gamma, normal, uniform
from jaxboot.random._threefry import threefry4x32

__all__ = ["beta", "binomial", "exponential", "gamma", "normal", "threefry4x32", "uniform"]
