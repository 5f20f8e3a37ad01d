"""The normal law and Student's, on the host or inside a trace.

Student's law is turned into the normal one by Hill's (1970) transformation, which holds for
fractional degrees of freedom (df) too. Where the df are few, its tail is integrated numerically.

Intervals and p-values need both laws. JAX has no quantile of Student's law, and an eager call
should compile nothing, so each function takes NumPy's arrays or JAX's, and works elementwise. A
normal score is the standard normal quantile of a level.
"""

import math
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxboot._core.types import AnyArray, Numbers, namespace

# Hill's formula is within 0.2% from these degrees of freedom on. Under them the tail is integrated.
_FEW_DF = 3
_NUM_NODES = 32  # of the midpoint rule
_LARGEST_T = 1e9  # so that the square of t stays finite
_LEAST_SCORE = 1e-3  # since both quantiles are 0 at the median, where their ratio is 0 / 0
_FIXED_POINT_STEPS = 3
_NEWTON_STEPS = 4


def matched_df(variances: AnyArray, uncertainties: AnyArray) -> AnyArray:
    """Return the df of the chi-squared law that matches a sum of variances (Satterthwaite, 1946).

    The independent estimates lie along the first axis. The uncertainty of each is its square over
    its own df, which is half of its sampling variance. The result sets Student's law for an effect
    of two samples, or for a statistic of two classes, such as an AUC.
    """
    return variances.sum(0) ** 2 / uncertainties.sum(0)


def normal_cdf(z: AnyArray) -> AnyArray:
    """Return the standard normal law's share below ``z``, which turns a score into a level."""
    if namespace(z) is jnp:
        return special.ndtr(z)
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


def normal_quantile(p: AnyArray) -> AnyArray:
    """Return the normal score of each level ``p``, which must lie strictly between 0 and 1."""
    if namespace(p) is jnp:
        return special.ndtri(p)
    return np.vectorize(NormalDist().inv_cdf, otypes=[float])(p)


def _hill_factor(y: AnyArray, df: AnyArray) -> AnyArray:
    """Return the factor by which sqrt(y) becomes a normal score, in Hill's (1970) series.

    Here y = (df - 1/2) log(1 + t**2 / df), for Student's t. The series is short, and would turn
    back far beyond the range of a float's tail, so callers cap y at 4 df.
    """
    b = 48 * (df - 0.5) ** 2
    return 1 + (y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + b)) / b


def _sine_integral(angle: Numbers, df: AnyArray) -> AnyArray:
    """Integrate sin(x) ** (df - 1) from 0 to the angle, by the midpoint rule in x ** df.

    That is proportional to Student's tail beyond t = sqrt(df) / tan(angle), and serves where the df
    are too few for Hill's series.
    """
    xp = namespace(angle, df)
    # The nodes are made anew, since JAX cannot trace one NumPy array with x64 both on and off.
    nodes = (np.arange(_NUM_NODES) + 0.5) / _NUM_NODES
    x = xp.asarray(angle)[..., None] * nodes ** (1 / df[..., None])
    return angle**df / df * (xp.sinc(x / np.pi) ** (df[..., None] - 1)).mean(-1)


def student_tail(t: AnyArray, df: Numbers) -> AnyArray:
    """Return the chance that Student's t with these degrees of freedom exceeds ``abs(t)``.

    It gives the p-values that are too small to count from a bootstrap's resamples, and serves the
    permutation test.
    """
    xp = namespace(t, df)
    df = xp.asarray(df)
    t = xp.minimum(abs(t), _LARGEST_T)
    y = (df - 0.5) * xp.log1p(t * t / df)
    tail = normal_cdf(-xp.sqrt(y) * _hill_factor(xp.minimum(y, 4 * df), df))
    if xp is np and not (df < _FEW_DF).any():
        return tail
    # The integral up to a right angle is that of half the law, so twice it is the whole.
    few = xp.minimum(df, _FEW_DF)
    angle = xp.arctan2(xp.sqrt(few), t)
    integrated = _sine_integral(angle, few) / (2 * _sine_integral(np.pi / 2, few))
    return xp.where(df < _FEW_DF, integrated, tail)


def t_over_z(z: Numbers, df: AnyArray) -> AnyArray:
    """Return Student's quantile over the normal one, at the level whose normal score is ``z``.

    This factor widens a normal bound to allow for an estimated variance. It also carries an
    interval on to levels beyond the most extreme resample.
    """
    xp = namespace(z, df)
    score = xp.maximum(abs(z), _LEAST_SCORE)
    # Invert Hill's transformation.
    y = score * score
    for _ in range(_FIXED_POINT_STEPS):
        y = (score / _hill_factor(xp.minimum(y, 4 * df), df)) ** 2
    t = xp.sqrt(df * xp.expm1(y / (df - 0.5)))
    if xp is np and not (df < _FEW_DF).any():
        return t / score
    few = xp.minimum(df, _FEW_DF)
    # With few df, find the angle at which the integral gives the wanted tail. The first guess takes
    # sin(x) for x.
    wanted = 2 * normal_cdf(-score) * _sine_integral(np.pi / 2, few)
    angle = (few * wanted) ** (1 / few)
    for _ in range(_NEWTON_STEPS):
        angle = angle - (_sine_integral(angle, few) - wanted) / xp.sin(angle) ** (few - 1)
    return xp.where(df < _FEW_DF, xp.sqrt(few) / xp.tan(angle), t) / score
