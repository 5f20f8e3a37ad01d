"""A Python function that keeps the values which its variables have now.

A result calls a statistic on the host again for its jackknife, perhaps after the loop that made it
has gone on to other values. There is no trace to keep, so it keeps these instead.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from inspect import ismodule
from types import CellType, CodeType, FunctionType
from typing import Any

from jaxboot._core.functions.host import OnHost
from jaxboot._core.types import PyTree, UserFunction


class Snapshot:
    """Calls a copy of a function, in which each global and enclosing name stays bound as it was."""

    def __init__(self, function: UserFunction) -> None:
        self.original, self._copy = function, _copy_of(function, {})

    def __call__(self, *args: PyTree, **keywords: PyTree) -> PyTree:
        return self._copy(*args, **keywords)

    def __reduce__(self) -> tuple[type, tuple[UserFunction]]:
        return Snapshot, (self.original,)


def _copy_of(value: Any, copies: dict[int, FunctionType], module: str | None = None) -> Any:
    """The helpers that it calls are copied too, if they come from its own module."""
    if isinstance(value, OnHost):
        return OnHost(_copy_of(value.function, copies, module), value.like, value.vectorized)
    if type(value) is functools.partial:
        return functools.partial(
            _copy_of(value.func, copies, module), *value.args, **value.keywords
        )
    if not isinstance(value, FunctionType) or module not in (None, value.__module__):
        return value
    if id(value) in copies:
        return copies[id(value)]
    names = {*_names_in(value.__code__)} & value.__globals__.keys()
    if not value.__closure__ and all(ismodule(value.__globals__[name]) for name in names):
        return value  # it reads no variable
    # A formula or a query reads variables that the code does not name, so all are kept.
    scope = dict(value.__globals__)
    cells = tuple(CellType() for _ in value.__closure__ or ())
    copy = copies[id(value)] = FunctionType(value.__code__, scope, None, value.__defaults__, cells)
    copy.__kwdefaults__ = value.__kwdefaults__
    vars(copy).update(vars(value))
    scope.update({name: _copy_of(scope[name], copies, value.__module__) for name in names})
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # a name that is not bound yet
            cell.cell_contents = _copy_of(original.cell_contents, copies, value.__module__)
    return copy


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
