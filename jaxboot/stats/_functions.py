"""Users' functions as statistics, and the NumPy functions that have a built-in form.

A *weighted* function takes the data and one weight a row. A *plain* one takes the resampled rows.
``UserStatistic`` holds either, and overrides the hooks of ``Statistic`` that the bootstrap calls. A
*built-in* is one of the library's own statistics, which it computes far faster.

Before it is used, a function is *adapted*: JAX traces it if it can, and otherwise it runs on the
*host*, which is to say in Python, a resample at a time. An ``Adapted`` holds the outcome. A trace
can silently differ from a Python call, as when the function draws its own random numbers. So in an
*eager* call, whose data is concrete, the two are compared on some examples.
"""

import inspect
from collections.abc import Container, Iterator, Mapping, Sequence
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
from jaxboot._core.functions.snapshot import FrozenFunction
from jaxboot._core.tree import Layout, static
from jaxboot._core.types import FLOAT64, AnyArray, OptionalArray, PyTree, UserFunction
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._descriptive import Mean, Std, Var
from jaxboot.stats._frame import Frame
from jaxboot.stats._on_host import HostCaller, OriginalArguments, on_rows_that_weigh
from jaxboot.stats._quantiles import quantile, trimmed_mean
from jaxboot.stats._raw import cast_raw_data

_BUILT_IN_FORMS = [
    (np.mean, Mean()),
    (np.median, quantile(0.5)),
    (np.var, Var()),
    (np.std, Std()),
    (jnp.mean, Mean()),
    (jnp.median, quantile(0.5)),
    (jnp.var, Var()),
    (jnp.std, Std()),
]
_BINDABLE_OPTIONS = {"ddof", "average", "classes"}  # what a partial may set on a built-in
_MAX_EXAMPLES = 64  # resamples on which a trace may be compared with a Python call
# A Python call that would hold more values than this at once is checked on the first rows alone.
_LARGE_CALL = 2**24
_NUM_FIRST_ROWS = 1024
# One that needs all its rows, and would hold more than this, is not checked.
_LARGEST_CALL = 2**30


class UserStatistic(Statistic):
    """A weighted function of the data, or a plain function of resampled rows."""

    _all_static = False  # the arrays in its fields are traced, so new values compile nothing
    function: Function  # the user's callable with its bound arguments, as a pytree
    label: str
    weights_parameter: str = ""  # the keyword that takes the weights, or "" for a plain function
    takes_axis: bool = False  # whether it is passed axis=0
    asks_for_host: bool = False  # whether the user wrapped it in on_host
    adapted: Adapted | None = static(default=None)  # None until it has been adapted
    jackknifes: bool = True  # whether it still works when rows are left out
    # The user's own arguments, if they are not arrays. The data is then the numbers of their rows.
    originals: OriginalArguments | None = static(default=None)

    @property
    def name(self) -> str:
        """The name that summaries and messages show, which is the function's own."""
        return self.label

    @property
    def _switches(self) -> Switches:  # type: ignore[override]
        """Tell the bootstrap whether to pass weights or rows, and whether to run on the host.

        ``sees_raw_data`` says that the function must get the data neither centred nor scaled.
        """
        on_host = self.asks_for_host or (self.adapted is not None and self.adapted.on_host)
        return Switches(
            takes_weights=bool(self.weights_parameter), sees_raw_data=True, on_host=on_host
        )

    @property
    def _closes_over_tracers(self) -> bool:
        """Whether the function reads values of an enclosing trace.

        Its results are then traced, so the bootstrap must not make an eager call, even on concrete
        data.
        """
        return self.adapted is not None and self.adapted.closes_over_tracers

    def caller(self, prepared: PyTree) -> HostCaller:
        """Return what calls the function on the host, on resamples of the data ``prepared``.

        The bootstrap draws through it when the function is not traced.
        """
        originals = None if self.originals is None else self.originals.arguments
        apply = partial(self.apply, self.function)
        return HostCaller(self.name, apply, prepared, originals, self._drops_weightless)

    def check(self, *data: AnyArray) -> None:
        """Accept any data, since only a call of the function can tell whether it fits."""

    def _frame_for(self, data: Sequence[AnyArray], frequencies: OptionalArray = None) -> Frame:
        """Return the identity in place of the change of origin and scale that built-ins make.

        Centring or scaling the data could change what the function gives.
        """
        return Frame()

    def _prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        """Return what ``evaluate`` takes: no constants, and the data, only cast to ``dtype``.

        Integers may be labels, and stay integers unless their sums could overflow.
        """
        return (), cast_raw_data(data, dtype)

    def apply(self, function: Function, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """Call the function on NumPy or JAX arrays, with the weights and axis if it takes them.

        Traced and host calls both go through here, so a subclass can change how it is called.
        """
        keywords: dict[str, AnyArray | int] = {}
        if self.weights_parameter:
            keywords[self.weights_parameter] = weights
        if self.takes_axis:
            keywords["axis"] = 0
        return function(*data, **keywords)

    def _called_directly(self, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """Call the function once in float64, outside any bootstrap and without tracing it.

        The bootstrap uses it to test that merging equal rows into one leaves the value unchanged.
        """
        data = cast_raw_data(data, FLOAT64)
        if self._switches.on_host:
            return self.caller(data)(None, np.array(weights))  # None keeps all the rows
        # It gets copies, since it may write into them. If it needs a method that only JAX's arrays
        # have, such as ``.at``, it is called again with those.
        copies = jax.tree.map(lambda x: x.copy(), (data, weights))
        with suppress(AttributeError):
            return self.apply(self.function, *copies)
        return self.apply(self.function, *jax.tree.map(jnp.asarray, (data, weights)))

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: AnyArray) -> PyTree:
        """Return the function's value on one resample, inside compiled code.

        It replays the trace that adapting made, if there is one for these shapes. A plain function
        gets the resampled rows as ``prepared``, and None for ``weights``.
        """
        # A function that asks for the host may not have been adapted, and is then traced afresh.
        adapted = self.adapted or Adapted(self.name, on_host=True)
        return adapted.call(self._of_data_and_weights, prepared, weights)

    def _adapted(self, data: PyTree, weights: AnyArray, eager: bool, may_use_host: bool) -> Self:
        """Return the statistic with its function traced for this data, or marked for the host.

        A trace must give real numbers, and in an eager call ``verified`` checks it against Python
        calls. If they differ the function goes to the host, or is refused unless ``may_use_host``.
        """
        if self._switches.on_host and may_use_host:
            return self
        function = self._of_data_and_weights
        name = f"your function {self.name!r}"
        adapted = adapt(name, function, data, weights, may_use_host=may_use_host)
        if not adapted.on_host:
            outputs = jax.tree.leaves(adapted.trace.outputs)
            if not outputs or any(output.dtype.kind == "c" for output in outputs):
                raise TypeError(f"The statistic {self.name} must return real numbers.")
            if eager and not self.asks_for_host:
                examples = partial(self._examples, adapted, data, weights)
                adapted = adapted.verified(function, examples)
        return self._replace(adapted=adapted)

    def ready_to_jackknife(self, data: PyTree) -> Self:
        """Return the statistic with a further trace for ``data``, which has rows left out.

        ``jackknifes`` is set to false if the function fails on fewer rows, or returns another
        shape, as one with a value for each row does. The bootstrap then compiles no jackknife along
        with its resamples. A trace has fixed shapes, so the jackknife of a plain function needs one
        of its own.
        """
        # This is None if the function cannot be traced on the shorter data.
        adapted = cast(Adapted, self.adapted).also_for(self._of_data_and_weights, data, None)
        if adapted is None or not adapted.returns_one_layout:
            return self._replace(jackknifes=False)
        return self._replace(adapted=adapted, jackknifes=True)

    def with_frozen_function(self) -> Self:
        """Return the statistic with a snapshot of the variables that its function refers to.

        A bootstrap's result keeps this, and may call it on the host later for a jackknife, when the
        user has changed those variables.
        """
        function, bound_arguments = self.function.unpack()
        return self._replace(function=Function.of(FrozenFunction(function), *bound_arguments))

    @property
    def _of_data_and_weights(self) -> Function:
        """The user's function in the one form that is traced: ``function(data, weights)``.

        The fields that adapting sets are reset, so that it is the same function before and after.
        """
        return Function.of(_evaluated, self._replace(adapted=None, jackknifes=True))

    def _examples(
        self, adapted: Adapted, data: PyTree, weights: AnyArray
    ) -> Iterator[tuple[PyTree, AnyArray]]:
        """Yield (data, weights) on which to compare the trace with a Python call.

        The data comes first, and then resamples of it: as rows if ``weights`` is None, and
        otherwise as weights.
        """
        # This is how many values one resample's call holds at once, as read from its trace.
        memory = adapted.footprint(data if weights is None else weights).memory
        # A Python call stores every intermediate, so a large one gets all rows only if it must.
        # Data too large to leave its accelerator is cut there, and only its first rows are fetched.
        if memory > _LARGE_CALL or stays_on_device(data):
            first_rows = brought_back(run_where_it_lies(_first_rows, (data, weights)))
            if adapted.also_for(self._of_data_and_weights, *first_rows):  # it traces on them
                data, weights = first_rows
            elif memory > _LARGEST_CALL:
                return
        yield data, weights
        size = len(jax.tree.leaves(data)[0])
        rng = np.random.default_rng(0)
        for _ in range(_MAX_EXAMPLES):
            rows = rng.integers(size, size=size)
            if weights is None:
                yield jax.tree.map(itemgetter(rows), data), None
            else:
                yield data, weights * np.bincount(rows, minlength=size).astype(weights.dtype)

    @property
    def _drops_weightless(self) -> bool:
        """Whether rows of weight 0 are left out on the host, as scikit-learn's metrics need.

        Those are known by their keyword, ``sample_weight``. They count a class even if it has no
        weight.
        """
        return self.weights_parameter == "sample_weight"


def _evaluated(data: PyTree, weights: AnyArray, statistic: UserStatistic) -> PyTree:
    """Call a user's statistic on one resample, in a way that JAX can trace.

    Rows of weight 0 cannot be dropped inside a trace, whose shapes are fixed. So if the function
    runs on the host anyway, they are dropped there, inside the callback that ``OnHost`` makes.
    ``like`` gives the shapes that it returns.
    """
    apply: UserFunction = partial(statistic.apply, statistic.function)
    if statistic._drops_weightless and statistic.asks_for_host:
        like = jax.eval_shape(apply, data, weights)
        apply = OnHost(partial(on_rows_that_weigh, apply, Layout.of(like)), like)
    return apply(data, weights)


def _first_rows(tree: PyTree) -> PyTree:
    """Keep the first rows of each array, on which a large call's trace is cheap to check."""
    return jax.tree.map(lambda array: array[:_NUM_FIRST_ROWS], tree)


def _built_in_with_options(statistic: partial) -> Statistic | None:
    """Return the built-in for a ``partial``, if its keywords are all options of that built-in.

    So ``partial(np.std, ddof=1)`` is as fast as ``np.std``. Any other ``partial`` gives None.
    """
    built_in = as_built_in(statistic.func)
    options = dict(statistic.keywords)
    # Every built-in works along axis 0. The text is compared, since the value may be an array.
    if str(options.get("axis")) == "0":
        del options["axis"]
    if built_in is None:
        return None
    # A built-in's options are its fields, so a mean, say, takes no ``ddof``.
    allowed = _BINDABLE_OPTIONS & set(vars(built_in))
    return built_in._replace(**options) if set(options) <= allowed else None


def as_built_in(statistic: object) -> Statistic | None:
    """Return the ``Statistic`` that computes the same thing, or None if none is known.

    A ``Statistic`` is its own. ``np.std`` has one, and so has ``partial(np.std, ddof=1)``. The
    bootstrap runs it in place of the user's function.
    """
    if isinstance(statistic, Statistic):
        return statistic
    if isinstance(statistic, partial) and not statistic.args:
        return _built_in_with_options(statistic)
    for function, built_in in _BUILT_IN_FORMS:
        if statistic is function:
            return built_in
    return None


def _weights_parameter(parameters: Mapping[str, inspect.Parameter], bound: Container[str]) -> str:
    """Return the keyword by which a function takes weights, or "" if it is a plain function.

    That is ``weights`` if it has no default, or else ``sample_weight`` unless that is bound.
    """
    if "weights" in parameters and parameters["weights"].default is inspect.Parameter.empty:
        return "weights"
    if "sample_weight" in parameters and "sample_weight" not in bound:
        return "sample_weight"
    return ""


def as_statistic(statistic: UserFunction) -> Statistic:
    """Turn whatever the user passed as a statistic into a ``Statistic``, or say what is wrong.

    A built-in form is used if there is one. Otherwise the function's signature tells how to call
    it.
    """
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
    # Keywords that a ``partial`` has set are the user's choice, and must not be passed again.
    bound = getattr(inspect.unwrap(statistic), "keywords", {})
    return UserStatistic(
        Function.of(statistic),
        label=name_of(statistic),
        weights_parameter=_weights_parameter(parameters, bound),
        takes_axis="axis" in parameters and "axis" not in bound,
        asks_for_host=isinstance(statistic, OnHost),
    )


def name_of(statistic: UserFunction) -> str:
    """Return the name behind any decorators and ``partial``, or "statistic" if there is none.

    Summaries and messages call a user's function by this.
    """
    unwrapped = inspect.unwrap(statistic)
    function = getattr(unwrapped, "func", unwrapped)
    name = getattr(function, "__name__", "statistic")
    return "statistic" if name == "<lambda>" else name


def check_weighted(statistic: Statistic, reason: str | None, advice: str = "") -> None:
    """Refuse a plain function if ``reason`` names something in the call that needs weights.

    Some ways of resampling, such as the Bayesian bootstrap, cannot be expressed as resampled rows.
    A ``reason`` of None means that rows will do, and ``advice`` is added to the message.
    """
    if reason and not statistic._switches.takes_weights:
        raise TypeError(
            f"{statistic.name} is a plain function of resampled rows, but {reason} needs a "
            "weighted one. Give it a `sample_weight` parameter, or `weights` with no default:\n"
            "    def statistic(x, weights): return jnp.average(x, weights=weights)" + advice
        )
