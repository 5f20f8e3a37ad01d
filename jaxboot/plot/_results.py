"""Plots of estimates with their intervals, and of regret."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.options import central_levels
from jaxboot._core.printing import printable
from jaxboot._core.tree import flatten
from jaxboot._resampling import DEFAULT, Result, no_effect
from jaxboot.bandits import Simulation
from jaxboot.mcmc import Chains, Prediction
from jaxboot.plot._figures import (
    LITERAL,
    Axes,
    add_legend,
    by_name,
    draws_of,
    panels_for,
)
from jaxboot.plot._intervals import Scale, draw_arrows, limits_for, mark


def _ends(
    result: Result, level: float, method: str | None, simultaneous: bool = False
) -> np.ndarray:
    """Return the low and the high ends, in the order of the summary's rows."""
    ends = (result.simultaneous_interval if simultaneous else result.interval)(level, method)
    leading = int(result.groups is not None)
    return np.array([flatten(end, np.float64, leading).ravel() for end in jax.device_get(ends)])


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
        labels, draws = draws_of(result)
        estimates, ends = draws.mean((0, 1)), np.quantile(draws, central_levels(level), axis=(0, 1))
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(label, next(counters[label])) for label in labels], estimates, ends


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
    named = by_name("distribution", results, Result)
    (ax,) = panels_for(1, axes, (6, 3))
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
    is_named = len(labels) > 1 or result._entry_names
    scale = Scale.of([result for _, result in named], labels[column] if is_named else None)
    if scale.effect and result._groups is not None and result._each.size == 1:
        scale = Scale.of([result for _, result in named])
        scale = scale._replace(words=f"{labels[column]}: {scale.words}")
    scale.label(ax)
    scale.mark_no_effect(ax)
    ax.set(ylabel="density", yticks=[])
    ax.spines[["top", "right"]].set_visible(False)
    draw_arrows(ax, drawn)
    ax.set_ylim(0, (ax.dataLim.y1 or 1) / max(height - 0.06, 0.5))
    if isinstance(results, Mapping):
        add_legend(ax, legend, loc="center right")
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

    Each row ends with its numbers. An interval that is infinite, or far wider than most, ends in an
    arrow. Chains and predictions show their posterior means and central intervals.

    Args:
        reference: Where to draw a vertical line. A comparison has one at no effect.
        simultaneous: Draw the band that covers all of a result's entries at once.

    >>> result = jb.bootstrap(0, np.arange(60).reshape(20, 3))
    >>> len(jb.plot.forest(result).get_yticks())
    3
    """
    named: list[tuple[str, Any]] = by_name("forest", results, Result, Chains, Prediction)
    tables = [_forest_rows(result, level, method, simultaneous) for _, result in named]
    labels = dict.fromkeys(label for own, _, _ in tables for label in own)
    places = {label: place for place, label in enumerate(labels)}
    (ax,) = panels_for(1, axes, (8, 0.7 + len(labels) * (0.1 + 0.22 * len(named))))
    scale = Scale.of([result for _, result in named])
    drawn, legend = [], []
    for i, ((name, _), (own, estimates, ends)) in enumerate(zip(named, tables, strict=True)):
        rows = np.array([places[label] for label in own]) + 0.8 * ((i + 0.5) / len(named) - 0.5)
        style = {"color": f"C{i}", "linewidth": 2}
        ax.hlines(rows, *ends, **style)
        drawn += [(pair, row, style) for pair, row in zip(ends.T, rows, strict=True)]
        (dots,) = ax.plot(estimates, rows, "o", **style)
        legend.append((dots, name))
        for row, *numbers in zip(rows, estimates, *ends, strict=True):
            place = (1, row), (10, 0), ax.get_yaxis_transform(), "offset points"
            colour = f"C{i}" if len(named) > 1 else "0.15"
            ax.annotate(scale.worded(*numbers), *place, va="center", color=colour)

    if reference is None:
        scale.mark_no_effect(ax)
        marks = [no_effect(scale.effect)] if scale.effect else []
    else:
        mark(ax, reference)
        marks = [reference]
    _, all_estimates, all_ends = zip(*tables, strict=True)
    ax.set_xlim(limits_for(np.hstack(all_ends), np.hstack(all_estimates), marks))
    draw_arrows(ax, drawn)
    ax.set_yticks(range(len(labels)), [printable(label) for label, _ in labels], **LITERAL)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, pad=8)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    scale.label(ax, f" ({100 * level:g}% {'simultaneous ' * simultaneous}intervals)")
    if isinstance(results, Mapping):
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 1}
        add_legend(ax, legend, **above, ncols=3, frameon=False)
    return ax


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
    named = by_name("regret", runs, Simulation)
    levels = central_levels(level)
    (ax,) = panels_for(1, axes, (6.5, 3.6))
    legend = []
    for name, run in named:
        totals = np.asarray(run.regret)
        (line,) = ax.plot(run.steps, totals.mean(0))
        legend.append((line, name))
        band = np.quantile(totals, levels, axis=0)
        ax.fill_between(run.steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel="regret")
    if isinstance(runs, Mapping):
        add_legend(ax, legend)
    return ax
