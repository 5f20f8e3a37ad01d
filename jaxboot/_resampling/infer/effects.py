"""How the statistics of independent samples make one result."""

import operator
from collections.abc import Sequence

import numpy as np

from jaxboot._core.execution.placement import (
    run_where_it_lies,
)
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
    return effect in ("ratio", "lift")


def no_effect(effect: str | None) -> float:
    return float(effect == "ratio")


def combine(effect: str | None, values: Sequence[AnyArray]) -> AnyArray:
    """With no effect, each sample's statistic is the result itself, the others held fixed."""
    if effect is None:
        # Row 0 is of the data, and each sample adds its own departures from that.
        return sum((other - other[:1] for other in values[1:]), values[0])
    control, treatment = values
    if effect == "ratio":
        return treatment / control
    return (
        (treatment - control) / namespace(control).abs(control)
        if effect == "lift"
        else treatment - control
    )


def combine_draws(effect: str, control: Draws, treatment: Draws) -> Draws:
    if (control.layout, control.labels) != (treatment.layout, treatment.labels):
        shapes = [draws.labels or draws.layout.shapes for draws in (control, treatment)]
        raise ValueError(f"The statistic of control and of treatment differ in shape: {shapes}.")
    parts = [(draws.origin, draws.estimate, draws.replicates) for draws in (control, treatment)]
    origin, estimate, replicates = run_where_it_lies(_combined, effect, parts)
    samples = control.samples + treatment.samples
    return control._replace(
        samples=samples, origin=origin, estimate=estimate, replicates=replicates
    )


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _combined(effect: str, parts: list[tuple[AnyArray, ...]]) -> PyTree:
    """Return the effect's origin, estimate and replicates from both samples'."""
    origins, estimates, rows = zip(*parts, strict=True)
    if effect == "difference":
        return combine(effect, origins), combine(effect, estimates), combine(effect, rows)
    estimates, rows = (tuple(map(operator.add, origins, side)) for side in (estimates, rows))
    return 0.0, combine(effect, estimates), combine(effect, rows)


def sign_kept(replicates: AnyArray, baseline: AnyArray, estimate: AnyArray) -> AnyArray:
    """Return 1 if no replicate is negative, or else -1 if none is positive, or else 0.

    The replicates are measured so that ``baseline`` stands for ``estimate``.
    """
    xp, zero = namespace(replicates, estimate), baseline - estimate
    # A replicate of 0 may have been rounded to either side of it.
    margin = 1e-6 * xp.abs(estimate)
    negative = (replicates < (zero - margin)[None]).any(0)
    positive = (replicates > (zero + margin)[None]).any(0)
    return xp.where(negative, xp.where(positive, 0, -1), 1)


def name_of_pair(effect: str, control: object, treatment: object) -> str:
    return f"{treatment} {_OPERATORS[effect]} {control}"


def slopes(effect: str | None, values: Sequence[AnyArray] | AnyArray) -> list[Numbers]:
    """The result's derivative in each sample's statistic."""
    if not divides(effect):
        return [-1, 1] if effect else [1] * len(values)
    control, treatment = values
    slope = 1 / (control if effect == "ratio" else namespace(control).abs(control))
    return [-treatment / control * slope, slope]


def pooled_error(
    effect: str | None, values: Sequence[AnyArray], errors: Sequence[AnyArray]
) -> Numbers:
    xp, total = namespace(values, errors), 0.0
    for slope, error in zip(slopes(effect, values), errors, strict=True):
        total = xp.hypot(total, slope * error)
    return total


def acceleration(
    effect: str | None, values: Sequence[AnyArray], parts: Sequence[Influence]
) -> Numbers:
    """A sixth of the skewness of all the samples' influence values, pooled."""
    total = pooled_error(effect, values, [part.size for part in parts])
    total = namespace(total).where(total > 0, total, 1)
    pairs = zip(slopes(effect, values), parts, strict=True)
    return sum((slope * part.size / total) ** 3 * part.skew for slope, part in pairs) / 6


def range_of(effect: str, signs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return that of a ratio or a lift, from the sign that each sample's statistic keeps."""
    xp, (control, treatment) = namespace(signs), signs
    sign = control * treatment if effect == "ratio" else namespace(control).abs(control) * treatment
    # Where the treatment's statistic is 0, the effect has this value.
    edge = 0 if effect == "ratio" else -control
    return xp.where(sign > 0, edge, -np.inf), xp.where(sign < 0, edge, np.inf)
