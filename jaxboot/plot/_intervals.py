"""How intervals are drawn and worded: an axis that names the effect, and arrows at its edges."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.printing import printable
from jaxboot._resampling import Result, no_effect
from jaxboot.plot._figures import LITERAL, Axes

_TOO_WIDE = 5  # times the median interval; a wider one would flatten the others
_MARGIN = 0.06  # of the axis, on either side


class Scale(NamedTuple):
    """What an axis shows."""

    effect: str | None = None
    words: str = "estimate"

    @classmethod
    def of(cls, results: Sequence[object], metric: str | None = None) -> "Scale":
        """Name what all the results have in common. ``metric`` stands in for the statistic."""
        bootstraps = [result for result in results if isinstance(result, Result)]
        effects = {result._effect for result in bootstraps}
        if len(bootstraps) < len(results) or len(effects) > 1:
            return cls()
        names = {metric or _subject(result) for result in bootstraps}
        name, effect = names.pop() if len(names) == 1 else None, effects.pop()
        if effect is None:
            return cls(None, name or "estimate")
        words = f"{effect} {'of' if effect == 'ratio' else 'in'} {name}" if name else effect
        references = {result._groups and result._groups.reference for result in bootstraps}
        if len(references) == 1 and (reference := references.pop()):
            words += f", against {reference[0]}"
        return cls(effect, words)

    def label(self, ax: Axes, suffix: str = "") -> None:
        ax.set_xlabel(printable(self.words) + suffix, **LITERAL)
        ax.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
        if self.effect == "lift":
            ax.xaxis.set_major_formatter(
                lambda lift, _: _with_minus(f"{round(100 * lift, 9) + 0:g}%")
            )

    def mark_no_effect(self, ax: Axes) -> None:
        if self.effect is None:
            return
        place = no_effect(self.effect), 1
        mark(ax, place[0])
        style = {"ha": "center", "va": "bottom", "color": "0.4", "fontsize": "small"}
        ax.annotate("no effect", place, (0, 1), ax.get_xaxis_transform(), "offset points", **style)

    def worded(self, estimate: float, low: float, high: float) -> str:
        """Give an estimate and its interval, to the second digit of the interval's width."""
        factor, unit = (100, "%") if self.effect == "lift" else (1, "")
        sign = "+" if self.effect in ("lift", "difference") else ""
        if math.isnan(estimate):
            return "undefined"
        size = next((x for x in (high - low, abs(estimate)) if 0 < x < math.inf), 1 / factor)
        decimals = max(1 - math.floor(math.log10(factor * size)), 0)

        def number(value: float) -> str:
            if math.isinf(value):
                return "∞" if value > 0 else "-∞"
            is_long = decimals > 6 or abs(factor * value) >= 1e10
            return f"{factor * value:{sign}{'.3g' if is_long else f',.{decimals}f'}}{unit}"

        return _with_minus(f"{number(estimate)}  ({number(low)} to {number(high)})")


def _with_minus(text: str) -> str:
    return text.replace("-", "\N{MINUS SIGN}")


def _subject(result: Result) -> str:
    """Return the statistic's name, or that of its column if it has only one."""
    names = result._entry_names or ()
    is_a_column = len(names) == 1 and not (result._effect and result._arms is None)
    return f"{result._name} {names[0]}" if is_a_column else result._name


def mark(ax: Axes, value: float) -> None:
    ax.axvline(value, color="0.4", linewidth=0.9, linestyle="--", zorder=0)


def limits_for(ends: np.ndarray, estimates: np.ndarray, marks: list[float]) -> tuple[float, float]:
    """Return the range of an axis for intervals whose ``ends`` are a low row over a high one.

    It leaves out the ends of one that is far wider than most, and reaches across them.
    """
    low, high = ends
    widths = np.where(np.isfinite(ends).all(0), high - np.nan_to_num(low), np.inf)
    ordinary = widths[(widths > 0) & (widths < np.inf)]
    values = np.vstack([ends, estimates])
    if len(ordinary):
        is_wide = widths > _TOO_WIDE * np.quantile(ordinary, 0.5, method="lower")
        least, most = low[~is_wide].min(), high[~is_wide].max()
        is_near = (least - (most - least) / 2 < values) & (values < most + (most - least) / 2)
        values = values[is_near | ~(is_wide & (low < most) & (high > least))]
    shown = np.append(values[np.isfinite(values)], marks)
    least, most = (shown.min(), shown.max()) if len(shown) else (0, 0)
    margin = _MARGIN * (most - least or abs(most) or 1)
    return least - margin, most + margin


def draw_arrows(ax: Axes, intervals: list[tuple[np.ndarray, float, dict[str, Any]]]) -> None:
    """Each is two ends, a height and a style. An end past the axes' edge is an arrow there."""
    edges = ax.get_xlim()
    for ends, height, style in intervals:
        if np.isinf(ends).any():
            ax.plot(ends.clip(*edges), [height] * 2, **style)
        for edge, is_past, arrow in zip(
            edges, (ends[0] < edges[0], ends[1] > edges[1]), "<>", strict=True
        ):
            if is_past:
                ax.plot(edge, height, arrow, clip_on=False, **style)
    ax.set_xlim(edges)
