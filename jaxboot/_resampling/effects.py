"""How the statistics of independent samples make one result."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.engine import Draws
from jaxboot._resampling.influence import Influence


def combine(effect: str | None, values: Sequence[AnyArray]) -> AnyArray:
    """With no effect, each sample's statistic is the result itself, the others held fixed."""
    if effect is None:
        return values[0]
    control, treatment = values
    return treatment - control if effect == "difference" else treatment / control


def combine_draws(effect: str, control: Draws, treatment: Draws) -> Draws:
    if control.layout != treatment.layout:
        shapes = control.layout.shapes, treatment.layout.shapes
        raise ValueError(f"The statistic of control and of treatment differ in shape: {shapes}.")
    # Concrete replicates on a device are float64, which only this scope keeps.
    wide = control.mode.eager or jax.enable_x64.value
    with jax.enable_x64(wide), np.errstate(divide="ignore", invalid="ignore"):
        origin, parts = 0.0, [(d.estimate, d.replicates) for d in (control, treatment)]
        if effect == "difference":
            origin = treatment.origin - control.origin
        else:
            parts = [(d.origin + d.estimate, d.origin + d.replicates) for d in (control, treatment)]
        estimate, replicates = (combine(effect, pair) for pair in zip(*parts, strict=True))
    samples = control.samples + treatment.samples
    return control._replace(
        samples=samples, origin=origin, estimate=estimate, replicates=replicates
    )


def slopes(effect: str | None, values: Sequence[AnyArray]) -> list[AnyArray]:
    """The result's derivative in each sample's statistic."""
    if effect == "ratio":
        control, treatment = values
        return [-treatment / control / control, 1 / control]
    return [-1, 1] if effect == "difference" else [1] * len(values)


def pooled_error(
    effect: str | None, values: Sequence[AnyArray], errors: Sequence[AnyArray]
) -> AnyArray:
    xp, total = namespace(values, errors), 0.0
    for slope, error in zip(slopes(effect, values), errors, strict=True):
        total = xp.hypot(total, slope * error)
    return total


def acceleration(
    effect: str | None, values: Sequence[AnyArray], parts: Sequence[Influence]
) -> AnyArray:
    """A sixth of the skewness of all the samples' influence values, pooled."""
    total = pooled_error(effect, values, [part.size for part in parts])
    total = namespace(total).where(total > 0, total, 1)
    pairs = zip(slopes(effect, values), parts, strict=True)
    return sum((slope * part.size / total) ** 3 * part.skew for slope, part in pairs) / 6
