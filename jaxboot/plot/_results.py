"""Plots of estimates with their intervals, and of a bandit's regret.

A result has an *entry* for each number that it estimates, which is a row of its summary. If the
data was split into *groups*, it has the entries of one group after another. A bootstrap's
*replicates* are the statistic on each resample. Its *draws* are those replicates corrected for a
small or skewed sample, and their quantiles give its default interval. Both have the axes (resample,
entry).

A ``Scale`` describes an axis of estimates: the words of its label, and their *effect*, which is how
they compare two samples, such as by their difference.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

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
    histogram_range,
    panels_for,
)
from jaxboot.plot._intervals import Scale, draw_arrows, limits_for, mark

_BINS = 60


class _ForestRows(NamedTuple):
    """The entries of one result, as a forest plot shows them."""

    # Each entry's label, and how many earlier ones have the same. Results share a row by this key.
    keys: list[tuple[str, int]]
    estimates: np.ndarray
    ends: np.ndarray  # a row of the intervals' low ends, over a row of their high ones


def _ends(
    result: Result, level: float, method: str | None, simultaneous: bool = False
) -> np.ndarray:
    """Return the ends of every entry's interval, with axes (low or high, entry).

    Both plots of intervals draw these. An interval comes in the statistic's own pytree, and is
    flattened here to the order of the entries. With groups, each of its arrays has a first axis of
    groups. ``simultaneous`` asks for the band that covers all entries at once.
    """
    interval = result.simultaneous_interval if simultaneous else result.interval
    ends = jax.device_get(interval(level, method))
    num_group_axes = 0 if result.groups is None else 1
    return np.array([flatten(end, np.float64, num_group_axes).ravel() for end in ends])


def _forest_rows(
    result: Result | Chains | Prediction, level: float, method: str | None, simultaneous: bool
) -> _ForestRows:
    """Return a bootstrap's estimates and intervals, or a posterior's means and central ones.

    ``forest`` can then draw every kind of result alike.
    """
    if isinstance(result, Result):
        labels = result._labels()
        estimates = np.asarray(result._estimate)
        ends = _ends(result, level, method, simultaneous)
    elif method is not None or simultaneous:
        raise ValueError("Draws have a central interval only, and no method= or simultaneous=.")
    else:
        labels, draws = draws_of(result)
        estimates = draws.mean((0, 1))
        ends = np.quantile(draws, central_levels(level), axis=(0, 1))
    keys = []
    seen: Counter[str] = Counter()
    for label in labels:
        keys.append((label, seen[label]))
        seen[label] += 1
    return _ForestRows(keys, estimates, ends)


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
    intervals = []
    legend = []
    for row, (name, result) in enumerate(named):
        column = _column_of(result, entry)
        colour = f"C{row}"
        is_default = method is None or method.lower() == DEFAULT
        values = np.asarray(result._draws if is_default else result._replicates)[:, column]
        legend.append((_draw_histogram(ax, values.astype(float), colour), name))
        # The intervals sit in a strip at the top, at heights that are shares of the axes' own.
        style = {"color": colour, "transform": ax.get_xaxis_transform()}
        height = 0.96 - 0.045 * row
        ends = _ends(result, level, method)[:, column]
        intervals.append((ends, height, style))
        ax.plot(ends, [height, height], marker="|", **style)
        ax.plot(float(result._estimate[column]), height, "o", markersize=5, **style)
    scale = _scale_of_entry([result for _, result in named], column)
    scale.label(ax)
    scale.mark_no_effect(ax)
    ax.set(ylabel="density", yticks=[])
    ax.spines[["top", "right"]].set_visible(False)
    draw_arrows(ax, intervals)
    # The tallest bar ends just under the lowest interval.
    ax.set_ylim(0, (ax.dataLim.y1 or 1) / max(height - 0.06, 0.5))
    if isinstance(results, Mapping):
        add_legend(ax, legend, loc="center right")
    return ax


def _column_of(result: Result, entry: int | str) -> int:
    """Return the place of an entry, which is given by its place or by its label.

    It reads the ``entry=`` of ``distribution``, which shows that column of the draws.
    """
    if not isinstance(entry, str):
        return entry
    labels = result._labels()
    if entry not in labels:
        raise ValueError(f"entry must be one of {', '.join(map(repr, labels))}, not {entry!r}.")
    return labels.index(entry)


def _scale_of_entry(results: list[Result], column: int) -> Scale:
    """Describe an axis that shows the entry ``column`` of each result, as the last one labels it.

    ``distribution`` labels its x axis by this, so that it says which of several entries is shown.
    """
    last = results[-1]
    labels = last._labels()
    # A lone entry has a name of its own only if its column of data had one, in ``_entry_names``.
    is_named = len(labels) > 1 or last._entry_names
    scale = Scale.of(results, labels[column] if is_named else None)
    if scale.effect and last._groups is not None and last._group_layout.size == 1:
        # ``_group_layout`` describes the entries of one group. With only one, the label names a
        # group and not a metric, so it goes in front.
        scale = Scale.of(results)
        return scale._replace(words=f"{labels[column]}: {scale.words}")
    return scale


def _draw_histogram(ax: Axes, values: np.ndarray, colour: str) -> Any:
    """Draw the density of those values that are finite, and return its patch for a legend.

    ``distribution`` draws one for each result. A resample on which the statistic is undefined gives
    NaN, which has no bin.
    """
    finite = values[np.isfinite(values)]
    bins = _bin_edges(finite) if len(finite) else 1
    _, _, (area,) = ax.hist(
        finite, bins, density=len(finite) > 0, histtype="stepfilled", alpha=0.4, color=colour
    )
    return area


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Return the edges of a histogram's bins, which fit a lattice if the values lie on one.

    Replicates of counts do, and bins of any other width would turn them into a comb.
    """
    low, high = histogram_range(values)
    gaps = np.diff(np.unique(values[(values >= low) & (values <= high)]))
    gaps = gaps[gaps > 1e-4 * (high - low)]  # smaller ones may be rounding within a lattice point
    # Values that come this close are taken for continuous, and get bins of the usual kind.
    if not len(gaps) or gaps.min() < 1e-3 * (high - low):
        return np.histogram_bin_edges(values, _BINS, (low, high))
    spacing = gaps.min()
    width = spacing * math.ceil((high - low) / spacing / _BINS)
    return np.arange(low - spacing / 2, high + width, width)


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
    keys = dict.fromkeys(key for table in tables for key in table.keys)
    row_of = {key: row for row, key in enumerate(keys)}
    (ax,) = panels_for(1, axes, (8, 0.7 + len(keys) * (0.1 + 0.22 * len(named))))
    scale = Scale.of([result for _, result in named])
    intervals = []
    legend = []
    for i, ((name, _), table) in enumerate(zip(named, tables, strict=True)):
        offset = 0.8 * ((i + 0.5) / len(named) - 0.5)  # the results share 80% of a row's height
        heights = np.array([row_of[key] for key in table.keys]) + offset
        style = {"color": f"C{i}", "linewidth": 2}
        lows, highs = table.ends
        ax.hlines(heights, lows, highs, **style)
        for ends, height in zip(table.ends.T, heights, strict=True):
            intervals.append((ends, height, style))
        (dots,) = ax.plot(table.estimates, heights, "o", **style)
        legend.append((dots, name))
        text_colour = f"C{i}" if len(named) > 1 else "0.15"
        for height, estimate, low, high in zip(heights, table.estimates, lows, highs, strict=True):
            _write_beside(ax, height, scale.worded(estimate, low, high), text_colour)

    if reference is None:
        scale.mark_no_effect(ax)
        marks = [no_effect(scale.effect)] if scale.effect else []
    else:
        mark(ax, reference)
        marks = [reference]
    all_ends = np.hstack([table.ends for table in tables])
    all_estimates = np.hstack([table.estimates for table in tables])
    ax.set_xlim(limits_for(all_ends, all_estimates, marks))
    draw_arrows(ax, intervals)
    _label_rows(ax, [label for label, _ in keys])
    kind = "simultaneous intervals" if simultaneous else "intervals"
    scale.label(ax, f" ({100 * level:g}% {kind})")
    if isinstance(results, Mapping):
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 1}
        add_legend(ax, legend, **above, ncols=3, frameon=False)
    return ax


def _write_beside(ax: Axes, height: float, text: str, colour: str) -> None:
    """Write ``text`` just outside the right edge of the axes, at a row's height.

    A forest plot prints each row's estimate and interval there.
    """
    ax.annotate(
        text,
        xy=(1, height),
        xytext=(10, 0),
        xycoords=ax.get_yaxis_transform(),
        textcoords="offset points",
        va="center",
        color=colour,
    )


def _label_rows(ax: Axes, labels: list[str]) -> None:
    """Turn the y axis into a list of rows that reads from the top, each on a faint line.

    A forest plot names its entries in this way, in the order of the summary. ``LITERAL`` stops
    Matplotlib from reading a label as a formula.
    """
    ax.set_yticks(range(len(labels)), [printable(label) for label in labels], **LITERAL)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, pad=8)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)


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
        # This is the cumulative regret, with axes (replication, recorded step).
        totals = np.asarray(run.regret)
        (line,) = ax.plot(run.steps, totals.mean(0))
        legend.append((line, name))
        band = np.quantile(totals, levels, axis=0)
        ax.fill_between(run.steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel="regret")
    if isinstance(runs, Mapping):
        add_legend(ax, legend)
    return ax
