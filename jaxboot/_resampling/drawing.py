"""Runs the engine in the precision, and with the kind of array, that a call asks for."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import default_device, is_eager, is_traced, poll_briefly
from jaxboot._functions import inspect_call
from jaxboot._inputs import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    check_dtype,
    default_float,
    float_type,
    whole_number,
)
from jaxboot._layout import Layout
from jaxboot._resampling.engine import replicate_in_parts, replicate_traced
from jaxboot._resampling.planning import Planned, in_type, plan_for
from jaxboot._resampling.sample import Sample
from jaxboot._resampling.statistics import UserStatistic
from jaxboot.stats._base import Moment, has_wild_value
from jaxboot.stats._missing import ByMetric
from jaxboot.stats._moments import Mean
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import Multinomial

# A sample this small often resamples to a few rows, whose moments cancel almost wholly.
_TINY_SAMPLE = 24


class Draws(NamedTuple):
    """A flat estimate and replicates, less an ``origin`` that would cost them digits."""

    samples: tuple[Sample, ...]
    name: str
    layout: Layout
    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray


def draw(
    sample: Sample,
    num_resamples: int,
    dtype: Any = None,
    device: Any = None,
    mesh: Any = None,
    traced: bool = False,
) -> Draws:
    """With nothing traced, the replicates lie on ``device``, or on the host if that is None."""
    count = whole_number("num_resamples", num_resamples)
    check_dtype(dtype, eager=True)
    if not traced and is_eager(sample):
        chosen = _eager_dtype(sample, device) if dtype is None else np.dtype(dtype)
        with jax.enable_x64(chosen == FLOAT64):
            inspected, closes_over_tracers = inspect_sample(sample, chosen)
        if not closes_over_tracers:
            return _draw_eagerly(inspected, count, chosen, device, mesh, may_widen=dtype is None)
    return _draw_traced(sample, count, dtype, mesh)


def _eager_dtype(sample: Sample, device: Any) -> np.dtype:
    """Float32 where standardising makes it safe, or where the user's own arrays are float32."""
    if default_float() == FLOAT64:
        return FLOAT64
    if isinstance(sample.statistic, UserStatistic):
        wide = device is None or any(a.dtype == FLOAT64 for a in jax.tree.leaves(sample.data))
        return FLOAT64 if wide else FLOAT32
    design = sample.design
    # Under a design the replicates can vary far less than the rows do.
    simple = design.rows_are_units and type(design.scheme) in (Dirichlet, Multinomial)
    moment = isinstance(sample.statistic.statistic, Moment)
    smooth = type(design.scheme) is Dirichlet and isinstance(sample.statistic.statistic, Mean)
    # Under four rows are too few to tell a wild value from the rest.
    # A metric with gaps may be a tiny sample inside a large one.
    simple &= not isinstance(sample.statistic.statistic, ByMetric)
    if moment and simple and design.scheme.size > (3 if smooth else _TINY_SAMPLE):
        return FLOAT32
    return FLOAT64


def inspect_sample(sample: Sample, dtype: np.dtype) -> tuple[Sample, bool]:
    if not isinstance(sample.statistic, UserStatistic):
        return sample, False
    weights = sample.design.row_weights(sample.design.scheme.observed)
    name, data = f"your function {sample.statistic.name!r}", in_type(sample.data, dtype)
    fingerprint, closes_over_tracers = inspect_call(name, sample.statistic, data, weights)
    statistic = dataclasses.replace(sample.statistic, fingerprint=fingerprint)
    return dataclasses.replace(sample, statistic=statistic), closes_over_tracers


def _checked_plan(sample: Sample, count: int, dtype: np.dtype) -> Planned:
    observed = sample.design.row_weights(sample.design.scheme.observed)
    if not is_traced(observed) and not jax.enable_x64.value and observed.sum() >= 2**31:
        raise ValueError(
            "frequencies that add up to 2**31 or more need float64, and JAX's x64 mode under jit."
        )
    return plan_for(sample, dtype, count)


def _draw_eagerly(
    sample: Sample, count: int, dtype: np.dtype, device: Any, mesh: Any, may_widen: bool
) -> Draws:
    place = default_device() if device is None else device
    built_in = not isinstance(sample.statistic, UserStatistic)
    with jax.enable_x64(dtype == FLOAT64), jax.default_device(place):
        planned = _checked_plan(sample, count, dtype)
        with closing(replicate_in_parts(planned.plan, sample.stream, count, place, mesh)) as parts:
            first = next(parts)
            # A small job's kernel is still running, so the look at the data costs it no time.
            narrow = may_widen and built_in and dtype == FLOAT32
            widen = narrow and (has_wild_value(sample.data) or _is_blurred(first))
            if not widen:
                gather = _gather_on_host if device is None else _gather_on_device
                replicates = gather(first, parts, count, np.atleast_1d(planned.scale))
    if widen:
        return _draw_eagerly(sample, count, FLOAT64, device, mesh, may_widen=False)
    estimate = planned.estimate.astype(FLOAT64) * planned.scale
    as_computed = (planned.origin + estimate).astype(planned.estimate.dtype)
    sample = dataclasses.replace(sample, estimate=as_computed, dtype=dtype)
    return Draws(
        (sample,), sample.statistic.name, planned.layout, planned.origin, estimate, replicates
    )


def _gather_on_host(first: Array, rest: Iterator[Array], count: int, scale: np.ndarray) -> AnyArray:
    # Every later pass runs down one metric at a time.
    columns, length = np.empty((len(first), count)), first.shape[1]
    for number, part in enumerate(itertools.chain([first], rest)):
        place = columns[:, number * length : (number + 1) * length]
        np.multiply(np.asarray(part)[:, : place.shape[1]], scale[:, None], out=place)
    return columns.T


def _gather_on_device(
    first: Array, rest: Iterator[Array], count: int, scale: np.ndarray
) -> AnyArray:
    parts = [first, *rest]
    with jax.enable_x64(True):
        joined = jax.device_put(jnp.concatenate(parts, 1), first.sharding)  # commits it there
        return joined[:, :count].T.astype(FLOAT64) * scale[None]


def _is_blurred(part: Array) -> bool:
    """Whether float32 resolves the replicates' spread too coarsely, or may have lost some."""
    poll_briefly(part)
    rows = np.asarray(part)[:, :256].T
    if not np.isfinite(rows).all():
        return True
    return len(rows) > 1 and bool((np.ptp(rows, axis=0) < 2**-11 * np.abs(rows[0])).any())


def _draw_traced(sample: Sample, count: int, dtype: Any, mesh: Any) -> Draws:
    traced = [array for array in jax.tree.leaves(sample.data) if is_traced(array)]
    if dtype is None:
        dtype = np.result_type(*map(float_type, traced)) if traced else default_float()
    check_dtype(dtype, eager=False)
    sample, _ = inspect_sample(sample, np.dtype(dtype))
    planned = _checked_plan(sample, count, np.dtype(dtype))
    rows = replicate_traced(planned.plan, sample.stream, count, mesh)
    # A resample that misses a bad row would otherwise be a plausible number.
    valid = (
        jnp.array([jnp.isfinite(array).all() for array in traced], bool).all() & sample.design.valid
    )
    scale = jnp.where(valid, jnp.asarray(planned.scale, dtype), jnp.nan)
    estimate = scale * jnp.asarray(planned.estimate, dtype)
    origin = jnp.asarray(planned.origin, dtype)
    sample = dataclasses.replace(sample, estimate=origin + estimate, dtype=np.dtype(dtype))
    return Draws(
        (sample,),
        sample.statistic.name,
        planned.layout,
        origin,
        estimate,
        rows * jnp.atleast_2d(scale),
    )
