"""The normal law and Student's, on the host or inside a trace."""

import math
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxboot._core.types import AnyArray, Numbers, namespace

# Hill's formula is within 0.2% from these degrees of freedom on. Under them the tail is integrated.
_FEW_DF = 3
_NODES = (np.arange(32) + 0.5) / 32


def normal_cdf(z: AnyArray) -> AnyArray:
    if namespace(z) is jnp:
        return special.ndtr(z)
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


def normal_quantile(p: AnyArray) -> AnyArray:
    if namespace(p) is jnp:
        return special.ndtri(p)
    return np.vectorize(NormalDist().inv_cdf, otypes=[float])(p)


def _bend(y: AnyArray, df: AnyArray) -> AnyArray:
    """Hill (1970): with y = (df - 1/2) log(1 + t**2 / df), sqrt(y) times this is normal."""
    b = 48 * (df - 0.5) ** 2
    return 1 + (y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + b)) / b


def _sine_integral(angle: Numbers, df: AnyArray) -> AnyArray:
    """Integrate sin(x) ** (df - 1) from 0 to the angle, by the midpoint rule in x ** df.

    That is proportional to Student's tail beyond t = sqrt(df) / tan(angle).
    """
    xp = namespace(angle, df)
    x = xp.asarray(angle)[..., None] * _NODES ** (1 / df[..., None])
    return angle**df / df * (xp.sinc(x / np.pi) ** (df[..., None] - 1)).mean(-1)


def student_tail(t: AnyArray, df: Numbers) -> AnyArray:
    """Return the chance of a value beyond ``abs(t)``, on one side."""
    xp = namespace(t, df)
    df, t = xp.asarray(df), xp.minimum(abs(t), 1e9)
    y = (df - 0.5) * xp.log1p(t * t / df)
    # The bend is a short series, which would turn back far beyond the range of a float's tail.
    tail = normal_cdf(-xp.sqrt(y) * _bend(xp.minimum(y, 4 * df), df))
    if xp is np and not (df < _FEW_DF).any():
        return tail
    few = xp.minimum(df, _FEW_DF)
    exact = _sine_integral(xp.arctan2(xp.sqrt(few), t), few) / (2 * _sine_integral(np.pi / 2, few))
    return xp.where(df < _FEW_DF, exact, tail)


def t_over_z(z: Numbers, df: AnyArray) -> AnyArray:
    """Return Student's quantile over the normal one, at the level whose normal score is ``z``."""
    xp = namespace(z, df)
    depth = xp.maximum(abs(z), 1e-3)
    y = depth * depth
    for _ in range(3):
        y = (depth / _bend(xp.minimum(y, 4 * df), df)) ** 2
    t = xp.sqrt(df * xp.expm1(y / (df - 0.5)))
    if xp is np and not (df < _FEW_DF).any():
        return t / depth
    few = xp.minimum(df, _FEW_DF)
    wanted = 2 * normal_cdf(-depth) * _sine_integral(np.pi / 2, few)
    angle = (few * wanted) ** (1 / few)
    for _ in range(4):  # Newton's steps
        angle = angle - (_sine_integral(angle, few) - wanted) / xp.sin(angle) ** (few - 1)
    return xp.where(df < _FEW_DF, xp.sqrt(few) / xp.tan(angle), t) / depth
