"""From draws to the arrays of a result, in the kind of array that came in."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import FLOAT64, AnyArray, namespace
from jaxboot._resampling.infer.intervals import spread


def restored(mode: Mode, dtype: np.dtype, *parts: AnyArray) -> tuple[AnyArray, ...]:
    """From an origin, an estimate and replicates: those two, the error, and the undefined.

    The spread is measured before the origin is added, which may round it away. NumPy's replicates
    are changed in place.
    """
    if not mode.eager:
        arrays = _restore_in_jax(*parts, dtype=parts[-1].dtype)
    elif namespace(parts[-1]) is np:
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            arrays = _restore(*parts)
            arrays = arrays if mode.home is None else mode.deliver(_in_type(arrays, dtype))
    else:
        with jax.enable_x64(True):
            arrays = _restore_in_jax(*parts, dtype=FLOAT64 if mode.home is None else dtype)
        # For host data the replicates wait on the device until they are asked for.
        on_host = (x if x.ndim > 1 else np.asarray(x) for x in arrays)
        arrays = tuple(on_host) if mode.home is None else mode.deliver(arrays)
    return arrays


def _restore(origin: AnyArray, estimate: AnyArray, replicates: AnyArray) -> tuple[AnyArray, ...]:
    error, num_undefined = spread(replicates)
    replicates += origin
    return origin + estimate, replicates, error, num_undefined


@kernel("dtype")
def _restore_in_jax(*parts: AnyArray, dtype: np.dtype) -> tuple[AnyArray, ...]:
    return _in_type(_restore(*parts), dtype)


def _in_type(arrays: tuple[AnyArray, ...], dtype: np.dtype) -> tuple[AnyArray, ...]:
    *floats, num_undefined = arrays
    return *(array.astype(dtype) for array in floats), num_undefined.astype(jnp.int32)
