"""From a call's arguments to all that fixes its replicates."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxboot._backend import is_traced, pytree, static
from jaxboot._inputs import AnyArray, check_row_order
from jaxboot._resampling import missing
from jaxboot._resampling.data import Source, named_parts, read_data
from jaxboot._resampling.designs import Columns, doubts_about, read_design, reason_for_weights
from jaxboot._resampling.statistics import BuiltIn, UserStatistic, resolve
from jaxboot.random._threefry import Key, stream_of, substream
from jaxboot.stats._missing import by_metric
from jaxboot.weights._design import Design

# A result goes back to its data for BCa, by when the user may have reused the array. Larger data
# is not copied, and a change to it is detected instead.
_MOST_BYTES_COPIED = 2**25


@pytree
class Sample:
    stream: AnyArray
    data: tuple[Any, ...]
    statistic: BuiltIn | UserStatistic
    design: Design
    # Filled in once it has been drawn from.
    estimate: AnyArray = None
    dtype: Any = static(default=None)


def read_sample(
    key: Key,
    data: Any,
    statistic: Any,
    bayesian: bool,
    columns: Columns,
    blocks: Any = None,
    nan_policy: str = "raise",
    name: str = "data",
) -> tuple[Sample, Source]:
    stream: AnyArray = stream_of(key)
    resolved = resolve(statistic)
    arguments, keep, source = read_data(name, data, nan_policy, resolved.columnwise)
    check_row_order(named_parts(data, name) | columns._asdict())
    size = len(jax.tree.leaves(arguments)[0])
    columns = columns.read(size)
    counts, has_gaps = columns.frequencies, keep is not None
    if columns.clusters is not None and counts is not None and not is_traced(counts):
        # A cluster with no observations is no cluster.
        keep = (counts != 0) & (True if keep is None else keep)
    if keep is not None:
        arguments, columns = jax.tree.map(lambda array: array[keep], arguments), columns.rows(keep)
        size = int(keep.sum())
    if size < 2:
        left = " left once those with missing values are omitted" if source.num_omitted else ""
        raise ValueError(f"Resampling needs at least 2 rows, but {name} has {size}{left}.")

    design = read_design(size, bayesian, columns, blocks)
    resolved.check(arguments, reason_for_weights(bayesian, columns, design))
    if isinstance(resolved, BuiltIn) and resolved.columnwise and nan_policy.lower() == "omit":
        num_omitted = source.num_omitted + np.zeros(missing.metric_shape(arguments), int)
        if has_gaps and not (present := missing.present_entries(arguments)).all():
            num_omitted = num_omitted + len(present) - present.sum(0)
            weights = missing.entry_weights(name, present, source.column_names, *columns[2:])
            arguments = *map(missing.filled, arguments), weights
            resolved = BuiltIn(by_metric(resolved.statistic))
        source = source._replace(num_omitted=num_omitted if num_omitted.ndim else int(num_omitted))
    stream, arguments = jax.tree.map(_private, (stream, arguments))
    source = source._replace(doubts=doubts_about(design))
    return Sample(stream, arguments, resolved, design), source


def _private(array: AnyArray) -> AnyArray:
    return array if is_traced(array) or array.nbytes > _MOST_BYTES_COPIED else np.array(array)


def with_substream(sample: Sample, number: int) -> Sample:
    return dataclasses.replace(sample, stream=_private(jax.jit(substream)(sample.stream, number)))
