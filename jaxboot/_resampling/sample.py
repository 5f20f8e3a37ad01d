"""From a call's arguments to all that fixes its replicates."""

from typing import Any

import jax
import numpy as np

from jaxboot._backend import is_traced, pytree
from jaxboot._inputs import AnyArray
from jaxboot._resampling.data import Source, read_data, rows_to_keep
from jaxboot._resampling.statistics import BuiltIn, UserStatistic, resolve
from jaxboot.random._threefry import Key, stream_of
from jaxboot.weights._design import Design
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import Multinomial


@pytree
class Sample:
    stream: AnyArray
    data: tuple[Any, ...]
    statistic: BuiltIn | UserStatistic
    design: Design


def read_sample(
    key: Key, data: Any, statistic: Any, bayesian: bool, *, nan_policy: str, name: str = "data"
) -> tuple[Sample, Source]:
    stream: Any = stream_of(key)
    resolved = resolve(statistic)
    arguments, source = read_data(data, name)
    keep = rows_to_keep(arguments, nan_policy, name)
    if keep is not None:
        arguments = jax.tree.map(lambda array: array[keep], arguments)
        source = source._replace(num_omitted=int((~keep).sum()))
    size = len(jax.tree.leaves(arguments)[0])
    if size < 2:
        left = " left once those with missing values are omitted" if keep is not None else ""
        raise ValueError(f"Resampling needs at least 2 rows, but {name} has {size}{left}.")
    design = Design((Dirichlet if bayesian else Multinomial)(size))
    resolved.check(arguments, "the Bayesian bootstrap" if bayesian else None)
    return Sample(
        stream if is_traced(stream) else np.asarray(stream), arguments, resolved, design
    ), source
