"""Pictures of results. Each draws on matplotlib axes, new ones by default, and returns them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.options import central_levels
from jaxboot._core.printing import import_extra, printable, require_one
from jaxboot._core.tree import Layout, flatten
from jaxboot._resampling import DEFAULT, Result, no_effect
from jaxboot.bandits import Simulation
from jaxboot.mcmc import Chains, Prediction

__all__ = ["density", "distribution", "forest", "regret", "trace"]

T = TypeVar("T")
Axes: TypeAlias = Any  # matplotlib's, which is imported only when it is used
_MAX_PANELS = 12
# Otherwise Matplotlib reads whatever lies between two dollar signs as a formula.
_LITERAL = {"parse_math": False, "usetex": False}
_DESCRIPTIONS: dict[type, str] = {
    Result: "a bootstrap's Result",
    Chains: "the Chains of jb.metropolis",
    Prediction: "a Prediction",
    Simulation: "a bandit's Simulation",
}


def _panels(count: int, axes: Axes, size: tuple[float, float], columns: int = 1) -> list[Axes]:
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


def _check_kind(plot: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        taken = " or ".join(_DESCRIPTIONS[kind] for kind in kinds)
        raise TypeError(f"jb.plot.{plot} takes {taken}, not {type(value).__name__}.")
    if isinstance(value, Result | Chains):
        require_one(f"jb.plot.{plot}", value._is_one)


def _named(plot: str, given: T | Mapping[str, T], *kinds: type) -> list[tuple[str, T]]:
    """Return each thing to draw with its name in the legend, which one alone does not have."""
    named = list(given.items()) if isinstance(given, Mapping) else [("", given)]
    if not named:
        raise ValueError(f"jb.plot.{plot} got an empty dict, so there is nothing to draw.")
    for _, value in named:
        _check_kind(plot, value, *kinds)
    return named


def _add_legend(ax: Axes, entries: list[tuple[Any, str]], **options: Any) -> None:
    """List what the axes held already, and then each artist of ``entries`` under its name."""
    handles, labels = ax.get_legend_handles_labels()
    for artist, name in entries:  # for a legend that the user makes later
        artist.set_label(printable(name).replace("$", r"\$"))
    # Matplotlib leaves out a label that starts with an underscore, so the names come afterwards.
    handles += [artist for artist, _ in entries]
    legend = ax.legend(handles, labels + [" "] * len(entries), **options)
    for text, (_, name) in zip(legend.get_texts()[len(labels) :], entries, strict=True):
        text.set(text=printable(name), **_LITERAL)


def _ends(
    result: Result, level: float, method: str | None, simultaneous: bool = False
) -> np.ndarray:
    """Return the low and the high ends, in the order of the summary's rows."""
    ends = (result.simultaneous_interval if simultaneous else result.interval)(level, method)
    leading = int(result.groups is not None)
    return np.array([flatten(end, np.float64, leading).ravel() for end in jax.device_get(ends)])


def _draws_of(posterior: Chains | Prediction) -> tuple[list[str], np.ndarray]:
    """Return each quantity's name, and the draws with axes (chain, draw, quantity)."""
    if isinstance(posterior, Chains):
        return posterior._replace(samples=posterior._unrolled).table()
    draws = jax.device_get(posterior.draws)
    return Layout.of(draws, 1).names("prediction"), flatten(draws, np.float64, 1)[None]


def _forest_rows(
    result: Result | Chains | Prediction, level: float, method: str | None, simultaneous: bool
) -> tuple[list[tuple[str, int]], np.ndarray, np.ndarray]:
    """Return each entry's label, its estimate and its interval.

    A label comes with the number of entries before it that read the same.
    """
    if isinstance(result, Result):
        labels, estimates = result._labels(), np.asarray(result._estimate)
        ends = _ends(result, level, method, simultaneous)
    elif method is not None or simultaneous:
        raise ValueError("Draws have a central interval only, and no method= or simultaneous=.")
    else:
        labels, draws = _draws_of(result)
        estimates, ends = draws.mean((0, 1)), np.quantile(draws, central_levels(level), axis=(0, 1))
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(label, next(counters[label])) for label in labels], estimates, ends


def _draw_unbounded(ax: Axes, intervals: list[tuple[np.ndarray, float, dict[str, Any]]]) -> None:
    """Each is two ends, a height and a style. An infinite end is an arrow at the axes' edge."""
    edges = ax.get_xlim()
    for ends, height, style in intervals:
        if np.isinf(ends).any():
            ax.plot(ends.clip(*edges), [height] * 2, **style)
            for edge, end, arrow in zip(edges, ends, "<>", strict=True):
                if np.isinf(end):
                    ax.plot(edge, height, arrow, clip_on=False, **style)
    ax.set_xlim(edges)


@entry_point
def distribution(
    results: Result | Mapping[str, Result],
    level: float = 0.95,
    method: str | None = None,
    *,
    entry: int | str = 0,
    axes: Axes = None,
) -> Axes:
    """A histogram of the draws with the estimate and interval; a dict overlays several.

    With a textbook ``method`` it is of the replicates.

    Args:
        entry: Which entry of the statistic to show, by its place or label in the summary.

    >>> jb.plot.distribution(jb.bootstrap(0, np.arange(20))).get_xlabel()
    'mean'
    """
    named = _named("distribution", results, Result)
    (ax,) = _panels(1, axes, (6, 3))
    drawn, legend = [], []
    for row, (name, result) in enumerate(named):
        labels = result._labels()
        if isinstance(entry, str) and entry not in labels:
            raise ValueError(f"entry must be one of {', '.join(map(repr, labels))}, not {entry!r}.")
        column = labels.index(entry) if isinstance(entry, str) else entry
        is_default = method is None or method.lower() == DEFAULT
        values = np.asarray(result._draws if is_default else result._replicates)[:, column].astype(
            float
        )
        values, colour = values[np.isfinite(values)], f"C{row}"
        *_, (area,) = ax.hist(
            values,
            _bin_edges(values) if len(values) else 1,
            density=len(values) > 0,
            histtype="stepfilled",
            alpha=0.4,
            color=colour,
        )
        legend.append((area, name))
        # The intervals sit in a strip at the top, in the axes' own height.
        style = {"color": colour, "transform": ax.get_xaxis_transform()}
        height = 0.96 - 0.045 * row
        drawn.append((_ends(result, level, method)[:, column], height, style))
        ax.plot(drawn[-1][0], [height] * 2, marker="|", **style)
        ax.plot(float(result._estimate[column]), height, "o", markersize=5, **style)
        ax.set_xlabel(printable(labels[column]), **_LITERAL)
    ax.set_ylabel("density")
    _draw_unbounded(ax, drawn)
    ax.set_ylim(0, (ax.dataLim.y1 or 1) / max(height - 0.06, 0.5))
    if isinstance(results, Mapping):
        _add_legend(ax, legend, loc="center right")
    return ax


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Replicates of counts lie on a lattice, which bins of another width would turn into a comb."""
    low, high = np.quantile(values, [0.0005, 0.9995])
    gaps = np.diff(np.unique(values[(values >= low) & (values <= high)]))
    gaps = gaps[gaps > 1e-4 * (high - low)]
    if not len(gaps) or gaps.min() < 1e-3 * (high - low):
        return np.histogram_bin_edges(values, 60, (low, high))
    width = gaps.min() * math.ceil((high - low) / gaps.min() / 60)
    return np.arange(low - gaps.min() / 2, high + width, width)


@entry_point
def forest(
    results: Result | Chains | Prediction | Mapping[str, Result | Chains | Prediction],
    level: float = 0.95,
    method: str | None = None,
    *,
    reference: float | None = None,
    simultaneous: bool = False,
    axes: Axes = None,
) -> Axes:
    """Each entry's estimate and interval on a row of its own; a dict sets several side by side.

    Chains and predictions show their posterior means and central intervals.

    Args:
        reference: Where to draw a vertical line. A comparison has one at no effect.
        simultaneous: Draw the band that covers all of a result's entries at once.

    >>> result = jb.bootstrap(0, np.arange(60).reshape(20, 3))
    >>> len(jb.plot.forest(result).get_yticks())
    3
    """
    named: list[tuple[str, Any]] = _named("forest", results, Result, Chains, Prediction)
    tables = [_forest_rows(result, level, method, simultaneous) for _, result in named]
    labels = dict.fromkeys(label for own, _, _ in tables for label in own)
    places = {label: place for place, label in enumerate(labels)}
    (ax,) = _panels(1, axes, (6, 0.6 + 0.2 * len(labels) * (1 + len(named) / 2)))
    drawn, legend = [], []
    for i, (name, result) in enumerate(named):
        own, estimates, ends = tables[i]
        rows = np.array([places[label] for label in own]) + 0.6 * ((i + 0.5) / len(named) - 0.5)
        ax.hlines(rows, *ends, color=f"C{i}")
        drawn += [(pair, row, {"color": f"C{i}"}) for pair, row in zip(ends.T, rows, strict=True)]
        ax.update_datalim([(end, rows[0]) for end in ends.ravel() if np.isfinite(end)])
        (dots,) = ax.plot(estimates, rows, "o", color=f"C{i}", markersize=5)
        legend.append((dots, name))
        if reference is None and isinstance(result, Result) and result._effect:
            reference = no_effect(result._effect)
    if reference is not None:
        ax.axvline(reference, color="0.5", linewidth=0.8, zorder=0)
    ax.autoscale_view()
    _draw_unbounded(ax, drawn)
    ax.set_yticks(range(len(labels)), [printable(label) for label, _ in labels], **_LITERAL)
    kind = "simultaneous interval" if simultaneous else "interval"
    ax.set(ylim=(len(labels) - 0.5, -0.5), xlabel=f"estimate and {100 * level:g}% {kind}")
    if isinstance(results, Mapping):
        _add_legend(ax, legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def _parameters(
    posterior: Chains | Prediction, names: Sequence[str] | None
) -> dict[str, np.ndarray]:
    labels, draws = _draws_of(posterior)
    wanted = [names] if isinstance(names, str) else names
    chosen = {
        label: draws[..., i]
        for i, label in enumerate(labels)
        if wanted is None or label in wanted or label.partition("[")[0] in wanted
    }
    if not chosen:
        known = printable(", ".join(labels))
        raise ValueError(f"No parameter is named {names!r}. There are: {known}.")
    return dict(list(chosen.items())[: _MAX_PANELS if names is None else None])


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
    _check_kind("trace", chains, Chains)
    parameters = _parameters(chains, names)
    panels = _panels(len(parameters), axes, (8, 1.5))
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        ax.fill_between(
            range(draws.shape[1]), *np.quantile(draws, [0.05, 0.95], axis=0), color="0.85"
        )
        ax.plot(draws[:: max(len(draws) // num_chains, 1)][:num_chains].T, linewidth=0.5)
        ax.set_ylabel(printable(name), **_LITERAL)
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
    _check_kind("density", chains, Chains, Prediction)
    parameters = _parameters(chains, names)
    panels = _panels(len(parameters), axes, (3, 2.2), columns=3)
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        edges = np.histogram_bin_edges(draws, 60, tuple(np.quantile(draws, [0.0005, 0.9995])))
        ax.hist(draws.ravel(), edges, density=True, color="0.85")
        for half in np.array_split(draws, min(len(draws), 2)):
            ax.hist(half.ravel(), edges, density=True, histtype="step")
        ax.set_xlabel(printable(name), **_LITERAL)
        ax.set_yticks([])
    return panels


@entry_point
def regret(
    runs: Simulation | Mapping[str, Simulation], level: float = 0.9, *, axes: Axes = None
) -> Axes:
    """Mean regret over time, in a band that holds ``level`` of the replications.

    A mean above its band shows that a few replications got stuck.

    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(2), jb.bandits.Bernoulli([0.1, 0.9]), 500)
    >>> jb.plot.regret({"Thompson": run}).get_ylabel()
    'regret'
    """
    named = _named("regret", runs, Simulation)
    levels = central_levels(level)
    (ax,) = _panels(1, axes, (6.5, 3.6))
    legend = []
    for name, run in named:
        totals = np.asarray(run.regret)
        (line,) = ax.plot(run.steps, totals.mean(0))
        legend.append((line, name))
        band = np.quantile(totals, levels, axis=0)
        ax.fill_between(run.steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel="regret")
    if isinstance(runs, Mapping):
        _add_legend(ax, legend)
    return ax
