"""A copy of a Python function that is unaffected when its variables are later rebound.

A bootstrap's result calls the user's statistic again for its jackknife, perhaps after the user's
loop has given its variables other values. A trace would fix them, but a statistic that runs in
plain Python has none, so the result keeps a ``FrozenFunction`` instead.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from inspect import ismodule
from types import CellType, CodeType, FunctionType
from typing import Any

from jaxboot._core.functions.host import OnHost
from jaxboot._core.types import PyTree, UserFunction


class FrozenFunction:
    """Calls a copy of a function, in which each global and enclosing name stays bound as it was."""

    def __init__(self, function: UserFunction) -> None:
        self.original = function
        self._copy = _copy_of(function, {})

    def __call__(self, *args: PyTree, **keywords: PyTree) -> PyTree:
        return self._copy(*args, **keywords)

    def __reduce__(self) -> tuple[type, tuple[UserFunction]]:
        """Pickle the original function, since pickle cannot find the copy by its name."""
        return FrozenFunction, (self.original,)


def _copy_of(value: Any, copies: dict[int, FunctionType], module: str | None = None) -> Any:
    """Copy a function with the present bindings of its variables. Return any other value as it is.

    The functions that it refers to are copied too, if they come from its own ``module``, which is
    None for the outermost. ``copies`` maps the id of each function met so far to its copy, so that
    recursion ends. The values of the variables are shared, and not copied.
    """
    if isinstance(value, OnHost):  # the wrapper by which a user asks to run in plain Python
        return OnHost(_copy_of(value.function, copies, module), value.like, value.vectorized)
    if type(value) is functools.partial:
        inner = _copy_of(value.func, copies, module)
        return functools.partial(inner, *value.args, **value.keywords)
    if not isinstance(value, FunctionType) or module not in (None, value.__module__):
        return value
    if id(value) in copies:
        return copies[id(value)]
    return _copy_of_function(value, copies)


def _copy_of_function(function: FunctionType, copies: dict[int, FunctionType]) -> FunctionType:
    """Rebuild a plain Python function on globals and closure cells of its own.

    When the user later rebinds one of those names, the copy still sees the old value.
    """
    global_names = set(_names_in(function.__code__)) & function.__globals__.keys()
    old_cells = function.__closure__ or ()
    if not old_cells and all(ismodule(function.__globals__[name]) for name in global_names):
        return function  # it reads no variable

    # A formula or a query reads variables that the code does not name, so all are kept.
    scope = dict(function.__globals__)
    new_cells = tuple(CellType() for _ in old_cells)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, new_cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    copies[id(function)] = copy  # before its variables are filled in, since they may refer to it

    for name in global_names:
        scope[name] = _copy_of(scope[name], copies, function.__module__)
    for new_cell, old_cell in zip(new_cells, old_cells, strict=True):
        with suppress(ValueError):  # a name that is not bound yet
            new_cell.cell_contents = _copy_of(old_cell.cell_contents, copies, function.__module__)
    return copy


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that ``code`` and the functions nested in it use.

    The globals among them are the ones that may be helper functions, which must be copied too.
    """
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
