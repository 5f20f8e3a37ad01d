"""Plots of a posterior's draws, and of its predictions."""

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
        ax.fill_between(
            range(draws.shape[1]), *np.quantile(draws, [0.05, 0.95], axis=0), color="0.85"
        )
        ax.plot(draws[:: max(len(draws) // num_chains, 1)][:num_chains].T, linewidth=0.5)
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
        edges = np.histogram_bin_edges(draws, 60, tuple(np.quantile(draws, [0.0005, 0.9995])))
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
    named, levels = by_name("band", predictions, Prediction), sorted(np.ravel(level), reverse=True)
    curves = [_curve(prediction, name) for _, prediction in named]
    places = np.arange(curves[0][1].shape[1]) if x is None else np.asarray(x)
    if any(places.shape != draws.shape[1:] for _, draws in curves):
        sizes = ", ".join(str(draws.shape[1]) for _, draws in curves)
        raise ValueError(f"x needs one entry for each of {sizes} values, not shape {places.shape}.")
    (ax,) = panels_for(1, axes, (6, 3.2))
    order = np.arange(len(places)) if places.dtype.kind in "US" else places.argsort(stable=True)
    legend = []
    for (label, _), (_, draws) in zip(named, curves, strict=True):
        (line,) = ax.plot(places[order], np.median(draws, 0)[order], linewidth=1.5)
        legend.append((line, label or "median"))
        for depth, each in enumerate(levels):
            ends = np.quantile(draws, central_levels(each), axis=0)[:, order]
            style = {
                "color": line.get_color(),
                "alpha": min(0.15 * (depth + 1), 0.5),
                "linewidth": 0,
            }
            area = ax.fill_between(places[order], *ends, **style)
            if not isinstance(predictions, Mapping):
                legend.insert(1, (area, f"{100 * each:g}% interval"))
    ax.set_xlabel(printable(str(getattr(x, "name", None) or "")), **LITERAL)
    ax.set_ylabel(printable(curves[0][0]), **LITERAL)
    ax.margins(x=0)
    add_legend(ax, legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def _curve(prediction: Prediction, name: str | None) -> tuple[str, np.ndarray]:
    """Return the name of one curve, and its draws with axes (draw, point)."""
    draws = prediction.draws
    curves = dict(draws) if isinstance(draws, Mapping) else {"prediction": draws}
    curves = {
        key: x for key, x in curves.items() if getattr(x, "ndim", 0) == 2 and name in (None, key)
    }
    if len(curves) != 1:
        held = printable(", ".join(Layout.of(draws, 1).leaf_names("prediction")))
        raise ValueError(
            "jb.plot.band draws one curve, which is a vector for each draw. Choose it with name=, "
            f"from {held}."
        )
    [(key, values)] = curves.items()
    return str(key), np.asarray(values, float)
