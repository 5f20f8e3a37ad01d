"""The corner plot: each parameter's posterior, and each pair's."""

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
from jaxboot.plot._figures import LITERAL, Axes, check_kind, parameters_of

_SHARES = 0.95, 0.68  # of the draws, within each contour
_BINS, _SMOOTHING = 48, 0.9  # the second is in bins
_INCHES_A_PANEL = 1.7
_INK, _FILLS, _TRUTH = "#1f4e79", ("#cfe0f0", "#7fa8d1"), "#d95f02"
# Pandoc's rule, by which "$P$ (days)" holds a formula and "$0-$10" does not.
_FORMULA = re.compile(r"\$(?!\s)[^$]+(?<!\s)\$(?!\d)")


class _Label(NamedTuple):
    text: str
    options: dict[str, Any]  # under which Matplotlib sets it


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
    texts, marks = _labels(labels, [*parameters]), _truths(truths, chains, [*parameters])
    columns, size = [*parameters.values()], len(parameters)
    edges = [*map(_edges, columns)]
    grid = _grid(size, axes)
    for row, column in np.ndindex(size, size):
        ax = grid[row, column]
        if column > row:
            ax.set_visible(False)
            continue
        if row == column:
            _draw_one(ax, columns[row], edges[row], texts[row])
        else:
            _draw_pair(ax, (columns[column], columns[row]), (edges[column], edges[row]))
            ax.set_ylim(_limits(edges[row], marks[row]))
            ax.axhline(marks[row], color=_TRUTH, linewidth=0.9, visible=np.isfinite(marks[row]))
        ax.set_xlim(_limits(edges[column], marks[column]))
        ax.axvline(marks[column], color=_TRUTH, linewidth=0.9, visible=np.isfinite(marks[column]))
        _label_edges(
            ax,
            texts[column] if row == size - 1 else None,
            texts[row] if column == 0 < row else None,
        )
    grid[0, 0].figure.align_labels()
    return grid


def _grid(size: int, axes: Axes) -> Axes:
    if axes is not None:
        if np.size(axes) != size**2:
            raise ValueError(f"This plot needs {size} by {size} axes, but got {np.size(axes)}.")
        return np.reshape(axes, (size, size))
    inches = _INCHES_A_PANEL * size + 1
    figure = import_extra("matplotlib.pyplot", "plot").figure(figsize=(inches, inches))
    margins = {"left": 0.85, "bottom": 0.85, "right": inches - 0.15, "top": inches - 0.5}
    places = {side: at / inches for side, at in margins.items()} | {"wspace": 0.06, "hspace": 0.06}
    return figure.subplots(size, size, squeeze=False, gridspec_kw=places)


def _labels(labels: Sequence[str] | Mapping[str, str] | None, names: list[str]) -> list[_Label]:
    if labels is not None and not isinstance(labels, Mapping):
        if len(labels) != len(names):
            raise ValueError(f"labels needs one for each of {printable(', '.join(names))}.")
        labels = dict(zip(names, labels, strict=True))
    if unknown := set(labels or ()) - set(names):
        raise ValueError(f"labels names {unknown.pop()!r}, which is not in the plot.")
    texts = []
    for name in names:
        text = printable(str((labels or {}).get(name, name)))
        is_formula = name in (labels or ()) and "$" not in _FORMULA.sub("", text)
        texts.append(_Label(text, {} if is_formula else LITERAL))
    return texts


def _truths(truths: Data, chains: Chains, names: list[str]) -> np.ndarray:
    """Return a value for each parameter that is shown, or NaN. An angle's lies near its draws."""
    if truths is None:
        return np.full(len(names), np.nan)
    layout = Layout.of(chains.samples, 2)
    everything = layout.names("x")
    if (keys := labels_of(truths)) is not None and (
        isinstance(truths, Mapping) or set(keys) <= set(everything)
    ):
        given = {
            key: np.asarray(truths[key], float)
            for key in keys
            if not isinstance(truths[key], Mapping)
        }
        given |= {key: truths[key] for key in keys if key not in given}
        by_name = dict(zip(Layout.of(given).names("x"), flatten(given, float), strict=True))
        if unknown := by_name.keys() - set(everything):
            raise ValueError(f"truths names {unknown.pop()!r}, which is no parameter.")
    else:
        is_flat = isinstance(truths, list | tuple) and all(np.ndim(x) == 0 for x in truths)
        values = np.array(truths, float) if is_flat else flatten(truths, float)
        if len(values) not in (len(names), len(everything)):
            raise ValueError(f"truths needs one for each of {printable(', '.join(names))}.")
        by_name = dict(zip(names if len(values) == len(names) else everything, values, strict=True))
    point = layout.unflatten(np.array([by_name.get(name, np.nan) for name in everything]))
    near = flatten(chains._circles.near_the_means(chains.samples, point), float)
    return np.asarray(near)[[everything.index(name) for name in names]]


def _edges(draws: np.ndarray) -> np.ndarray:
    """Return bins that hold nearly all the draws. Whole numbers get whole bins."""
    low, high = np.quantile(draws, [0.0005, 0.9995])
    if (draws % 1 == 0).all():
        width = math.ceil((high - low + 1) / _BINS)
        return np.arange(np.floor(low) - 0.5, high + 0.5 + width * (high == low) + width / 2, width)
    return np.histogram_bin_edges(draws, _BINS, (low, high))


def _limits(edges: np.ndarray, truth: float) -> tuple[float, float]:
    margin = 0.03 * (edges[-1] - edges[0])
    return np.fmin(edges[0], truth - margin), np.fmax(edges[-1], truth + margin)


def _draw_one(ax: Axes, draws: np.ndarray, edges: np.ndarray, label: _Label) -> None:
    heights = np.histogram(draws, edges)[0]
    ax.stairs(heights, edges, fill=True, facecolor=_FILLS[0], edgecolor=_INK, linewidth=1)
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84])
    for end in low, high:
        ax.axvline(end, color=_INK, linewidth=0.6, linestyle="--")
    ax.set(ylim=(0, 1.08 * heights.max()), yticks=[])
    ax.set_title(_estimate(low, median, high), fontsize=10)
    ax.text(0.5, 1.2, label.text, transform=ax.transAxes, ha="center", fontsize=10, **label.options)


def _estimate(low: float, median: float, high: float) -> str:
    """Write a median and its interval, to two digits of the interval's half."""
    half = (high - low) / 2 or abs(median) or 1
    power = math.floor(math.log10(max(abs(median), half)))
    power *= not -3 <= power <= 4
    digits = max(1 - math.floor(math.log10(half)) + power, 0)
    centre, up, down = (
        f"{x / 10.0**power:.{digits}f}" for x in (median, high - median, median - low)
    )
    scale = rf" \times 10^{{{power}}}" if power else ""
    return f"${centre}^{{+{up}}}_{{-{down}}}{scale}$"


def _draw_pair(ax: Axes, pair: tuple[np.ndarray, ...], edges: tuple[np.ndarray, ...]) -> None:
    """Fill the smallest regions that hold each of the shares."""
    widths = [_SMOOTHING * (len(own) > _BINS / 2) for own in edges]
    heights = gaussian_filter(
        np.histogram2d(pair[0], pair[1], list(edges))[0], widths, mode="reflect"
    )
    ranked = np.sort(heights, None)[::-1]
    levels = np.unique(ranked[ranked.cumsum().searchsorted(np.multiply(_SHARES, ranked.sum()))])
    # The outermost bins are repeated at the edges, so that a region reaches a bound.
    places = [np.concatenate([own[:1], (own[1:] + own[:-1]) / 2, own[-1:]]) for own in edges]
    table, levels = np.pad(heights, 1, "edge").T, levels * (1 - 1e-9)
    ax.contourf(*places, table, [*levels, 2 * ranked[0]], colors=_FILLS[-len(levels) :])
    if table.min() < levels[-1]:
        ax.contour(*places, table, levels, colors=_INK, linewidths=0.7)


def _label_edges(ax: Axes, below: _Label | None, left: _Label | None) -> None:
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
