"""Step 3, the draws: the plan, run a tile of resamples at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.tree import Layout
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, is_traced
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.plan import make_plan
from jaxboot._resampling.sample.sample import Sample


class Draws(NamedTuple):
    """A flat estimate and replicates, less an ``origin`` that would cost them digits."""

    mode: Mode
    samples: tuple[Sample, ...]
    name: str
    layout: Layout
    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray
    labels: tuple[str, ...] | None = None  # that the statistic gave its entries


def draw_replicates(sample: Sample, num_resamples: int, mode: Mode) -> Draws:
    count = whole_number("num_resamples", num_resamples)
    plan = make_plan(sample, mode, count)
    labels = None
    if plan.mode.eager:
        sample.statistic.check_estimate(plan.estimate)
    if isinstance(plan.replicator, FromHost):
        sample = sample._replace(statistic=sample.statistic.sent_to_the_host())
        index = plan.replicator.caller.labels
        labels = None if index is None else tuple(map(str, index))
    may_widen = mode.dtype is None and not sample.statistic.sees_raw_data
    gives_up = _is_blurred if may_widen and plan.mode.dtype == FLOAT32 else None
    rows = replicate(plan.replicator, sample.stream, count, plan.mode, plan.scale, gives_up)
    if rows is None:
        plan = make_plan(sample, mode.in_type(FLOAT64), count)
        rows = replicate(plan.replicator, sample.stream, count, plan.mode, plan.scale)

    mode, origin, estimate = plan.mode, plan.origin, plan.estimate * plan.scale
    if not mode.eager:
        # A resample that misses a bad row would otherwise be a plausible number.
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(sample.data) if is_traced(x)]
        valid = jnp.array([*finite, sample.design.valid]).all()
        estimate, rows = (jnp.where(valid, x, jnp.nan).astype(mode.dtype) for x in (estimate, rows))
        origin = jnp.asarray(origin, mode.dtype)
    if (factor := sample.design.scheme.rescaling()) is not None:
        with jax.enable_x64(mode.eager or jax.enable_x64.value):
            rows = estimate[None] + factor * (rows - estimate[None])
    whole = (origin + estimate).astype(plan.estimate.dtype)
    sample = sample._replace(estimate=whole, has_outlier=plan.has_outlier, dtype=mode.dtype)
    return Draws(
        mode, (sample,), sample.statistic.name, plan.layout, origin, estimate, rows, labels
    )


@np.errstate(invalid="ignore")
def _is_blurred(columns: np.ndarray) -> bool:
    """Whether float32 rounding would exceed the Monte Carlo error, or may have lost replicates."""
    spread = columns.max(1) - columns.min(1)
    return not (
        (spread >= 2**-11 * abs(columns[:, 0]) * (columns.shape[1] > 1)) & (spread < np.inf)
    ).all()
