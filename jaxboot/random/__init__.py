"""Fast samplers on a counter-based generator that XLA fuses."""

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
