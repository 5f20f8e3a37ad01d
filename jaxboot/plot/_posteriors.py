"""Plots of a posterior's draws, and of its predictions.

``parameters_of`` gives each chosen scalar's draws by name, with axes (chain, draw). A
``Prediction`` holds a function of each posterior draw. ``LITERAL`` stops Matplotlib from reading a
label as a formula.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.options import central_levels
from jaxboot._core.printing import printable
from jaxboot._core.tree import Layout
from jaxboot._core.types import Data
from jaxboot.mcmc import Chains, Prediction
from jaxboot.plot._figures import (
    LITERAL,
    Axes,
    add_legend,
    by_name,
    check_kind,
    histogram_range,
    panels_for,
    parameters_of,
)


@entry_point
def trace(
    chains: Chains, names: Sequence[str] | None = None, *, num_chains: int = 4, axes: Axes = None
) -> list[Axes]:
    """The paths of a few chains over the 5% to 95% range of all, one parameter a panel.

    Args:
        names: Parameters such as ``"beta"`` or ``"beta[2]"``; by default the first twelve.

    >>> len(jb.plot.trace(jb.metropolis(0, lambda x: -x @ x, np.zeros(2))))
    2
    """
    check_kind("trace", chains, Chains)
    parameters = parameters_of(chains, names)
    panels = panels_for(len(parameters), axes, (8, 1.5))
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        ax.fill_between(range(draws.shape[1]), low, high, color="0.85")
        stride = max(len(draws) // num_chains, 1)  # the chains shown are evenly spaced among all
        ax.plot(draws[::stride][:num_chains].T, linewidth=0.5)
        ax.set_ylabel(printable(name), **LITERAL)
    panels[-1].set_xlabel("draw")
    return panels


@entry_point
def density(
    chains: Chains | Prediction, names: Sequence[str] | None = None, *, axes: Axes = None
) -> list[Axes]:
    """Each parameter's histogram, with the outlines of the two halves of the chains.

    A prediction has a panel for each of its values.

    >>> len(jb.plot.density(jb.metropolis(0, lambda x: -x @ x, np.zeros(2)), ["x[1]"]))
    1
    """
    check_kind("density", chains, Chains, Prediction)
    parameters = parameters_of(chains, names)
    panels = panels_for(len(parameters), axes, (3, 2.2), columns=3)
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        edges = np.histogram_bin_edges(draws, 60, histogram_range(draws))
        ax.hist(draws.ravel(), edges, density=True, color="0.85")
        for half in np.array_split(draws, min(len(draws), 2)):
            ax.hist(half.ravel(), edges, density=True, histtype="step")
        ax.set_xlabel(printable(name), **LITERAL)
        ax.set_yticks([])
    return panels


@entry_point
def band(
    predictions: Prediction | Mapping[str, Prediction],
    x: Data = None,
    level: float | Sequence[float] = (0.68, 0.95),
    *,
    name: str | None = None,
    axes: Axes = None,
) -> Axes:
    """A predicted curve's median within its central intervals; a dict overlays several.

    Args:
        x: Where each of the prediction's values lies, in any order. By default they are numbered.
        name: Which curve to draw, if the prediction is a dict of several.

    >>> chains = jb.metropolis(0, lambda slope: -((slope - 2) ** 2), 0.0)
    >>> x = np.linspace(0, 1, 20)
    >>> len(jb.plot.band(chains.predict(jnp.multiply, x), x).collections)
    2
    """
    named = by_name("band", predictions, Prediction)
    levels = sorted(np.ravel(level), reverse=True)  # the widest band is drawn first
    curves = [_curve(prediction, name) for _, prediction in named]
    curve_name, first_draws = curves[0]
    places = np.arange(first_draws.shape[1]) if x is None else np.asarray(x)
    if any(places.shape != draws.shape[1:] for _, draws in curves):
        sizes = ", ".join(str(draws.shape[1]) for _, draws in curves)
        raise ValueError(f"x needs one entry for each of {sizes} values, not shape {places.shape}.")
    (ax,) = panels_for(1, axes, (6, 3.2))
    are_categories = all(isinstance(place, str | bytes) for place in places)
    order = np.arange(len(places)) if are_categories else places.argsort(stable=True)
    legend = []
    for (label, _), (_, draws) in zip(named, curves, strict=True):
        (line,) = ax.plot(places[order], np.median(draws, 0)[order], linewidth=1.5)
        legend.append((line, label or "median"))
        for depth, coverage in enumerate(levels):
            low, high = np.quantile(draws, central_levels(coverage), axis=0)[:, order]
            opacity = min(0.15 * (depth + 1), 0.5)
            area = ax.fill_between(
                places[order], low, high, color=line.get_color(), alpha=opacity, linewidth=0
            )
            if not isinstance(predictions, Mapping):
                legend.insert(1, (area, f"{100 * coverage:g}% interval"))
    x_name = getattr(x, "name", None) or ""  # a pandas or polars Series has one
    ax.set_xlabel(printable(str(x_name)), **LITERAL)
    ax.set_ylabel(printable(curve_name), **LITERAL)
    ax.margins(x=0)
    add_legend(ax, legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def _curve(prediction: Prediction, name: str | None) -> tuple[str, np.ndarray]:
    """Return the name of a prediction's one curve, and its draws with axes (draw, point).

    A curve is an output that is a vector for each draw. If there are several, ``name`` must choose.

    ``band`` draws the median and the intervals of these at each point.
    """
    draws = prediction.draws
    outputs = draws if isinstance(draws, Mapping) else {"prediction": draws}
    curves = {}
    for key, output in outputs.items():
        if getattr(output, "ndim", 0) == 2 and name in (None, key):
            curves[key] = output
    if len(curves) != 1:
        # The message lists the prediction's outputs by name.
        held = printable(", ".join(Layout.of(draws, 1).leaf_names("prediction")))
        raise ValueError(
            "jb.plot.band draws one curve, which is a vector for each draw. Choose it with name=, "
            f"from {held}."
        )
    [(key, values)] = curves.items()
    return str(key), np.asarray(values, float)
