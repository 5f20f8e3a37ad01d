"""How intervals are drawn and worded: an axis that names what it shows, and arrows at its edges.

The forest plot and the plot of a bootstrap's distribution share these. An *effect* is how a result
compares two samples: as a "difference", a "ratio", or a "lift", which is the ratio less 1 and is
shown as a percentage. A plain estimate has the effect None.
"""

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
    """What an axis of estimates shows: their effect, if any, and the words of its label."""

    effect: str | None = None
    words: str = "estimate"

    @classmethod
    def of(cls, results: Sequence[object], metric: str | None = None) -> "Scale":
        """Describe what all the results have in common, such as "lift in mean, against control".

        ``metric`` takes the place of the statistic's name. Results that differ in their effect, or
        that are not all bootstraps, are only called "estimate".

        A plot puts all its results on one axis, whose label must be true of each.
        """
        bootstraps = [result for result in results if isinstance(result, Result)]
        effects = {result._effect for result in bootstraps}
        if len(bootstraps) < len(results) or len(effects) > 1:
            return cls()
        names = {metric or _subject(result) for result in bootstraps}
        name = names.pop() if len(names) == 1 else None
        effect = effects.pop()
        if effect is None:
            return cls(None, name or "estimate")
        preposition = "of" if effect == "ratio" else "in"
        words = f"{effect} {preposition} {name}" if name else effect
        # If the rows were split into groups, ``reference`` is the key of the group that the others
        # are set against, and is empty if there is none. Its first item is that group's label.
        references = {result._groups.reference if result._groups else None for result in bootstraps}
        if len(references) == 1 and (reference := references.pop()):
            words += f", against {reference[0]}"
        return cls(effect, words)

    def label(self, ax: Axes, suffix: str = "") -> None:
        """Label the x axis, and set its ticks.

        ``suffix`` follows the words, as for the intervals' level. A lift's ticks are percentages.
        ``LITERAL`` stops Matplotlib from reading the label as a formula.
        """
        ax.set_xlabel(printable(self.words) + suffix, **LITERAL)
        ax.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
        if self.effect == "lift":
            ax.xaxis.set_major_formatter(lambda lift, _: _as_percentage(lift))

    def mark_no_effect(self, ax: Axes) -> None:
        """Draw and label a vertical line at the value that means no effect, if there is one.

        That is 1 for a ratio and otherwise 0. It lets a reader see whether an interval excludes it.
        """
        if self.effect is None:
            return
        value = no_effect(self.effect)
        mark(ax, value)
        ax.annotate(
            "no effect",
            xy=(value, 1),
            xytext=(0, 1),
            xycoords=ax.get_xaxis_transform(),
            textcoords="offset points",
            ha="center",
            va="bottom",
            color="0.4",
            fontsize="small",
        )

    def worded(self, estimate: float, low: float, high: float) -> str:
        """Write an estimate and its interval, to the second digit of the interval's width.

        A forest plot prints this at the end of each row.
        """
        if math.isnan(estimate):
            return "undefined"
        factor, unit = (100, "%") if self.effect == "lift" else (1, "")
        sign = "+" if self.effect in ("lift", "difference") else ""
        # With no finite width, the precision comes from the estimate, or else from one unit.
        if 0 < high - low < math.inf:
            size = high - low
        elif 0 < abs(estimate) < math.inf:
            size = abs(estimate)
        else:
            size = 1 / factor
        decimals = max(1 - math.floor(math.log10(factor * size)), 0)

        def number(value: float) -> str:
            """Write one value with the shared decimals, or to three digits if that is long."""
            if math.isinf(value):
                return "∞" if value > 0 else "-∞"
            is_long = decimals > 6 or abs(factor * value) >= 1e10
            style = ".3g" if is_long else f",.{decimals}f"
            return f"{factor * value:{sign}{style}}{unit}"

        return _with_minus(f"{number(estimate)}  ({number(low)} to {number(high)})")


def _as_percentage(fraction: float) -> str:
    """Write a tick's value as a percentage, without rounding noise.

    It formats the axis of a lift.
    """
    percent = round(100 * fraction, 9) + 0  # adding 0 turns -0.0 into 0.0
    return _with_minus(f"{percent:g}%")


def _with_minus(text: str) -> str:
    """Replace hyphens with true minus signs, as Matplotlib's own tick labels have.

    Percentages and worded intervals then match the numbers on any other axis.
    """
    return text.replace("-", "\N{MINUS SIGN}")


def _subject(result: Result) -> str:
    """Return the statistic's name, followed by that of its column if it has only one.

    This is what an axis says is estimated, such as "mean revenue".
    """
    # These are the names of the data's columns, if the result has one estimate for each.
    names = result._entry_names or ()
    # The estimates of a paired contrast, such as one column against another, are not of columns.
    # Only a comparison of independent groups has ``_arms``.
    is_paired_contrast = result._effect and result._arms is None
    if len(names) == 1 and not is_paired_contrast:
        return f"{result._name} {names[0]}"
    return result._name


def mark(ax: Axes, value: float) -> None:
    """Draw a dashed vertical line at ``value``, behind everything else.

    It shows what the intervals are judged against: no effect, or the user's reference.
    """
    ax.axvline(value, color="0.4", linewidth=0.9, linestyle="--", zorder=0)


def limits_for(ends: np.ndarray, estimates: np.ndarray, marks: list[float]) -> tuple[float, float]:
    """Return the range of an axis that shows the intervals, their estimates and the ``marks``.

    ``ends`` is a row of low ends over a row of high ones. An interval that is far wider than most,
    and overlaps the range of the others, is left to run off the axis: of its ends and estimate,
    only those near that range count.

    A forest plot sets its x axis by this, so that one wild interval does not flatten the rest.
    ``marks`` holds the places of its vertical lines.
    """
    low, high = ends
    widths = np.where(np.isfinite(ends).all(0), high - np.nan_to_num(low), np.inf)
    finite_widths = widths[(widths > 0) & (widths < np.inf)]
    values = np.vstack([ends, estimates])
    if len(finite_widths):
        is_wide = widths > _TOO_WIDE * np.quantile(finite_widths, 0.5, method="lower")
        usual_low = low[~is_wide].min()
        usual_high = high[~is_wide].max()
        reach = (usual_high - usual_low) / 2
        is_near = (usual_low - reach < values) & (values < usual_high + reach)
        may_run_off = is_wide & (low < usual_high) & (high > usual_low)
        values = values[is_near | ~may_run_off]
    shown = np.append(values[np.isfinite(values)], marks)
    least, most = (shown.min(), shown.max()) if len(shown) else (0, 0)
    span = most - least or abs(most) or 1  # a lone value still needs some room
    margin = _MARGIN * span
    return least - margin, most + margin


def draw_arrows(ax: Axes, intervals: list[tuple[np.ndarray, float, dict[str, Any]]]) -> None:
    """Put an arrowhead at the edge of the axes for each end of an interval that lies beyond it.

    An interval is (ends, height, style). One with an infinite end also gets its line, which
    Matplotlib would not draw.

    An interval that is cut off would otherwise seem to end there.
    """
    left, right = ax.get_xlim()
    for ends, height, style in intervals:
        if np.isinf(ends).any():
            ax.plot(ends.clip(left, right), [height, height], **style)
        if ends[0] < left:
            ax.plot(left, height, "<", clip_on=False, **style)
        if ends[1] > right:
            ax.plot(right, height, ">", clip_on=False, **style)
    ax.set_xlim((left, right))
