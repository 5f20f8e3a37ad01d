"""A function's values over the posterior, for ``Chains.predict``.

The function is mapped over the draws by ``vmap`` if JAX can trace it faithfully, and is otherwise
called *on the host*, in a Python loop. Its ``inputs`` are a list of pytrees with the draws along
their first axis: a key for each if it takes one, and then the positions.

A *row* is the inputs of one draw. A position may hold settings that are not sampled, such as an
activation function, and ``with_held_values`` takes those out of their wrappers.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.settings import entry_points
from jaxboot._core.functions.adapter import adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.inputs.options import central_levels, check_size
from jaxboot._core.printing import Interval
from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import PyTree, UserFunction, namespace
from jaxboot.mcmc.target.space import with_held_values


def central_interval(draws: PyTree, level: float) -> Interval:
    """Return the equal-tailed interval of each number in a pytree, over its first axis.

    This is both a prediction's band and the chains' interval. Each end is shaped as one draw.
    """
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(draws)]
    table = flatten(draws, np.result_type(np.float32, *dtypes), 1)
    levels = namespace(table).asarray(central_levels(level))[:, None]
    low, high = defined_quantiles(table, levels)
    layout = Layout.of(draws, 1)
    return Interval(layout.unflatten(low), layout.unflatten(high))


def _call_released(*inputs: PyTree) -> PyTree:
    """Call the last input on the others, with the position's unsampled settings put back.

    ``values_of`` traces this. The user's function comes last so that it can be bound as an
    argument, and its data traced.
    """
    function = inputs[-1]
    return function(*with_held_values(inputs[:-1]))


@entry_points
class Prediction(NamedTuple):
    """A function's values over the posterior, with draws along the first axis."""

    draws: PyTree

    @property
    def mean(self) -> PyTree:
        """The posterior mean."""
        return jax.tree.map(lambda draws: draws.mean(0), self.draws)

    def band(self, level: float = 0.95) -> Interval:
        """The central interval at each point."""
        return central_interval(self.draws, level)


def values_of(function: Function, inputs: list[PyTree], eager: bool, is_model: bool) -> PyTree:
    """Return the function of each row of ``inputs``. A NumPyro model has no form on the host.

    ``function`` has its data bound to it already. Only an ``eager`` call, which is outside any
    trace, may fall back on the host.
    """
    of_row = Function.of(_call_released, function)
    name = "the function given to predict"
    # The function is traced on one row. If that fails, it goes to the host where it may.
    adapted = adapt(name, of_row, *_row(inputs, 0), may_use_host=eager and not is_model)
    if not adapted.on_host:
        _check_size(inputs, adapted.trace.outputs)
    if eager and not is_model:
        # It goes there too if its trace disagrees with plain calls on the first rows.
        count = min(_count(inputs), 64)
        adapted = adapted.verified(of_row, lambda: (tuple(_row(inputs, i)) for i in range(count)))
    if adapted.on_host:
        return _in_python(function, inputs)
    # This replays the trace, on as many rows at a time as memory allows.
    return bounded_vmap(lambda row: adapted.call(of_row, *row), inputs)


def _in_python(function: UserFunction, inputs: list[PyTree]) -> PyTree:
    """Call the function on each row in turn, and stack the results."""
    values = (function(*with_held_values(_row(inputs, i))) for i in range(_count(inputs)))
    first = next(values)
    _check_size(inputs, first)  # before the others are computed
    return jax.tree.map(lambda *leaves: np.stack(leaves), first, *values)


def _row(inputs: list[PyTree], index: int) -> list[PyTree]:
    """Return the arguments for the function's call at the draw ``index``."""
    return jax.tree.map(itemgetter(index), inputs)


def _count(inputs: list[PyTree]) -> int:
    """Return the number of draws, which is the length of every input's first axis."""
    return len(jax.tree.leaves(inputs)[0])


def _check_size(inputs: list[PyTree], example: PyTree) -> None:
    """Refuse predictions that are too large to hold, judging by the ``example`` of one draw."""
    check_size(
        "The predictions", _count(inputs) * Layout.of(example).size, 2**30, "Lower num_draws."
    )
