"""The default interval: BCa widened for the uncertainty of its own spread, a safeguard for an arm
that has seen too few events, and Fieller's rule for a ratio."""

from collections.abc import Callable

import numpy as np
from jax import lax

from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.quantiles import finite_first
from jaxboot._core.types import AnyArray, Numbers, is_traced, namespace
from jaxboot._resampling.infer import effects, intervals
from jaxboot._resampling.infer.distributions import normal_cdf, normal_quantile, t_over_z
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.widening import Widening

# Skew alone keeps BCa's bias correction under the first. By the second it is plainly something
# else, such as blocks whose joins break an autocorrelation, or an estimate that is a maximum.
_TRUSTED_BIAS, _RUNAWAY_BIAS = 0.25, 0.45
# With no more degrees of freedom than this, the metrics' correlations are mostly chance.
_FREEDOM_FOR_CORRELATIONS = 8
_RUNG, _NUM_RUNGS = 0.02, 451  # normal scores from 0 to 9, of which one is 1.96


def expanded(table: Table, levels: AnyArray) -> AnyArray:
    # A level that float32 has rounded to 1 would have an infinite score.
    return _ends(table, normal_quantile(levels).clip(-9, 9), intervals.bias_correction(table))


def ladder(table: Table) -> AnyArray:
    """The low ends of ever wider intervals, and then their high ends, for ``map`` to carry over."""
    depths = _RUNG * np.arange(_NUM_RUNGS)[:, None] + 1e-9
    bias = intervals.bias_correction(table)
    ends = _ends(table, table.xp.asarray(np.concatenate([-depths, depths]), bias.dtype), bias)
    return ends.reshape(2, _NUM_RUNGS, -1)


def _carried(image: AnyArray, sides: AnyArray, depths: AnyArray) -> AnyArray:
    """``sides`` times the ends of a ladder's image, interpolated between its rungs."""
    xp, place = namespace(image, depths), depths / _RUNG
    rung = xp.minimum(xp.nan_to_num(place).astype(np.int32), _NUM_RUNGS - 2)
    side, entry = (sides > 0).astype(np.int32), np.arange(image.shape[-1])[None]
    inner, outer = (sides * xp.asarray(image)[side, rung + i, entry] for i in range(2))
    return xp.where(outer == np.inf, np.inf, inner + (place - rung) * (outer - inner))


def _ends(table: Table, scores: AnyArray, bias: AnyArray) -> AnyArray:
    """A low end for each negative normal score, and a high end for each other."""
    xp, widening = table.xp, table.widening
    sides, depths = xp.where(scores < 0, -1, 1), xp.abs(scores)
    student = t_over_z(depths, widening.freedom)
    stretch = widening.inflation * student
    # The replicates of n units run out near sqrt(n) standard errors, so ends go on from there.
    reached = xp.minimum(depths, xp.sqrt(widening.units))
    onward = xp.maximum(depths / xp.sqrt(widening.units), 1)
    reach = stretch * onward * _bca_reach(table, sides * reached, sides, bias)

    # An arm that should have seen this many events sees none as often as the end may be passed.
    missed = -xp.log(normal_cdf(-depths))
    multiple = stretch * depths
    if effects.divides(widening.effect):
        outer = xp.fmax(sides * table.estimate + reach, _fieller(widening, sides, multiple, missed))
    else:
        for arm, slope in enumerate(effects.slopes(widening.effect, widening.estimates)):
            usual = multiple * widening.errors[arm]
            reach = xp.hypot(reach, _leg(missed * sides * slope * widening.events[arm], usual))
        outer = sides * table.estimate + reach
    if widening.image is not None:
        carried = _carried(widening.image, sides, depths)
        if xp is not np:  # the ladder has no derivative, so the entry's own end lends one
            own = xp.where(xp.isfinite(outer), outer, 0)
            carried = lax.stop_gradient(carried) + (own - lax.stop_gradient(own))
        outer = xp.where(xp.isnan(carried), outer, carried)
    outer = xp.where(widening.clearance <= depths * student, np.inf, outer)
    return xp.clip(sides * outer, *widening.range) + 0.0  # so that no end reads -0


def _bca_reach(table: Table, scores: AnyArray, sides: AnyArray, bias: AnyArray) -> AnyArray:
    """How far BCa's ends lie outwards from the estimate.

    Where the estimate is far off the centre of its replicates, nothing tells whether the truth
    lies beyond it or they are merely displaced, so the ends cover the basic interval too.
    """
    xp = table.xp
    trusted = xp.clip(bias, -_TRUSTED_BIAS, _TRUSTED_BIAS)
    reach = xp.maximum(sides * (intervals.bca_at(table, scores, trusted) - table.estimate), 0)
    doubt = xp.minimum(abs(bias - trusted) / (_RUNAWAY_BIAS - _TRUSTED_BIAS), 1)
    if is_traced(doubt) or doubt.any():
        basic = sides * (table.estimate - intervals.percentile(table, normal_cdf(-scores)))
        reach += doubt * xp.maximum(basic - reach, 0)
    return xp.where(table.standard_error == 0, 0, reach)  # what is left then is rounding


def _root(square: AnyArray) -> AnyArray:
    """0 for what is not positive, with a derivative that is never NaN."""
    xp = namespace(square)
    return xp.where(square > 0, xp.sqrt(xp.where(square > 0, square, 1)), 0)


def _leg(hypotenuse: AnyArray, other: AnyArray) -> AnyArray:
    """What must be added in quadrature to ``other`` to make it at least ``hypotenuse``."""
    xp, longer = namespace(hypotenuse, other), hypotenuse > other
    share = xp.where(longer, other / xp.where(longer, hypotenuse, 1), 1)
    return xp.where(longer, hypotenuse * _root(1 - share * share), 0)


def _fieller(widening: Widening, sides: AnyArray, multiple: AnyArray, missed: AnyArray) -> AnyArray:
    """``sides`` times the furthest ratio r for which treatment - r * control may be 0.

    Each arm may reach further one way than the other, as in Donner and Zou (2012).
    """
    xp, (control, treatment) = namespace(widening.estimates, multiple), widening.estimates

    def reach(arm: int, direction: AnyArray) -> AnyArray:
        usual = multiple * widening.errors[arm]
        return xp.maximum(usual, missed * direction * widening.events[arm])

    def if_control_has(sign: AnyArray) -> AnyArray:
        turn, offset = (sides * sign, 0) if widening.effect == "ratio" else (sides, sides * sign)
        top, top_reach = turn * treatment, reach(1, turn)
        bottom_reach = reach(0, xp.where(top + top_reach > 0, -sign, sign))
        return _greatest_quotient(top, top_reach, sign * control, bottom_reach) - offset

    kept = widening.signs[0]
    sign = xp.where(kept == 0, xp.where(control < 0, -1, 1), kept)
    may_cross = (kept == 0) & (abs(control) < reach(0, -sign))
    end = xp.maximum(if_control_has(sign), xp.where(may_cross, if_control_has(-sign), -np.inf))
    return xp.where(xp.isnan(control + treatment), np.nan, end)


def _greatest_quotient(
    top: AnyArray, top_reach: AnyArray, bottom: AnyArray, bottom_reach: AnyArray
) -> AnyArray:
    """Over the ellipse with this centre and these radii, where its bottom is positive."""
    xp = namespace(top, top_reach, bottom, bottom_reach)

    def scaled(size: AnyArray, reach: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        unit = xp.maximum(abs(size), reach)
        unit = xp.where(unit > 0, unit, 1)
        return size / unit, reach / unit, unit

    (a, da, top_unit), (b, db, bottom_unit) = scaled(top, top_reach), scaled(bottom, bottom_reach)
    root, positive = _root(da * da * (b * b - db * db) + (a * db) ** 2), a + da > 0
    # Each of these two forms of the quadratic's root is the stable one on its side of 0.
    numerator = xp.where(positive, a * b + root, da * da - a * a)
    denominator = xp.where(positive, b * b - db * db, root - a * b)
    quotient = numerator / xp.where(denominator > 0, denominator, 1) * top_unit / bottom_unit
    return xp.where(xp.where(positive, b > db, b + db > 0), quotient, np.inf)


def band(table: Table, level: float) -> AnyArray:
    """Each entry's interval, at a level that makes all of them cover at once."""
    xp = table.xp
    varying = xp.maximum((table.standard_error > 0).sum(), 1)
    alone, independent = (
        -normal_quantile(xp.asarray(1 - level ** (1 / k)) / 2) for k in (1, varying)
    )
    multiple = xp.fmin(xp.fmax(intervals.joint_multiple(table, level), alone), independent)
    doubt = xp.minimum(_FREEDOM_FOR_CORRELATIONS / table.widening.freedom, 1)
    depth = multiple + doubt * (independent - multiple)
    return _ends(table, xp.concatenate([-depth, depth]), intervals.bias_correction(table))


def p_value(table: Table, null: AnyArray, alternative: str) -> AnyArray:
    """The level at which an end of the interval reaches ``null``."""
    xp, margin = table.xp, intervals.tie_margin(table, null)
    bias, size = intervals.bias_correction(table), len(table.estimate)
    replicates = table.replicates if xp is np else lax.stop_gradient(table.replicates)
    table = table._replace(replicates=finite_first(replicates), is_sorted=True, doubts=None)
    least = 1 / (len(replicates) + 1)
    furthest = -float(normal_quantile(np.array(least)))
    sides = np.array([-1, 1])[:, None, None]

    def falls_short(depths: AnyArray) -> AnyArray:
        """Of null: the low end at ``depths[0]``, and the high end at ``depths[1]``."""
        ends = _ends(table, (sides * depths).reshape(-1, size), bias).reshape(depths.shape)
        return sides * ends < sides * null - margin

    depths = _last_true(falls_short, xp.full((2, 1, size), -furthest, bias.dtype), 2 * furthest)
    tails = xp.maximum(normal_cdf(-depths[:, 0]), least)
    defined = ~xp.isnan(table.widening.estimates.sum(0) + null)
    return intervals.from_tails(tails, defined, alternative)


def _last_true(holds: Callable[[AnyArray], AnyArray], start: AnyArray, length: float) -> Numbers:
    """Where ``holds`` turns false, within ``length`` of ``start``. It takes points along axis 1."""
    xp = namespace(start)
    # NumPy tries many points in the time of one, unless there are many columns.
    bits = 5 if xp is np and start.size < 128 else 1
    steps = np.arange(1, 2**bits)[:, None]

    def narrow(_: object, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        start, step = state[0], state[1] / 2**bits
        passed = holds(start + step * steps).sum(1, keepdims=True)
        return (start + step * passed).astype(start.dtype), step

    state = start, xp.asarray(length, start.dtype)
    if xp is not np:
        return sum(fori_loop(0, 15, narrow, state))
    for _ in range(15 // bits):
        state = narrow(None, state)
    return sum(state)
