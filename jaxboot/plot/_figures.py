"""What the plots share: panels, legends, and the draws of a posterior.

``Chains`` holds a Metropolis run's draws of the parameters, and a ``Prediction`` a function of each
such draw.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxboot._core.printing import import_extra, printable, require_one
from jaxboot._core.tree import Layout, flatten
from jaxboot._resampling import Result
from jaxboot.bandits import Simulation
from jaxboot.mcmc import Chains, Prediction

T = TypeVar("T")
Axes: TypeAlias = Any  # matplotlib's, which is imported only when it is used
_MAX_PANELS = 12  # unless the user names the parameters to show
# Text options, without which Matplotlib reads what lies between two dollar signs as a formula.
LITERAL = {"parse_math": False, "usetex": False}
_DESCRIPTIONS: dict[type, str] = {
    Result: "a bootstrap's Result",
    Chains: "the Chains of jb.metropolis",
    Prediction: "a Prediction",
    Simulation: "a bandit's Simulation",
}


def panels_for(count: int, axes: Axes, size: tuple[float, float], columns: int = 1) -> list[Axes]:
    """Return ``count`` axes: the first of the user's, or a new figure's in so many ``columns``.

    ``size`` is the width and the height of one new panel, in inches.

    The plots get their axes here, so that each can draw into a figure of the user's.
    """
    if axes is not None:
        given = list(np.ravel(axes))
        if len(given) < count:
            raise ValueError(f"This plot needs {count} axes, but got {len(given)}.")
        return given[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def check_kind(plot: str, value: object, *kinds: type) -> None:
    """Raise unless ``value`` is of a kind that the plot takes, and is not a batch of them.

    Each plot checks its input first, so that the error names the function ``plot`` and what it
    takes. ``require_one`` refuses a value that is traced or a batch from ``vmap``, which has no one
    set of numbers to draw.
    """
    if not isinstance(value, kinds):
        taken = " or ".join(_DESCRIPTIONS[kind] for kind in kinds)
        raise TypeError(f"jb.plot.{plot} takes {taken}, not {type(value).__name__}.")
    if isinstance(value, Result | Chains):
        require_one(f"jb.plot.{plot}", value._is_single_and_concrete)


def by_name(plot: str, given: T | Mapping[str, T], *kinds: type) -> list[tuple[str, T]]:
    """Return (legend name, value) pairs from a dict, or from a lone value, whose name is empty.

    A plot that overlays several results thus treats one as it does many. Each value must be of one
    of the ``kinds``.
    """
    named = list(given.items()) if isinstance(given, Mapping) else [("", given)]
    if not named:
        raise ValueError(f"jb.plot.{plot} got an empty dict, so there is nothing to draw.")
    for _, value in named:
        check_kind(plot, value, *kinds)
    return named


def add_legend(ax: Axes, entries: list[tuple[Any, str]], **options: Any) -> None:
    """Add a legend of what the axes held already, and then of the (artist, name) ``entries``.

    A plot that is drawn on the user's axes thus keeps their entries. The names are shown as they
    were given, dollar signs and all. Only their control characters are escaped, by ``printable``.
    """
    handles, labels = ax.get_legend_handles_labels()
    for artist, name in entries:  # for a legend that the user makes later
        artist.set_label(printable(name).replace("$", r"\$"))
    # Matplotlib leaves out a label that starts with an underscore, so the names come afterwards.
    handles += [artist for artist, _ in entries]
    legend = ax.legend(handles, labels + [" "] * len(entries), **options)
    for text, (_, name) in zip(legend.get_texts()[len(labels) :], entries, strict=True):
        text.set(text=printable(name), **LITERAL)


def histogram_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of all but the outermost 0.1% of values, which would stretch an axis.

    The histograms lay their bins over it, so that a few wild draws do not squeeze the rest into
    one.
    """
    low, high = np.quantile(values, [0.0005, 0.9995])
    return low, high


def draws_of(posterior: Chains | Prediction) -> tuple[list[str], np.ndarray]:
    """Return each scalar quantity's name, and the draws with axes (chain, draw, quantity).

    A prediction counts as one chain, so that the plots can treat both kinds alike. A periodic
    parameter's draws are taken ``_unrolled``, which gathers them round their circular mean so that
    they lie in one piece.
    """
    if isinstance(posterior, Chains):
        return posterior._replace(samples=posterior._unrolled).table()
    draws = jax.device_get(posterior.draws)
    # Past their first axis, of draws, the arrays are flattened and named, as in "prediction[2]".
    return Layout.of(draws, 1).names("prediction"), flatten(draws, np.float64, 1)[None]


def parameters_of(
    posterior: Chains | Prediction, names: Sequence[str] | None
) -> dict[str, np.ndarray]:
    """Return the (chain, draw) array of each chosen scalar parameter, in the order of ``names``.

    A name such as "beta" chooses all of "beta[0]", "beta[1]" and so on. None chooses the first few.

    The trace, density and corner plots make their panels from these, and ``names`` is their
    argument.
    """
    labels, draws = draws_of(posterior)
    if names is None:
        return {label: draws[..., i] for i, label in enumerate(labels[:_MAX_PANELS])}
    chosen: dict[str, np.ndarray] = {}
    for name in [names] if isinstance(names, str) else names:
        own = [i for i, label in enumerate(labels) if name in (label, label.partition("[")[0])]
        if not own:
            known = printable(", ".join(labels))
            raise ValueError(f"No parameter is named {name!r}. There are: {known}.")
        chosen |= {labels[i]: draws[..., i] for i in own}
    if not chosen:
        raise ValueError("names must hold at least one parameter.")
    return chosen
