"""Users' functions as statistics, and the NumPy functions that have a built-in form."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.functions.bound import Function, Trace, inspect_call, isolated
from jaxboot._core.functions.host import OnHost
from jaxboot._core.functions.purity import check_pure
from jaxboot._core.tree import Layout, static
from jaxboot._core.types import AnyArray, PyTree, UserFunction, is_traced
from jaxboot.stats._base import Statistic, evaluate
from jaxboot.stats._descriptive import Mean, Std, Var
from jaxboot.stats._frame import Frame
from jaxboot.stats._on_host import Caller, Originals, on_rows_that_weigh
from jaxboot.stats._quantiles import quantile, trimmed_mean

_BUILT_IN_FORMS = [
    (getattr(module, name), form)
    for module in (np, jnp)
    for name, form in {"mean": Mean(), "median": quantile(0.5), "var": Var(), "std": Std()}.items()
]
_MAX_EXAMPLES = 64


class UserStatistic(Statistic):
    """A weighted function of the data, or a plain function of resampled rows."""

    _all_static = False
    sees_raw_data = True
    function: Function
    label: str
    weights_parameter: str = ""
    takes_axis: bool = False
    fingerprint: str = ""
    in_python: bool = False
    originals: Originals | None = static(default=None)  # if the data is their rows' numbers

    @property
    def name(self) -> str:
        return self.label

    @property
    def weighted(self) -> bool:
        return bool(self.weights_parameter)

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.in_python

    def sent_to_the_host(self) -> Statistic | None:
        return self._replace(in_python=True)

    def caller(self, prepared: PyTree) -> Caller:
        originals = None if self.originals is None else self.originals.arguments
        apply = partial(self.apply, self.function)
        return Caller(self.name, apply, prepared, originals, self._drops_weightless)

    def check(self, *data: AnyArray) -> None:
        """Only its own call can tell."""

    def frame_for(self, data: Sequence[AnyArray], frequencies: AnyArray = None) -> Frame:
        return Frame()

    def prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        return (), in_type(data, dtype)

    def apply(self, function: Function, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """The call itself, on arrays of any kind."""
        keywords = {self.weights_parameter: weights} if self.weighted else {}
        return function(*data, **keywords, **({"axis": 0} if self.takes_axis else {}))

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: AnyArray) -> PyTree:
        apply: UserFunction = partial(self.apply, self.function)
        if self._drops_weightless:
            like = jax.eval_shape(apply, prepared, weights)
            apply = OnHost(partial(on_rows_that_weigh, apply, Layout.of(like)), like)
        value = isolated(lambda: jax.tree.map(jnp.asarray, apply(prepared, weights)))
        if not (leaves := jax.tree.leaves(value)) or any(map(jnp.iscomplexobj, leaves)):
            raise TypeError(f"The statistic {self.name} must return real numbers.")
        return value

    def inspected(
        self, constants: PyTree, prepared: PyTree, weights: AnyArray
    ) -> tuple[Statistic, Trace]:
        call = jax.tree_util.Partial(type(self).evaluate, self._replace(fingerprint=""), ())
        trace = inspect_call(self._title, call, prepared, weights)
        return self._replace(fingerprint=trace.fingerprint), trace

    def check_trace(self, prepared: PyTree, weights: AnyArray, large: bool) -> None:
        whole = prepared, weights

        def examples() -> Iterator[tuple[PyTree, AnyArray]]:
            data, weights = whole
            if large:  # a plain call fuses nothing, so it gets all the rows only if it insists
                with suppress(TypeError, ValueError):
                    some = jax.device_get(jax.tree.map(lambda array: array[:1024], whole))
                    evaluate.trace(self, (), *some)
                    data, weights = some
            yield data, weights
            size, rng = len(jax.tree.leaves(data)[0]), np.random.default_rng(0)
            for _ in range(_MAX_EXAMPLES):
                rows = rng.integers(size, size=size)
                if weights is None:
                    yield jax.tree.map(itemgetter(rows), data), None
                else:
                    yield data, weights * np.bincount(rows, minlength=size).astype(weights.dtype)

        shapes = tuple((array.shape, array.dtype) for array in jax.tree.leaves(whole))
        traced = partial(evaluate, self, ())
        check_pure(
            self._title, self.function, self.fingerprint, self.apply, traced, examples, shapes
        )

    @property
    def _drops_weightless(self) -> bool:
        return self.in_python and self.weights_parameter == "sample_weight"

    @property
    def _title(self) -> str:
        return f"your function {self.name!r}"


def in_type(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Floats in ``dtype``. Integers stay, as they may be labels, unless sums could overflow."""

    def convert(array: AnyArray) -> AnyArray:
        if array.dtype.kind in "iu" and not is_traced(array):
            largest = max(int(array.max()), -int(array.min()))
            integer: type[np.integer] = np.int64 if dtype == np.float64 else np.int32
            bound = largest * (
                len(array) * largest if integer == np.int64 else max(len(array), largest)
            )
            return array.astype(integer if bound < np.iinfo(integer).max else dtype, copy=False)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)


def as_built_in(statistic: object) -> Statistic | None:
    """The ``Statistic`` that computes it, as ``partial(np.std, ddof=1)`` has one."""
    if isinstance(statistic, Statistic):
        return statistic
    if isinstance(statistic, partial) and not statistic.args:
        inner = as_built_in(statistic.func)
        options = {k: v for k, v in statistic.keywords.items() if (k, str(v)) != ("axis", "0")}
        if inner is not None and set(options) <= {"ddof"} & set(vars(inner)):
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
    function, asked = Function.of(statistic), isinstance(statistic, OnHost)
    return UserStatistic(function, name_of(statistic), weights, takes_axis, in_python=asked)


def name_of(statistic: UserFunction) -> str:
    statistic = inspect.unwrap(statistic)
    name = getattr(getattr(statistic, "func", statistic), "__name__", "statistic")
    return "statistic" if name == "<lambda>" else name


def check_weighted(statistic: Statistic, reason: str | None, advice: str = "") -> None:
    if reason and not statistic.weighted:
        raise TypeError(
            f"{statistic.name} is a plain function of resampled rows, but {reason} needs a "
            "weighted one. Give it a `sample_weight` parameter, or `weights` with no default:\n"
            "    def statistic(x, weights): return jnp.average(x, weights=weights)" + advice
        )
