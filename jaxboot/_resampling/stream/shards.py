"""The bootstrap of rows that are already sharded over devices, without moving them.

A moment statistic is a function of weighted sums, and a row's weight is keyed by its number. So
each device sums its own rows for every resample, in a *frame* (centre and scale) of its own. Those
sums and their frame are a *part*. Only the parts are gathered, and the host moves them into one
frame and adds them.

``bootstrap`` and ``bayesian_bootstrap`` come here when their data is sharded by rows. The sums of a
part have axes (1 + resample, group, term), with one group, and the data's own first. A *term* is a
value of a row that is summed, such as x².
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of, with_automatic_axes
from jaxboot._core.execution.programs import kernel
from jaxboot._core.inputs.options import check_size, whole_number
from jaxboot._core.types import AnyArray, Data, UserFunction, float_type
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot._resampling.stream import partial_sums
from jaxboot._resampling.stream.finishing import result_of
from jaxboot._resampling.stream.ledger import Ledger
from jaxboot._resampling.stream.state import Accumulated, Schema
from jaxboot._resampling.stream.weighing import BatchRows, Resamples, part_of
from jaxboot.random import Key, stream_of
from jaxboot.stats import Moment, as_built_in, has_classes

Axes = str | tuple[str, ...] | None


def _arrays(data: Data) -> tuple[Data, ...]:
    """Return the statistic's arguments as a tuple, whether the user gave one array or several."""
    return data if isinstance(data, tuple) else (data,)


def _row_axes(array: Data) -> Axes:
    """Return the mesh axes over which a concrete array's rows are split, or else None.

    Only rows that are really split are worth summing in place, and all the arrays must be split
    alike.
    """
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    if not (is_concrete and isinstance(array.sharding, NamedSharding) and array.ndim):
        return None
    rows_a_shard = array.sharding.shard_shape(array.shape)[0]
    return array.sharding.spec[0] if rows_a_shard < len(array) else None


def is_reduced_in_place(
    data: Data, statistic: UserFunction, bayesian: bool, design: DesignOptions, nan_policy: str
) -> bool:
    """Tell whether a bootstrap should sum its sharded rows where they lie.

    That takes an eager call, a moment statistic and no ``design``, which is the options such as
    strata and clusters. In place, classical counts are Poisson and not multinomial, so the
    classical bootstrap gathers its rows unless they lie on several hosts. Such rows are refused if
    they cannot be summed in place. A classifier's score over many classes, such as macro F1, must
    first find the classes in all the rows, and so is not summed in place.
    """
    arrays = _arrays(data)
    if not arrays or _row_axes(arrays[0]) is None:
        return False
    simple = all(option is None for option in design) and nan_policy == "raise"
    moment = as_built_in(statistic)  # which knows np.mean as jb.stats.mean, for one
    possible = simple and isinstance(moment, Moment) and not has_classes(moment) and runs_now()
    possible = possible and all(_row_axes(array) == _row_axes(arrays[0]) for array in arrays)
    if not arrays[0].is_fully_addressable and not possible:
        raise ValueError(
            "Rows on several hosts allow only a moment statistic of arrays that are sharded alike, "
            "with no sampling design or nan_policy. Gather them first for anything else."
        )
    return possible and (bayesian or not arrays[0].is_fully_addressable)


def reduce_in_place(
    key: Key,
    data: Data,
    statistic: UserFunction,
    num_resamples: int,
    dtype: DTypeLike | None,
    bayesian: bool,
) -> Result:
    """Return the bootstrap of sharded rows that ``is_reduced_in_place`` has accepted.

    The shards' parts are added in the frame of the first. The total is then put in an
    ``Accumulated``, the state that holds such sums for rows that arrive in batches, so that
    ``result_of`` can make the result from it. Its ``Ledger``, a record of the rows seen, stays
    blank, since none can repeat here.

    ``dtype`` is the type of the sums. By default it is the data's own, or float64 if the statistic
    may lose its digits in float32.
    """
    arrays = _arrays(data)
    moment = as_built_in(statistic)
    assert isinstance(moment, Moment)
    moment.check(*arrays)
    if len({len(array) for array in arrays}) > 1:
        raise ValueError(
            f"The arrays of data must have equal lengths, not {[len(a) for a in arrays]}."
        )
    count = whole_number("num_resamples", num_resamples)
    check_size("The sums", count * moment._num_terms(*arrays), 2**30, "Lower num_resamples.")
    mode = Mode.of(home=home_of(arrays), dtype=dtype)
    data_dtype = np.result_type(*map(float_type, arrays))
    if dtype is None:
        dtype = np.result_type(data_dtype, partial_sums.kernel_dtype(moment))
    else:
        dtype = mode.dtype
    # The same devices, on which the compiler and not the arrays' types decides what lies where.
    mesh = with_automatic_axes(arrays[0].sharding.mesh)
    stream = np.asarray(stream_of(key))
    axes = _row_axes(arrays[0])
    arrays = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec(axes)))
    with jax.enable_x64(True):
        # ``_in_kernel`` blanks options such as ``ddof``, for which nothing should compile anew.
        shards = jax.tree.map(
            np.asarray,
            gather_parts(stream, arrays, moment._in_kernel(), count, bayesian, dtype, mesh, axes),
        )
        if not np.isfinite(shards.sums[:, 0]).all():
            raise ValueError("data has missing (NaN) or infinite values.")
        parts = [jax.tree.map(lambda array, i=i: array[i], shards) for i in range(len(shards.sums))]
        frame = parts[0].frame
        shapes = moment._term_shapes(*arrays)
        sums = sum(partial_sums.rebased(moment, shapes, part, frame) for part in parts)
    schema = Schema(tuple(array.shape[1:] for array in arrays))
    state = Accumulated(stream, Ledger.blank(), None, (), schema)
    state = state.holding(Ledger.blank(), partial_sums.Part(frame, sums, shards.tallies.sum(0)))
    return result_of(moment, state, bayesian, omits=False, mode=mode.with_dtype(data_dtype))


@kernel("statistic", "count", "bayesian", "dtype", "mesh", "axes")
def gather_parts(
    stream: AnyArray,
    arrays: tuple[Array, ...],
    statistic: Moment,
    count: int,
    bayesian: bool,
    dtype: np.dtype,
    mesh: Mesh,
    axes: Axes,
) -> partial_sums.Part:
    """Return each shard's frame and sums for ``count`` resamples, stacked along a first axis.

    Every device gets them all, so that each host can add them up. This needs x64 to be on.
    ``stream`` is the words of the random key, and ``axes`` names the mesh axes that split the rows.
    """

    def on_one_shard(stream: AnyArray, arrays: tuple[Array, ...]) -> partial_sums.Part:
        """Sum this device's rows, numbered as in the whole data, and gather all the parts."""
        size = len(arrays[0])
        resamples = Resamples(stream, count, bayesian, dtype)
        first = lax.axis_index(axes).astype(jnp.int64) * size
        part = part_of(
            statistic, BatchRows(arrays), resamples, first, size, room=0
        )  # a trace ignores room
        # One flat vector makes one collective.
        flat, unflatten = ravel_pytree(part)
        return jax.vmap(unflatten)(lax.all_gather(flat, axes))

    replicated = PartitionSpec()
    by_rows = PartitionSpec(axes)
    reduce = jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=(replicated, by_rows),
        out_specs=replicated,
        check_vma=False,
    )
    return reduce(stream, arrays)
