"""The corner plot, which shows each parameter's posterior and each pair's.

The diagonal holds histograms. Below it, each pair's two-dimensional histogram is smoothed, and its
highest-density regions are filled. A *truth* is a known value of a parameter, marked by a line.

A *position* is the pytree of all parameters. Each scalar in it has a name such as "beta[2]", which
a ``Layout`` gives, with "x" for a bare array.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.alignment import labels_of
from jaxboot._core.printing import import_extra, printable
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import Data
from jaxboot.mcmc import Chains
from jaxboot.plot._figures import LITERAL, Axes, check_kind, histogram_range, parameters_of

_SHARES = 0.95, 0.68  # of the draws, within the outer and the inner contour
_BINS = 48
_SMOOTHING = 0.9  # the sd, in bins, of the Gaussian that smooths a pair's histogram
_INCHES_A_PANEL = 1.7
_LINE_COLOUR = "#1f4e79"
_FILL_COLOURS = "#cfe0f0", "#7fa8d1"  # of the outer and the inner region
_TRUTH_COLOUR = "#d95f02"
# Pandoc's rule, by which "$P$ (days)" holds a formula and "$0-$10" does not.
_FORMULA = re.compile(r"\$(?!\s)[^$]+(?<!\s)\$(?!\d)")


class _Label(NamedTuple):
    """A parameter's label, and the text options that say whether it may hold a formula."""

    text: str
    options: dict[str, Any]


@entry_point
def corner(
    chains: Chains,
    names: Sequence[str] | None = None,
    *,
    labels: Sequence[str] | Mapping[str, str] | None = None,
    truths: Data = None,
    axes: Axes = None,
) -> Axes:
    """Each parameter's histogram, over the 68% and 95% regions of each pair.

    A title gives the median and the central 68% interval.

    Args:
        names: Parameters such as ``"beta"`` or ``"beta[2]"``; by default the first twelve.
        labels: A label for each, or a dict of some by name. They may hold formulas between dollars.
        truths: Values to mark: one for each or None, a dict of some, or a whole position.

    Returns:
        A square array of axes, of which those above the diagonal are hidden.

    >>> chains = jb.metropolis(0, lambda x: -x @ x, np.zeros(2))
    >>> jb.plot.corner(chains, labels=["$a$", "$b$"], truths=[0, 0]).shape
    (2, 2)
    """
    check_kind("corner", chains, Chains)
    parameters = {name: draws.ravel() for name, draws in parameters_of(chains, names).items()}
    shown = list(parameters)
    texts = _labels(labels, shown)
    marks = _truths(truths, chains, shown)
    draws = list(parameters.values())
    edges = [_edges(values) for values in draws]
    size = len(shown)
    grid = _grid(size, axes)
    for row, column in np.ndindex(size, size):
        ax = grid[row, column]
        if column > row:
            ax.set_visible(False)
            continue
        if row == column:
            _draw_one(ax, draws[row], edges[row], texts[row])
        else:
            _draw_pair(ax, (draws[column], draws[row]), (edges[column], edges[row]))
            ax.set_ylim(_limits(edges[row], marks[row]))
            ax.axhline(
                marks[row], color=_TRUTH_COLOUR, linewidth=0.9, visible=np.isfinite(marks[row])
            )
        ax.set_xlim(_limits(edges[column], marks[column]))
        ax.axvline(
            marks[column], color=_TRUTH_COLOUR, linewidth=0.9, visible=np.isfinite(marks[column])
        )
        below = texts[column] if row == size - 1 else None
        left = texts[row] if column == 0 and row > 0 else None
        _label_panel(ax, below, left)
    grid[0, 0].figure.align_labels()
    return grid


def _grid(size: int, axes: Axes) -> Axes:
    """Return a square array of axes: the user's, or those of a new figure.

    ``corner`` has a row and a column for each of ``size`` parameters. The margins are fixed in
    inches, to leave room for the labels at any size.
    """
    if axes is not None:
        if np.size(axes) != size**2:
            raise ValueError(f"This plot needs {size} by {size} axes, but got {np.size(axes)}.")
        return np.reshape(axes, (size, size))
    inches = _INCHES_A_PANEL * size + 1
    figure = import_extra("matplotlib.pyplot", "plot").figure(figsize=(inches, inches))
    sides = {"left": 0.85, "bottom": 0.85, "right": inches - 0.15, "top": inches - 0.5}
    layout = {side: place / inches for side, place in sides.items()}  # as shares of the figure
    layout |= {"wspace": 0.06, "hspace": 0.06}
    return figure.subplots(size, size, squeeze=False, gridspec_kw=layout)


def _labels(labels: Sequence[str] | Mapping[str, str] | None, names: list[str]) -> list[_Label]:
    """Return a label for each parameter in ``names``: the user's, or else the name itself.

    They name the panels and the axes. Only a user's label may hold formulas, and only if every
    dollar sign in it belongs to one. Any other gets the text options ``LITERAL``, which stop
    Matplotlib from reading formulas.
    """
    if labels is not None and not isinstance(labels, Mapping):
        if len(labels) != len(names):
            raise ValueError(f"labels needs one for each of {printable(', '.join(names))}.")
        labels = dict(zip(names, labels, strict=True))
    given = labels or {}
    if unknown := set(given) - set(names):
        raise ValueError(f"labels names {unknown.pop()!r}, which is not in the plot.")
    texts = []
    for name in names:
        text = printable(str(given.get(name, name)))
        may_hold_formulas = name in given and "$" not in _FORMULA.sub("", text)
        texts.append(_Label(text, {} if may_hold_formulas else LITERAL))
    return texts


def _truths(truths: Data, chains: Chains, names: list[str]) -> np.ndarray:
    """Return the value that ``corner`` marks for each of ``names``, or NaN where there is none.

    ``labels_of`` gives the keys of a dict or a Series, and otherwise None. ``near_the_means`` moves
    a periodic parameter's value by whole periods, so that it lies near its draws.
    """
    if truths is None:
        return np.full(len(names), np.nan)
    # The samples' first two axes, (chain, draw), are no part of a position.
    layout = Layout.of(chains.samples, 2)
    all_names = layout.names("x")
    keys = labels_of(truths)
    # A Series whose index names no parameter is read in order, like a list.
    if keys is not None and (isinstance(truths, Mapping) or set(keys) & set(all_names)):
        by_name = _labelled_truths(truths, keys, all_names)
    else:
        by_name = _ordered_truths(truths, names, all_names)
    position = layout.unflatten(np.array([by_name.get(name, np.nan) for name in all_names]))
    near = flatten(chains._circles.near_the_means(chains.samples, position), float)
    return np.asarray(near)[[all_names.index(name) for name in names]]


def _labelled_truths(truths: Data, keys: Sequence[Any], all_names: list[str]) -> dict[str, float]:
    """Read a dict or a Series into a value for each scalar that it holds, such as "beta[2]".

    ``corner`` marks each truth on the panels of the scalar with that name, so an array such as
    "beta" is spread over its entries.
    """
    given = {}
    for key in keys:
        if not isinstance(truths[key], Mapping):
            given[key] = np.asarray(truths[key], float)
    for key in keys:  # what is left is nested dicts
        given.setdefault(key, truths[key])
    by_name = dict(zip(Layout.of(given).names("x"), flatten(given, float), strict=True))
    if unknown := by_name.keys() - set(all_names):
        raise ValueError(f"truths names {unknown.pop()!r}, which is no parameter.")
    return by_name


def _ordered_truths(truths: Data, shown: list[str], all_names: list[str]) -> dict[str, float]:
    """Name unlabelled values, of which there is one for each parameter shown or for each of all.

    ``corner`` can then look its truths up by name, whether they came as a list or as a whole
    position.
    """
    is_flat = isinstance(truths, list | tuple) and all(np.ndim(x) == 0 for x in truths)
    values = np.array(truths, float) if is_flat else flatten(truths, float)
    if len(values) not in (len(shown), len(all_names)):
        raise ValueError(f"truths needs one for each of {printable(', '.join(shown))}.")
    if not is_flat and len(shown) == len(all_names) and shown != all_names:
        raise ValueError(
            "truths may be in the order of names or in that of a position. Pass a list for the "
            "first, or a dict by name."
        )
    names = shown if len(values) == len(shown) else all_names
    return dict(zip(names, values, strict=True))


def _edges(draws: np.ndarray) -> np.ndarray:
    """Return the edges of bins that hold nearly all the draws. Whole numbers get whole bins.

    A parameter has the same bins in all its panels, so that they line up.
    """
    low, high = histogram_range(draws)
    if (draws % 1 == 0).all():
        width = math.ceil((high - low + 1) / _BINS)
        first = math.floor(low)
        num_bins = max(math.ceil((high - first + 1) / width), 2)  # a constant has two
        return first - 0.5 + width * np.arange(num_bins + 1)
    return np.histogram_bin_edges(draws, _BINS, (low, high))


def _limits(edges: np.ndarray, truth: float) -> tuple[float, float]:
    """Return the range of an axis: that of the bins, widened to show ``truth`` unless it is NaN.

    A truth that the posterior has missed would otherwise lie off the panel.
    """
    margin = 0.03 * (edges[-1] - edges[0])
    return np.fmin(edges[0], truth - margin), np.fmax(edges[-1], truth + margin)


def _draw_one(ax: Axes, draws: np.ndarray, edges: np.ndarray, label: _Label) -> None:
    """Draw a parameter's histogram, titled with its median and central 68% interval.

    This is a panel on the diagonal.
    """
    heights = np.histogram(draws, edges)[0]
    ax.stairs(
        heights, edges, fill=True, facecolor=_FILL_COLOURS[0], edgecolor=_LINE_COLOUR, linewidth=1
    )
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84])
    for end in low, high:
        ax.axvline(end, color=_LINE_COLOUR, linewidth=0.6, linestyle="--")
    ax.set(ylim=(0, 1.08 * heights.max()), yticks=[])
    ax.set_title(_title(low, median, high), fontsize=10)
    ax.text(0.5, 1.2, label.text, transform=ax.transAxes, ha="center", fontsize=10, **label.options)


def _title(low: float, median: float, high: float) -> str:
    """Write a median as a formula, with the distances to the interval's ends above and below it.

    The numbers are rounded to two digits of half the interval. Very large or very small ones
    share a power of ten.

    The formula is the title of a histogram on the diagonal.
    """
    # An interval with no width takes its precision from the median.
    half_width = (high - low) / 2 or abs(median) or 1
    power = math.floor(math.log10(max(abs(median), half_width)))
    if -3 <= power <= 4:
        power = 0
    decimals = max(1 - math.floor(math.log10(half_width)) + power, 0)

    def number(value: float) -> str:
        """Write a value in units of the shared power of ten."""
        return f"{value / 10.0**power:.{decimals}f}"

    scale = rf" \times 10^{{{power}}}" if power else ""
    return f"${number(median)}^{{+{number(high - median)}}}_{{-{number(median - low)}}}{scale}$"


def _draw_pair(ax: Axes, pair: tuple[np.ndarray, ...], edges: tuple[np.ndarray, ...]) -> None:
    """Fill the smallest regions that hold 95% and 68% of the (x, y) draws in ``pair``.

    This is a panel below the diagonal. ``edges`` holds the bins of x and of y.
    """
    # Only whole numbers with a short range have few bins, and those are not smoothed.
    smoothing = [_SMOOTHING if len(own) > _BINS / 2 else 0.0 for own in edges]
    counts, _, _ = np.histogram2d(pair[0], pair[1], list(edges))
    heights = gaussian_filter(counts, smoothing, mode="reflect")

    # A region takes the highest bins until it holds its share. Its contour lies just under them.
    descending = np.sort(heights, None)[::-1]
    last_bins = descending.cumsum().searchsorted(np.multiply(_SHARES, descending.sum()))
    levels = np.unique(descending[last_bins]) * (1 - 1e-9)

    # The outermost bins are repeated at the edges, so that a region reaches a bound.
    x, y = (np.concatenate([own[:1], (own[1:] + own[:-1]) / 2, own[-1:]]) for own in edges)
    surface = np.pad(heights, 1, "edge").T
    above_all = 2 * descending[0]
    ax.contourf(x, y, surface, [*levels, above_all], colors=_FILL_COLOURS[-len(levels) :])
    if surface.min() < levels[-1]:
        ax.contour(x, y, surface, levels, colors=_LINE_COLOUR, linewidths=0.7)


def _label_panel(ax: Axes, below: _Label | None, left: _Label | None) -> None:
    """Set a panel's ticks. Only a side that is given a label shows the ticks' numbers.

    The panels of a row or a column share a range, so ``corner`` labels only the bottom row and the
    left column.
    """
    for axis, label in (ax.xaxis, below), (ax.yaxis, left):
        if len(axis.get_ticklocs()):
            ticker = import_extra("matplotlib.ticker", "plot")
            axis.set_major_locator(ticker.MaxNLocator(4, prune="both"))
            axis.get_major_formatter().set_useOffset(False)
        if label is not None:
            axis.set_label_text(label.text, **label.options)
        axis.offsetText.set_visible(label is not None)
    ax.tick_params(
        labelbottom=below is not None, labelleft=left is not None, labelsize=8, direction="in"
    )
    ax.tick_params("x", labelrotation=45)
