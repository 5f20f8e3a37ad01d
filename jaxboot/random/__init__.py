"""Fast samplers on a counter-based generator that XLA fuses.

Every draw is a hash of a key and of the draw's *address*, so there is no state, and any draw can be
made again on its own. ``_threefry`` holds the hash, ``_words`` turns its 32-bit words into simple
laws, and ``_gamma`` and ``_binomial`` sample by rejection. ``_samplers`` and ``Noise`` are the
public faces.
"""

from jaxboot.random._binomial import binomial_at, multinomial_at, share_of_trials
from jaxboot.random._gamma import (
    beta_at,
    dirichlet_at,
    first_share,
    gamma_at,
    log_boost,
    unboosted_gamma,
)
from jaxboot.random._noise import Noise, index_below
from jaxboot.random._samplers import beta, binomial, exponential, gamma, normal, uniform
from jaxboot.random._threefry import (
    Address,
    Key,
    Purpose,
    as_argument,
    as_key,
    stream_of,
    substream,
    threefry4x32,
)
from jaxboot.random._words import (
    ONE_WORD_BOUND,
    to_exponential,
    to_index,
    to_normal,
    to_poisson,
    to_uniform,
)

__all__ = ["Noise", "beta", "binomial", "exponential", "gamma", "normal", "threefry4x32", "uniform"]
