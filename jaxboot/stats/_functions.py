"""Users' functions as statistics, and the NumPy functions that have a built-in form."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.placement import brought_back, run_where_it_lies, stays_on_device
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.host import OnHost
from jaxboot._core.functions.snapshot import Snapshot
from jaxboot._core.tree import Layout, static
from jaxboot._core.types import FLOAT64, AnyArray, OptionalArray, PyTree, UserFunction
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._descriptive import Mean, Std, Var
from jaxboot.stats._frame import Frame
from jaxboot.stats._on_host import Caller, Originals, on_rows_that_weigh
from jaxboot.stats._quantiles import quantile, trimmed_mean
from jaxboot.stats._raw import in_type

_BUILT_IN_FORMS = [
    (getattr(module, name), form)
    for module in (np, jnp)
    for name, form in {"mean": Mean(), "median": quantile(0.5), "var": Var(), "std": Std()}.items()
]
_MAX_EXAMPLES = 64
_LARGE_PLAIN_CALL, _LARGEST_PLAIN_CALL = 2**24, 2**30  # values that it holds at once


class UserStatistic(Statistic):
    """A weighted function of the data, or a plain function of resampled rows."""

    _all_static = False
    function: Function
    label: str
    weights_parameter: str = ""
    takes_axis: bool = False
    asks_for_host: bool = False
    adapted: Adapted | None = static(default=None)
    jackknifes: bool = True  # false if it insists on all its rows
    originals: Originals | None = static(default=None)  # if the data is their rows' numbers

    @property
    def name(self) -> str:
        return self.label

    @property
    def _switches(self) -> Switches:  # type: ignore[override]
        on_host = self.asks_for_host or (self.adapted is not None and self.adapted.on_host)
        return Switches(bool(self.weights_parameter), sees_raw_data=True, on_host=on_host)

    @property
    def _closes_over_tracers(self) -> bool:
        return self.adapted is not None and self.adapted.closes_over_tracers

    def caller(self, prepared: PyTree) -> Caller:
        originals = None if self.originals is None else self.originals.arguments
        apply = partial(self.apply, self.function)
        return Caller(self.name, apply, prepared, originals, self._drops_weightless)

    def check(self, *data: AnyArray) -> None:
        """Only its own call can tell."""

    def _frame_for(self, data: Sequence[AnyArray], frequencies: OptionalArray = None) -> Frame:
        return Frame()

    def _prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        return (), in_type(data, dtype)

    def apply(self, function: Function, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """Make the call itself, on arrays of any kind."""
        keywords = {self.weights_parameter: weights} if self.weights_parameter else {}
        return function(*data, **keywords, **({"axis": 0} if self.takes_axis else {}))

    def _called_plainly(self, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        data = in_type(data, FLOAT64)
        if self._switches.on_host:
            return self.caller(data)(None, np.array(weights))
        # A function may write into NumPy's arrays, or need the methods of JAX's.
        copies = jax.tree.map(lambda x: x.copy(), (data, weights))
        with suppress(AttributeError):
            return self.apply(self.function, *copies)
        return self.apply(self.function, *jax.tree.map(jnp.asarray, (data, weights)))

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: AnyArray) -> PyTree:
        adapted = self.adapted or Adapted(self.name, on_host=True)
        return adapted.call(self._of_data_and_weights, prepared, weights)

    def _adapted(self, data: PyTree, weights: AnyArray, eager: bool, may_use_host: bool) -> Self:
        if self._switches.on_host and may_use_host:
            return self
        function = self._of_data_and_weights
        name = f"your function {self.name!r}"
        adapted = adapt(name, function, data, weights, may_use_host=may_use_host)
        if not adapted.on_host:
            outputs = jax.tree.leaves(adapted.trace.outputs)
            if not outputs or any(x.dtype.kind == "c" for x in outputs):
                raise TypeError(f"The statistic {self.name} must return real numbers.")
            if eager and not self.asks_for_host:
                examples = partial(self._examples, adapted, data, weights)
                adapted = adapted.verified(function, examples)
        return self._replace(adapted=adapted)

    def ready_to_jackknife(self, data: PyTree) -> Self:
        """Return it with a trace on fewer rows, which ``data`` has, if it takes them.

        It does not if it fails on them, or returns another shape, as one with a value a row does.
        """
        adapted = cast(Adapted, self.adapted).also_for(self._of_data_and_weights, data, None)
        if adapted is None or not adapted.returns_one_layout:
            return self._replace(jackknifes=False)
        return self._replace(adapted=adapted, jackknifes=True)

    def as_it_is_now(self) -> Self:
        """Return it for a result to keep, and to call on the host when its variables differ."""
        function, last = self.function.unpack()
        return self._replace(function=Function.of(Snapshot(function), *last))

    @property
    def _of_data_and_weights(self) -> Function:
        return Function.of(_evaluated, self._replace(adapted=None, jackknifes=True))

    def _examples(
        self, adapted: Adapted, data: PyTree, weights: AnyArray
    ) -> Iterator[tuple[PyTree, AnyArray]]:
        """Yield the data, and then resamples of it."""
        memory = adapted.footprint(data if weights is None else weights).memory
        # A plain call fuses nothing, so a large one gets all the rows only if it insists.
        if memory > _LARGE_PLAIN_CALL or stays_on_device(data):
            some = brought_back(run_where_it_lies(_first_rows, (data, weights)))
            if adapted.also_for(self._of_data_and_weights, *some):
                data, weights = some
            elif memory > _LARGEST_PLAIN_CALL:
                return
        yield data, weights
        size, rng = len(jax.tree.leaves(data)[0]), np.random.default_rng(0)
        for _ in range(_MAX_EXAMPLES):
            rows = rng.integers(size, size=size)
            if weights is None:
                yield jax.tree.map(itemgetter(rows), data), None
            else:
                yield data, weights * np.bincount(rows, minlength=size).astype(weights.dtype)

    @property
    def _drops_weightless(self) -> bool:
        return self.weights_parameter == "sample_weight"


def _evaluated(data: PyTree, weights: AnyArray, statistic: UserStatistic) -> PyTree:
    apply: UserFunction = partial(statistic.apply, statistic.function)
    if statistic._drops_weightless and statistic.asks_for_host:
        like = jax.eval_shape(apply, data, weights)
        apply = OnHost(partial(on_rows_that_weigh, apply, Layout.of(like)), like)
    return apply(data, weights)


def _first_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[:1024], tree)


def as_built_in(statistic: object) -> Statistic | None:
    """The ``Statistic`` that computes it, as ``partial(np.std, ddof=1)`` has one."""
    if isinstance(statistic, Statistic):
        return statistic
    if isinstance(statistic, partial) and not statistic.args:
        inner = as_built_in(statistic.func)
        options = {k: v for k, v in statistic.keywords.items() if (k, str(v)) != ("axis", "0")}
        if inner is not None and set(options) <= {"ddof", "average", "classes"} & set(vars(inner)):
            return inner._replace(**options)
    return next((form for known, form in _BUILT_IN_FORMS if statistic is known), None)


def as_statistic(statistic: UserFunction) -> Statistic:
    if not callable(statistic):
        raise TypeError(f"statistic must be a function such as jb.stats.mean, not {statistic!r}.")
    if statistic is quantile or statistic is trimmed_mean:
        raise TypeError(f"Give the statistic its level, as in jb.stats.{statistic.__name__}(0.1).")
    if isinstance(statistic, type) and issubclass(statistic, Statistic):
        raise TypeError(f"Pass an instance, as in {statistic.__name__}().")
    if (built_in := as_built_in(statistic)) is not None:
        return built_in
    try:
        parameters = dict(inspect.signature(statistic).parameters)
    except ValueError:  # functions written in C may have no signature
        parameters = {}
    bound = getattr(inspect.unwrap(statistic), "keywords", {})
    weights = "sample_weight" if "sample_weight" in parameters.keys() - bound.keys() else ""
    if "weights" in parameters and parameters["weights"].default is inspect.Parameter.empty:
        weights = "weights"
    takes_axis = "axis" in parameters and "axis" not in bound
    asked = isinstance(statistic, OnHost)
    return UserStatistic(Function.of(statistic), name_of(statistic), weights, takes_axis, asked)


def name_of(statistic: UserFunction) -> str:
    statistic = inspect.unwrap(statistic)
    name = getattr(getattr(statistic, "func", statistic), "__name__", "statistic")
    return "statistic" if name == "<lambda>" else name


def check_weighted(statistic: Statistic, reason: str | None, advice: str = "") -> None:
    if reason and not statistic._switches.weighted:
        raise TypeError(
            f"{statistic.name} is a plain function of resampled rows, but {reason} needs a "
            "weighted one. Give it a `sample_weight` parameter, or `weights` with no default:\n"
            "    def statistic(x, weights): return jnp.average(x, weights=weights)" + advice
        )
