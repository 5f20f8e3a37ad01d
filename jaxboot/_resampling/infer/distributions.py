"""The normal law and Student's, on the host or inside a trace."""

import math
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxboot._core.types import AnyArray, namespace


def normal_cdf(z: AnyArray) -> AnyArray:
    if namespace(z) is jnp:
        return special.ndtr(z)
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


def normal_quantile(p: AnyArray) -> AnyArray:
    if namespace(p) is jnp:
        return special.ndtri(p)
    return np.vectorize(NormalDist().inv_cdf, otypes=[float])(p)


def _bend(y: AnyArray, freedom: AnyArray) -> AnyArray:
    """Hill (1970): with y = (freedom - 1/2) log(1 + t**2 / freedom), sqrt(y) times this is normal.

    That is within 3% from 1.5 degrees of freedom on.
    """
    b = 48 * (freedom - 0.5) ** 2
    return 1 + (y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + b)) / b


def student_tail(t: AnyArray, freedom: AnyArray) -> AnyArray:
    """The chance of a value beyond ``abs(t)``, on one side."""
    xp = namespace(t, freedom)
    y = (freedom - 0.5) * xp.log1p(xp.minimum(abs(t), 1e9) ** 2 / freedom)
    return normal_cdf(-xp.sqrt(y) * _bend(y, freedom))


def t_over_z(z: AnyArray, freedom: AnyArray) -> AnyArray:
    """Student's quantile over the normal one, at the level whose normal score is ``z``."""
    xp = namespace(z, freedom)
    depth = xp.maximum(abs(z), 1e-3)
    y = depth * depth
    for _ in range(3):
        y = (depth / _bend(y, freedom)) ** 2
    t = xp.sqrt(freedom * xp.expm1(y / (freedom - 0.5)))
    cauchy = 1 / xp.tan(np.pi * normal_cdf(-depth))
    return xp.where(freedom < 1.25, cauchy, t) / depth
