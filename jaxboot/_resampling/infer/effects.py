"""How the statistics of independent samples make one result.

An effect sets a treatment against a control, as one of ``DESCRIPTIONS``. Its standard error and its
skewness follow from the samples' by the delta method. An effect of None means that the result is a
single statistic of one or more samples, and that each sample's values are already of that result.

An entry is one number of the flattened statistic, and entries lie along the last axis of the values
here. A sample's *influence values* say how much each of its rows or clusters moves its statistic.
"""

from collections.abc import Sequence

import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.types import AnyArray, Numbers, PyTree, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.infer.influence import Influence

DESCRIPTIONS = {
    "difference": "treatment - control",
    "ratio": "treatment / control",
    "lift": "(treatment - control) / |control|",
}
_OPERATORS = {"difference": "-", "ratio": "/", "lift": "vs"}


def divides(effect: str | None) -> bool:
    """Tell whether the effect has the control in its denominator.

    Such an effect may be infinite, and its interval and its range depend on the samples' signs.
    """
    return effect in ("ratio", "lift")


def no_effect(effect: str | None) -> float:
    """Return the value that the effect has if the samples agree: 1 for a ratio, and otherwise 0.

    It is the default null of a p-value, and the line that a plot marks.
    """
    return float(effect == "ratio")


def combine(effect: str | None, values: Sequence[AnyArray]) -> AnyArray:
    """Return the effect of the samples' ``values``, of which the control's come first.

    With no effect, each array is the result itself as one sample varies and the others are held
    fixed. Row 0 is then of the data, and each sample adds its own departures from that. Estimates
    and replicates alike are combined by this.
    """
    if effect is None:
        return sum((other - other[:1] for other in values[1:]), values[0])
    control, treatment = values
    if effect == "ratio":
        return treatment / control
    if effect == "lift":
        return (treatment - control) / namespace(control).abs(control)
    return treatment - control


def combine_draws(effect: str, control: Draws, treatment: Draws) -> Draws:
    """Return the estimate and the replicates of the effect, from the two samples', row by row.

    A ``Draws`` holds a sample's estimate and its replicates, (resample, entry), both less an
    origin. Its ``layout`` is the statistic's shape, and its ``labels`` name the entries. The result
    of ``compare`` is made from what this returns, which keeps both samples for its intervals.
    """
    if (control.layout, control.labels) != (treatment.layout, treatment.labels):
        shapes = [draws.labels or draws.layout.shapes for draws in (control, treatment)]
        raise ValueError(f"The statistic of control and of treatment differ in shape: {shapes}.")
    parts = [(draws.origin, draws.estimate, draws.replicates) for draws in (control, treatment)]
    # This is a plain call, or one compiled program if the replicates lie on a device.
    origin, estimate, replicates = run_where_it_lies(_combined, effect, parts)
    samples = control.samples + treatment.samples
    return control._replace(
        samples=samples, origin=origin, estimate=estimate, replicates=replicates
    )


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _combined(effect: str, parts: list[tuple[AnyArray, ...]]) -> PyTree:
    """Return the effect's origin, estimate and replicates, from the same three of each sample.

    An estimate and its replicates are measured from their origin, to spare their digits. A
    difference keeps that form, but a quotient needs the whole values.
    """
    origins, estimates, rows = zip(*parts, strict=True)
    if effect == "difference":
        return combine(effect, origins), combine(effect, estimates), combine(effect, rows)
    whole_estimates = [origin + estimate for origin, estimate, _ in parts]
    whole_rows = [origin + replicates for origin, _, replicates in parts]
    return 0.0, combine(effect, whole_estimates), combine(effect, whole_rows)


def sign_kept(replicates: AnyArray, baseline: AnyArray, estimate: AnyArray) -> AnyArray:
    """Return 1 if no replicate is negative, or else -1 if none is positive, or else 0.

    The replicates are measured so that ``baseline`` stands for ``estimate``. They have axes
    (resample, entry). A sample that keeps one sign, as revenue does, bounds the range of a ratio or
    a lift. The default interval corrects the replicates for a small sample, but does not let such a
    sample's cross 0.
    """
    xp = namespace(replicates, estimate)
    zero = baseline - estimate
    # A replicate of 0 may have been rounded to either side of it.
    margin = 1e-6 * xp.abs(estimate)
    negative = (replicates < (zero - margin)[None]).any(0)
    positive = (replicates > (zero + margin)[None]).any(0)
    return xp.where(negative, xp.where(positive, 0, -1), 1)


def name_of_pair(effect: str, control: object, treatment: object) -> str:
    """Return the label of a comparison of two named groups, such as "B - A".

    It names a row of the result when groups or columns are set against each other.
    """
    return f"{treatment} {_OPERATORS[effect]} {control}"


def slopes(effect: str | None, values: Sequence[AnyArray] | AnyArray) -> list[Numbers]:
    """Return the result's derivative in each sample's statistic, at these ``values``.

    They carry each sample's standard error and influence values over to the result.
    """
    if effect is None:
        return [1] * len(values)
    if not divides(effect):
        return [-1, 1]
    control, treatment = values
    slope = 1 / (control if effect == "ratio" else namespace(control).abs(control))
    return [-treatment / control * slope, slope]


def pooled_error(
    effect: str | None, values: Sequence[AnyArray], errors: Sequence[AnyArray]
) -> Numbers:
    """Return the result's standard error from independent samples', by the delta method.

    ``values`` are the samples' statistics. A studentized interval needs this error for each
    resample, and BCa's acceleration is scaled by it.
    """
    xp = namespace(values, errors)
    total = 0.0
    for slope, error in zip(slopes(effect, values), errors, strict=True):
        total = xp.hypot(total, slope * error)
    return total


def acceleration(
    effect: str | None, values: Sequence[AnyArray], parts: Sequence[Influence]
) -> Numbers:
    """Return BCa's acceleration: a sixth of the skewness of all samples' pooled influence.

    ``values`` are the samples' estimates. Each of ``parts`` has a sample's standard error as its
    ``size``, and the skewness of its estimate as its ``skew``.
    """
    total = pooled_error(effect, values, [part.size for part in parts])
    total = namespace(total).where(total > 0, total, 1)
    pairs = zip(slopes(effect, values), parts, strict=True)
    return sum((slope * part.size / total) ** 3 * part.skew for slope, part in pairs) / 6


def range_of(effect: str, signs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the least and the greatest value that a ratio or a lift can have.

    ``signs`` has a row for the control and one for the treatment, as ``sign_kept`` gives them. A
    sign is 1 or -1 if all the sample's replicates keep it, and otherwise 0. The default interval
    keeps to this range, so that a lift in revenue is never under -100%.
    """
    xp = namespace(signs)
    control, treatment = signs
    # The effect lies above its edge where this is positive, and below it where it is negative.
    sign = control * treatment if effect == "ratio" else namespace(control).abs(control) * treatment
    # Where the treatment's statistic is 0, the effect has this value.
    edge = 0 if effect == "ratio" else -control
    return xp.where(sign > 0, edge, -np.inf), xp.where(sign < 0, edge, np.inf)
