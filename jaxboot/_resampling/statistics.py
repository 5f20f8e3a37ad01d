"""Telling built-in, weighted and plain statistics apart."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot import stats
from jaxboot._backend import pytree, static
from jaxboot._functions import Function, isolated
from jaxboot.stats._base import Statistic

_BUILT_IN_FORMS = [
    (getattr(module, name), getattr(stats, name))
    for module in (np, jnp)
    for name in ("mean", "median", "var", "std")
]


@pytree
class UserStatistic:
    function: Function
    weighted: bool = static()
    takes_axis: bool = static()
    name: str = static()
    fingerprint: str = static(default="")
    columnwise = False  # for all that is known, it joins the columns

    def __call__(self, data: tuple[Any, ...], weights: Array | None) -> Any:
        return isolated(lambda: jax.tree.map(jnp.asarray, self.apply(self.function, data, weights)))

    def apply(self, function: Function, data: tuple[Any, ...], weights: Any) -> Any:
        """The call itself, on arrays of any kind."""
        keywords: dict[str, Any] = {"weights": weights} if self.weighted else {}
        if self.takes_axis:
            keywords["axis"] = 0
        return function(*data, **keywords)

    def check(self, data: tuple[Any, ...], needs_weights: str | None) -> None:
        if needs_weights and not self.weighted:
            raise TypeError(
                f"{self.name} is a plain function of resampled rows, but {needs_weights} needs a "
                "weighted one. Give it a `weights` parameter with no default, as in\n"
                "    def statistic(x, weights): return jnp.average(x, weights=weights)"
            )


@pytree
class BuiltIn:
    """Holds a built-in statistic where a pytree is expected."""

    statistic: Statistic = static()

    @property
    def name(self) -> str:
        return self.statistic.name

    @property
    def columnwise(self) -> bool:
        return self.statistic.columnwise

    def check(self, data: tuple[Any, ...], needs_weights: str | None) -> None:
        if isinstance(data[0], dict):
            raise TypeError(
                f"{self.name} takes arrays, not a dict. Pass a tuple for paired arrays, or a "
                "DataFrame or 2-D array for several metrics."
            )
        self.statistic.check(*data)


def as_built_in(statistic: Any) -> Statistic | None:
    """The built-in that computes ``statistic``, as ``partial(np.std, ddof=1)`` has one."""
    if isinstance(statistic, Statistic):
        return statistic
    if isinstance(statistic, functools.partial) and not statistic.args:
        inner = as_built_in(statistic.func)
        options = {k: v for k, v in statistic.keywords.items() if (k, str(v)) != ("axis", "0")}
        if inner is not None and set(options) <= {"ddof"} & set(vars(inner)):
            return dataclasses.replace(inner, **options)
    return next((form for known, form in _BUILT_IN_FORMS if statistic is known), None)


def resolve(statistic: Callable[..., Any]) -> BuiltIn | UserStatistic:
    if isinstance(statistic, UserStatistic):
        return statistic
    if not callable(statistic):
        raise TypeError(f"statistic must be a function such as jb.stats.mean, not {statistic!r}.")
    if statistic is stats.quantile or statistic is stats.trimmed_mean:
        raise TypeError(f"Give the statistic its level, as in jb.stats.{statistic.__name__}(0.1).")
    if (built_in := as_built_in(statistic)) is not None:
        return BuiltIn(built_in)
    try:
        parameters = dict(inspect.signature(statistic).parameters)
    except ValueError:  # functions written in C may have no signature
        parameters = {}
    weighted = "weights" in parameters and parameters["weights"].default is inspect.Parameter.empty
    takes_axis = "axis" in parameters and "axis" not in getattr(statistic, "keywords", {})
    return UserStatistic(Function.of(statistic), weighted, takes_axis, name_of(statistic))


def name_of(statistic: Callable[..., Any]) -> str:
    name = getattr(getattr(statistic, "func", statistic), "__name__", "statistic")
    return "statistic" if name == "<lambda>" else name
