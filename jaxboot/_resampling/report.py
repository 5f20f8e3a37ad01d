"""Step 4, the report: from the draws to a result, in the kind of array that came in."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.report import warn
from jaxboot._core.types import FLOAT64, AnyArray, namespace
from jaxboot._resampling.data import Source
from jaxboot._resampling.engine import Draws
from jaxboot._resampling.intervals import spread
from jaxboot._resampling.result import Result


def make_result(draws: Draws, source: Source, bayesian: bool, effect: str | None = None) -> Result:
    """The spread is measured before the origin is added, which may round it away."""
    mode, parts = draws.mode, (draws.origin, draws.estimate, draws.replicates)
    if not mode.eager:
        arrays = _restore_in_jax(*parts, dtype=draws.replicates.dtype)
    elif namespace(draws.replicates) is np:
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            arrays = _restore(*parts)
            arrays = arrays if mode.home is None else mode.deliver(_in_type(arrays, source.dtype))
    else:
        with jax.enable_x64(True):
            arrays = _restore_in_jax(*parts, dtype=FLOAT64 if mode.home is None else source.dtype)
        # For host data the replicates wait on the device until they are asked for.
        on_host = (x if x.ndim > 1 else np.asarray(x) for x in arrays)
        arrays = tuple(on_host) if mode.home is None else mode.deliver(arrays)
    estimate, replicates, error, num_undefined = arrays
    about = draws.layout, source.column_names, effect, draws.name, bayesian
    notes = source.num_omitted, source.warnings
    result = Result(estimate, replicates, error, num_undefined, draws.samples, *about, *notes)
    for warning in result._warnings() if mode.eager else source.warnings:
        warn(warning)
    return result


def _restore(origin: AnyArray, estimate: AnyArray, replicates: AnyArray) -> tuple[AnyArray, ...]:
    error, num_undefined = spread(replicates)
    replicates += origin
    return origin + estimate, replicates, error, num_undefined


@jax.jit(static_argnames="dtype")
def _restore_in_jax(*parts: AnyArray, dtype: np.dtype) -> tuple[AnyArray, ...]:
    return _in_type(_restore(*parts), dtype)


def _in_type(arrays: tuple[AnyArray, ...], dtype: np.dtype) -> tuple[AnyArray, ...]:
    *floats, num_undefined = arrays
    return *(array.astype(dtype) for array in floats), num_undefined.astype(jnp.int32)
